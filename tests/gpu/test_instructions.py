"""The instructions that a bfloat16 element costs on an H100. `pytest -s` prints them.

That chip issues about 10 instructions in the time that a copy takes to move a byte, so the bytes
that an op moves give it a budget. A kernel near its budget cannot keep memory busy.
"""

import pytest

pytest.importorskip("triton")

from tests.gpu.calls import Call
from tests.gpu.machine_code import compile_elsewhere

ROWS = 2**16
MOST = 0.7  # of the budget


def both_ways(op, shape, **options):
    # The backward pass gets no float mask.
    ways = (False,) if options.get("mask") not in (None, "bool") else (False, True)
    return [Call(op, shape, backward=backward, **options) for backward in ways]


def losses(*classes):
    return [call for n in classes for call in both_ways("cross_entropy", (4096, n, 1))]


def rows(*lengths, **options):
    return [call for n in lengths for call in both_ways("softmax", (ROWS, n, 1), **options)]


QUICK = [
    *rows(3, 197),
    *rows(21, mask="bool"),
    *both_ways("softmax", (16, 150, 237 * 237)),
    *losses(1000, 50257),
]
WIDE = [
    *rows(21, 1000, 4096, 8191, 32000, 50257, 128256),
    *rows(197, mask="bool"),
    *rows(21, 197, mask="bfloat16"),
    *rows(21, 197, mask="float32"),
    *both_ways("softmax", (16, 21, 237 * 237)),
    *losses(1001, 2049, 10001, 32000, 70001, 100277, 128256, 256000),
]


def budget(call):
    tensors = (1 if call.op == "cross_entropy" else 2) + call.backward
    return 10 * 2 * tensors


@pytest.mark.parametrize(
    "calls", [QUICK, pytest.param(WIDE, marks=pytest.mark.slow)], ids=["quick", "wide"]
)
def test_an_element_takes_well_under_its_budget_with_no_spills(calls):
    over = []
    for call, kernels in zip(calls, compile_elsewhere("sm_90", calls), strict=True):
        count = sum(kernel["instructions"] for kernel in kernels)
        print(f"{call!s:60} {count:5.1f} of {budget(call)}")
        if count > MOST * budget(call) or any(kernel["stack"] for kernel in kernels):
            over.append(str(call))
    assert not over
