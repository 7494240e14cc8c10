"""Rules that move a softmax ahead of the reshapes and transposes around it.

Like those in `folds`, each returns a larger fusion, or None.
"""

import itertools
import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from . import nodes, spellings, steps
from .fusion import Fusion, Order, Transposed
from .nodes import always_equal, example, only_reader

Kinds = tuple[type[steps.Step], ...]

_TRANSPOSES = (steps.Permute, steps.Contiguous)


def flatten(fusion: Fusion) -> Fusion | None:
    """Flatten, softmax, unflatten is one softmax over the dims that were flattened."""
    flat = example(fusion.input).shape
    if fusion.mask or fusion.transposed or len(fusion.dims) > 1 or not flat:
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
    # A mask would have to be transposed in the input's place.
    if fusion.mask or fusion.transposed or has_free_unbacked_symbols(example(fusion.input)):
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
    layout = None if _only_multiplied(result, moved) else example(result).dim_order()

    copies_now = _copies_to_contiguous(fusion, before + after)
    copies_moved = _copies_in_place(example(source), dims) + (not _lies_as(moved, layout))
    cancels = order == _identity(rank)
    if copies_moved < copies_now or (cancels and copies_moved == copies_now):
        transposed = Transposed(order, layout)
        return fusion.absorb(*before, *after, input=source, dims=dims, transposed=transposed)
    return None


def finish(place: Node, softmax: Node, transposed: Transposed) -> Node:
    """Give a moved softmax the shape and the strides of the result that it replaces."""
    node, order, layout = softmax, transposed.order, transposed.layout
    if order != _identity(len(order)):
        node = nodes.insert(place, torch.permute, node, order)
    value = example(node)
    if _lies_as(value, layout):
        return node
    # Inductor merges this copy into whatever pointwise code reads it.
    shape = [
        nodes.insert(place, torch.ops.aten.sym_size.int, node, dim) for dim in range(len(order))
    ]
    empty = nodes.insert(
        place, torch.empty_permuted, shape, layout, dtype=value.dtype, device=value.device
    )
    return nodes.insert(place, torch.ops.aten.copy_.default, empty, node)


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


def _lies_as(value: Tensor, layout: Order | None) -> bool:
    return layout is None or value.permute(layout).is_contiguous()


def _only_multiplied(result: Node, moved: Tensor) -> bool:
    """Whether only matrix products read the result, and they can take `moved` as it lies."""
    products = all(spellings.target(node) in spellings.MATMUL for node in nodes.readers(result))
    return products and (moved.is_contiguous() or moved.mT.is_contiguous())


def _copies_to_contiguous(fusion: Fusion, chain: Iterable[Node]) -> int:
    """The copies made as things stand: by `contiguous()`, and by the op for its own input."""
    inputs = [step.input for step in map(steps.read, chain) if isinstance(step, steps.Contiguous)]
    return sum(not example(node).is_contiguous() for node in [*inputs, fusion.input])


def _copies_in_place(input: Tensor, dims: tuple[int, ...]) -> int:
    """The copies that the op makes when its output keeps the input's layout."""
    layout = input.dim_order()
    places = sorted(layout.index(dim) for dim in dims)
    if places[-1] - places[0] >= len(dims):
        return 2  # Dims that lie apart are gathered, and scattered again.
    return 0 if _lies_as(input, layout) else 1
