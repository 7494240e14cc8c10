"""The fixed cases of each suite."""

from dataclasses import replace
from itertools import product

import torch

from benchmarks.problems import Problem

MASKINGS = ("padding mask", "full mask", "boolean mask", "causal")


def rows() -> list[Problem]:
    """Rows of 64 to 4 million elements, in tensors of 100 KB to 200 MB."""
    shapes = [
        (400, 64), (8192, 64), (131072, 100), (2048, 128), (12, 197, 197), (128, 256),
        (8, 12, 512, 512), (64, 1000), (4096, 1024), (16, 2049), (512, 4096), (64, 32000),
        (1, 50257), (1000, 50257), (8, 128256), (2, 1000003), (1, 4194304),
    ]  # fmt: skip
    return [Problem(shape, group="rows") for shape in shapes]


def columns() -> list[Problem]:
    """Other dims with a wide inner size, in the cache and far beyond it."""
    near = [(1, 600, 850), (1, 1500, 1100), (1, 2048, 768), (3, 91, 12000), (12, 384, 384)]
    far = [(1, 8192, 6144), (1, 7001, 6007), (1, 80000, 640), (2, 171, 147456)]
    groups = {"in cache": near, "beyond the cache": far}
    return [Problem(shape, 1, group) for group in groups for shape in groups[group]]


def mixed() -> list[Problem]:
    """An even mix of rows, narrow rows and other dims."""
    rows = [
        (64, 1000), (12, 197, 197), (2048, 128), (8, 12, 512, 512), (512, 4096), (1, 50257),
        (8, 128256), (1, 4194304),
    ]  # fmt: skip
    narrow = [
        (262144, 2), (65536, 3), (4096, 8), (50000, 10), (16384, 16), (20000, 21), (1024, 49),
        (8192, 64),
    ]  # fmt: skip
    other_dims = [
        ((4, 21, 128, 128), 1), ((1024, 1024), 0), ((64, 4096, 4), 1), ((256, 1000, 1, 1), 1),
        ((8, 2, 256, 256), 1), ((32, 197, 64), 1), ((100000, 10), 0), ((2, 150, 100, 100), 1),
    ]  # fmt: skip
    problems = []
    for group in (
        [Problem(shape, group="rows") for shape in rows],
        [Problem(shape, group="narrow rows") for shape in narrow],
        [Problem(shape, dim, group="other dims") for shape, dim in other_dims],
    ):
        problems += [*group, replace(group[1], values="wide")]
        problems.append(replace(group[5], values="mostly -inf"))
    return problems


def gpu_regimes() -> list[Problem]:
    """The regimes of the GPU kernels. Apart from the few long rows, none fits in an L2 cache."""
    elements = 2**27
    lengths = {
        "narrow rows": (3, 8, 21, 64, 197, 256),
        "rows": (1000, 1024, 4096, 8191, 16384, 32768),
        "long rows": (50257, 65536, 128256, 262144),
    }
    problems = [
        Problem((elements // length, length), group=group)
        for group in lengths
        for length in lengths[group]
    ]
    problems.append(Problem((elements // 32000, 32000), group="rows", layout="sliced"))
    few = [(1, 128256), (8, 128256), (4, 2**22), (1, 2**26)]
    other_dims = [
        ((32, 21, 512, 384), 1), ((8192, 16384), 0), ((8192, 4096, 4), 1), ((1024, 197, 640), 1),
        ((16, 150, 237, 237), 1),
    ]  # fmt: skip
    problems += [Problem(shape, group="few long rows") for shape in few]
    return problems + [Problem(shape, dim, group="other dims") for shape, dim in other_dims]


def layouts() -> list[Problem]:
    """Transposed, channels-last and sliced inputs, preserve_format, and tuples of dims."""
    permuted = [
        Problem((1024, 1024), -1, layout="transposed"),
        Problem((1000, 700), 0, layout="transposed"),
        Problem((24, 197, 197), -1, layout="transposed"),
        Problem((24, 197, 197), 1, layout="transposed"),
        Problem((4, 21, 128, 128), 1, layout="channels last"),
        Problem((8, 3, 224, 224), 1, layout="channels last"),
        Problem((8, 256, 28, 28), 1, layout="channels last"),
    ]
    gapped = product([(2048, 500), (50000, 12)], ["sliced", "strided", "expanded"])
    tuples = [(2, 3), (1, 2), (1, 2, 3), (1, 3), (0, 2)]
    return [
        *(replace(p, group="contiguous output") for p in permuted),
        *(replace(p, group="preserve_format", preserve_format=True) for p in permuted),
        *(Problem(shape, group="not dense", layout=layout) for shape, layout in gapped),
        *(Problem((16, 17, 64, 48), dims, group="tuple of dims") for dims in tuples),
    ]


def tiny() -> list[Problem]:
    """The cost of a call, through each interface. On a GPU this is the host's time."""
    calls = [
        Problem((1, 8)),
        Problem((1, 8), op="log_softmax"),
        Problem((8, 4), 0),
        Problem((4, 8), 1, op="cross_entropy"),
    ]
    return [
        replace(call, group=interface, interface=interface, requires_grad=requires_grad)
        for interface in ("function", "module", "torch.ops")
        for call in calls
        for requires_grad in (False, True)
    ]


def attention() -> list[Problem]:
    """A scale and each kind of mask, with 128 to 2048 keys."""
    shapes = [(8, 12, 128, 128), (4, 12, 197, 197), (2, 12, 512, 512), (1, 4, 2048, 2048)]
    return [Problem(shape, group=m, masking=m) for m in MASKINGS for shape in shapes]


def scales() -> list[Problem]:
    """Attention in bfloat16 with a scale for each head."""
    return [replace(p, dtype=torch.bfloat16, head_scales=True) for p in attention()]


def loss() -> list[Problem]:
    """Cross-entropy, forward plus backward, for vocabularies and segmentation maps."""
    vocabularies = [(1024, 1000), (512, 32000), (256, 50257), (128, 128256), (32, 256000)]
    maps = [(4, 21, 128, 128), (2, 150, 128, 128), (8, 2, 256, 256)]
    problems = [Problem(shape, group="vocabulary") for shape in vocabularies]
    problems += [
        Problem(shape, group="vocabulary, bfloat16", dtype=torch.bfloat16, widen=widen)
        for shape, widen in product(vocabularies, (False, True))
    ]
    problems += [Problem(shape, group="segmentation") for shape in maps]
    return [
        replace(p, dim=1, op="cross_entropy", backward=True, with_forward=True) for p in problems
    ]


def on_gpu(problems: list[Problem]) -> list[Problem]:
    """The same cases with a batch that makes them larger than a GPU's L2 cache."""
    return [
        replace(p, shape=(p.shape[0] * max(1, 2**28 // p.input_bytes), *p.shape[1:]))
        for p in problems
    ]
