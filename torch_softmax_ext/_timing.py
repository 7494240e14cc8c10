"""A timer for comparing calls on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

# Long enough to hide the clock and a GPU synchronisation, short enough for many rounds.
BATCH_SECONDS = 2e-3
# The fewest rounds whose median survives two disturbances, such as first touches of fresh memory.
MIN_ROUNDS = 5


class Candidate(NamedTuple):
    """A call to time, and a context that is entered around each batch, off the clock."""

    call: Callable[[], object]
    context: Callable[[], AbstractContextManager[object]] = nullcontext


def time_interleaved(
    candidates: Mapping[str, Candidate], seconds: float, device: torch.device
) -> dict[str, list[float]]:
    """Returns each candidate's seconds a call, once for each round, after about `seconds`.

    Every round times a batch of each candidate, so that drift touches all of them alike. The order
    rotates, so that none always inherits the same neighbour's cache and heap.
    """
    repeats = {name: _batch_size(candidate, device) for name, candidate in candidates.items()}
    times: dict[str, list[float]] = {name: [] for name in candidates}
    order = list(candidates)
    deadline = time.perf_counter() + seconds
    while len(times[order[0]]) < MIN_ROUNDS or time.perf_counter() < deadline:
        for name in order:
            times[name].append(_time_batch(candidates[name], repeats[name], device))
        order.append(order.pop(0))
    return times


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Compares two candidates round by round, which cancels what disturbed a whole round."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def _batch_size(candidate: Candidate, device: torch.device) -> int:
    repeats = 1
    while (seconds := _time_batch(candidate, repeats, device)) * repeats < BATCH_SECONDS / 4:
        repeats *= 4
    return max(1, round(BATCH_SECONDS / seconds))


def _time_batch(candidate: Candidate, repeats: int, device: torch.device) -> float:
    call = candidate.call
    synchronize = torch.get_device_module(device).synchronize
    with candidate.context():
        synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize(device)
        return (time.perf_counter() - start) / repeats
