"""The benchmark runs, and refuses to time a wrong result. No test here looks at a time."""

import json
from dataclasses import replace
from random import Random

import pytest
import torch

from benchmarks import draws, report
from benchmarks.__main__ import SUITES, main
from benchmarks.candidates import make_case
from benchmarks.harness import OURS, Case, Result, WrongResultError, measure
from torch_softmax_ext import _timing
from torch_softmax_ext._timing import Candidate

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _short_batches(monkeypatch, set_threads):  # `main` sets the thread count
    monkeypatch.setattr(_timing, "BATCH_SECONDS", 1e-6)


def run(tmp_path, *arguments):
    file = tmp_path / "results.json"
    assert main([*arguments, "--max-mb=0.02", "--seconds=0", f"--json={file}"]) == 0
    return json.loads(file.read_text())


@pytest.mark.parametrize("suite", [name for name in SUITES if name != "sweep"])
def test_each_suite_compares_every_case_with_torch(suite, tmp_path):
    results = run(tmp_path, suite, "--peers", "torch")
    assert results["summary"]["all"]["torch"]["cases"] == len(results["cases"]) > 3


def test_drawn_cases_of_the_sweep_run():
    random = Random(0)
    for _ in range(100):
        problem = draws.sweep(random).shrunk_to(20_000)
        if problem.interface in ("compiled", "backend"):  # seconds each
            problem = replace(problem, interface="function")
        result = measure(make_case(problem, ["torch"], CPU), 0)
        # Stock torch overflows in some float16 losses.
        assert "torch" in result.speedups or problem.dtype == torch.float16, result


def test_other_peers_join_and_a_chart_is_drawn(tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("matplotlib")
    chart = tmp_path / "chart.svg"
    results = run(
        tmp_path, "mixed", "--random=3", "--seed=1", "--peers=onnxruntime", f"--chart={chart}"
    )
    assert results["summary"]["all"]["onnxruntime"]["cases"] == 3
    assert "onnxruntime" in chart.read_text()


def constant_case(**values):
    candidates = {
        name: lambda value=value: Candidate(lambda: torch.full((4,), value))
        for name, value in values.items()
    }
    return Case("constant", candidates, reference=lambda: torch.ones(4))


def test_a_wrong_peer_is_left_out():
    result = measure(constant_case(ours=1.0, right=1.0, wrong=1.01, nan=torch.nan), 0)
    assert set(result.seconds) == {OURS, "right"}
    assert set(result.skipped) == {"wrong", "nan"}


def test_a_wrong_result_of_ours_is_never_timed():
    with pytest.raises(WrongResultError):
        measure(constant_case(ours=1.01, right=1.0), 0)


def test_the_summary_is_the_geometric_mean_and_the_worst():
    results = [Result("case", "group", {}, {"torch": ratio}, 0, {}, {}) for ratio in (2, 8)]
    expected = {"geometric mean": pytest.approx(4), "worst": 2, "cases": 2}
    assert report.summarize(results)["all"] == {"torch": expected}
