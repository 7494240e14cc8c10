"""The value tests again, on each instruction set below the one that this process uses."""

import pytest
import torch

from tests.support import run_python
from torch_softmax_ext import _C

CAPABILITIES = ["DEFAULT", "AVX2", "AVX512"]
VALUE_TESTS = [
    "accuracy",
    "attention",
    "cpu_plans",
    "cross_entropy",
    "generated",
    "layouts",
    "meaning",
    "pipeline",
    "pitfalls",
    "reproducibility",
    "thresholds",
]


def test_the_kernels_follow_the_instruction_set_that_torch_picked():
    picked = torch.backends.cpu.get_cpu_capability()
    assert _C.cpu_capability() == (picked if picked in CAPABILITIES else "DEFAULT")


@pytest.mark.parametrize("capability", CAPABILITIES[: CAPABILITIES.index(_C.cpu_capability())])
def test_values_hold_on_a_lower_instruction_set(capability):
    output = run_python(
        *("-m", "pytest", "-q", "--backend=cpu", "--thin", "-p", "no:cacheprovider"),
        f"{__file__}::{test_the_kernels_follow_the_instruction_set_that_torch_picked.__name__}",
        *(f"tests/test_{name}.py" for name in VALUE_TESTS),
        ATEN_CPU_CAPABILITY=capability.lower(),
    )
    assert " passed" in output
