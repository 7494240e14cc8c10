"""Builds torch_softmax_ext._C against the torch that it will run with."""

import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

import setuptools
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SUPPORTED_TORCH = "torch>=2.11"

# No product is fused unasked: x * scale - peak must round twice.
FLAGS = ["-std=c++20", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-plt", "-Wno-psabi"]

# csrc/cpu is compiled once for each of these. The baseline is linked first, so that the linker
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


class BuildExtension(build_ext):
    """Compiles in parallel, with each instruction set's own flags."""

    def build_extension(self, ext: Extension) -> None:
        assert TORCH
        torch = TORCH[1]
        is_clang = b"clang" in subprocess.check_output([*self.compiler.compiler_cxx, "--version"])
        # No OpenMP library is linked, so the calls resolve to the one that torch has loaded.
        # gcc takes its own intrinsics for uninitialised, in thousands of warnings.
        gcc_flags = [] if is_clang else ["-fopenmp", "-Wno-maybe-uninitialized"]
        common = [*FLAGS, "-isystem", str(torch / "include"), *gcc_flags]

        # gcc interleaves independent exponentials only when asked to.
        schedule = [] if is_clang else ["-fschedule-insns", "-fsched-pressure"]

        jobs = [(source, "ops", ["-O2"]) for source in sorted(Path("csrc").glob("*.cpp"))]
        for name, flags in CAPABILITIES.items():
            kernel_flags = [
                "-O3",
                *schedule,
                f"-DCPU_CAPABILITY={name}",
                f"-DCPU_CAPABILITY_{name}",
                *flags,
            ]
            jobs += [
                (source, name, kernel_flags) for source in sorted(Path("csrc/cpu").glob("*.cpp"))
            ]

        def build(job: tuple[Path, str, list[str]]) -> str:
            source, folder, flags = job
            output = os.path.join(self.build_temp, folder)
            return self.compiler.compile([str(source)], output, extra_postargs=common + flags)[0]

        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count() or 1))) as pool:
            objects = list(pool.map(build, jobs))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            libraries=["c10", "torch_cpu", "torch_python"],
            library_dirs=[str(torch / "lib")],
            target_lang="c++",
        )

    def run(self) -> None:
        if TORCH is None:
            raise SystemExit(
                "torch_softmax_ext is compiled against your torch, but this build sees none. "
                "Installers such as uv build in a separate environment, which hides it. Install "
                f"{SUPPORTED_TORCH} and setuptools, and then pass --no-build-isolation."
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
