"""What the launchers would launch on a real GPU, compiled here and read instead of run."""

import json

import pytest

pytest.importorskip("triton")

from tests.gpu.calls import Call
from tests.support import run_python

QUICK = {
    "sm_90": [
        Call("softmax", (4096, 8, 1)),
        Call("softmax", (4096, 197, 1), mask="float32", causal=True),
        Call("softmax", (512, 32768, 1)),
        Call("softmax", (512, 1024, 1), output="float32"),
        Call("softmax", (512, 16384, 1), "float32", backward=True),
        Call("log_softmax", (512, 50257, 1), "float16"),
        Call("softmax", (1, 2**20, 1), "float32"),
        Call("softmax", (8, 21, 4096), backward=True),
        Call("cross_entropy", (512, 50257, 1)),
        Call("cross_entropy", (8, 21, 4096), backward=True, weight=True, smoothing=0.1),
    ],
    "sm_80": [Call("softmax", (512, 50257, 1), mask="bool", causal=True, backward=True)],
    "gfx942": [Call("log_softmax", (512, 50257, 1)), Call("cross_entropy", (8, 21, 4096))],
}

ROWS = [(512, n, 1) for n in (8, 10, 197, 1000, 4096, 8191, 16384, 32001, 32768, 50257, 262144)]
OTHERS = [(2, 2**20 + 1, 1), (1, 2**31 + 8, 1), (8, 21, 4096), (512, 64, 3), (64, 256, 49)]
OTHERS += [(8, 2048, 512), (8, 8192, 4096), (1, 2**18, 64)]
PLAIN = [
    Call(op, shape, dtype, backward)
    for op, dtype in [
        ("softmax", "bfloat16"),
        ("softmax", "float32"),
        ("log_softmax", "float16"),
        ("log_softmax", "float64"),
        ("cross_entropy", "bfloat16"),
    ]
    for shape in ROWS + OTHERS
    for backward in (False, True)
    if shape[1] < 2**31 or dtype == "bfloat16"
]
OPTIONS = [
    Call(op, (512, length, 1), backward=backward, **options)
    for op, options in [
        ("softmax", {"output": "float32"}),
        ("softmax", {"offset": 1}),
        ("softmax", {"causal": True}),
        ("softmax", {"mask": "float32"}),
        ("log_softmax", {"mask": "bool", "causal": True}),
        ("cross_entropy", {"weight": True, "smoothing": 0.1}),
        ("cross_entropy", {"probabilities": True}),
    ]
    for length in (197, 2048, 16384, 50257)
    for backward in (False, True)
    if not (backward and options.get("mask") == "float32")
]
WIDE = {"sm_90": PLAIN + OPTIONS, "sm_80": (PLAIN + OPTIONS)[::7], "gfx942": (PLAIN + OPTIONS)[::7]}


def compile_elsewhere(target, calls):
    """The kernels of each call, from a process in which the interpreter is off."""
    arguments = ("-m", "tests.gpu.machine_code", target, json.dumps(calls))
    return json.loads(run_python(*arguments, TRITON_INTERPRET="0", SOFTMAX_EXT_INTERPRET="0"))


def faults(call, target, kernels):
    """What is wrong with the kernels of one call."""
    _, length, inner = call.shape
    # These layouts allow no wide vector. A widening call is wide on its float32 side alone.
    narrow = length == 10 or inner in (3, 49) or call.offset
    loads = not narrow and (call.backward or not call.output)
    stores = not narrow and not (call.backward and call.output)
    for kernel in kernels:
        # A tile that passes through shared memory has been given two layouts.
        if kernel["shared"] > 16384:
            yield "moves its tile through shared memory"
        if target == "sm_90" and kernel["stack"]:
            yield f"spills {kernel['stack']} bytes"
    if target == "gfx942":
        return
    if loads and 128 not in kernels[0]["loads"]:
        yield "has no 128-bit load"
    writes = call.op != "cross_entropy" or call.backward
    if writes and stores and 128 not in kernels[-1]["stores"]:
        yield "has no 128-bit store"
    if kernels[-1]["asserts"] != (not writes and not call.probabilities):
        yield "should assert on class targets, and on nothing else"
    if any(kernel["fusable"] for kernel in kernels):
        yield "lets the assembler fuse a product into a sum"


@pytest.mark.parametrize(
    "matrix", [QUICK, pytest.param(WIDE, marks=pytest.mark.slow)], ids=["quick", "wide"]
)
@pytest.mark.parametrize("target", QUICK)
def test_kernels_compile_with_wide_accesses_and_no_spills(matrix, target):
    calls = matrix[target]
    compiled = compile_elsewhere(target, calls)
    found = [
        f"{call} {fault}"
        for call, kernels in zip(calls, compiled, strict=True)
        for fault in faults(call, target, kernels)
    ]
    assert not found, "\n".join(found)
