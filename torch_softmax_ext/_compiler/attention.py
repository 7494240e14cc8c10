"""Finds the softmaxes that Inductor fuses with the matrix products on either side.

Fused attention never writes the scores to memory, which no separate softmax can match. Inductor
looks for it among stock ops only, so a rewrite there would make the model slower.
"""

from torch.fx import Node

from . import spellings, steps
from .nodes import always_equal, example, is_plain, only_reader, operands

_FILLS = spellings.MASKED_FILL | spellings.WHERE
_MASKS = _FILLS | spellings.ADD
_BEFORE = _MASKS | spellings.MUL | spellings.DIV | spellings.CAST | spellings.RESHAPE
_AFTER = spellings.CAST | spellings.DROPOUT


def is_left_to_inductor(node: Node, softmax: steps.Softmax) -> bool:
    """Whether `node` is the softmax of an attention block that Inductor would make faster."""
    value = example(node)
    if softmax.log or softmax.dims != (value.ndim - 1,) or value.ndim < 3:
        return False
    before, after = _path_from_product(softmax.input), _path_to_product(node)
    if before is None or after is None:
        return False
    if value.is_cpu and any(map(_drops_out, after)):  # The CPU's fused kernel has no dropout.
        return False
    called = {spellings.target(step) for step in before}
    # Inductor's patterns with a mask divide the scores or leave them be, and fill from a tensor.
    multiplies_and_masks = called & spellings.MUL and called & _MASKS
    return not multiplies_and_masks and not any(map(_fills_with_number, before))


def _path_from_product(node: Node) -> list[Node] | None:
    """The scaling and masking between a matrix product and `node`; None if there is more."""
    if only_reader(node) is None:
        return None
    if spellings.target(node) in spellings.MATMUL:
        return []
    if spellings.target(node) in _BEFORE:
        for operand in filter(is_plain, operands(node)):
            if always_equal(example(operand).numel(), example(node).numel()):
                path = _path_from_product(operand)
                if path is not None:
                    return [*path, node]
    return None


def _path_to_product(node: Node) -> list[Node] | None:
    """The casts and dropout between `node` and a matrix product; None if there is more."""
    path: list[Node] = []
    while (reader := only_reader(node)) and operands(reader)[0] is node:
        if spellings.target(reader) in spellings.MATMUL:
            return path
        if spellings.target(reader) not in _AFTER:
            break
        path.append(node := reader)
    return None


def _drops_out(node: Node) -> bool:
    given = dict(zip(("input", "p", "training"), node.args, strict=False), **node.kwargs)
    is_on = given.get("p", True) and given.get("training", given.get("train", True))
    return spellings.target(node) in spellings.DROPOUT and bool(is_on)


def _fills_with_number(node: Node) -> bool:
    return spellings.target(node) in _FILLS and len(node.all_input_nodes) < 3
