"""Follows a tensor through its views, to the node that made it and to those that use it."""

from torch.fx import Node

from . import safety, spellings
from .nodes import example, is_supported_tensor, operands, readers


def base(node: Node) -> Node:
    """The node that this one is a view of, or itself."""
    return next((base(operand) for operand in operands(node) if _is_view(node, operand)), node)


def consumers(node: Node) -> list[Node]:
    """The nodes, other than views, that are given this tensor or a view of it."""
    return [
        consumer
        for reader in readers(node)
        for consumer in (consumers(reader) if _is_view(reader, node) else [reader])
    ]


def writers(node: Node) -> list[Node]:
    """The consumers that return the tensor, as `x.mul_(2)` does, or nothing, as `x[0] = 1` does."""
    return [
        consumer
        for consumer in consumers(node)
        if consumer.op != "output" and (example(consumer) is None or _shares(consumer, node))
    ]


def _is_view(node: Node, operand: Node) -> bool:
    is_in_place = example(node) is example(operand)
    return _shares(node, operand) and (not is_in_place or spellings.target(node) in spellings.NO_OP)


def _shares(first: Node, second: Node) -> bool:
    return (
        is_supported_tensor(first)
        and is_supported_tensor(second)
        and safety.may_alias(first, second)
    )
