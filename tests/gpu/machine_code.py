"""Compiles what the ops would launch on a GPU, with no GPU, and describes the machine code.

    python -m tests.gpu.machine_code TARGET CALLS_AS_JSON

It needs a process of its own, in which Triton's interpreter is off.
"""

import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from tests.support import run_python
from torch_softmax_ext import _C
from torch_softmax_ext._gpu import launch, launchers
from torch_softmax_ext._gpu.plan import Chip, Tuning

from .calls import Call

# Each with its best-known chip: A100, H100 and MI300X.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Chip(108, 32)),
    "sm_90": (GPUTarget("cuda", 90, 32), Chip(132, 32)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Chip(304, 64)),
}


@contextmanager
def pretend(target, driver):
    """Sends CPU tensors to kernels for the target. `driver` gets each kernel and its launch."""
    gpu, chip = TARGETS[target]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: gpu,
            get_current_device=lambda: target,
            get_current_stream=lambda device: 0,
        )
    )

    def load(kernel):
        kernel.function = kernel
        return driver

    _C.set_interpret(True)
    with (
        launch.pinned(chip, Tuning()),
        mock.patch.object(launch, "is_interpreted", return_value=False),
        mock.patch.object(launchers, "is_interpreted", return_value=False),
        mock.patch.object(CompiledKernel, "run", property(load)),
        mock.patch.object(CompiledKernel, "launch_metadata", return_value=None),
    ):
        yield


def compile_elsewhere(target, calls):
    """The kernels of each call, from a process in which the interpreter is off."""
    arguments = ("-m", "tests.gpu.machine_code", target, json.dumps(calls))
    return json.loads(run_python(*arguments, TRITON_INTERPRET="0", SOFTMAX_EXT_INTERPRET="0"))


def describe_launches(call, target):
    launches = []

    def record(programs, _y, _z, _stream, kernel, _metadata, _info, _enter, _exit, *arguments):
        named = dict(zip(kernel.src.fn.arg_names, arguments, strict=True))
        launches.append(describe(kernel, programs / math.prod(call.shape), named))

    with pretend(target, record):
        call.bind()()
    return launches


def describe(kernel, programs_an_element, arguments):
    if "ptx" not in kernel.asm:
        scratch = re.search(r"\.private_segment_fixed_size:\s*(\d+)", kernel.asm["amdgcn"])
        return {"stack": int(scratch[1]), "shared": kernel.metadata.shared}
    ptx, threads = kernel.asm["ptx"], 32 * kernel.metadata.num_warps
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        dump = subprocess.check_output(command, text=True)
    code = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", dump, re.MULTILINE)
    loops = data_loops(code)
    return {
        "registers": int(re.search(r"REG:(\d+)", dump)[1]),
        "stack": int(re.search(r"STACK:(\d+)", dump)[1]),
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "loads": access_bits(ptx, "ld"),
        "stores": access_bits(ptx, "st"),
        "asserts": "__assertfail" in ptx,
        # Without a rounding mode, ptxas is free to fuse a product into the next sum.
        "fusable": bool(re.search(r"\bmul\.(ftz\.)?f(32|64)\b", ptx)),
        "instructions": programs_an_element * threads * issued(code, loops, trips(arguments)),
        "loops_wait": any(re.search(r"\b(BAR|SHFL)\b", code[at]) for each in loops for at in each),
    }


def access_bits(ptx, instruction):
    """The width of each load from, or store to, global memory."""
    found = re.findall(rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return [int(count or 1) * int(bits) for count, bits in found]


def data_loops(code):
    """The instructions of each loop that reads memory."""
    jumps = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)$", line), at) for at, line in enumerate(code)]
    loops = [range(int(jump[1], 16) // 16, at + 1) for jump, at in jumps if jump]
    return [loop for loop in loops if any("LDG" in code[at] for at in loop)]


def trips(arguments):
    """How often an average program goes round its loop. The last step lies outside it."""
    if "count" in arguments:
        return math.ceil(arguments["count"] / arguments["STEP"])
    tiling = arguments["TILING"]
    if not tiling.step:
        return 0
    length, chunk = arguments["length"] // tiling.vector * tiling.vector, arguments["chunk"]
    if tiling.inner > 1:
        length = arguments["length"]
    chunks = [min(chunk, length - start) for start in range(0, length, chunk)]
    return statistics.mean((size - 1) // (tiling.step * tiling.length) for size in chunks)


def issued(code, loops, trips):
    """A thread's instructions, on both sides of every branch. Rare subroutines follow the exit."""
    end = max(at for at, line in enumerate(code) if line.endswith("EXIT")) + 1
    return sum(trips if any(at in loop for loop in loops) else 1 for at in range(end))


if __name__ == "__main__":
    calls = [Call(op, tuple(shape), *rest) for op, shape, *rest in json.loads(sys.argv[2])]
    json.dump([describe_launches(call, sys.argv[1]) for call in calls], sys.stdout)
