"""Builds, tests and times the GPU kernels in under nine minutes, with no network.

Each step is a process with a deadline of its own, so one that fails or hangs loses nothing else.
The folder gets summary.json (each step's outcome and results), chart.png and log.txt.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
TOTAL_SECONDS = 520  # nine minutes, less the time to start and to draw
TEST_PROCESSES = 12  # compiling kernels is most of the tests' time; each process holds a context


class Step(NamedTuple):
    name: str
    arguments: Sequence[str]  # of Python
    share: float  # of the time; what a step does not use goes to those after it


BUILD = Step("build", ["setup.py", "build_ext", "--inplace"], 0)


def steps_that_test(rehearse: bool) -> list[Step]:
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    if rehearse:
        return [Step("tests", [*pytest, "tests/gpu", "-k", "named_shape or test_cuda"], 4)]
    pytest += ["--backend", "cuda", "--continue-on-collection-errors"]
    workers = ["-n", str(min(TEST_PROCESSES, os.cpu_count() or 1))] if find_spec("xdist") else []
    # Every test that takes a device has "cuda" in its name. The rest have run on the CPU.
    chosen = "cuda or test_traversals"
    return [
        Step("tests", [*pytest, *workers, "tests/gpu", *value_tests(), "-k", chosen], 6),
        Step("huge", [*pytest, "tests/test_robustness.py", "-m", "slow", "-k", "2_to_the_31"], 1.5),
    ]


def value_tests() -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/test_*.py"))


def steps_that_time(rehearse: bool, scratch: Path) -> list[Step]:
    """Inductor compiles for seconds a case, so only the first has every peer."""
    eager = ["--peers", "torch", "liger", "quack"]
    suites = {
        "forward": (["mixed", "--dtype", "bfloat16"], 2.5),
        "host": (["tiny", "--match", "function"], 0.7),
        "backward": (["mixed", "--dtype", "bfloat16", "--backward", *eager], 1.3),
        "float32": (["mixed", *eager], 1),
        "loss": (["loss", *eager], 1.3),
        "attention": (["attention", "--dtype", "bfloat16", "--peers", "torch"], 1),
    }
    options = ["--device", "cuda", "--seconds", "0.05"]
    if rehearse:
        options = ["--max-mb", "0.0005", "--seconds", "0", "--peers", "torch"]
    return [
        Step(
            name, ["-m", "benchmarks", *suite, *options, "--json", f"{scratch}/{name}.json"], share
        )
        for name, (suite, share) in suites.items()
    ]


def run(step: Step, seconds: float, environment: dict[str, str], log: Path) -> dict[str, Any]:
    """Runs the step with its output appended to the log, and says how it went."""
    command = shlex.join(["python", *step.arguments])
    started = time.monotonic()
    with log.open("a") as output:
        print(f"\n$ {command}", file=output, flush=True)
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            stop(process)
    took = round(time.monotonic() - started, 1)
    print(f"{step.name:10} {outcome:12} {took:6.1f} s", flush=True)
    return {"command": command, "outcome": outcome, "seconds": took}


def stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupts a running step, so that pytest reports what it has, and then kills it."""
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, signal_number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(4)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the results")
    add("--skip-build", action="store_true", help="the extension is built already")
    add("--sweep", action="store_true", help="time launch configurations, in place of the check")
    add("--only", nargs="+", metavar="STEP", help="run these steps alone, with all of the time")
    add("--rehearse", action="store_true", help="on the CPU, interpreted and at tiny sizes")
    add("--seconds", type=float, default=TOTAL_SECONDS, help="the time for all steps together")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    deadline = time.monotonic() + arguments.seconds
    out, rehearse = arguments.out.resolve(), arguments.rehearse
    out.mkdir(parents=True, exist_ok=True)
    # Few threads each, as the tests' processes all compute their references on the CPU.
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "2"}
    if rehearse:
        environment |= {"SOFTMAX_EXT_INTERPRET": "1", "TRITON_INTERPRET": "1"}
    log = out / "log.txt"
    log.write_text("")

    summary: dict[str, Any] = {"rehearsal": rehearse, "steps": {}, "results": {}}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        steps = steps_that_test(rehearse) + steps_that_time(rehearse, scratch)
        if arguments.sweep:
            sweep = ["-m", "benchmarks.gpu_sweep", "--json", str(scratch / "sweep.json")]
            steps = [Step("sweep", sweep + ["--rehearse"] * rehearse, 15)]
        if arguments.only:
            if unknown := set(arguments.only) - {step.name for step in steps}:
                sys.exit(f"--only: no step is named {', '.join(sorted(unknown))}")
            steps = [step for step in steps if step.name in arguments.only]
        if not arguments.skip_build:
            steps.insert(0, BUILD)

        for index, step in enumerate(steps):
            left = deadline - time.monotonic()
            # Nothing works without the build, so it may take all of the time.
            part = 1 if step is BUILD else step.share / sum(s.share for s in steps[index:])
            summary["steps"][step.name] = run(step, left * part, environment, log)
            if (results := scratch / f"{step.name}.json").exists():
                summary["results"][step.name] = json.loads(results.read_text())
            (out / "summary.json").write_text(json.dumps(summary, indent=1))
    draw(summary["results"], out / "chart.png")
    print(f"Results are in {out}")
    return int(any(step["outcome"] != "passed" for step in summary["steps"].values()))


def draw(results: dict[str, Any], path: Path) -> None:
    """One chart of every benchmark's cases, including those of a step that was cut short."""
    suites = {name: found for name, found in results.items() if found.get("cases")}
    if not suites:
        return
    from benchmarks import harness, report  # these need the build

    cases = [
        harness.Result(**case | {"group": f"{name}: {case['group']}"})
        for name, found in suites.items()
        for case in found["cases"]
    ]
    report.draw_chart(path, cases, next(iter(suites.values()))["hardware"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
