"""Dims, dtypes, special values and devices: the calls that must behave as torch's do."""

from itertools import combinations, product

import pytest
import torch

import torch_softmax_ext as ext
from tests import reference
from tests.support import (
    DTYPES,
    INF,
    NAN,
    assert_identical,
    class_targets,
    each_dtype,
    each_traversal,
    value_and_gradient,
    verify_softmax,
)


def stock(function):
    return getattr(torch, function.__name__)


def test_last_dim_is_the_default(function):
    input = torch.randn(3, 4, 5)
    torch.testing.assert_close(function(input), stock(function)(input, -1))


def test_function_and_op_agree_however_arguments_are_passed(function):
    input = torch.randn(3, 4, 5)
    op = getattr(torch.ops.softmax_ext, function.__name__)
    expected = function(input, 1, torch.float64)
    for call in (function, op, op.default):
        assert_identical(call(input, 1, torch.float64), expected)
        assert_identical(call(input, [1], dtype=torch.float64), expected)
        assert_identical(call(dtype=torch.float64, dim=-2, input=input), expected)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (3, 7, 1, 1), (1, 1, 6, 1)], ids=str)
def test_any_dim_is_reduced(function, device, shape):
    for dim in (0, 1, 2, 3, -1, -4):
        verify_softmax(function, torch.randn(shape, device=device), dim)


def test_a_tuple_of_dims_is_one_distribution(function, device):
    input = torch.randn(2, 3, 4, 5, device=device)
    for count in range(2, 5):
        for dims in combinations(range(4), count):
            verify_softmax(function, input, dims)


def test_the_order_and_sign_of_tuple_dims_do_not_matter(function):
    input = torch.randn(2, 3, 4, 5)
    for dims in [(3, 1), (-1, 1), [-3, 3], torch.Size([1, 3])]:
        assert_identical(function(input, dims), function(input, (1, 3)))


def test_trailing_dims_follow_the_old_onnx_rule(function):
    input = torch.randn(2, 3, 4, 5)
    expected = stock(function)(input.flatten(1), 1).view_as(input)
    torch.testing.assert_close(function(input, (1, 2, 3)), expected)


@each_traversal
def test_dtype_acts_as_a_cast_of_the_input(function, device, shape, dim):
    for source, dtype in product(DTYPES, DTYPES):
        if source != dtype:
            verify_softmax(
                function, torch.randn(shape, dtype=source, device=device) * 4, dim, dtype
            )


@pytest.mark.parametrize("source", [torch.int64, torch.uint8, torch.bool], ids=str)
def test_dtype_admits_input_that_is_not_floating_point(function, device, source):
    input = torch.randint(5, (3, 9), device=device).to(source)
    assert_identical(function(input, -1, torch.float32), function(input.float()))


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("value", [3.0, -INF, NAN])
def test_a_scalar_is_a_row_of_one(function, device, dim, value):
    input = torch.tensor(value, device=device)
    assert_identical(
        value_and_gradient(lambda x: function(x, dim), input),
        value_and_gradient(lambda x: stock(function)(x, dim), input),
    )


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (2, 0, 4)], ids=str)
def test_empty_input_gives_empty_output_and_gradient(function, device, shape):
    input = torch.empty(shape, dtype=torch.float16, device=device)
    for dim in range(len(shape)):
        output, gradient = value_and_gradient(
            lambda x, dim=dim: function(x, dim, torch.float32), input
        )
        assert (output.shape, output.dtype) == (shape, torch.float32)
        assert (gradient.shape, gradient.dtype) == (shape, torch.float16)


@each_traversal
def test_output_is_new_and_nothing_else_is_written(function, device, shape, dim):
    input, grad = torch.randn(2, *shape, device=device)
    before = input.clone(), grad.clone()
    output = function(input.requires_grad_(), dim)
    saved = output.detach().clone()
    output.backward(grad)
    assert output.is_contiguous()
    assert output._base is None
    assert output.untyped_storage().data_ptr() != input.untyped_storage().data_ptr()
    assert_identical((input, grad, output), (*before, saved))


@each_dtype
@each_traversal
def test_nan_and_infinity_spoil_their_own_row_alone(function, device, dtype, shape, dim):
    input = torch.randn(7, *shape[1:], dtype=dtype, device=device)
    rows = input.view(7, shape[1], -1)[:, :, -1]
    rows[0, 0], rows[1, -1], rows[2, 1], rows[3, -1], rows[4] = NAN, NAN, INF, -NAN, -INF
    rows[5, 1:] = -INF
    output, _ = verify_softmax(function, input, dim)
    assert output.isnan().sum() == 5 * shape[1]


@each_dtype
def test_a_negative_zero_ties_with_a_positive_zero(function, device, dtype):
    verify_softmax(function, torch.tensor([[0.0, -0.0], [-0.0, 0.0]], dtype=dtype, device=device))


def test_a_lazily_negated_view_is_read_by_value(function):
    input = torch.randn(3, 8, dtype=torch.complex64).conj().imag
    assert input.is_neg()
    assert_identical(function(input), function(input.resolve_neg()))


@each_dtype
@pytest.mark.parametrize("requested", [None, torch.bfloat16], ids=str)
def test_autocast_picks_the_dtype_that_torch_picks(function, device, dtype, requested):
    input = torch.randn(3, 8, dtype=dtype, device=device)
    with torch.autocast(device.type):
        output, expected = function(input, -1, requested), stock(function)(input, -1, requested)
    assert_identical(output, function(input, -1, expected.dtype))


def test_meta_tensors_give_the_shape_and_dtype(function):
    input = torch.empty(3, 4, 5, device="meta", dtype=torch.bfloat16)
    output, gradient = value_and_gradient(lambda x: function(x, 1, torch.float32), input)
    assert (output.is_meta, output.shape, output.dtype) == (True, input.shape, torch.float32)
    assert (gradient.is_meta, gradient.dtype) == (True, torch.bfloat16)
    assert ext.cross_entropy(input, class_targets(input), reduction="none").shape == (3, 5)


@pytest.mark.parametrize("scale", [None, 0.5])
def test_jagged_tensors_are_served_by_stock_ops(function, scale):
    parts = [torch.randn(2, 5, requires_grad=True), torch.randn(4, 5, requires_grad=True)]
    output = function(torch.nested.as_nested_tensor(parts, layout=torch.jagged), -1, scale=scale)
    for part, result in zip(parts, output.unbind(), strict=True):
        expected = reference.unfused(part, log=function is ext.log_softmax, scale=scale)
        torch.testing.assert_close(result, expected)
    if function is ext.softmax:  # torch has no backward for a jagged log_softmax
        gradient = torch.autograd.grad(output.values()[-1, 0], parts[-1])
        torch.testing.assert_close(gradient, torch.autograd.grad(expected[-1, 0], parts[-1]))


def test_a_jagged_tensor_takes_a_boolean_mask_and_is_safe_along_its_ragged_dim():
    parts, mask = [torch.randn(2, 5), torch.randn(4, 5)], torch.arange(5) > 0
    output = ext.softmax(torch.nested.nested_tensor(parts, layout=torch.jagged), 1, mask=mask)
    torch.testing.assert_close(list(output.unbind()), [part.softmax(0) * mask for part in parts])


def test_softmax_runs_along_the_ragged_dim_of_a_jagged_tensor():
    parts = [torch.randn(2, 5), torch.randn(4, 5)]
    output = ext.softmax(torch.nested.nested_tensor(parts, layout=torch.jagged), 1)
    torch.testing.assert_close(list(output.unbind()), [part.softmax(0) for part in parts])


def test_strided_tensors_never_reach_stock_softmax(function, device):
    input = torch.randn(4, 5, 6, device=device)[::2].mT
    with torch.autograd.profiler.profile() as profile:
        value_and_gradient(lambda x: function(x, (0, 2), scale=2.0, is_causal=True), input)
        value_and_gradient(lambda x: ext.cross_entropy(x, class_targets(x)), input)
    names = {event.name for event in profile.function_events}
    assert f"softmax_ext::{function.__name__}" in names
    assert not [name for name in names if name.startswith("aten::") and "softmax" in name]


def test_a_subclass_keeps_its_type(function):
    class Tagged(torch.Tensor):
        pass

    input = torch.randn(3, 4)
    output = function(input.as_subclass(Tagged))
    assert type(output) is Tagged
    assert_identical(output.as_subclass(torch.Tensor), function(input))
    assert_identical(function(torch.nn.Parameter(input)), function(input))


def test_a_function_mode_sees_the_call(function):
    seen = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    input = torch.randn(3, 4)
    with Recorder():
        output = function(input)
    assert any(function.__name__ in name for name in seen)
    assert_identical(output, function(input))


def test_a_layout_with_no_kernel_is_computed_by_stock_torch():
    x = torch.randn(3, 9)
    torch.testing.assert_close(ext.softmax(x.to_mkldnn()).to_dense(), ext.softmax(x))
