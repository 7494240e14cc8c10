"""No installer replaces the user's torch.

The installers and setup.py are real. The compiler writes empty files, and the index is a folder
whose torches are empty too, so that a case takes seconds and needs no network. So is its ninja,
since the real one is on the path.
"""

import os
import shutil
import sys
import sysconfig
import venv
from importlib.metadata import distribution, distributions, version
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.version import Version

from tests.support import ROOT
from tests.test_install import copy_of_package, run, succeed

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="pip refuses this Python")

OLDER, NEWEST = "2.11.0", "2.99.0"

# It logs what it compiles, and says that each source includes the header of its name, if any.
COMPILER = """#!/bin/sh
while [ $# -gt 0 ]; do
  case "$1" in -o) : > "$2";; -MF) rule="$2";; -c) source="$2";; esac
  shift
done
if [ "$rule" ]; then
  echo "$source" >> compiled.log
  echo "object: $source $(ls "${source%.*}.h" 2> /dev/null)" > "$rule"
fi
"""


def write_wheel(folder: Path, name: str, release: str, files: dict[str, bytes]) -> None:
    info = f"{name}-{release}.dist-info"
    described = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with ZipFile(folder / f"{name}-{release}-py3-none-any.whl", "w") as wheel:
        for path, contents in (files | described).items():
            wheel.writestr(path, contents)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder, setuptools = tmp_path_factory.mktemp("index"), distribution("setuptools")
    files = {str(x): x.read_binary() for x in setuptools.files if x.suffix != ".pyc"}
    write_wheel(folder, "setuptools", setuptools.version, files)
    write_wheel(folder, "ninja", "1.0", {})
    for release in OLDER, NEWEST:
        write_wheel(folder, "torch", release, {})
    return folder


class Environment:
    def __init__(self, folder: Path, index: Path) -> None:
        self.source, prefix = folder / "source", folder / "the user's environment"
        venv.create(prefix, symlinks=True)
        self.packages = Path(sysconfig.get_path("platlib", "venv", {"platbase": prefix}))
        copy_of_package(self.source, "*.so", "*.torch-version")
        shutil.copytree(ROOT / "csrc", self.source / "csrc")
        for name in "setup.py", "pyproject.toml", "README.md":
            shutil.copy(ROOT / name, self.source)
        self.python = prefix / "bin/python"
        python = "--python", self.python
        options = "--no-index", "--no-cache-dir", "--find-links", index
        self.pip = sys.executable, "-m", "pip", *python, "install", "--no-compile", *options
        self.uv = "uv", "pip", "install", *python, *options

    def add(self, index: Path, pattern: str) -> None:
        (wheel,) = index.glob(pattern)
        shutil.unpack_archive(wheel, self.packages, "zip")

    def torches(self) -> list[str]:
        return [each.version for each in distributions(name="torch", path=[str(self.packages)])]

    def assert_built_for(self, release: str) -> None:
        (package,) = distributions(name="torch_softmax_ext", path=[str(self.packages)])
        (stamp,) = self.packages.glob("torch_softmax_ext/*.torch-version")
        assert (self.torches(), stamp.read_text()) == ([release], release)
        assert f"torch=={release}" in package.requires


@pytest.fixture
def user(tmp_path, index, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    for name in "CC", "CXX", "LDSHARED", "LDCXXSHARED":
        monkeypatch.setenv(name, str(compiler))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    return Environment(tmp_path, index)


@pytest.mark.parametrize(
    "installed", [OLDER, pytest.param(None, marks=pytest.mark.slow)], ids=["present", "absent"]
)
@pytest.mark.parametrize("flags", [[], ["--use-feature=venv-isolation"]], ids=["plain", "venv"])
def test_pip_builds_for_the_installed_torch_or_else_the_newest(user, index, flags, installed):
    if flags and Version(version("pip")) < Version("26.2"):
        pytest.skip("this pip has no venv-isolation")
    if installed:
        user.add(index, f"torch-{installed}-*")
    succeed(*user.pip, *flags, ".", cwd=user.source)
    user.assert_built_for(installed or NEWEST)


def test_a_rebuild_compiles_only_what_changed(user, index):
    user.add(index, f"torch-{OLDER}-*")
    user.add(index, "setuptools-*")
    log = user.source / "compiled.log"

    def rebuild():
        log.write_text("")
        succeed(user.python, "setup.py", "build_ext", "--inplace", cwd=user.source)
        return log.read_text().split()

    succeed(*user.pip, "--editable", ".", cwd=user.source)
    assert "csrc/ops/formulas.cpp" in log.read_text()
    assert rebuild() == []
    (user.source / "csrc/ops/formulas.h").touch()
    assert rebuild() == ["csrc/ops/formulas.cpp"]


def test_a_build_that_sees_no_torch_and_is_not_isolated_by_pip_fetches_none(user, index):
    user.add(index, "setuptools-*")
    result = run(*user.pip, "--no-build-isolation", ".", cwd=user.source)
    assert "this build sees none" in result.stderr
    assert user.torches() == []


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
def test_uv_is_refused_with_advice_that_works(user, index):
    user.add(index, f"torch-{OLDER}-*")
    result = run(*user.uv, ".", cwd=user.source)
    assert result.returncode != 0
    assert "this build sees none" in result.stderr
    assert user.torches() == [OLDER]
    user.add(index, "setuptools-*")
    succeed(*user.uv, "--no-build-isolation", ".", cwd=user.source)
    user.assert_built_for(OLDER)
