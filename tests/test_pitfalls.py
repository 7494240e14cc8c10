"""Inputs that broke other implementations, each with its right answer spelled out.

Sizes beyond 2^31 are in test_robustness.py, and streams and graph capture are under gpu/.
"""

import ctypes
import math
import mmap

import pytest
import torch
from torch.autograd import forward_ad

import torch_softmax_ext as ext
from tests import reference
from tests.support import (
    INF,
    NAN,
    assert_identical,
    class_targets,
    each_dtype,
    each_traversal,
    restrided,
    value_and_gradient,
    verify_loss,
    verify_softmax,
)


@pytest.mark.parametrize(("shape", "dim"), [((65_520,), 0), ((65_520, 2), 0)], ids=str)
def test_float16_log_softmax_of_many_equal_values_is_finite(device, shape, dim):
    output = ext.log_softmax(torch.zeros(shape, dtype=torch.float16, device=device), dim)
    assert output.unique().tolist() == [pytest.approx(-11.09, abs=0.008)]


@pytest.mark.parametrize(
    ("dtype", "gap", "expected"),
    [(torch.bfloat16, 6, -0.00247), (torch.float32, 17, -4.14e-8), (torch.float64, 40, -4.25e-18)],
    ids=str,
)
def test_log_softmax_and_the_loss_stay_accurate_near_zero(device, dtype, gap, expected):
    input = torch.tensor([gap, 0], dtype=dtype, device=device)
    output, _ = verify_softmax(ext.log_softmax, input)
    loss, _ = verify_loss(input, torch.tensor(0, device=device))
    assert [output[0].item(), -loss.item()] == pytest.approx([expected] * 2, rel=0.008, abs=0)


@pytest.mark.parametrize(("shape", "dim"), [((1, 2**20), 1), ((2**20, 2), 0)], ids=str)
def test_one_large_term_does_not_swallow_a_million_small_ones(device, shape, dim):
    input = torch.zeros(shape, device=device)
    input.select(dim, 0).fill_(17)
    total = ext.softmax(input, dim).double().sum(dim)
    assert (total - 1).abs().max() < 4e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("inner", [2, 4, 8, 16])
def test_terms_that_each_round_away_do_not_add_up_along_a_column(device, dtype, inner):
    almost_half = math.log(0.49 * torch.finfo(dtype).eps)
    input = torch.full((2048, inner), almost_half - math.log(16), dtype=dtype, device=device)
    input[:16], input[0] = almost_half, 0
    verify_softmax(ext.softmax, input, 0)


@pytest.mark.large
def test_a_column_of_more_than_2_to_the_24_equal_values_sums_to_one(device):
    output = ext.softmax(torch.zeros(2**25, 2, device=device), 0)
    assert [bound.item() * 2**25 for bound in output.aminmax()] == pytest.approx([1, 1], rel=4e-6)


def test_a_float16_mean_over_70000_rows_is_finite(device):
    input = torch.zeros(70_000, 3, dtype=torch.float16, device=device)
    loss, gradient = verify_loss(input, class_targets(input), grad=input.new_ones(()))
    assert loss.item() == pytest.approx(math.log(3), rel=1e-3)
    assert gradient.count_nonzero() == gradient.numel()


def test_backward_passes_through_a_forward_mode_tangent(function, device):
    input, tangent, grad = torch.randn(3, 4, 6, dtype=torch.float64, device=device)
    input.requires_grad_()

    def gradient_of_tangent(call):
        with forward_ad.dual_level():
            result = forward_ad.unpack_dual(call(forward_ad.make_dual(input, tangent))).tangent
            return torch.autograd.grad(result, input, grad)

    expected = gradient_of_tangent(lambda x: reference.unfused(x, log=function is ext.log_softmax))
    torch.testing.assert_close(gradient_of_tangent(function), expected)


@each_traversal
def test_a_probability_of_zero_at_a_logit_of_minus_infinity_adds_nothing(device, shape, dim):
    input, target = torch.randn(shape, device=device), torch.rand(shape, device=device)
    input[:, 0], target[:, 0] = -INF, 0
    loss, _ = verify_loss(input, target)
    torch.testing.assert_close(loss, ext.cross_entropy(input[:, 1:], target[:, 1:]))


@each_traversal
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_an_ignored_row_of_nan_has_no_loss_and_a_zero_gradient(device, shape, dim, smoothing):
    input = torch.randn(shape, device=device)
    target = class_targets(input)
    input[0], target[0] = NAN, -100
    loss, gradient = verify_loss(input, target, label_smoothing=smoothing)
    assert loss.isfinite()
    assert not gradient[0].any()


@pytest.mark.parametrize("shape", [(1, 200_000), (1, 20_000, 2)], ids=str)
def test_a_long_row_may_start_with_minus_infinity(function, device, shape):
    input = torch.randn(shape, device=device)
    input[:, :-50] = -INF
    output, gradient = verify_softmax(function, input, 1)
    assert output[:, -50:].isfinite().all()
    assert gradient.isfinite().all()


@pytest.mark.parametrize("shape", [(2, 2), (2, 131), (2, 70_000), (2, 37, 19)], ids=str)
def test_nan_among_minus_infinity_is_not_taken_for_an_empty_row(function, device, shape):
    input = torch.full(shape, -INF, device=device)
    input[0, 0] = input[1, -1] = NAN
    assert function(input, 1, safe=True).isnan().all()


@each_dtype
@pytest.mark.parametrize("length", [4, 200])
def test_a_row_wholly_padded_with_the_lowest_number_is_finite(device, dtype, length):
    input = torch.randn(2, length, dtype=dtype, device=device)
    padding = torch.full_like(input, torch.finfo(dtype).min)
    plain, _ = verify_softmax(ext.softmax, padding)
    masked, _ = verify_softmax(ext.softmax, input, scale=0.125, mask=padding)
    torch.testing.assert_close(plain, torch.full_like(input, 1 / length))
    assert masked.isfinite().all()
    if dtype != torch.float16:  # whose lowest number is too small to absorb the logits
        assert_identical(masked, plain)


@each_traversal
@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_huge_logits_with_a_scale_are_one_hot(device, shape, dim, scale):
    input = torch.randn(shape, device=device) * 1e14
    one_hot = (input * scale == (input * scale).amax(dim, keepdim=True)).float()
    assert_identical(ext.softmax(input, dim, scale=scale), one_hot)


@pytest.mark.parametrize("smoothing", [0.0, 0.5])
def test_the_loss_gradient_survives_huge_equal_logits(device, smoothing):
    input, target = torch.tensor([[1e8, 1e8]], device=device), torch.tensor([0], device=device)
    loss, gradient = verify_loss(input, target, grad=input.new_ones(()), label_smoothing=smoothing)
    assert loss.item() == pytest.approx(math.log(2))
    assert gradient[0].tolist() == pytest.approx([smoothing / 2 - 0.5, 0.5 - smoothing / 2])


def test_a_bfloat16_loss_gradient_subtracts_one_before_rounding(device):
    input = torch.tensor([[math.log(999), 0]], dtype=torch.bfloat16, device=device)
    _, gradient = verify_loss(input, torch.tensor([0], device=device), grad=input.new_ones(()))
    assert gradient[0].tolist() == pytest.approx([-0.001, 0.001], rel=0.01)


@each_traversal
def test_each_unreduced_loss_is_scaled_by_its_own_gradient(device, shape, dim):
    input = torch.randn(shape, device=device)
    target = class_targets(input)
    grad = torch.randn(target.shape, device=device)
    _, gradient = verify_loss(input, target, grad=grad, reduction="none")
    _, unscaled = verify_loss(input, target, grad=input.new_ones(()), reduction="sum")
    torch.testing.assert_close(gradient, unscaled * grad.unsqueeze(1))


@each_traversal
def test_an_incoming_gradient_may_have_strides_of_zero(function, device, shape, dim):
    input = torch.randn(shape, device=device)
    verify_softmax(function, input, dim, grad=input.new_ones(()).expand(shape))
    verify_softmax(function, input, dim, grad=torch.randn_like(input[0]).expand(shape))
    target = class_targets(input)
    verify_loss(input, target, grad=input.new_ones(()).expand(target.shape), reduction="none")


@each_dtype
@pytest.mark.parametrize("offset", [1, 3])
def test_rows_of_odd_width_at_an_odd_offset_are_right(function, device, dtype, offset):
    for width in (3, 197):
        input, grad = torch.randn(2, 3, width, dtype=dtype, device=device)
        grad = restrided(grad, offset=offset + 2)
        verify_softmax(function, restrided(input, offset=offset), grad=grad)


def against_a_guard_page(tensor, side):
    """A copy of `tensor` that starts or ends where any access kills the process."""
    page = mmap.PAGESIZE
    usable = -(-tensor.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, usable + 2 * page), dtype=torch.uint8)
    for guard in (0, page + usable):
        address = ctypes.c_void_p(memory.data_ptr() + guard)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + usable - tensor.nbytes
    return memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@each_dtype
@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_beyond_a_tensor_is_read(dtype, side):
    rows = [(count, length) for count in (1, 19) for length in (1, 2, 3, 7, 13, 31, 67, 197, 9001)]
    for shape in [*rows, (2, 5, 3), (1, 301, 2), (1, 7, 19), (2, 3, 131)]:
        values = torch.randn(shape, dtype=dtype)
        keep, target, weight = values > -1, class_targets(values), torch.rand(shape[1], dtype=dtype)
        input, positive, keep, target, weight = (
            against_a_guard_page(tensor, side)
            for tensor in (values, values.abs(), keep, target, weight)
        )
        verify_softmax(ext.softmax, input, 1, grad=positive)
        verify_softmax(ext.softmax, input, 1, grad=positive, mask=keep)
        verify_softmax(ext.log_softmax, input, 1, grad=positive, mask=positive, is_causal=True)
        verify_loss(input, target, weight, label_smoothing=0.1)
        verify_loss(input, positive, weight)


@pytest.mark.parametrize("shape", [(70_000, 2), (70_000, 2, 2)], ids=str)
@pytest.mark.large
def test_more_rows_than_a_gpu_grid_axis_holds_are_right(function, device, shape):
    verify_softmax(function, torch.randn(shape, device=device), 1)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy", "softmax_output"])
def test_backward_twice_gives_the_same_gradient_and_writes_nothing(device, name):
    input = torch.randn(5, 70, device=device, requires_grad=True)
    output = getattr(ext, name)(input, -1 if name.endswith("softmax") else class_targets(input))
    grad = torch.randn_like(output)
    before = [tensor.detach().clone() for tensor in (input, output, grad)]
    first, second = (torch.autograd.grad(output, input, grad, retain_graph=True) for _ in range(2))
    assert first[0].data_ptr() != second[0].data_ptr()
    assert_identical(first, second)
    assert_identical([input, output, grad], before)


@pytest.mark.parametrize("raw", [False, True], ids=["function", "torch.ops"])
def test_a_0d_tensor_as_scale_gets_its_gradient(function, device, raw):
    input, scale = torch.randn(3, 7, device=device), torch.tensor(0.7, device=device)
    call = getattr(torch.ops.softmax_ext, function.__name__) if raw else function
    torch.testing.assert_close(
        value_and_gradient(lambda s: call(input, -1, scale=s), scale),
        value_and_gradient(
            lambda s: reference.unfused(input, log=function is ext.log_softmax, scale=s), scale
        ),
    )
