"""Which casts lose nothing, and how one is brought next to the op that can fuse it."""

import logging

import torch
from torch.fx import Node

from . import nodes, safety, steps
from .nodes import example

logger = logging.getLogger(__name__)

_REARRANGEMENTS = (steps.Reshape, steps.Permute, steps.Contiguous, steps.Slice)


def widens(source: torch.dtype, result: torch.dtype) -> bool:
    """Whether `result` holds every value of the floating-point type `source`."""
    return source in steps.FLOATS and (source == result or source.itemsize < result.itemsize)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def uncast(node: Node, dtype: torch.dtype) -> Node | None:
    """What `node` is a cast of, if casting that straight to `dtype` gives the same values."""
    step = steps.read(node)
    if not isinstance(step, steps.Cast):
        return None
    source, middle = example(step.input).dtype, example(node).dtype
    return step.input if widens(source, middle) and widens(middle, dtype) else None


def cast_last(user: Node, input: Node) -> Node:
    """Turn `user(x.float().view(...))` into `user(x.view(...).float())`; return its new input."""
    views, cast = [], input
    while isinstance(step := steps.read(cast), _REARRANGEMENTS):
        views.append(cast)
        cast = step.input
    dtype = example(input).dtype
    source = uncast(cast, dtype)
    if (
        not views
        or source is None
        or example(source).dtype == dtype
        # Only then has the source the strides of its cast, which the views rely on.
        or not nodes.is_dense(example(source))
        or not safety.can_merge([cast, *views, user], user)
    ):
        return input
    logger.debug("%s: moved the cast %s past %d views", user, cast, len(views))
    views[-1].replace_input_with(cast, source)
    for view in reversed(views):
        nodes.refresh(view)
    late_cast = nodes.insert(user, torch.ops.aten.to.dtype, input, dtype)
    input.replace_all_uses_with(late_cast, lambda node: node > late_cast)
    if not cast.users:
        cast.graph.erase_node(cast)
    return late_cast
