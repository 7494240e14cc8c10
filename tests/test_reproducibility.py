"""Results repeat bit for bit, and the floating-point mode is left as it was found."""

import sys
from functools import partial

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
    verify_softmax,
)

each_length = pytest.mark.parametrize("length", [1, 2, 3, 8, 13, 21, 64, 65, 197, 1000, 9001])


@each_traversal
def test_runs_repeat(function, device, shape, dim):
    input = torch.randn(shape, device=device)
    for call in (
        partial(function, dim=dim),
        partial(ext.cross_entropy, target=class_targets(input)),
    ):
        assert_identical(value_and_gradient(call, input), value_and_gradient(call, input))


@each_dtype
@each_length
def test_a_row_does_not_depend_on_the_batch_around_it(function, dtype, length):
    input, grad = torch.randn(2, 37, length, dtype=dtype) * 5
    whole = value_and_gradient(function, input, grad)
    for rows in (0, 36, slice(5, 7), slice(3, 20), slice(1, None)):
        part = value_and_gradient(function, input[rows].clone(), grad[rows].clone())
        assert_identical(part, [result[rows] for result in whole])


@each_length
def test_a_row_does_not_depend_on_special_values_in_its_neighbours(function, length):
    input = torch.randn(20, length) * 5
    expected = function(input)[4::5]
    input[0::5], input[1::5, 0], input[2::5, -1] = -torch.inf, torch.nan, torch.inf
    input[3::5] *= 1000
    assert_identical(function(input)[4::5], expected)


@each_length
def test_masked_rows_and_losses_do_not_depend_on_the_batch(length):
    input, mask = torch.randn(2, 37, length) * 5
    target = class_targets(input)

    def results(rows):
        return (
            ext.softmax(input[rows], scale=0.3, mask=mask[rows]),
            ext.log_softmax(input[rows], mask=mask[rows] > 0),
            ext.cross_entropy(input[rows], target[rows], reduction="none", label_smoothing=0.1),
        )

    for rows in (slice(36, None), slice(3, 20)):
        assert_identical(results(rows), [result[rows] for result in results(slice(None))])


@each_dtype
@pytest.mark.parametrize("length", [5, 197, 9001])
def test_a_row_does_not_depend_on_its_address(function, dtype, length):
    input, grad = torch.randn(2, 3, length, dtype=dtype) * 5
    expected = value_and_gradient(function, input, grad)
    for offset in (1, 2, 7, 8, 31):
        moved = restrided(input, offset=offset), restrided(grad, offset=offset + 1)
        assert_identical(value_and_gradient(function, *moved), expected)


@each_dtype
@each_length
def test_a_contiguous_result_does_not_depend_on_the_strides_of_the_input(function, dtype, length):
    input = torch.randn(40, length, dtype=dtype) * 5
    for layout in ({"order": (1, 0)}, {"step": 2}, {"padding": 3}):
        assert_identical(function(restrided(input, **layout)), function(input))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 700_001), (3, 200_003), (301, 997), (50_001, 5)], ids=str)
def test_rows_do_not_depend_on_the_number_of_threads(set_threads, dtype, shape):
    input, grad = torch.randn(2, *shape, dtype=dtype) * 5
    loss = partial(ext.cross_entropy, target=class_targets(input), reduction="none")

    def results(threads):
        set_threads(threads)
        return [
            *value_and_gradient(ext.softmax, input, grad),
            *value_and_gradient(ext.log_softmax, input, grad),
            *value_and_gradient(loss, input),
        ]

    expected = results(1)
    for threads in (2, 5):
        assert all(map(torch.equal, results(threads), expected))


def test_a_long_row_has_the_same_bits_alone_and_in_a_batch(function, set_threads):
    set_threads(2)
    input = torch.randn(8, 200_003)
    assert torch.equal(function(input[5]), function(input)[5])


@pytest.mark.parametrize("shape", [(1, 300, 701), (1, 70_001, 3), (7, 21, 1001)], ids=str)
def test_columns_are_accurate_and_repeat_on_several_threads(function, set_threads, shape):
    set_threads(3)
    input, grad = torch.randn(2, *shape)
    first = verify_softmax(function, input, 1, grad=grad)
    assert all(map(torch.equal, first, value_and_gradient(partial(function, dim=1), input, grad)))


def subnormals_kept():
    """On the calling thread, and the share of the elements that torch's threads handle."""
    smallest = sys.float_info.min
    on_workers = torch.full((200_000,), 2e-38).div(16).view(torch.int32).count_nonzero()
    return smallest / 16 != 0, on_workers.item() / 200_000


@pytest.mark.parametrize("flush", [False, True])
def test_the_floating_point_mode_is_left_as_found(function, set_threads, flush):
    set_threads(2)
    input = torch.randn(300, 1000) * 30
    subnormals_kept()  # starts the worker threads, which would inherit the mode set below
    torch.set_flush_denormal(flush)
    try:
        before = subnormals_kept()
        value_and_gradient(function, input)
        value_and_gradient(partial(ext.cross_entropy, target=class_targets(input)), input)
        with pytest.raises(IndexError):
            ext.cross_entropy(input, torch.full((300,), -1))
        after = subnormals_kept()
    finally:
        torch.set_flush_denormal(False)
    assert after == before
    assert subnormals_kept() == (True, 1)
