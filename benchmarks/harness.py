"""Checks and times the candidates of one case. It knows nothing of softmax."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks.memory import peak_extra_bytes
from torch_softmax_ext._timing import Candidate, median_ratio, time_interleaved

OURS = "ours"
COPY = "copy"
FASTEST = "fastest"

# A check reads about this many elements of a result, so that it costs less than the timing.
SAMPLE_SIZE = 100_000


@dataclass
class Case:
    """One comparison.

    `candidates` maps OURS and each peer's name to a function that prepares its call. A call returns
    a tensor or a sequence of them, to be compared with what `reference` returns. The check is there
    to catch a candidate that computes something else; accuracy is the tests' job.
    """

    name: str
    candidates: dict[str, Callable[[], Candidate]]
    reference: Callable[[], object]
    group: str = "all"
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    tolerance: float = 1e-3  # on the error's norm, relative to the reference's norm
    input_bytes: int = 0  # the size of the plain copy, and the unit of peak memory; 0 for neither
    moved_bytes: int = 0  # the least that any candidate must read and write


@dataclass
class Result:
    """Medians for one case. A speed-up above 1 means that ours is the faster."""

    name: str
    group: str
    seconds: dict[str, float]
    speedups: dict[str, float]  # over each peer and FASTEST; for COPY, our share of its bandwidth
    gigabytes_per_second: float
    peak_memory: dict[str, float]  # as a multiple of the input's size
    skipped: dict[str, str]  # peers that are missing, refuse the case or get it wrong


class WrongResultError(Exception):
    """A candidate disagrees with the reference."""


def measure(case: Case, seconds: float = 0.2, *, copy: bool = True, memory: bool = False) -> Result:
    """Checks every candidate, then times those that pass. If ours does not pass, it raises."""
    candidates, skipped = _checked_candidates(case)
    peers = [name for name in candidates if name != OURS]
    peak_memory = {}
    if memory:
        for name, candidate in candidates.items():
            with candidate.context():
                peak_memory[name] = peak_extra_bytes(candidate.call, case.device) / case.input_bytes
    if copy and case.input_bytes:
        candidates[COPY] = _plain_copy(case)

    times = time_interleaved(candidates, seconds, case.device)
    medians = {name: statistics.median(rounds) for name, rounds in times.items()}
    speedups = {name: median_ratio(times[name], times[OURS]) for name in peers}
    if peers:
        speedups[FASTEST] = min(speedups.values())
    if COPY in times:
        copies = case.moved_bytes / (2 * case.input_bytes)
        speedups[COPY] = copies * median_ratio(times[COPY], times[OURS])
    bandwidth = case.moved_bytes / medians[OURS] / 1e9
    return Result(case.name, case.group, medians, speedups, bandwidth, peak_memory, skipped)


def _checked_candidates(case: Case) -> tuple[dict[str, Candidate], dict[str, str]]:
    expected = _samples(case.reference())
    candidates, skipped = {}, {}
    for name, prepare in case.candidates.items():
        try:
            candidate = prepare()
            with candidate.context():
                actual = _samples(candidate.call())
            for pair in zip(actual, expected, strict=True):
                _check(*pair, case.tolerance)
            candidates[name] = candidate
        except Exception as error:
            if name == OURS:
                raise
            skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    return candidates, skipped


def _samples(results: object) -> list[Tensor]:
    samples = []
    for result in results if isinstance(results, Sequence) else [results]:
        flat = torch.as_tensor(result).detach().to_dense().flatten()
        # An odd step does not keep landing on one column of a power-of-two row.
        samples.append(flat[:: flat.numel() // SAMPLE_SIZE | 1].to("cpu", copy=True))
    return samples


def _check(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    # What is too small for the result's dtype, or for a normal float32, may be lost.
    info = torch.finfo(actual.dtype)
    floor = max(4 * info.tiny * info.eps, torch.finfo(torch.float32).tiny)
    actual, expected = actual.double(), expected.double()
    error = torch.where(actual == expected, 0, actual - expected).abs().sub(floor).clamp(min=0)
    size = expected.nan_to_num(neginf=0).norm()
    if not error.norm() <= tolerance * size:
        raise WrongResultError(f"relative error {error.norm() / size:.2g}")


def _plain_copy(case: Case) -> Candidate:
    """A copy into memory that is already mapped: the machine's bandwidth at this size."""
    source = torch.ones(max(1, case.input_bytes // 4), device=case.device)
    destination = source.clone()
    return Candidate(lambda: destination.copy_(source))
