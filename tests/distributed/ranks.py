"""Runs a test's body on every rank of a gloo group, whose processes serve many tests."""

import functools
import inspect
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from importlib import import_module
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

# Only a deadlock takes this long.
TIMEOUT_SECONDS = 300

# Ranks are forked from one server, so that these slow imports happen once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "torch.distributed.tensor", "torch._inductor.compile_fx", "torch_softmax_ext"]
)


class Group:
    def __init__(self, size):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, size, self.folder.name, theirs))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, body, arguments):
        for pipe in self.pipes:
            pipe.send((body.__module__, body.__name__, arguments))
        waiting = list(self.pipes)
        while waiting:
            ready = wait(waiting, TIMEOUT_SECONDS)
            assert ready, "the ranks are deadlocked"
            waiting.remove(ready[0])
            if failure := ready[0].recv():
                pytest.fail(f"on rank {self.pipes.index(ready[0])}:\n{failure}", pytrace=False)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


groups = {}


def on_ranks(body):
    """Runs the test on each rank. Its first argument, a mesh's shape, arrives as that mesh."""

    @functools.wraps(body)
    def test(**arguments):
        size = torch.Size(arguments["mesh"]).numel()
        group = groups.pop(size, None) or Group(size)
        try:
            group.run(body, arguments)
        except BaseException:
            group.close()  # Other ranks may be left waiting in a collective.
            raise
        groups[size] = group

    return test


def close_groups():
    while groups:
        groups.popitem()[1].close()


def _serve(rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    warnings.filterwarnings("error", module="torch_softmax_ext")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    make_mesh = functools.cache(functools.partial(dist.init_device_mesh, "cpu"))
    while True:
        module, name, arguments = pipe.recv()
        try:
            body = inspect.unwrap(getattr(import_module(module), name))
            torch.manual_seed(0)
            body(**arguments | {"mesh": make_mesh(arguments["mesh"])})
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
