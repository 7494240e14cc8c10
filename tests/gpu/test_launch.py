"""The launchers' own work: what they ask Triton for, and what they say when it is missing."""

from unittest import mock

import pytest

pytest.importorskip("triton")

from triton.backends.compiler import BaseBackend
from triton.runtime.jit import JITFunction, create_function_from_signature

from tests.gpu.calls import Call
from tests.support import run_python
from torch_softmax_ext._gpu import launch
from torch_softmax_ext._gpu.plan import Tuning
from torch_softmax_ext._gpu.softmax_kernels import softmax_kernel


@pytest.mark.parametrize(("mask", "most"), [(None, 36), ("bool", 60)])
def test_a_decoding_loop_compiles_few_variants(mask, most):
    kernel = softmax_kernel
    if not isinstance(kernel, JITFunction):  # it is interpreted
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    specialize = create_function_from_signature(kernel.signature, kernel.params, BaseBackend)
    variants = set()

    def record(kernel, grid, arguments, warps, asserts):
        variants.add((repr(specialize(*arguments)[1]), warps))  # what keys Triton's own cache

    with launch.pinned(132, Tuning()), mock.patch.object(launch, "_interpret", record):
        for length in range(1, 4097):
            Call("softmax", (12, length, 1), mask=mask).launch()
    assert 13 <= len(variants) <= most, len(variants)


def test_without_triton_a_call_says_what_to_install():
    script = """
import sys, torch, torch_softmax_ext as ext
sys.modules["triton"] = None
try:
    ext.softmax(torch.ones(3))
except ImportError as error:
    print(error)
"""
    assert "pip install triton" in run_python("-c", script, SOFTMAX_EXT_INTERPRET="1")


def test_a_repeated_launch_sends_the_driver_what_triton_would():
    script = """
from tests.gpu.machine_code import Call, driver_calls
plain = Call("softmax", (4, 8, 1), mask="bool")
first, again, shifted = driver_calls([plain, plain, plain._replace(offset=1)])
print(first[1], again[1], shifted[1], first[0] == again[0], first[0] == shifted[0])
"""
    output = run_python("-c", script, TRITON_INTERPRET="0", SOFTMAX_EXT_INTERPRET="0")
    assert output.split() == ["True", "False", "True", "True", "False"]
