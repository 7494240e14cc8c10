"""Times the vocabulary-parallel loss, forward plus backward, beside torch's loss_parallel.

Two gloo processes, with one thread each, hold half of the classes. Times are those of rank 0, and
peak memory is a multiple of its shard of the logits.
"""

import argparse
import multiprocessing
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import torch_softmax_ext as ext
from benchmarks import report
from benchmarks.harness import OURS, Case, Result, measure
from torch_softmax_ext._timing import Candidate

RANKS = 2
PEER = "loss_parallel"


class Logits(NamedTuple):
    rows: int
    classes: int
    dtype: torch.dtype

    def draw(self) -> tuple[Tensor, Tensor]:
        """The same logits and targets on every rank."""
        torch.manual_seed(0)
        input = torch.randn(self.rows, self.classes, dtype=self.dtype)
        return input, torch.randint(self.classes, (self.rows,))


# The vocabularies of Llama 2, GPT-2 (which splits unevenly) and Llama 3.
TABLE = [
    Logits(rows, classes, dtype)
    for dtype in (torch.float32, torch.bfloat16)
    for rows, classes in [(512, 32_000), (256, 50_257), (128, 128_256)]
]


def make_steps(logits: Logits, mesh: DeviceMesh) -> dict[str, Callable[[], list[Tensor]]]:
    """Each candidate's loss and local gradient. 16-bit logits give a float32 loss."""
    whole, target = logits.draw()
    input = distribute_tensor(whole, mesh, [Shard(1)], src_data_rank=None).requires_grad_()

    def with_gradient(loss: Tensor) -> list[Tensor]:
        return [cast(DTensor, x).to_local() for x in (loss, *torch.autograd.grad(loss, input))]

    def ours() -> list[Tensor]:
        return with_gradient(ext.cross_entropy(input, target, dtype=torch.float32))

    def peer() -> list[Tensor]:
        with loss_parallel():
            return with_gradient(F.cross_entropy(input.float(), target))

    return {OURS: ours, PEER: peer}


def reference(logits: Logits) -> list[Tensor]:
    whole, target = logits.draw()
    input = whole.double().requires_grad_()
    loss = F.cross_entropy(input, target)
    return [loss, torch.autograd.grad(loss, input)[0].chunk(RANKS, 1)[0]]


def join(rank: int, folder: str) -> DeviceMesh:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    return DeviceMesh("cpu", range(RANKS))


def follow(folder: str, leader: Connection) -> None:
    """Rank 1 makes each call that rank 0 announces, since only one clock can say how many."""
    mesh, steps = join(1, folder), {}
    for message in iter(leader.recv, None):
        if isinstance(message, Logits):
            steps = make_steps(message, mesh)
        else:
            steps[message]()
    dist.destroy_process_group()


def lead(logits: Logits, mesh: DeviceMesh, follower: Connection, seconds: float) -> Result:
    follower.send(logits)
    steps = make_steps(logits, mesh)

    def together(name: str) -> list[Tensor]:
        follower.send(name)
        return steps[name]()

    shard_bytes = logits.rows * logits.classes * logits.dtype.itemsize // RANKS
    case = Case(
        f"{logits.rows}x{logits.classes} {str(logits.dtype).removeprefix('torch.')}",
        {name: partial(Candidate, partial(together, name)) for name in steps},
        partial(reference, logits),
        tolerance=max(1e-3, torch.finfo(logits.dtype).eps),
        input_bytes=shard_bytes,
        moved_bytes=3 * shard_bytes,  # Two reads of the logits, and a write of their gradient.
    )
    return measure(case, seconds, copy=False, memory=True)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded", description=__doc__)
    parser.add_argument("--rows", type=int, help="use this many rows in every case")
    parser.add_argument("--seconds", type=float, default=2, help="least time to time a case for")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args(argv)
    table = [logits._replace(rows=arguments.rows or logits.rows) for logits in TABLE]

    processes = multiprocessing.get_context("spawn")
    follower, leader = processes.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = processes.Process(target=follow, args=(folder, leader), daemon=True)
        process.start()
        mesh = join(0, folder)
        results = [lead(logits, mesh, follower, arguments.seconds) for logits in table]
        follower.send(None)
        dist.destroy_process_group()
        process.join()

    print(report.format_table(results))
    if arguments.json:
        command = shlex.join([*parser.prog.split(), *argv])
        machine = report.describe_machine(torch.device("cpu"))
        report.write_json(arguments.json, results, {"command": command, **machine, "ranks": RANKS})


if __name__ == "__main__":
    main(sys.argv[1:])
