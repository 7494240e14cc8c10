"""Whether several nodes can become one without anything else in the graph noticing.

A node can write only to tensors that it is given. So there is no list of writers to keep complete:
any unknown node that is given a tensor, or an alias of it, counts as one.
"""

from collections.abc import Collection, Iterator

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from . import spellings, steps
from .nodes import example, is_supported_tensor, only_reader, operands


def chain_writes(graph: Graph) -> None:
    """Turn `x.mul_(2); f(x)` into `f(x.mul_(2))`, so that the write lies on the path to `f`."""
    for node in graph.nodes:
        if _writes(node) and steps.read(node):
            written = node.all_input_nodes[0]
            for user in [user for user in written.users if user > node]:
                user.replace_input_with(written, node)


def can_merge(absorbed: Collection[Node], place: Node) -> bool:
    """Whether one call at `place` may stand for all of `absorbed`, of which the last is kept."""
    *inner, last = sorted(absorbed)
    return (
        all(only_reader(node) in absorbed for node in inner)
        and all(_is_private(node.all_input_nodes[0]) for node in absorbed if _writes(node))
        # Grad mode and autocast are switched by nodes that have no value.
        and all(example(node) is not None for node in _between(min(absorbed), last))
        and not any(
            _may_write(other, operand)
            for node in inner
            for operand in operands(node)
            for other in _between(node, place)
            if other not in absorbed
        )
    )


def may_be_written_after(node: Node, operand: Node) -> bool:
    """Whether the rest of the graph may change a tensor that `node` reads."""
    output = node.graph.output_node()
    return any(_may_write(other, operand) for other in _between(node, output))


def may_be_returned(node: Node) -> bool:
    """Whether the graph's caller gets this tensor or an alias of it, and so may write to it."""
    return any(may_alias(node, output) for output in node.graph.output_node().all_input_nodes)


def may_alias(first: Node, second: Node) -> bool:
    if is_supported_tensor(first) and is_supported_tensor(second):
        return _storage(first) == _storage(second)
    return _holds_tensor(first) and _holds_tensor(second)


def _between(first: Node, last: Node) -> Iterator[Node]:
    node = first
    while node < last and (node := node.next) is not last:
        yield node


def _writes(node: Node) -> bool:
    return spellings.target(node) in spellings.IN_PLACE


def _may_write(node: Node, tensor: Node) -> bool:
    given = any(may_alias(operand, tensor) for operand in operands(node))
    return given and (_writes(node) or steps.read(node) is None)


def _is_private(node: Node) -> bool:
    """Whether the graph made this tensor, and shows it and its aliases to one reader."""
    return (
        spellings.target(node) is not None
        and only_reader(node) is not None
        and all(_is_private(operand) for operand in operands(node) if may_alias(operand, node))
    )


def _storage(node: Node) -> StorageWeakRef:
    return StorageWeakRef(example(node).untyped_storage())


def _holds_tensor(node: Node) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(example(node)))
