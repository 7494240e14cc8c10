"""Fixtures and options that every test can use."""

import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when it is first imported, which torch.compile may do at any time.
    os.environ["TRITON_INTERPRET"] = "1"

import torch_softmax_ext as ext
from torch_softmax_ext import _C

BACKENDS = ["cpu", "cuda" if torch.cuda.is_available() else "interpreter"]


def pytest_addoption(parser):
    parser.addoption(
        "--backend", choices=BACKENDS, help="run every case of a value test, on this back end alone"
    )
    parser.addoption(
        "--thin", action="store_true", help="try each parameter's values, not every combination"
    )
    parser.addoption(
        "--generated-cases", type=int, default=400, help="how many generated cases to check"
    )
    parser.addoption(
        "--generated-seed", type=int, default=0, help="the number of the first generated case"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too much data for Triton's interpreter")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("backend")
        backends = [chosen] if chosen else BACKENDS
        if metafunc.definition.get_closest_marker("large"):
            backends = [backend for backend in backends if backend != "interpreter"]
        metafunc.parametrize("backend", backends)


def pytest_collection_modifyitems(config, items):
    """Thins out the interpreter's cases, which are slow, or with `--thin` those of any back end.

    A test keeps enough cases to see every value of every parameter, though not every combination.
    """
    thin_all, thin_interpreter = config.getoption("thin"), not config.getoption("backend")
    cases = defaultdict(dict)
    for item in items:
        if item.path.parent != Path(__file__).parent or not hasattr(item, "callspec"):
            continue
        parameters = item.callspec.params
        if thin_all or (thin_interpreter and parameters.get("backend") == "interpreter"):
            cases[item.function][item] = {(name, id(value)) for name, value in parameters.items()}
    spare = []
    for remaining in cases.values():
        while any(remaining.values()):
            seen = remaining.pop(max(remaining, key=lambda item: len(remaining[item])))
            for values in remaining.values():
                values -= seen
        spare += remaining
    config.hook.pytest_deselected(items=spare)
    dropped = set(spare)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def device(backend):
    """The device for a value test, which then runs once on each back end.

    "cpu" is the C++ kernels and "cuda" the Triton kernels. With no GPU, "interpreter" sends CPU
    tensors through the GPU launchers and Triton's interpreter.
    """
    if backend != "cpu":
        pytest.importorskip("triton")
    previous = _C.set_interpret(backend == "interpreter")
    yield torch.device("cuda" if backend == "cuda" else "cpu")
    _C.set_interpret(previous)


@pytest.fixture(params=["softmax", "log_softmax"])
def function(request):
    """`ext.softmax`, then `ext.log_softmax`."""
    return getattr(ext, request.param)


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
