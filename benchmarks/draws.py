"""Fresh random cases for each suite, at sizes that nobody tuned to."""

import math
from dataclasses import replace
from random import Random

import torch

from benchmarks.problems import Problem
from benchmarks.tables import MASKINGS

# Elements of float32 tensors from 100 KB to 200 MB, and of the tensors up to 1 GB of the sweep.
FEWEST, MOST, SWEEP_MOST = 25_000, 50_000_000, 2**28


def rows(random: Random, elements: int | None = None) -> Problem:
    elements = elements or _size(random, FEWEST, MOST)
    length = _size(random, 64, max(64, min(elements, 5_000_000)))
    return Problem((max(1, round(elements / length)), length), group="rows")


def narrow_rows(random: Random, elements: int) -> Problem:
    length = _size(random, 2, 64)
    return Problem((max(1, elements // length), length), group="narrow rows")


def other_dims(random: Random, elements: int) -> Problem:
    length = _size(random, 2, max(2, min(elements // 2, 50_000)))
    inner = _size(random, 2, max(2, elements // length))
    return Problem((max(1, elements // (length * inner)), length, inner), 1, group="other dims")


def columns(random: Random) -> Problem:
    elements = _size(random, 4 * FEWEST, MOST)
    length = _size(random, 16, min(elements // 64, 50_000))
    inner = _size(random, 64, elements // length)
    return Problem((max(1, elements // (length * inner)), length, inner), 1, group="columns")


def mixed(random: Random, elements: int | None = None) -> Problem:
    regime = random.choice([rows, narrow_rows, other_dims])
    values = random.choices(["normal", "wide", "mostly -inf"], [8, 1, 1])[0]
    return replace(regime(random, elements or _size(random, FEWEST, MOST)), values=values)


def layouts(random: Random, elements: int | None = None) -> Problem:
    elements = elements or _size(random, FEWEST, MOST)
    channels = _size(random, 2, 256)
    side = _size(random, 2, max(2, math.isqrt(elements // channels)))
    shape = (max(1, elements // (channels * side * side)), channels, side, side)
    if random.random() < 0.25:
        return Problem(shape, tuple(sorted(random.sample(range(4), 2))), group="tuple of dims")
    layout = random.choice(["transposed", "channels last"])
    dim = 1 if layout == "channels last" else random.choice([2, 3])
    preserve = random.random() < 0.5
    group = "preserve_format" if preserve else "contiguous output"
    return Problem(shape, dim, group, layout=layout, preserve_format=preserve)


def attention(random: Random, elements: int | None = None) -> Problem:
    keys = _size(random, 128, 2048)
    if elements:
        keys = min(keys, math.isqrt(elements))
    matrices = max(1, (elements or _size(random, 500_000, MOST)) // keys**2)
    heads = min(matrices, random.choice([4, 8, 12, 16]))
    masking = random.choice(MASKINGS)
    return Problem((matrices // heads, heads, keys, keys), group=masking, masking=masking)


def loss(random: Random, elements: int | None = None) -> Problem:
    elements = elements or _size(random, 500_000, MOST)
    if random.random() < 0.25:
        classes = _size(random, 2, 200)
        batch = random.choice([1, 2, 4, 8])
        side = max(1, math.isqrt(elements // (batch * classes)))
        problem = Problem((batch, classes, side, side), group="segmentation")
    else:
        classes = min(elements, _size(random, 1000, 256_000))
        problem = Problem((elements // classes, classes), group="vocabulary")
        if random.random() < 0.5:
            problem = replace(problem, dtype=torch.bfloat16, widen=random.random() < 0.5)
    return replace(problem, dim=1, op="cross_entropy", backward=True, with_forward=True)


def sweep(random: Random) -> Problem:
    """Any feature, interface, direction, dtype, layout, size and thread count."""
    dtype = random.choices(
        [torch.float32, torch.bfloat16, torch.float16, torch.float64], [3, 2, 1, 1]
    )[0]
    # The smaller of two draws, since one case of a gigabyte takes as long as fifty small ones.
    elements = min(_size(random, 8, SWEEP_MOST), _size(random, 10_000, 16 * SWEEP_MOST))
    feature = random.choices([mixed, layouts, attention, loss, _softmax_output], [8, 3, 4, 4, 1])[0]
    problem = feature(random, elements)

    # A compiled case spends many seconds in the compiler, so there are few.
    interfaces = {"function": 12, "module": 6, "torch.ops": 6, "compiled": 1}
    if problem.op != "softmax_output" and not problem.preserve_format:
        interfaces |= {"override": 6, "backend": 1}
    interface = random.choices(list(interfaces), list(interfaces.values()))[0]
    problem = replace(
        problem,
        group=f"{feature.__name__.strip('_')}, {interface}",
        dtype=dtype,
        widen=dtype.itemsize == 2 and problem.op != "softmax_output" and random.random() < 0.3,
        interface=interface,
        backward=random.random() < 0.5,
        with_forward=False,
        threads=random.choice([1, 2]),
    )
    if problem.op == "softmax" and random.random() < 0.3:
        problem = replace(problem, op="log_softmax")
    if problem.op == "cross_entropy":
        targets = ["classes", "half ignored", "weighted", "smoothed", "probabilities"]
        problem = replace(problem, target=random.choice(targets))
    if problem.masking or problem.target == "probabilities":
        problem = replace(problem, learned=random.random() < 0.15)
    if problem.layout == "contiguous" and random.random() < 0.3:
        layout = random.choice(["transposed", "sliced", "strided", "expanded"])
        problem = replace(problem, layout=layout)
    return problem.shrunk_to(4 * SWEEP_MOST)


def _softmax_output(random: Random, elements: int | None = None) -> Problem:
    return replace(rows(random, elements), dim=1, op="softmax_output")


def _size(random: Random, low: int, high: int) -> int:
    """A size that is uniform on a logarithmic scale."""
    return round(math.exp(random.uniform(math.log(low), math.log(high))))
