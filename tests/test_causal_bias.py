"""Torch's `CausalBias` as a mask."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torch_softmax_ext as ext
from tests import reference
from tests.support import assert_identical, value_and_gradient

each_bias = pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])


@each_bias
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("shape", [(1, 2, 2, 4), (2, 1, 9), (3, 5, 5), (6, 3)], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_it_hides_the_triangle_that_attention_would(function, device, make, shape, is_causal):
    input, bias = torch.randn(shape, device=device), make(*shape[-2:])
    keep = bias._materialize(device)
    options = {"scale": 0.5, "is_causal": is_causal}
    output, gradient = value_and_gradient(lambda x: function(x, mask=bias, **options), input)
    assert type(output) is torch.Tensor
    reference.softmax(input, -1, log=function is ext.log_softmax, mask=keep, **options).check(
        output
    )
    _, expected = value_and_gradient(lambda x: function(x, mask=keep, **options), input)
    torch.testing.assert_close(gradient, expected)


@each_bias
def test_modules_and_compiled_code_take_it(make):
    input, bias = torch.randn(2, 2, 4, dtype=torch.float64), make(2, 4)
    expected = ext.softmax(input, mask=bias._materialize())
    compiled = torch.compile(ext.softmax, backend="aot_eager", fullgraph=True)
    assert_identical(compiled(input, mask=bias), expected)
    assert_identical(ext.Softmax()(input, bias), expected)
    assert_identical(ext.Softmax(mask=bias).double()(input), expected)


@each_bias
def test_it_must_have_the_size_of_the_scores(function, make):
    with pytest.raises(ValueError, match=r"mask .* 1 queries and 4 keys"):
        function(torch.randn(2, 2, 4), mask=make(1, 4))


@each_bias
@pytest.mark.parametrize("scale", [None, torch.tensor([1.0, 2, 3, 4])], ids=["plain", "scaled"])
def test_an_op_refuses_it_rather_than_read_its_elements(function, make, scale):
    op = getattr(torch.ops.softmax_ext, function.__name__)
    with pytest.raises(TypeError, match="mask is a CausalBias"):
        op(torch.randn(2, 2, 4), scale=scale, mask=make(2, 4))
