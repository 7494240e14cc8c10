"""The manual's training script and the benchmark run."""

import json

import torch

from tests.distributed.checks import on_a_pair
from tests.distributed.ranks import on_ranks
from tests.support import ROOT, run_python
from tests.test_docs import PYTHON_BLOCK


@on_a_pair
@on_ranks
def test_the_training_script_lowers_its_loss_alike_on_every_rank(mesh):
    script = {"__name__": "train"}
    exec(PYTHON_BLOCK.search((ROOT / "docs" / "distributed.md").read_text())[1], script)
    losses, everyone = script["train"](mesh), [None, None]
    torch.distributed.all_gather_object(everyone, losses)
    assert everyone == [losses, losses]
    assert losses[0] > losses[1] > losses[2]


def test_the_benchmark_finds_less_peak_memory_than_loss_parallel(tmp_path):
    file = tmp_path / "results.json"
    run_python("-m", "benchmarks.sharded", "--rows=4", "--seconds=0", f"--json={file}")
    cases = json.loads(file.read_text())["cases"]
    assert cases
    for case in cases:
        assert case["peak_memory"]["ours"] < 1.1 < case["peak_memory"]["loss_parallel"]
