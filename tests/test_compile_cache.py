"""A graph in torch.compile's disk caches is served only to the build that traced it."""

import subprocess
import sys

from tests.support import run_python
from tests.test_install import copy_of_package

# Prints whether each cache had the graph. A thread compiles, which torch's settings do not reach.
COMPILE = """
import threading, torch, torch_softmax_ext
from torch._dynamo.utils import counters

def step():
    torch.compiler.config.cache_key_tag = "the user's own"
    torch.compile(torch.ops.softmax_ext.softmax)(torch.ones(2, requires_grad=True)).sum().backward()
    print(counters["aot_autograd"]["autograd_cache_hit"], counters["aot_autograd"]["ok"])

thread = threading.Thread(target=step)
thread.start()
thread.join()
"""
KEY = "from torch_softmax_ext._compile_cache import key; print(key)"


def output_of(script, folder):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=folder, text=True).split()


def append_a_newline(package, pattern):
    for path in package.glob(pattern):
        with path.open("ab") as file:
            file.write(b"\n")


def test_a_rebuilt_library_is_traced_again_and_the_same_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    first, second = (copy_of_package(tmp_path / name) for name in ("first", "second"))
    assert output_of(COMPILE, first.parent) == ["0", "1"]
    assert output_of(COMPILE, second.parent) == ["1", "1"]
    append_a_newline(second, "*.so")
    assert output_of(COMPILE, second.parent) == ["0", "1"]


def test_an_edit_to_a_source_changes_the_key(tmp_path):
    package = copy_of_package(tmp_path)
    before = output_of(KEY, tmp_path)
    append_a_newline(package, "_distributed/loss.py")
    assert output_of(KEY, tmp_path) != before


def test_the_import_loads_neither_the_compiler_nor_dtensor():
    script = "import sys, torch_softmax_ext; print(*sys.modules)"
    loaded = run_python("-c", script).split()
    assert "torch_softmax_ext._compile_cache" in loaded
    assert not {"torch._dynamo", "torch._inductor", "torch.distributed.tensor"} & set(loaded)
