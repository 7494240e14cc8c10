"""Turns results into a table, JSON and a chart."""

import json
import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import COPY, FASTEST, OURS, Result
from torch_softmax_ext import _C

WORST_CASES = 10
# Beyond this many cases, the chart has a line for each group and not for each case.
CHART_CASES = 48


def describe_machine(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        hardware = f"{model[1] if model else platform.machine()} ({_C.cpu_capability()})"
    return {"hardware": hardware, "torch": torch.__version__, "threads": torch.get_num_threads()}


def summarize(results: Sequence[Result]) -> dict[str, dict[str, dict[str, float]]]:
    """The geometric mean and the worst of each speed-up, for each group and for "all"."""
    summary: dict[str, dict[str, dict[str, float]]] = {}
    for group in dict.fromkeys([*(result.group for result in results), "all"]):
        members = [result for result in results if group in (result.group, "all")]
        summary[group] = {}
        for peer in _compared(members):
            ratios = [result.speedups[peer] for result in members if peer in result.speedups]
            summary[group][peer] = {
                "geometric mean": statistics.geometric_mean(ratios),
                "worst": min(ratios),
                "cases": len(ratios),
            }
    return summary


def format_table(results: Sequence[Result]) -> str:
    """Markdown tables of every case, the summary and the worst cases, then the skipped peers."""
    peers = _compared(results)
    summary = [
        [group, *(_format_summary(by_peer.get(peer)) for peer in peers)]
        for group, by_peer in summarize(results).items()
    ]
    parts = [
        _case_table(results),
        markdown_table(["geometric mean (worst)", *(f"vs {peer}" for peer in peers)], summary),
    ]
    compared = [result for result in results if FASTEST in result.speedups]
    if len(compared) > 2 * WORST_CASES:
        compared.sort(key=lambda result: result.speedups[FASTEST])
        parts.append(_case_table(compared[:WORST_CASES], "worst cases"))
    skipped: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for peer_and_reason in result.skipped.items():
            skipped.setdefault(peer_and_reason, []).append(result.name)
    for (peer, reason), names in skipped.items():
        parts.append(f"{peer} is left out of {len(names)}, the first being {names[0]}. {reason}")
    return "\n\n".join(parts)


def write_json(path: Path, results: Sequence[Result], context: Mapping[str, Any]) -> None:
    content = {**context, "summary": summarize(results), "cases": [asdict(r) for r in results]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")


def draw_chart(path: Path, results: Sequence[Result], title: str) -> None:
    """Draws a dot for each case and peer, at our speed-up over that peer."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullLocator

    results = sorted(results, key=lambda r: (r.group, -r.speedups.get(FASTEST, 0)))
    labels = [r.name if len(results) <= CHART_CASES else r.group for r in results]
    lines = list(dict.fromkeys(labels))
    figure = Figure(figsize=(9, 1.6 + 0.24 * len(lines)), layout="constrained")
    axes = figure.subplots()
    peers = [peer for peer in _compared(results) if peer not in (FASTEST, COPY)]
    for peer, marker in zip(peers, "osD^vP", strict=False):
        ratios = [result.speedups.get(peer, float("nan")) for result in results]
        axes.scatter(ratios, [lines.index(label) for label in labels], marker=marker, label=peer)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("speed-up of torch_softmax_ext over each peer")
    axes.set_yticks(range(len(lines)), lines, fontsize="small")
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.grid(alpha=0.3)
    axes.set_axisbelow(True)
    figure.suptitle(title, fontsize="medium")
    figure.legend(loc="outside lower center", ncols=max(1, len(peers)), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def _compared(results: Iterable[Result]) -> list[str]:
    """What ours was compared with: the peers, the fastest if there are several, and the copy."""
    names = dict.fromkeys(name for result in results for name in result.speedups)
    peers = [name for name in names if name not in (FASTEST, COPY)]
    return peers + [FASTEST] * (len(peers) > 1) + [COPY] * (COPY in names)


def _case_table(results: Sequence[Result], title: str = "case") -> str:
    peers = _compared(results)
    measured = list(dict.fromkeys(name for result in results for name in result.peak_memory))
    header = [title, "µs", "GB/s", *(f"vs {peer}" for peer in peers)]
    header += [f"memory, {name}" for name in measured]
    rows = [
        [
            result.name,
            f"{result.seconds[OURS] * 1e6:.{2 if result.seconds[OURS] < 1e-4 else 0}f}",
            f"{result.gigabytes_per_second:.1f}",
            *(_format_ratio(result.speedups.get(peer)) for peer in peers),
            *(_format_ratio(result.peak_memory.get(name)) for name in measured),
        ]
        for result in results
    ]
    return markdown_table(header, rows)


def _format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _format_summary(entry: Mapping[str, float] | None) -> str:
    return "" if entry is None else f"{entry['geometric mean']:.2f}x ({entry['worst']:.2f}x)"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for first, *rest in [header, rule, *rows]:
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
