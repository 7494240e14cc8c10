"""The package builds and installs as a user would do it, and says so when it cannot load."""

import shutil
import subprocess
import sys
import venv
import zipfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import ROOT

RELEASE = torch.__version__.partition("+")[0]
TORCH = f"torch=={RELEASE}"


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def succeed(*command, cwd):
    result = run(*command, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_of_package(folder, *left_out):
    source = Path(ext.__file__).parent
    ignore = shutil.ignore_patterns("__pycache__", *left_out)
    return shutil.copytree(source, folder / source.name, ignore=ignore)


def test_an_unbuilt_source_folder_says_that_it_shadows_the_package(tmp_path):
    copy_of_package(tmp_path, "*.so", "*.torch-version")
    result = run(sys.executable, "-c", "import torch_softmax_ext", cwd=tmp_path)
    assert "ImportError" in result.stderr
    assert "unbuilt source folder" in result.stderr


def test_a_build_for_another_torch_says_how_to_rebuild(tmp_path):
    for stamp in copy_of_package(tmp_path).glob("*.torch-version"):
        stamp.write_text("2.0.0")
    result = run(sys.executable, "-c", "import torch_softmax_ext", cwd=tmp_path)
    assert "built for torch 2.0.0" in result.stderr
    assert "pip install" in result.stderr


@contextmanager
def fresh_python(*requirements):
    """Gives a function that runs `python -m` in a new environment, outside the checkout."""
    with TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        module = partial(succeed, Path(folder, "bin/python"), "-m", cwd=folder)
        if requirements:
            module("pip", "install", *requirements)
        yield module


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    with fresh_python(TORCH, "build") as module:
        module("build", "--sdist", "--outdir", folder, ROOT)
    (sdist,) = folder.iterdir()
    return sdist


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with fresh_python(TORCH) as module:
        module("pip", "wheel", "--no-cache-dir", "--no-deps", "--wheel-dir", folder, sdist)
    (wheel,) = folder.iterdir()
    return wheel


@pytest.fixture
def git_url():
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("has_torch", [True, False], ids=["torch present", "torch absent"])
@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_it_installs_and_runs(source, has_torch, request):
    with fresh_python(*[TORCH] * has_torch) as module:
        module("pip", "install", "--no-cache-dir", request.getfixturevalue(source))
        report = module("torch_softmax_ext")
    keeps_release = has_torch or source == "wheel"
    assert f"on torch {RELEASE if keeps_release else ''}" in report


@pytest.mark.slow
def test_the_wheel_ships_its_types(wheel):
    shipped = set(zipfile.ZipFile(wheel).namelist())
    assert {"torch_softmax_ext/py.typed", "torch_softmax_ext/_C.pyi"} <= shipped


@pytest.mark.slow
def test_it_builds_with_clang(sdist, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    monkeypatch.setenv("CXX", "clang++")
    with fresh_python(TORCH) as module:
        module("pip", "install", "--no-cache-dir", sdist)
        assert f"on torch {RELEASE}" in module("torch_softmax_ext")
