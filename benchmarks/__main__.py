"""Times torch_softmax_ext beside its peers.

"vs" columns are speed-ups: the median, over interleaved rounds, of a peer's time divided by ours.
"vs copy" is our share of a plain copy's bandwidth. Every result is checked before it is timed.
"""

import argparse
import ctypes
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch

from benchmarks import draws, report, tables
from benchmarks.candidates import PEERS, make_case
from benchmarks.harness import measure
from benchmarks.problems import Problem

SWEEP_CASES = 300


class Suite(NamedTuple):
    table: Callable[[], list[Problem]] | None
    draw: Callable[[Random], Problem] | None
    cpu_peers: Sequence[str] = ("torch",)
    cuda_peers: Sequence[str] = ("torch",)


GPU_PEERS = ("torch", "inductor", "liger", "quack")
SUITES = {
    "rows": Suite(tables.rows, draws.rows),
    "columns": Suite(tables.columns, draws.columns),
    "mixed": Suite(
        tables.mixed, draws.mixed, ("torch", "onnxruntime", "onednn", "inductor"), GPU_PEERS
    ),
    "layouts": Suite(tables.layouts, draws.layouts),
    "tiny": Suite(tables.tiny, None),
    "attention": Suite(
        tables.attention, draws.attention, ("torch", "inductor"), ("torch", "inductor")
    ),
    "scales": Suite(tables.scales, None, ("torch", "number"), ("torch", "number")),
    "loss": Suite(tables.loss, draws.loss, ("torch", "inductor"), GPU_PEERS),
    "sweep": Suite(None, draws.sweep),
}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    suites = [f"  {name:10} {(s.table or s.draw).__doc__}" for name, s in SUITES.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["suites:", *suites]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", choices=SUITES)
    add("--device", type=torch.device, default="cpu", help="cpu (the default) or cuda")
    add("--threads", type=int, help="CPU threads; by default 1, and 1 or 2 in the sweep")
    add("--dtype", nargs="+", choices=["float32", "float64", "bfloat16", "float16"])
    add("--log", action="store_true", help="log_softmax in place of softmax")
    add("--backward", action=argparse.BooleanOptionalAction, help="time the backward pass alone")
    add("--peers", nargs="+", choices=PEERS, help="by default, all that suit the suite")
    add("--warm-heap", action="store_true", help="keep freed memory mapped (glibc only)")
    add("--memory", action="store_true", help="measure peak extra memory, as the loss suite does")
    add("--random", type=int, metavar="N", help="draw N fresh cases in place of the fixed ones")
    add("--seed", type=int, default=Random().randrange(10**6), help="by default, a new one")
    add("--match", default="", metavar="TEXT", help="only cases with this in their name or group")
    add("--max-mb", type=float, default=float("inf"), help="shrink larger inputs to this size")
    add("--seconds", type=float, default=0.2, help="least time to spend timing a case")
    add("--json", type=Path, metavar="FILE")
    add("--chart", type=Path, metavar="FILE")
    arguments = parser.parse_args(argv)
    if arguments.random and not SUITES[arguments.suite].draw:
        parser.error(f"--random does not apply to {arguments.suite}")
    if not SUITES[arguments.suite].table:
        arguments.random = arguments.random or SWEEP_CASES
    return arguments


def choose_problems(arguments: argparse.Namespace) -> list[Problem]:
    suite = SUITES[arguments.suite]
    if arguments.random and suite.draw:
        random = Random(arguments.seed)
        problems = [suite.draw(random) for _ in range(arguments.random)]
    else:
        assert suite.table
        problems = suite.table()
        if arguments.device.type == "cuda" and arguments.suite != "tiny":
            problems = (
                tables.gpu_regimes() if arguments.suite == "mixed" else tables.on_gpu(problems)
            )
    if arguments.dtype:
        dtypes = [getattr(torch, name) for name in arguments.dtype]
        problems = [
            replace(p, dtype=dtype, widen=p.widen and dtype.itemsize == 2)
            for dtype in dtypes
            for p in problems
        ]
    if arguments.log:
        problems = [replace(p, op="log_softmax") if p.op == "softmax" else p for p in problems]
    if arguments.backward is not None:
        problems = [replace(p, backward=arguments.backward, with_forward=False) for p in problems]
    if arguments.threads:
        problems = [replace(p, threads=None) for p in problems]
    by_name = {str(p): p for p in (p.shrunk_to(arguments.max_mb * 1e6) for p in problems)}
    return [p for name, p in by_name.items() if arguments.match in f"{name} {p.group}"]


def keep_heap_warm() -> None:
    """Stops glibc from unmapping freed blocks, so that no candidate's output takes page faults."""
    mallopt, m_trim_threshold, m_mmap_max = ctypes.CDLL(None).mallopt, -1, -4
    mallopt(m_trim_threshold, -1)
    mallopt(m_mmap_max, 0)


def main(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    suite, device, threads = SUITES[arguments.suite], arguments.device, arguments.threads or 1
    peers = arguments.peers or (suite.cuda_peers if device.type == "cuda" else suite.cpu_peers)
    problems = choose_problems(arguments)
    if not problems:
        sys.exit(f"--match {arguments.match!r} matches no case of {arguments.suite}")
    if arguments.warm_heap:
        keep_heap_warm()
    torch.set_num_threads(threads)
    context = report.describe_machine(device) | {"heap": "warm" if arguments.warm_heap else "cold"}
    if any(problem.threads for problem in problems):
        context["threads"] = "1 or 2"
    if arguments.random:
        context["seed"] = arguments.seed
    title = ", ".join(f"{key}: {value}" for key, value in context.items())
    print(title, end="\n\n", flush=True)

    results, failures = [], {}
    for index, problem in enumerate(problems, 1):
        print(f"[{index}/{len(problems)}] {problem}", file=sys.stderr, flush=True)
        torch.set_num_threads(problem.threads or threads)
        try:
            results.append(
                measure(
                    make_case(problem, peers, device),
                    arguments.seconds,
                    copy=arguments.suite not in ("tiny", "sweep"),
                    memory=arguments.memory or arguments.suite == "loss",
                )
            )
        except Exception as error:  # one failure does not lose the other cases
            failures[str(problem)] = f"{type(error).__name__}: {error}"
        if arguments.json:  # after every case, so that a run which is cut short keeps its results
            command = shlex.join(["python", "-m", "benchmarks", *argv])
            header = {"command": command, **context, "failures": failures}
            report.write_json(arguments.json, results, header)

    print(report.format_table(results))
    for name, message in failures.items():
        print(f"\nFAILED {name}. {message}")
    if arguments.chart and results:
        report.draw_chart(arguments.chart, results, title)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
