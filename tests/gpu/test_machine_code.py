"""What the launchers would launch on a real GPU, compiled here and read instead of run."""

import pytest

pytest.importorskip("triton")

from tests.gpu.calls import Call
from tests.gpu.machine_code import compile_elsewhere

QUICK = {
    "sm_90": [
        Call("softmax", (4096, 8, 1)),
        Call("softmax", (4096, 197, 1), mask="float32", causal=True),
        Call("softmax", (512, 32768, 1)),
        Call("softmax", (512, 1024, 1), gap=8),
        Call("softmax", (512, 1024, 1), output="float32"),
        Call("softmax", (512, 16384, 1), "float32", backward=True),
        Call("log_softmax", (512, 50257, 1), "float16"),
        Call("softmax", (1, 2**20, 1), "float32"),
        Call("softmax", (8, 21, 4096), backward=True),
        Call("softmax", (4096, 1024, 1), causal=True, row_scale=True),
        Call("softmax", (8, 21, 4096), backward=True, row_scale=True),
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
        ("cross_entropy", {"gap": 8}),
        ("softmax", {"causal": True}),
        ("softmax", {"row_scale": True}),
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


def has_wide_rows(call):
    """Whether the call's rows start on a vector, or are long enough to be cut at one."""
    _, length, inner = call.shape
    reads_only = call.op == "cross_entropy" and not call.backward
    is_ragged = length > 256 and not reads_only and not call.gap
    return inner == 1 and not call.offset and (length % 8 == call.gap % 8 == 0 or is_ragged)


def faults(call, target, kernels):
    """What is wrong with the kernels of one call."""
    writes = call.op != "cross_entropy" or call.backward
    # A loss ends by adding up the rows' losses.
    traversals = kernels if writes else kernels[:-1]
    for kernel in kernels:
        # A tile that passes through shared memory has been given two layouts.
        if kernel["shared"] > 16384:
            yield "moves its tile through shared memory"
        if target == "sm_90" and kernel["stack"]:
            yield f"spills {kernel['stack']} bytes"
    if target == "gfx942":
        return
    # A widening call is wide on its float32 side alone.
    loads = has_wide_rows(call) and (call.backward or not call.output)
    stores = has_wide_rows(call) and writes and not (call.backward and call.output)
    if loads and 128 not in kernels[0]["loads"]:
        yield "has no 128-bit load"
    if stores and 128 not in kernels[-1]["stores"]:
        yield "has no 128-bit store"
    if traversals[-1]["asserts"] != (not writes and not call.probabilities):
        yield "should assert on class targets, and on nothing else"
    if any(kernel["fusable"] for kernel in traversals):
        yield "lets the assembler fuse a product into a sum"
    if any(kernel["loops_wait"] for kernel in traversals):
        yield "makes its threads wait for each other inside a loop"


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
