"""Times other values of each tuning constant of the GPU kernels, so that they can be set from data.

One constant moves at a time, to half and to twice its value. Values that give the same plan as the
default are not timed again. Every result is checked first.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import report, tables
from benchmarks.candidates import make_case
from benchmarks.harness import OURS, Result, measure
from benchmarks.problems import Problem
from torch_softmax_ext._gpu import launch, launchers
from torch_softmax_ext._gpu.plan import Chip, Plan, Tuning
from torch_softmax_ext._timing import Candidate


def tunings() -> dict[str, Tuning]:
    default = Tuning()
    return {OURS: default} | {
        f"{name}={value}": replace(default, **{name: value})
        for name, usual in asdict(default).items()
        for value in (usual // 2, usual * 2)
    }


def problems(rehearse: bool) -> list[Problem]:
    """The most telling come first, as the time may run out."""
    regimes = tables.gpu_regimes()
    halves = [replace(p, dtype=torch.bfloat16) for p in regimes]
    losses = [p for p in tables.on_gpu(tables.loss()) if p.widen]
    if rehearse:
        return [p.shrunk_to(4000) for p in (halves[3], halves[-1], losses[0])]
    return halves + losses + [replace(p, backward=True) for p in halves] + regimes


def plans_of(call: Callable[[], object], context: AbstractContextManager[None]) -> tuple[Any, ...]:
    """The plans that the call would launch. Nothing is compiled or run."""
    plans = []

    def record(
        _kernel: Any, _device: Any, _dtype: Any, _shape: Any, _work: Any, plan: Plan, *_: Any
    ) -> Any:
        plans.append(plan)
        return lambda *_: None

    with (
        context,
        mock.patch.object(launchers, "bind_traversal", record),
        mock.patch.object(launchers, "bind"),
    ):
        call()
    return tuple(plans)


def sweep(problem: Problem, device: torch.device, chip: Chip, seconds: float) -> Result:
    """Each tuning stands in the harness as a peer of the default."""
    case = make_case(problem, [], device)
    call = case.candidates[OURS]().call
    distinct: dict[tuple[Any, ...], tuple[str, Any]] = {}
    for name, tuning in tunings().items():
        context = partial(launch.pinned, chip, tuning)
        distinct.setdefault(plans_of(call, context()), (name, context))
    case.candidates = {
        name: partial(Candidate, call, context) for name, context in distinct.values()
    }
    return measure(case, seconds)


def format_gains(results: Sequence[Result]) -> str:
    """For each value, its speed as a multiple of the default's, over the cases that it changes."""
    gains = defaultdict(list)
    for result in results:
        for name in result.speedups.keys() & tunings().keys():
            gains[name].append(1 / result.speedups[name])
    lines = [f"{'value':22} cases   mean   best  worst"]
    for name, each in sorted(gains.items(), key=lambda item: -statistics.geometric_mean(item[1])):
        mean = statistics.geometric_mean(each)
        lines.append(f"{name:22} {len(each):5} {mean:6.2f} {max(each):6.2f} {min(each):6.2f}")
    return "\n".join(lines)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_sweep", description=__doc__)
    parser.add_argument("--json", type=Path, required=True, metavar="FILE")
    parser.add_argument("--match", default="", metavar="TEXT", help="only cases with this in them")
    parser.add_argument("--rehearse", action="store_true", help="needs SOFTMAX_EXT_INTERPRET=1")
    arguments = parser.parse_args(argv)
    device, chip, seconds = torch.device("cpu"), Chip(2, 32), 0.0
    if not arguments.rehearse:
        device, seconds = torch.device("cuda"), 0.1
        chip = launch.chip_of(device)

    results: list[Result] = []
    failures: dict[str, str] = {}
    header = {**report.describe_machine(device), "default": asdict(Tuning()), "failures": failures}
    try:
        for problem in problems(arguments.rehearse):
            if arguments.match not in f"{problem} {problem.group}":
                continue
            print(problem, flush=True)
            try:
                results.append(sweep(problem, device, chip, seconds))
            except Exception as error:  # one failure does not lose the other cases
                failures[str(problem)] = f"{type(error).__name__}: {error}"
            report.write_json(arguments.json, results, header)
    finally:  # also when the time is up
        print(format_gains(results), *failures.items(), sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
