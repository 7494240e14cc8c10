"""Plans a call and launches its kernel: on the current stream, with no host synchronisation."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl

from .plan import VECTOR_BYTES, Plan, Tuning, Work, ceil_power, choose
from .tiles import INTERPRETED
from .traversal import SUMMARY_SIZE

Shape = tuple[int, int, int]  # outer, length, inner

Grid = tuple[int, int, int]

REMEMBERED = 1024  # plans and launches: far more shapes than one step of a model has

_launches: dict[tuple[Any, ...], Callable[..., None]] = {}
_pinned: tuple[int, Tuning] | None = None
_interpreter_lock = threading.Lock()


def launch(
    kernel: Any,
    shape: Shape,
    work: Work,
    device: torch.device,
    dtype: torch.dtype,
    arguments: tuple[Any, ...],
    asserts: bool = False,
) -> None:
    """Runs an op that computes in `dtype`: one launch, or two if its rows are split."""
    tiling, programs, warps = plan_for(shape, work, device)
    run = _interpret if INTERPRETED or device.type == "cpu" else _run_remembered
    partials = None
    if work.summarizes and tiling.splits > 1:
        size = shape[0] * shape[2] * SUMMARY_SIZE.value * tiling.splits
        partials = torch.empty(size, dtype=dtype, device=device)
        first = (*shape, partials, tiling, False, *arguments)
        run(kernel, (programs, tiling.splits, 1), first, warps, False)
    final = (*shape, partials, tiling, True, *arguments)
    run(kernel, (programs, tiling.splits if work.finishes else 1, 1), final, warps, asserts)


@functools.lru_cache(maxsize=REMEMBERED)
def plan_for(shape: Shape, work: Work, device: torch.device) -> Plan:
    if _pinned is not None:
        return choose(*shape, work, *_pinned)
    if device.type == "cpu":
        return choose(*shape, work, *_interpreter_chip(shape))
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return choose(*shape, work, processors, Tuning())


@contextmanager
def pinned(processors: int, tuning: Tuning) -> Iterator[None]:
    """Plans every launch for this chip and tuning, whatever the device: for sweeps and tests."""
    global _pinned
    previous, _pinned = _pinned, (processors, tuning)
    plan_for.cache_clear()
    try:
        yield
    finally:
        _pinned = previous
        plan_for.cache_clear()


def _run_remembered(
    kernel: Any, grid: Grid, arguments: tuple[Any, ...], warps: int, asserts: bool
) -> None:
    """Repeats a launch without Triton's search for the compiled kernel, which costs more than it.

    Of a tensor, only its device, dtype and alignment can change which kernel that search finds.
    """
    traits = [
        (a.device, a.dtype, a.data_ptr() % VECTOR_BYTES) if hasattr(a, "data_ptr") else a
        for a in arguments
    ]
    key = (kernel.fn, grid, warps, asserts, *traits)
    if repeat := _launches.get(key):
        repeat(*arguments, *(None,) * (len(kernel.params) - len(arguments)))  # every default
        return
    if len(_launches) >= REMEMBERED:
        _launches.clear()
    _launches[key] = _run(kernel, grid, arguments, warps, asserts)[grid]


def _run(kernel: Any, grid: Grid, arguments: tuple[Any, ...], warps: int, asserts: bool) -> Any:
    """Launches through Triton's dispatch, and returns the compiled kernel."""
    # Triton drops device assertions unless `debug` is on, and then adds its own unless told not to.
    return kernel.run(
        *arguments,
        grid=grid,
        warmup=False,
        num_warps=warps,
        enable_fp_fusion=False,
        debug=asserts,
        sanitize_overflow=False,
    )


def _interpret(*launch_arguments: Any) -> None:
    import numpy

    if not INTERPRETED or isinstance(tl.sum, triton.JITFunction):
        raise RuntimeError(
            "Triton was imported before its interpreter was asked for: set TRITON_INTERPRET=1"
        )
    # The interpreter keeps its state in globals, and NumPy warns of every infinity.
    with _interpreter_lock, numpy.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        _run(*launch_arguments)


def _interpreter_chip(shape: Shape) -> tuple[int, Tuning]:
    """The interpreter pays by the tile: it gets a tiny chip, and tiles that grow with the data."""
    outer, length, inner = shape
    tile = min(max(ceil_power(outer * length * inner) // 4, 512), 2**18)
    step = max(tile // 2, Tuning.step)
    return 2, Tuning(tile=tile, ragged_tile=tile, step=step, row_step=step, split_programs=1)
