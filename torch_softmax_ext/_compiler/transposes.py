"""Rules that move a softmax ahead of the reshapes and transposes around it.

Like those in `folds`, each returns a larger fusion, or None.
"""

import itertools
import math
import operator
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from . import folds, nodes, spellings, steps
from .fusion import Fusion, Order
from .nodes import always_equal, example, only_reader

Kinds = tuple[type[steps.Step], ...]

_TRANSPOSES = (steps.Permute, steps.Contiguous)


def flatten(fusion: Fusion) -> Fusion | None:
    """Flatten, softmax, unflatten is one softmax over the dims that were flattened."""
    flat = example(fusion.input).shape
    if fusion.mask or fusion.order or len(fusion.dims) > 1 or not flat:
        return None
    outer, length = math.prod(flat[: fusion.dims[0]]), flat[fusion.dims[0]]
    for before, source in _chains_before(fusion.input, (steps.Reshape,))[1:]:
        shape = example(source).shape
        dims = _dims_that_span(shape, outer, length)
        for after in _chains_after(fusion.result, (steps.Reshape,))[1:]:
            if dims and always_equal(example(after[-1]).shape, shape):
                return fusion.absorb(*before, *after, input=source, dims=dims)
    return None


def transposes(fusion: Fusion) -> Fusion | None:
    """After `permute(p)`, a softmax over `d` is a softmax over `p[d]` before it."""
    if fusion.order or has_free_unbacked_symbols(example(fusion.input)):
        return None
    before, source = _chains_before(fusion.input, _TRANSPOSES)[-1]
    after = _chains_after(fusion.result, _TRANSPOSES)[-1]
    rank = example(source).ndim
    inward, order = _compose(before, rank), _compose(before + after, rank)
    if inward == _identity(rank):
        return None
    result = after[-1] if after else fusion.result
    dims = tuple(sorted(inward[dim] for dim in fusion.dims))
    moved = torch.empty_like(example(source)).permute(order)
    # Later code may rely on the result's strides.
    if not (_lies_as(moved, example(result).dim_order()) or _only_multiplied(result, moved)):
        return None

    larger = fusion.absorb(*before, *after, input=source, dims=dims, order=order)
    if fusion.mask:
        if not folds.fuses_masks(larger):
            return None
        larger = larger.absorb(mask_order=tuple(map(inward.index, range(rank))))
    saved = _copies_to_contiguous(fusion, before + after) - copies(larger)
    return larger if saved > 0 or (saved == 0 and order == _identity(rank)) else None


def permute(place: Node, node: Node, order: Order | None) -> Node:
    """Insert a permutation unless there is none, after giving `node` the dims that it lacks."""
    if order is None or order == _identity(len(order)):
        return node
    if missing := len(order) - example(node).ndim:
        node = nodes.insert(place, operator.getitem, node, (None,) * missing)
    return nodes.insert(place, torch.permute, node, order)


def copies(fusion: Fusion) -> int:
    """The copies that the op makes because its kernels cannot walk the input as it lies."""
    input, dims = example(fusion.input), fusion.dims
    layout = input.dim_order() if fusion.order else _identity(input.ndim)
    places = sorted(map(layout.index, dims)) if layout else [0]
    if places[-1] - places[0] >= len(dims):
        return 2  # Dims that lie apart are gathered, and scattered again.
    # Rows may lie anywhere, and on the CPU their elements may have any stride.
    if dims == layout[-1:] and (input.is_cpu or always_equal(input.stride(dims[0]), 1)):
        return 0
    return 0 if _lies_as(input, layout) else 1


def _chains_before(node: Node, kinds: Kinds) -> list[tuple[list[Node], Node]]:
    """Each run of such steps that ends in `node`, shortest first, with the node that it reads."""
    step = steps.read(node)
    if not isinstance(step, kinds) or only_reader(node) is None:
        return [([], node)]
    longer = _chains_before(step.input, kinds)
    return [([], node), *(([*chain, node], source) for chain, source in longer)]


def _chains_after(node: Node, kinds: Kinds) -> list[list[Node]]:
    """Each run of such steps that starts from `node`, shortest first."""
    reader = only_reader(node)
    if reader is None or not isinstance(steps.read(reader), kinds):
        return [[]]
    return [[], *([reader, *chain] for chain in _chains_after(reader, kinds))]


def _dims_that_span(shape: torch.Size, outer: int, length: int) -> tuple[int, ...] | None:
    for start, stop in itertools.combinations(range(len(shape) + 1), 2):
        if always_equal((math.prod(shape[:start]), math.prod(shape[start:stop])), (outer, length)):
            return tuple(range(start, stop))
    return None


def _identity(rank: int) -> Order:
    return tuple(range(rank))


def _compose(chain: Iterable[Node], rank: int) -> Order:
    order = _identity(rank)
    for step in map(steps.read, chain):
        if isinstance(step, steps.Permute):
            order = tuple(order[dim] for dim in step.order)
    return order


def _lies_as(value: Tensor, layout: Order) -> bool:
    return nodes.is_contiguous(value.permute(layout))


def _only_multiplied(result: Node, moved: Tensor) -> bool:
    """Whether only matrix products read the result, and they can take `moved` as it lies."""
    products = all(spellings.target(node) in spellings.MATMUL for node in nodes.readers(result))
    return products and (moved.is_contiguous() or moved.mT.is_contiguous())


def _copies_to_contiguous(fusion: Fusion, chain: Iterable[Node]) -> int:
    """The strided reads as things stand: by `contiguous()`, and by the op of its own input."""
    inputs = [step.input for step in map(steps.read, chain) if isinstance(step, steps.Contiguous)]
    return sum(not example(node).is_contiguous() for node in [*inputs, fusion.input])
