"""Replaces a softmax, and all that the rules can absorb around it, with one call of the op."""

import logging
from typing import Any

import torch
from torch.fx import Node

from . import attention, casts, folds, nodes, safety, steps, transposes
from .fusion import Fusion
from .nodes import example

logger = logging.getLogger(__name__)

# Inductor cannot see into this op. Its own CPU code stores booleans so slowly that inverting a mask
# can take longer than the softmax.
torch.library.define("softmax_ext::_invert", "(Tensor mask) -> Tensor")
torch.library.impl("softmax_ext::_invert", "default", torch.bitwise_not)

_RULES = (
    folds.cast_before,
    folds.added_mask,
    folds.boolean_mask,
    folds.scale,
    folds.cast_after,
    transposes.flatten,
    transposes.transposes,
)


def rewrite_softmax(node: Node) -> None:
    """Rewrite `node` if it is a softmax or a log-softmax."""
    step = steps.read(node)
    if not isinstance(step, steps.Softmax):
        return
    if attention.is_left_to_inductor(node, step):
        logger.debug("%s: left for Inductor to turn into fused attention", node)
        return
    fusion = Fusion(
        softmax=node,
        absorbed=frozenset({node}),
        input=casts.cast_last(node, step.input),
        dims=step.dims,
        dtype=example(node).dtype,
        log=step.log,
        safe=step.safe,
        scale=step.scale,
    )
    while larger := _grow(fusion):
        fusion = larger
    call = _emit(fusion)
    logger.debug("%s: moved onto softmax_ext, over dims %s", node, fusion.dims)
    nodes.replace(fusion.absorbed, fusion.result, call)


def _grow(fusion: Fusion) -> Fusion | None:
    for rule in _RULES:
        larger = rule(fusion)
        if larger and safety.can_merge(larger.absorbed, larger.softmax):
            absorbed = sorted(larger.absorbed - fusion.absorbed)
            logger.debug("%s: folded %s (%s)", fusion.softmax, absorbed, rule.__name__)
            return larger
    return None


def _emit(fusion: Fusion) -> Node:
    place = fusion.softmax
    # An explicit dtype keeps autocast out of it, and an explicit `safe` keeps an empty row's NaN.
    options: dict[str, Any] = {"dtype": fusion.dtype, "safe": fusion.safe}
    if fusion.scale is not None:
        options["scale"] = fusion.scale
    if fusion.mask:
        options["mask"] = _invert(place, fusion.mask) if fusion.invert_mask else fusion.mask
    if fusion.transposed:
        options["memory_format"] = torch.preserve_format
    op = torch.ops.softmax_ext.log_softmax if fusion.log else torch.ops.softmax_ext.softmax
    call = nodes.insert(place, op.default, fusion.input, list(fusion.dims), **options)
    if fusion.transposed:
        call = transposes.finish(place, call, fusion.transposed)
    if _was_a_copy_that_may_be_written(fusion):
        call = nodes.insert(place, torch.clone, call)  # Inductor drops it if nothing is written.
    return call


def _was_a_copy_that_may_be_written(fusion: Fusion) -> bool:
    """Whether a write to the result, harmless before, could now spoil what backward reads."""
    result = fusion.result
    return (
        example(result).requires_grad
        and not safety.may_alias(result, fusion.softmax)
        and safety.may_be_written_after(result, result)
    )


def _invert(place: Node, mask: Node) -> Node:
    # An expanded mask is shrunk first, or its inverse would be as large as the logits.
    for dim, stride in enumerate(example(mask).stride()):
        if nodes.always_equal(stride, 0):
            mask = nodes.insert(place, torch.ops.aten.slice.Tensor, mask, dim, 0, 1)
    return nodes.insert(place, torch.ops.softmax_ext._invert.default, mask)
