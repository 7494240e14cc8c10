"""The package builds and installs as a user would do it, and says so when it cannot load."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import ROOT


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
    (copy_of_package(tmp_path) / "_C.torch-version").write_text("2.0.0")
    result = run(sys.executable, "-c", "import torch_softmax_ext", cwd=tmp_path)
    assert "built for torch 2.0.0" in result.stderr
    assert "pip install" in result.stderr


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_runs_on_the_torch_that_was_there(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    pip = python, "-m", "pip"
    release = torch.__version__.partition("+")[0]
    succeed(*pip, "install", f"torch=={release}", "build", cwd=tmp_path)
    succeed(python, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (sdist,) = tmp_path.glob("*.tar.gz")

    succeed(*pip, "wheel", "--no-deps", sdist, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert "torch_softmax_ext/py.typed" in zipfile.ZipFile(wheel).namelist()

    succeed(*pip, "install", wheel, cwd=tmp_path)
    assert f"on torch {release}" in succeed(python, "-m", "torch_softmax_ext", cwd=tmp_path)
