"""The reference agrees with stock torch where stock is sound, and its checks can fail."""

import pytest
import torch
import torch.nn.functional as F

from tests import reference
from tests.support import INF, NAN, class_targets, each_dtype, value_and_gradient


@pytest.mark.parametrize("log", [False, True])
def test_softmax_reference_agrees_with_stock_on_mild_input(log):
    input, grad = torch.randn(2, 4, 6, 5, dtype=torch.float64)
    mask = (torch.rand(6, 5) < 0.7) | torch.eye(6, 5, dtype=torch.bool)
    stock = torch.log_softmax if log else torch.softmax
    output, gradient = value_and_gradient(
        lambda x: stock((x * 0.3).masked_fill(~mask, -INF), 1), input, grad
    )
    options = {"log": log, "scale": 0.3, "mask": mask}
    torch.testing.assert_close(reference.softmax(input, 1, **options).value, output)
    torch.testing.assert_close(reference.unfused(input, 1, **options), output)
    expected = reference.softmax_gradient(input, output, grad, 1, **options)
    torch.testing.assert_close(expected.value, gradient)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("probabilities", [False, True])
def test_loss_reference_agrees_with_stock_on_mild_input(reduction, probabilities):
    input = torch.randn(6, 4, 3, dtype=torch.float64)
    target = torch.rand_like(input) if probabilities else class_targets(input)
    options = {"reduction": reduction, "label_smoothing": 0.2, "weight": input[0, :, 0].abs()}
    if not probabilities:
        options["ignore_index"] = 2
    grad = torch.randn((6, 3) if reduction == "none" else (), dtype=torch.float64)
    stock = value_and_gradient(lambda x: F.cross_entropy(x, target, **options), input, grad)
    expected = reference.cross_entropy(input, target, grad=grad, **options)
    torch.testing.assert_close([part.value for part in expected], list(stock))


@each_dtype
@pytest.mark.parametrize("log", [False, True])
def test_check_refuses_a_result_just_outside_the_bound(dtype, log):
    expected = reference.softmax(torch.randn(7, dtype=dtype), log=log)
    eps = torch.finfo(dtype).eps
    expected.check(expected.value.to(dtype))
    with pytest.raises(AssertionError, match="7 of 7"):
        expected.check((expected.value * (1 + eps * (2 if dtype.itemsize == 2 else 48))).to(dtype))


@pytest.mark.parametrize("wrong", [[NAN, 1], [0, INF], [1e-30, 1]])
def test_check_refuses_stray_special_values_and_inexact_zeros(wrong):
    with pytest.raises(AssertionError, match="1 of 2"):
        reference.softmax(torch.tensor([-INF, 0])).check(torch.tensor(wrong))
