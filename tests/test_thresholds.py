"""Sizes around each constant of csrc/cpu/tuning.h, which also shape the loops inside one plan.

A constant may bound a row's length, a column's, the inner size or a count of rows, so each is tried
as all four. test_cpu_plans.py finds where the plan changes, and the GPU's tests are under gpu/.
"""

from itertools import product

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import (
    CONSTANTS,
    TUNING,
    class_targets,
    restrided,
    verify_loss,
    verify_softmax,
)
from torch_softmax_ext import _C

# The baseline's vectors are 16 bytes on NEON, and 32 where at::vec emulates them.
VECTOR_BYTES = {"AVX512": [64], "AVX2": [32], "DEFAULT": [16, 32]}[_C.cpu_capability()]
# From this size on, a threshold is tried on a single row, and from the second with no options.
LONG, VERY_LONG = 5000, 2**18


def test_every_tuning_constant_is_understood():
    assert len(CONSTANTS) == TUNING.count("constexpr")


def element_counts(name, dtype):
    """The sizes, in elements, at which a constant can change the path."""
    value, element_bytes = CONSTANTS[name], max(4, dtype.itemsize)
    if name.endswith("Bytes"):
        return {value // element_bytes}
    if value > 16:
        return {value}
    # A small constant counts lines, vectors, or unrolled steps of four vectors.
    lanes = [vector // element_bytes for vector in VECTOR_BYTES]
    return {max(2, value)} | {value * count * step for count in lanes for step in (1, 4)}


def verify_every_op(input):
    mask = torch.rand(input.shape[1:]) < 0.8
    verify_softmax(ext.softmax, input, 1)
    verify_softmax(ext.log_softmax, input, 1, scale=0.3, mask=mask)
    verify_loss(input, class_targets(input), reduction="none", label_smoothing=0.1)


@pytest.mark.parametrize(
    "dtype",  # bfloat16 is computed in float32, and so has the same thresholds
    [torch.float32, torch.float64, pytest.param(torch.bfloat16, marks=pytest.mark.slow)],
    ids=str,
)
@pytest.mark.parametrize("name", CONSTANTS)
def test_sizes_around_a_threshold_are_accurate(name, dtype):
    for threshold in element_counts(name, dtype):
        for size in (threshold - 1, threshold, threshold + 1):
            if size >= LONG:
                row = torch.randn(1, size, dtype=dtype) * 3
                verify_softmax(ext.softmax, row)
                if size < VERY_LONG:  # only a mask or smoothing takes a long row through tiles
                    verify_every_op(row)
                continue
            for shape in [(3, size), (1, size, 17), (1, size, 2), (2, 3, size), (size, 2)]:
                verify_every_op(torch.randn(shape, dtype=dtype) * 3)
            verify_every_op(restrided(torch.randn(5, size, dtype=dtype), (1, 0)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_small_matrices_are_accurate_for_every_number_of_columns(dtype):
    for columns, length in product(range(2, 17), [2, 7, CONSTANTS["kMaxMatrixLength"]]):
        verify_every_op(torch.randn(79, length, columns, dtype=dtype) * 3)


@pytest.mark.parametrize("keys", [23, 24, 25, 63, 64, 65, 200])
def test_the_causal_edge_may_fall_anywhere_in_a_vector(function, keys):
    for dtype in (torch.float32, torch.float64):
        verify_softmax(function, torch.randn(2, keys + 2, keys, dtype=dtype), is_causal=True)


def test_chunks_of_a_large_result_are_accurate_with_a_mask(function):
    input = torch.randn(3, CONSTANTS["kStreamedBytes"] // 24 + 5)
    mask = torch.rand(input.shape) < 0.8
    mask[1], mask[2, 20_000:] = False, False
    verify_softmax(function, input, scale=0.3, mask=mask)


def test_the_causal_edge_may_fall_in_any_chunk_of_a_long_row(function):
    keys = CONSTANTS["kChunkBytes"] // 8 + 70
    input = torch.randn(keys, keys, dtype=torch.float64, requires_grad=True)
    grad, rows = torch.randn_like(input), slice(None, None, 41)
    output = function(input, is_causal=True)
    (gradient,) = torch.autograd.grad(output, input, grad)
    mask = torch.ones(keys, keys, dtype=torch.bool).tril()[rows]
    expected = verify_softmax(function, input[rows], grad=grad[rows], mask=mask)
    torch.testing.assert_close((output[rows], gradient[rows]), expected)


@pytest.mark.parametrize("threads", [2, 3])
def test_each_way_of_sharing_long_rows_among_threads_is_accurate(set_threads, threads):
    set_threads(threads)
    many = CONSTANTS["kTilesPerThread"] * threads
    for rows in (1, threads, many - 1, many + 1):
        verify_every_op(torch.randn(rows, CONSTANTS["kThreadGrain"] + 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_every_size_that_is_held_in_registers_is_accurate(function, dtype):
    for length in range(1, CONSTANTS["kMaxRegisterBytes"] // 4 + 2):
        for shape in [(37, length), (2, 20, length)] + [(2, length, 19)] * (length < 20):
            verify_softmax(function, torch.randn(shape, dtype=dtype) * 3, 1)


@pytest.mark.parametrize(
    "shape", [(3, 2, 1031), (40, 3, 9), (70, 5, 3), (1031, 7), (2, 300, 37)], ids=str
)
def test_lines_that_share_a_vector_twice_count_once_in_a_mean(shape):
    input = torch.randn(shape, dtype=torch.float64)
    target = class_targets(input)
    target.view(-1)[::5] = -100
    verify_loss(input, target, torch.rand(shape[1], dtype=torch.float64))
