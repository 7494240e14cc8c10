"""Strided inputs and gradients, and `memory_format`."""

from functools import partial
from itertools import permutations

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import (
    assert_identical,
    class_targets,
    each_dtype,
    each_traversal,
    restrided,
    value_and_gradient,
    verify_loss,
    verify_softmax,
)

ORDERS = list(permutations(range(3)))
GAPS = {"offset": {"offset": 3}, "sliced": {"padding": 3, "offset": 1}, "stepped": {"step": 2}}


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_any_dim_order_gives_a_contiguous_output(function, device, order):
    input, grad = torch.randn(2, 3, 5, 7, device=device)
    for dim in (0, 1, 2, (0, 2)):
        view = restrided(input, order)
        output, _ = verify_softmax(function, view, dim, grad=restrided(grad, order[::-1]))
        assert output.is_contiguous()


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_preserve_format_keeps_the_dim_order(function, device, order):
    input, grad = torch.randn(2, 3, 5, 7, device=device)
    dense = restrided(input, order)
    for dim, view in [
        (0, dense),
        (1, dense),
        ((1, 2), dense),
        (2, restrided(input, order, step=2)),
    ]:
        output, _ = verify_softmax(
            function, view, dim, grad=grad, memory_format=torch.preserve_format
        )
        assert output.stride() == dense.stride()


def test_channels_last_stays_channels_last_forward_and_backward(function, device):
    input = torch.randn(2, 21, 4, 5, device=device).to(memory_format=torch.channels_last)
    for result in verify_softmax(function, input, 1, memory_format=torch.preserve_format):
        assert result.is_contiguous(memory_format=torch.channels_last)


@each_traversal
@pytest.mark.parametrize("gaps", GAPS)
def test_gaps_between_elements_are_not_read(function, device, shape, dim, gaps):
    input, grad = (restrided(t, **GAPS[gaps]) for t in torch.randn(2, *shape, device=device))
    verify_softmax(function, input, dim, grad=grad)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.preserve_format], ids=str)
def test_expanded_and_overlapping_inputs_get_a_dense_output(function, device, memory_format):
    base = torch.randn(12, device=device)
    for input in (base.expand(5, 12), base[:, None].expand(12, 5), base.unfold(0, 5, 2)):
        for dim in (0, 1):
            output, _ = verify_softmax(function, input, dim, memory_format=memory_format)
            assert output.is_contiguous() or output.T.is_contiguous()


def test_the_strides_of_dims_of_size_one_do_not_matter(function, device):
    input = torch.randn(40, device=device).as_strided((1, 4, 1, 10, 1), (999, 10, 0, 1, 7))
    for dim in range(5):
        verify_softmax(function, input, dim, memory_format=torch.preserve_format)


@each_dtype
@pytest.mark.parametrize("length", [3, 21, 131, 5000])
def test_strided_rows_give_the_bits_of_contiguous_rows(function, dtype, length):
    input, grad = torch.randn(2, 3, 5, length, dtype=dtype) * 3
    expected = value_and_gradient(function, input, grad)
    layouts = [partial(restrided, order=order) for order in ORDERS]
    for lay_out in layouts + [partial(restrided, **gaps) for gaps in GAPS.values()]:
        assert_identical(value_and_gradient(function, lay_out(input), lay_out(grad)), expected)


@pytest.mark.large
@each_dtype
@pytest.mark.parametrize("shape", [(3, 300, 517), (2, 1031, 3), (2, 5, 4099)], ids=str)
def test_transposes_larger_than_a_tile_are_right(device, dtype, shape):
    input = restrided(torch.randn(shape, dtype=dtype, device=device), (0, 2, 1))
    for dim in (1, 2):
        verify_softmax(ext.softmax, input, dim, grad=torch.randn_like(input))


@each_dtype
@pytest.mark.parametrize(
    "shape",
    [(2, 5, 3, 17), (2, 5, 17, 4), (1, 3, 31, 31), (2, 21, 49, 34), (1, 300, 16, 33)],
    ids=str,
)
def test_maps_may_lie_across_each_other(dtype, shape):
    logits, other = torch.randn(2, *shape, dtype=dtype)
    across = partial(restrided, order=(0, 1, 3, 2))
    for function in (ext.softmax, ext.log_softmax):
        verify_softmax(function, across(logits), 1, grad=across(other))
    verify_loss(across(logits), other.softmax(1), label_smoothing=0.1)
    verify_loss(logits, across(other.softmax(1)), torch.rand(shape[1]).to(dtype), reduction="none")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("gaps", [{}, {"padding": 3}], ids=["dense", "sliced"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 3, 2), (3, 0, 2, 1), (2, 1, 3, 0)], ids=str)
def test_a_loss_takes_logits_and_targets_in_any_orders(device, order, gaps, reduction):
    for shape in [(2, 3, 5, 7), (1, 3, 19, 17)]:
        input = restrided(torch.randn(shape, device=device), order, **gaps)
        target = class_targets(input).index_fill(1, torch.tensor(2, device=device), -100)
        for target_order in ORDERS[::2]:
            loss, _ = verify_loss(input, restrided(target, target_order), reduction=reduction)
            assert loss.is_contiguous()


@pytest.mark.parametrize("run", [1, 2, 3, 4, 7, 8, 16, 31, 32, 33, 7000])
def test_the_permute_route_moves_runs_of_any_length(run):
    shape = (37, 41, 3, run) if run < 100 else (2, 3, 2, run)
    for dtype in (torch.float16, torch.float64):
        verify_softmax(ext.softmax, torch.randn(shape, dtype=dtype), (0, 2))
