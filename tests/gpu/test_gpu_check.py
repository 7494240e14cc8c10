"""The command that tests and times on a GPU, as far as a CPU can rehearse it."""

import json
from unittest import mock

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Step


def test_a_step_that_fails_or_hangs_does_not_lose_the_others(tmp_path):
    steps = [
        Step("fails", ["-c", "raise SystemExit(3)"], 1),
        Step("hangs", ["-c", "import time; time.sleep(600)"], 0.001),
        Step("passes", ["-c", "print('the', 'end')"], 1),
    ]
    with (
        mock.patch.object(gpu_check, "steps_that_test", return_value=steps),
        mock.patch.object(gpu_check, "steps_that_time", return_value=[]),
    ):
        assert gpu_check.main(["--out", str(tmp_path), "--skip-build"]) == 1
    summary = json.loads((tmp_path / "summary.json").read_text())
    outcomes = [step["outcome"] for step in summary["steps"].values()]
    assert outcomes == ["failed", "out of time", "passed"]
    assert "the end" in (tmp_path / "log.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("mode", [[], ["--sweep"]], ids=["check", "sweep"])
def test_a_rehearsal_writes_results_and_a_chart(tmp_path, mode):
    pytest.importorskip("triton")
    assert gpu_check.main(["--out", str(tmp_path), "--skip-build", "--rehearse", *mode]) == 0
    results = json.loads((tmp_path / "summary.json").read_text())["results"]
    assert results
    assert all(found["cases"] and not found["failures"] for found in results.values())
    assert (tmp_path / "chart.png").stat().st_size > 0
