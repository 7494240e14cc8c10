"""`python -m torch_softmax_ext`."""

import pytest

import torch_softmax_ext as ext
from tests.support import run_python
from torch_softmax_ext import _C
from torch_softmax_ext import __main__ as self_check


def test_the_command_names_the_kernels_checks_them_and_times_them():
    output = run_python("-m", "torch_softmax_ext", SOFTMAX_EXT_INTERPRET="0")
    assert f"{_C.cpu_capability()} kernels" in output
    assert output.count("x  ok") >= len(self_check.SHAPES)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
def test_a_slightly_wrong_result_fails_the_command(name, monkeypatch, capsys):
    right = getattr(ext, name)
    monkeypatch.setattr(ext, name, lambda *args, **kwargs: right(*args, **kwargs) * 1.0001)
    monkeypatch.setattr(self_check, "SHAPES", self_check.SHAPES[:1])
    monkeypatch.setattr(self_check, "SECONDS_PER_SHAPE", 0)
    assert self_check.main() == 1
    assert f"FAILED: {name} in torch.float32" in capsys.readouterr().out


def test_the_environment_can_choose_the_interpreter():
    pytest.importorskip("triton")
    script = """
import sys, torch, torch_softmax_ext as ext
assert "triton" not in sys.modules
print(ext.softmax(torch.zeros(2)).tolist(), "triton" in sys.modules)
"""
    assert run_python("-c", script, SOFTMAX_EXT_INTERPRET="1").strip() == "[0.5, 0.5] True"
