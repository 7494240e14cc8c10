"""Builds torch_softmax_ext._C against the torch that it will run with."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

import setuptools
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SUPPORTED_TORCH = "torch>=2.11"

# No product is fused unasked: x * scale - peak must round twice.
FLAGS = ["-std=c++20", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-plt", "-Wno-psabi"]

# gcc interleaves independent exponentials, and keeps large closures in registers, only when asked.
GCC_TUNING = [
    "-O3",
    "-fschedule-insns",
    "-fsched-pressure",
    "--param=sra-max-scalarization-size-Ospeed=4096",
]
# Clang's `flatten` inlines just one level of calls.
CLANG_TUNING = ["-O3", "-mllvm", "-inline-threshold=2000"]

KERNELS = sorted(Path("csrc").glob("cpu/*/*.cpp"))
OTHER_SOURCES = sorted({*Path("csrc").rglob("*.cpp")} - {*KERNELS})

# The kernels are compiled once for each of these. The baseline is linked first, so that the linker
# keeps its copy of any inline function that the builds share.
CAPABILITIES: dict[str, list[str]] = {"DEFAULT": []}
if platform.machine() == "x86_64":
    CAPABILITIES["AVX2"] = ["-mavx2", "-mfma", "-mf16c"]
    CAPABILITIES["AVX512"] = CAPABILITIES["AVX2"] + [
        f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")
    ]

# How the folders of pip's build isolation are named. Other installers leave no way to tell which
# environment they install into.
PIP_ISOLATION = "pip-build-env-"


def users_python() -> str:
    """pip's venv-isolation builds in a new environment, which records the Python that made it."""
    if Path(sys.prefix).name.startswith(PIP_ISOLATION):
        settings = Path(sys.prefix, "pyvenv.cfg").read_text()
        return re.findall(r"^command = (.+?) -m venv ", settings, re.MULTILINE)[0]
    return sys.executable


def find_torch() -> tuple[str, Path] | None:
    """The version and folder of the installed torch, also from inside pip's build isolation."""
    # pip's default isolation works through environment variables, which -E ignores.
    command = [users_python(), "-E", "-c", "import sys; print(*sys.path, sep='\\n')"]
    outside = subprocess.check_output(command, text=True).splitlines()
    for torch in distributions(name="torch", path=sys.path + outside):
        return torch.version.partition("+")[0], Path(str(torch.locate_file("torch")))
    return None


TORCH = find_torch()

# The package pins the torch that it was built with. So to fetch one while the user's is merely out
# of sight would replace theirs.
MAY_FETCH_TORCH = TORCH is None and PIP_ISOLATION in setuptools.__file__


class Ninja:
    """Compiles into a folder only what a changed source, header or flag affects."""

    def __init__(self, folder: Path, compiler: list[str]) -> None:
        self.folder = folder
        self.lines = [
            f"builddir = {folder}",
            "rule compile",
            f"  command = {self.quote(compiler)} $flags -MD -MF $out.d -c $in -o $out",
            "  description = $out",
            "  depfile = $out.d",
            "  deps = gcc",
        ]

    @staticmethod
    def quote(words: list[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    def add(self, name: str, source: Path, flags: list[str], needs: str = "") -> str:
        output = str(self.folder / name)
        self.lines += [
            f"build {output}: compile {source} | {needs}",
            f"  flags = {self.quote(flags)}",
        ]
        return output

    def run(self) -> None:
        # The environment that ninja was installed into may not be activated.
        folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
        ninja = shutil.which("ninja", path=os.pathsep.join(folders))
        if ninja is None:
            raise SystemExit("torch_softmax_ext is built with ninja: run `pip install ninja`.")
        self.folder.mkdir(parents=True, exist_ok=True)
        script = self.folder / "build.ninja"
        script.write_text("\n".join([*self.lines, ""]))
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        if subprocess.run([ninja, "-f", script, "-j", jobs]).returncode:
            raise SystemExit("torch_softmax_ext did not compile: see the errors above.")


class BuildExtension(build_ext):
    """Compiles with ninja, and with each instruction set's own flags."""

    def build_extension(self, ext: Extension) -> None:
        assert TORCH
        release, torch = TORCH
        compiler = getattr(self.compiler, "compiler_so_cxx", self.compiler.compiler_so)
        is_gcc = b"clang" not in subprocess.check_output([*compiler, "--version"])
        # Not `build_temp`, which an editable install throws away.
        folder = Path("build", f"{sysconfig.get_config_var('SOABI')}-torch-{release}")
        # No OpenMP library is linked, so the calls resolve to the one that torch has loaded.
        # gcc takes its own intrinsics for uninitialised, in thousands of warnings.
        gcc_flags = ["-fopenmp", "-Wno-uninitialized", "-Wno-maybe-uninitialized"] if is_gcc else []
        includes = ["-iquote", str(folder), "-iquote", "csrc", "-isystem", str(torch / "include")]
        includes += ["-isystem", sysconfig.get_path("include")]
        ninja = Ninja(folder, [*compiler, *FLAGS, *gcc_flags, *includes])

        # gcc takes the .gch for the header, since its folder is searched first.
        header, flags, precompiled = Path("csrc/precompiled.h"), ["-O2"], ""
        if is_gcc:
            precompiled = ninja.add(f"{header.name}.gch", header, [*flags, "-x", "c++-header"])
            flags += ["-include", header.name]
        objects = [ninja.add(f"{source}.o", source, flags, precompiled) for source in OTHER_SOURCES]

        for name, instructions in CAPABILITIES.items():
            macros = [f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}"]
            # The x86-64 baseline has no real vectors to tune, and would take twice as long.
            is_emulated = len(CAPABILITIES) > 1 and not instructions
            tuning = ["-O2"] if is_emulated else GCC_TUNING if is_gcc else CLANG_TUNING
            flags = [*tuning, *macros, *instructions]
            objects += [ninja.add(f"{name}/{source}.o", source, flags) for source in KERNELS]
        ninja.run()

        # A library that is newer than these objects may still be that of another torch.
        library = self.get_ext_fullpath(ext.name)
        Path(library).unlink(missing_ok=True)
        self.compiler.link_shared_object(
            objects,
            library,
            libraries=["c10", "torch_cpu", "torch_python"],
            library_dirs=[str(torch / "lib")],
            target_lang="c++",
        )

    def run(self) -> None:
        if TORCH is None:
            raise SystemExit(
                "torch_softmax_ext is compiled against your torch, but this build sees none. "
                "Installers such as uv build in a separate environment, which hides it. Install "
                f"{SUPPORTED_TORCH}, setuptools and ninja, and then pass --no-build-isolation."
            )
        super().run()
        # Read before the library is loaded, since loading it into another torch may crash.
        library = Path(self.get_ext_fullpath(self.extensions[0].name))
        library.with_suffix(".torch-version").write_text(TORCH[0])


setup(
    ext_modules=[Extension("torch_softmax_ext._C", sources=[])],
    cmdclass={"build_ext": BuildExtension},
    setup_requires=[SUPPORTED_TORCH] if MAY_FETCH_TORCH else [],
    install_requires=[f"torch=={TORCH[0]}" if TORCH else SUPPORTED_TORCH],
)
