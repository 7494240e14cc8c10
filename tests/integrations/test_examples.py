"""The scripts in examples/ run, and show what they say."""

import logging
import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, capsys):
    runpy.run_path(str(EXAMPLES / name))
    return "".join(capsys.readouterr())


def test_compile_backend(capsys, caplog, monkeypatch):
    pytest.importorskip("transformers")
    # These undo the script's logging set-up afterwards.
    monkeypatch.setattr(logging.getLogger("torch_softmax_ext"), "handlers", [])
    caplog.set_level(logging.WARNING, "torch_softmax_ext")
    output = run("compile_backend.py", capsys)
    stock, compiled = map(float, re.findall(r"loss: +([\d.]+)\n", output))
    assert compiled == pytest.approx(stock, abs=2e-4)
    assert "(added_mask)" in output and "cross_entropy" in output


def test_eager_override(capsys):
    output = run("eager_override.py", capsys)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0]
    assert "softmax_ext::_softmax_backward ran 5 times" in output


def test_onnx_export(capsys):
    pytest.importorskip("onnxruntime")
    assert "agrees with eager" in run("onnx_export.py", capsys)


@pytest.mark.download
def test_distilgpt2(capsys):
    pytest.importorskip("transformers")
    output = run("distilgpt2.py", capsys)
    errors = re.findall(r"^(?:torch\.ops|module|torch\.compile) .*x +([\d.]+)$", output, re.M)
    assert len(errors) == 6
    assert all(0 < float(error) <= 1 for error in errors)
