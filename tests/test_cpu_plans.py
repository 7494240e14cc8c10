"""Which path a CPU call takes, and its accuracy on both sides of each change of path.

The changes are found by asking for the plan, so they follow the tuning and the instruction set.
"""

import math
from functools import cache, partial
from itertools import pairwise

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import class_targets, restrided, verify_loss, verify_softmax
from torch_softmax_ext import _C

each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str
)
with_wide_vectors = pytest.mark.skipif(
    _C.cpu_capability() == "DEFAULT", reason="the baseline has fewer paths"
)

# Each gives the options of a call on dim 1 of an input.
CALLS = {
    "softmax": (ext.softmax, lambda x: {}),
    "log_softmax": (ext.log_softmax, lambda x: {}),
    "float mask": (ext.softmax, lambda x: {"scale": 0.3, "mask": torch.randn_like(x[:1])}),
    "boolean mask": (ext.softmax, lambda x: {"mask": torch.rand(x.shape[1:]) < 0.8}),
    "row scale": (ext.log_softmax, lambda x: {"scale": torch.rand(x[:, :1].shape) + 0.5}),
    "loss": (ext.cross_entropy, lambda x: {"target": class_targets(x)}),
    "smoothed": (ext.cross_entropy, lambda x: {"target": class_targets(x), "label_smoothing": 0.1}),
}

# Shapes in which None stands for a size that grows, up to so many elements in all.
SMALL, LARGE = 250_000, 5_000_000
SHAPES = {
    "row length": (3, None),
    "transposed row length": (5, None),
    "column length": (2, None, 40),
    "length of few columns": (2, None, 3),
    "inner": (2, 40, None),
    "inner of short columns": (9, 5, None),
    "matrices": (None, 5, 3),
}
LARGE_SHAPES = {"rows": (None, 1000), "long row": (1, None), "aligned columns": (1, None, 512)}


def plans_of(call, input):
    """Those of the forward and the backward pass."""
    function, options = CALLS[call]
    input = input.detach().requires_grad_()
    dim = {} if function is ext.cross_entropy else {"dim": 1}
    output = function(input, **dim, **options(input.detach()))
    forward = _C.last_cpu_plan()
    torch.autograd.grad(output, input, output.detach())
    return forward, _C.last_cpu_plan()


def sizes_around_changes(plans_at, largest):
    plans_at = cache(plans_at)

    def between(low, high):
        if plans_at(low) == plans_at(high):
            return set()
        middle = (low + high) // 2
        return {low, high} if middle == low else between(low, middle) | between(middle, high)

    ladder = [2**power for power in range(largest.bit_length())] + [largest]
    return sorted(set().union(*(between(*pair) for pair in pairwise(ladder))))


def verify_both_sides(call, shape, elements, dtype, *, transposed=False):
    def input_of(make, size):
        input = make([each or size for each in shape], dtype=dtype)
        return restrided(input, (1, 0)) if transposed else input

    largest = elements // math.prod(filter(None, shape))
    sizes = sizes_around_changes(lambda size: plans_of(call, input_of(torch.zeros, size)), largest)
    assert sizes
    function, options = CALLS[call]
    for input in map(partial(input_of, torch.randn), sizes):
        if function is ext.cross_entropy:
            verify_loss(input, reduction="none", **options(input))
        else:
            verify_softmax(function, input, 1, **options(input))


@each_dtype
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("growing", SHAPES)
def test_both_sides_of_each_change_of_plan_are_accurate(growing, call, dtype):
    verify_both_sides(call, SHAPES[growing], SMALL, dtype, transposed="transposed" in growing)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("growing", LARGE_SHAPES)
def test_so_are_those_that_only_large_tensors_reach(set_threads, growing, dtype):
    set_threads(2)
    verify_both_sides("softmax", LARGE_SHAPES[growing], LARGE, dtype)


@with_wide_vectors
@pytest.mark.parametrize(
    ("call", "shape", "forward", "backward"),
    [
        ("softmax", (500, 3), {"schedule": "in registers", "rows": False}, {"rows": False}),
        ("softmax", (500, 40), {"schedule": "in registers"}, {"schedule": "in registers"}),
        ("softmax", (50, 197), {"kept": "in ring", "is_short": True}, {"schedule": "pipelined"}),
        ("softmax", (4, 9000), {"kept": "in result", "segments": True}, {"chunks": False}),
        ("softmax", (1, 99_000), {"chunks": True}, {"chunks": True, "may_pack": False}),
        ("softmax", (3000, 1000), {"streams": True}, {"streams": True}),
        ("softmax", (1, 300, 700), {"kept": "in scratch"}, {"prefetches": False, "chunks": True}),
        ("softmax", (1, 5000, 512), {"kept": "nowhere", "streams": True}, {"prefetches": True}),
        ("softmax", (900, 5, 3), {"blocks": True}, {"blocks": True}),
        ("float mask", (50, 197), {"schedule": "pipelined"}, {"schedule": "pipelined"}),
        ("boolean mask", (50, 197), {"schedule": "in tiles"}, {"schedule": "in tiles"}),
        ("loss", (50, 1000), {"schedule": "pipelined"}, {"schedule": "pipelined"}),
        ("smoothed", (50, 1000), {"schedule": "in tiles"}, {"schedule": "in tiles"}),
    ],
    ids=str,
)
def test_common_calls_take_their_fast_paths(set_threads, call, shape, forward, backward):
    set_threads(1)
    plans = plans_of(call, torch.zeros(shape))
    for plan, expected in zip(plans, (forward, backward), strict=True):
        assert {key: plan[key] for key in expected} == expected


@with_wide_vectors
@pytest.mark.parametrize("shape", [(50, 197), (2, 150, 700)], ids=str)
def test_16_bit_rows_and_columns_are_read_where_they_lie(shape):
    for plan in plans_of("softmax", torch.zeros(shape, dtype=torch.bfloat16)):
        assert not plan["may_pack"]


def test_a_row_with_a_scale_of_one_does_not_depend_on_its_batch(function):
    scale = torch.tensor([[1.0], [2.0]])
    for length in (5, 20, 40, 64, 128, 300):
        input = torch.randn(2, length) * 5
        assert torch.equal(function(input, scale=scale)[:1], function(input[:1], scale=scale[:1]))
