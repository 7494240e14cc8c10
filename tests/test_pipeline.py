"""Pipelined CPU rows, whose segments go in an order that varies with the call."""

import math
from functools import partial
from itertools import product

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import (
    CONSTANTS,
    assert_identical,
    class_targets,
    each_dtype,
    restrided,
    value_and_gradient,
    verify_loss,
    verify_softmax,
)

# In float32 elements.
SEGMENTS = [CONSTANTS["kKeptSegmentBytes"] // 4, CONSTANTS["kSegmentBytes"] // 4]
SHARED = 2 * CONSTANTS["kSharedBytes"] // 4
BIASED = CONSTANTS["kChunkBytes"] // 4
KEPT = CONSTANTS["kMaxKeptBytes"] // 4

each_compute_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str
)


def verify_plain_ops(input):
    verify_softmax(ext.softmax, input)
    verify_softmax(ext.log_softmax, input)
    verify_loss(input, class_targets(input), reduction="none")


def row_by_row(call, *tensors):
    rows = [call(*row) for row in zip(*(tensor.split(1) for tensor in tensors), strict=True)]
    return [torch.cat(parts) for parts in zip(*rows, strict=True)]


def losses_and_gradient(input, target):
    loss = partial(ext.cross_entropy, target=target, reduction="none")
    return value_and_gradient(loss, input, torch.ones(len(input)).to(input))


@each_compute_dtype
def test_it_fills_and_empties_for_any_number_of_rows(dtype):
    for rows, length in product(range(1, 4 * CONSTANTS["kShortRowLag"] + 3), [65, 137, 593]):
        verify_plain_ops(torch.randn(rows, length, dtype=dtype) * 3)


@each_compute_dtype
@pytest.mark.parametrize("segment", SEGMENTS)
def test_a_row_may_end_anywhere_near_the_end_of_a_segment(segment, dtype):
    for count, excess in product([1, 2, 3], [-1, 0, 1, 4, 5, 8, 9, 16, 17]):
        verify_plain_ops(torch.randn(3, count * segment + excess, dtype=dtype) * 3)


@pytest.mark.parametrize("segments", [3, 15, 16, 17, 35])
@pytest.mark.parametrize("segment", SEGMENTS)
def test_segments_may_be_empty_or_tie_or_lie_far_apart(segment, segments):
    input = torch.randn(6, segments * segment - 5)
    input[0, : 2 * segment] = -math.inf
    input[1, segment:] = -math.inf
    input[2, ::segment] = 40
    input[3] = torch.linspace(-300, 0, input.shape[1])
    input[4, -1] = 25
    input[5] = torch.finfo().min
    verify_softmax(ext.softmax, input)
    verify_softmax(ext.log_softmax, input)
    verify_loss(input, input.argmax(1), reduction="none")


@each_dtype
@pytest.mark.parametrize("spoiler", [math.nan, math.inf, -math.inf])
def test_a_row_with_no_distribution_spoils_no_other(function, dtype, spoiler):
    input = torch.randn(3, 5 * max(SEGMENTS) + 3).to(dtype)
    expected = function(input)
    input[1, slice(None) if spoiler < 0 else 2 * max(SEGMENTS)] = spoiler
    expected[1] = math.nan
    assert_identical(function(input), expected)


@each_dtype
@pytest.mark.parametrize("length", [3 * min(SEGMENTS) + 7, SHARED + 77, KEPT + 77])
@pytest.mark.parametrize("threads", [1, 2])
def test_long_rows_have_the_same_bits_in_every_form(set_threads, threads, length, dtype):
    set_threads(threads)
    input, grad = (torch.randn(2, 4, length) * 3).to(dtype)
    layouts = [{"step": 2}, {"padding": 3, "offset": 1}]
    for function in (ext.softmax, ext.log_softmax):
        expected = row_by_row(partial(value_and_gradient, function), input, grad)
        for layout in [{}, {"order": (1, 0)}, *layouts]:
            tensors = restrided(input, **layout), restrided(grad, **layout)
            assert_identical(value_and_gradient(function, *tensors), expected)
    # A loss takes transposed logits as columns, which are summed in another order.
    target = class_targets(input)
    expected = row_by_row(losses_and_gradient, input, target)
    for layout in [{}, *layouts]:
        assert_identical(losses_and_gradient(restrided(input, **layout), target), expected)


@each_dtype
@pytest.mark.parametrize("length", [65, 137, 593, 3 * min(SEGMENTS) + 7, BIASED, BIASED + 1])
@pytest.mark.parametrize("mask_shape", [None, (2, 1, 1), (2, 1, 7), (2, 3, 7)], ids=str)
def test_a_scale_and_a_float_mask_are_accurate(mask_shape, length, dtype):
    input = (torch.randn(2, 3, 7, length) * 9).to(dtype)
    mask = mask_shape and torch.randn(*mask_shape, length).to(dtype)
    grad = torch.randn_like(input)
    if mask is not None:
        mask[0, ..., length // 3 :], mask[1, 0, 0] = -math.inf, -math.inf
        grad[1, 0, 0, 5] = math.nan  # in a row that is empty, and so has no gradient
    expected = verify_softmax(ext.softmax, input, grad=grad, scale=-0.3, mask=mask)
    call = partial(ext.softmax, scale=-0.3, mask=None if mask is None else mask.double())
    packed = value_and_gradient(call, restrided(input, step=2), restrided(grad, step=2))
    assert_identical(packed, expected)


@pytest.mark.parametrize("length", [3 * min(SEGMENTS) + 7, KEPT + 77])
def test_long_rows_widen_as_if_they_were_cast_first(function, length):
    input = torch.randn(3, length).bfloat16()
    assert_identical(function(input, dtype=torch.float32), function(input.float()))


@each_dtype
@pytest.mark.parametrize("length", [131, 1029, 20_011, 300_001])
@pytest.mark.parametrize("threads", [1, 2])
def test_streamed_rows_have_the_bits_of_others(set_threads, threads, dtype, length):
    set_threads(threads)
    rows = CONSTANTS["kStreamedBytes"] // (2 * length * dtype.itemsize) + 1
    input, grad = torch.randn(2, rows, length).to(dtype)
    target = class_targets(input)
    target[1::7] = -100
    calls = [partial(value_and_gradient, each) for each in (ext.softmax, ext.log_softmax)]
    for call, other in [(call, grad) for call in calls] + [(losses_and_gradient, target)]:
        parts = [call(*part) for part in zip(input.chunk(3), other.chunk(3), strict=True)]
        assert_identical(call(input, other), [torch.cat(each) for each in zip(*parts, strict=True)])


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_row_has_a_gradient_if_any_of_its_segments_is_alive(dtype, threads, set_threads):
    set_threads(threads)
    input, mask = torch.randn(3, 100_000, dtype=dtype), torch.zeros(3, 100_000, dtype=dtype)
    mask[0], mask[1, :-50], mask[2, 50:] = -torch.inf, -torch.inf, -torch.inf
    grad = torch.randn_like(input)
    grad[0, 70_000] = torch.nan
    _, gradient = verify_softmax(ext.softmax, input, scale=0.5, mask=mask, grad=grad)
    assert not gradient[0].any()
