"""Turns a plan into launches: on the current stream, with no host synchronisation."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from .partials import SUMMARY_SIZE
from .plan import Chip, Plan, Shape, Tuning, Work, ceil_power, choose
from .tiles import INTERPRETED

type Launcher = Callable[..., None]

REMEMBERED = 1024  # far more shapes than one step of a model has

_pinned: tuple[Chip, Tuning] | None = None
_interpreter_lock = threading.Lock()


@functools.lru_cache(maxsize=REMEMBERED)
def launcher_for(prepare: Callable[..., Launcher], description: tuple[Any, ...]) -> Launcher:
    return prepare(*description)


def plan_for(shape: Shape, work: Work, device: torch.device) -> Plan:
    if _pinned is not None:
        return choose(shape, work, *_pinned)
    if device.type == "cpu":
        return choose(shape, work, *_interpreter_chip(shape))
    return choose(shape, work, chip_of(device), Tuning())


def chip_of(device: torch.device) -> Chip:
    gpu = torch.cuda.get_device_properties(device)
    return Chip(gpu.multi_processor_count, gpu.warp_size)


@contextmanager
def pinned(chip: Chip, tuning: Tuning) -> Iterator[None]:
    """Plans every launch for this chip and tuning, whatever the device: for sweeps and tests."""
    global _pinned
    previous, _pinned = _pinned, (chip, tuning)
    launcher_for.cache_clear()
    try:
        yield
    finally:
        _pinned = previous
        launcher_for.cache_clear()


def bind_traversal(
    kernel: Any,
    device: torch.device,
    dtype: torch.dtype,
    shape: Shape,
    work: Work,
    plan: Plan,
    settings: tuple[Any, ...],
    asserts: bool = False,
) -> Launcher:
    """Runs a kernel of traversal.py that computes in `dtype`: in one launch, or in two.

    The launcher takes the kernel's arguments before `partials`. `settings` are those after FINAL.
    """
    tiling, groups, splits, chunk, warps = plan
    programs, sizes = groups * splits, (*shape, splits, chunk)
    if splits == 1 or not work.summarizes:
        fixed = None, *sizes, tiling, True, *settings
        return bind(kernel, device, programs, warps, fixed, asserts)

    size = programs * SUMMARY_SIZE.value * tiling.inner
    first = bind(kernel, device, programs, warps, (*sizes, tiling, False, *settings))
    if not work.finishes:  # then one program folds a row's summaries
        programs, tiling = groups, replace(tiling, chunked=False)
    final = bind(kernel, device, programs, warps, (*sizes, tiling, True, *settings), asserts)

    def launch_twice(*arguments: Any) -> None:
        partials = torch.empty(size, dtype=dtype, device=device)
        first(*arguments, partials)
        final(*arguments, partials)

    return launch_twice


def bind(
    kernel: Any,
    device: torch.device,
    programs: int,
    warps: int,
    fixed: tuple[Any, ...],
    asserts: bool = False,
) -> Launcher:
    """A launcher that takes the arguments before the `fixed` ones.

    Triton's search for the compiled kernel costs more than a launch, so only the first call makes
    it. Later calls must have tensors of the same dtypes and alignment.
    """
    # Triton drops device assertions unless `debug` is on, and then adds its own unless told not to.
    options = {"enable_fp_fusion": False, "debug": asserts, "sanitize_overflow": False}
    search = functools.partial(kernel[(programs,)], num_warps=warps, **options)
    if is_interpreted(device):
        return lambda *arguments: _interpret(search, *arguments, *fixed)
    stream_of, index = triton.runtime.driver.active.get_current_stream, device.index
    found = None

    def launch(*arguments: Any) -> None:
        nonlocal found
        if found is None:
            compiled = search(*arguments, *fixed)
            # The kernel is kept too, since it unloads its function when it is collected.
            found = compiled.run, compiled.function, compiled.packed_metadata, compiled
        else:
            run, function, metadata, _ = found
            stream = stream_of(index)
            run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments, *fixed)

    return launch


def is_interpreted(device: torch.device) -> bool:
    return bool(INTERPRETED) or device.type == "cpu"


def _interpret(launch: Launcher, *arguments: Any) -> None:
    import numpy

    if not INTERPRETED or isinstance(tl.sum, triton.JITFunction):
        raise RuntimeError(
            "Triton was imported before its interpreter was asked for: set TRITON_INTERPRET=1"
        )
    # The interpreter keeps its state in globals, and NumPy warns of every infinity.
    with _interpreter_lock, numpy.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        launch(*arguments)


def _interpreter_chip(shape: Shape) -> tuple[Chip, Tuning]:
    """The interpreter pays by the tile: it gets a tiny chip, and tiles that grow with the data."""
    threads = min(max(ceil_power(shape.outer * shape.length * shape.inner) // 16, 64), 2**15)
    tuning = Tuning(1, threads, 2**15, 2**13, 2**13, programs=1)
    return Chip(processors=2, warp=threads), tuning
