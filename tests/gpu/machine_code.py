"""Compiles what the launchers would launch on a GPU, with no GPU, and describes the machine code.

    python -m tests.gpu.machine_code TARGET CALLS_AS_JSON

It needs a process of its own, in which Triton's interpreter is off.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from torch_softmax_ext._gpu import launch
from torch_softmax_ext._gpu.plan import Tuning

from .calls import Call

# Each with the multiprocessors of its best-known chip: A100, H100 and MI300X.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 108),
    "sm_90": (GPUTarget("cuda", 90, 32), 132),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304),
}


def pretend(target):
    """Makes Triton compile for the target, and returns its number of multiprocessors."""
    gpu, processors = TARGETS[target]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: gpu,
            get_current_device=lambda: target,
            get_current_stream=lambda device: 0,
        )
    )
    return processors


def driver_calls(calls):
    """What would reach the GPU's driver for each launch, and whether Triton's dispatch sent it."""
    sent = []

    def record(*arguments):
        sent.append([(a.dtype, a.shape) if hasattr(a, "dtype") else a for a in arguments])

    def load(kernel):
        kernel.function, kernel._run = kernel.hash, record

    with (
        launch.pinned(pretend("sm_90"), Tuning()),
        mock.patch.object(launch, "_interpret", launch._run_remembered),
        mock.patch.object(launch, "_run", wraps=launch._run) as dispatch,
        mock.patch.object(CompiledKernel, "_init_handles", load),
        mock.patch.object(CompiledKernel, "launch_metadata", return_value=None),
    ):
        for call in calls:
            dispatch.reset_mock()
            call.launch()
            yield sent.pop(), dispatch.called


def compile_launches(call, target):
    """The compiled kernel for each launch that the call makes."""
    processors = pretend(target)
    kernels = []
    run = triton.JITFunction.run

    def compile_only(*args, **kwargs):
        kernels.append(run(*args, **kwargs | {"warmup": True}))

    with (
        launch.pinned(processors, Tuning()),
        mock.patch.object(launch, "_interpret", launch._run),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        call.launch()
    return kernels


def describe(kernel):
    if "ptx" not in kernel.asm:
        scratch = re.search(r"\.private_segment_fixed_size:\s*(\d+)", kernel.asm["amdgcn"])
        return {"stack": int(scratch[1]), "shared": kernel.metadata.shared}
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "loads": access_bits(ptx, "ld"),
        "stores": access_bits(ptx, "st"),
        "asserts": "__assertfail" in ptx,
        # Without a rounding mode, ptxas is free to fuse a product into the next sum.
        "fusable": bool(re.search(r"\bmul\.(ftz\.)?f(32|64)\b", ptx)),
    }


def access_bits(ptx, instruction):
    """The width of each load from, or store to, global memory."""
    found = re.findall(rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return [int(count or 1) * int(bits) for count, bits in found]


if __name__ == "__main__":
    calls = [Call(op, tuple(shape), *rest) for op, shape, *rest in json.loads(sys.argv[2])]
    kernels = [list(map(describe, compile_launches(call, sys.argv[1]))) for call in calls]
    json.dump(kernels, sys.stdout)
