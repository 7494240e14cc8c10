"""Replaces a softmax, and all that the rules can absorb around it, with one call of the op."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from . import casts, folds, nodes, safety, steps, transposes, views
from .baseline import Call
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


def rewrite_softmax(node: Node, admits: Callable[[Call], bool]) -> None:
    """Rewrite `node` if it is a softmax or a log-softmax."""
    step = steps.read(node)
    if not isinstance(step, steps.Softmax):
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
    if not admits(_describe(fusion)):
        return
    call = _emit(fusion)
    logger.debug("%s: moved onto softmax_ext, over dims %s", node, fusion.dims)
    nodes.replace(fusion.absorbed, fusion.result, call)


def _grow(fusion: Fusion) -> Fusion | None:
    for rule in _RULES:
        larger = rule(fusion)
        if larger and safety.can_merge(larger.absorbed, larger.softmax) and not _exposes(larger):
            absorbed = sorted(larger.absorbed - fusion.absorbed)
            logger.debug("%s: folded %s (%s)", fusion.softmax, absorbed, rule.__name__)
            return larger
    return None


def _exposes(fusion: Fusion) -> bool:
    """Whether a write to the result, harmless while it is a copy, could spoil the saved output."""
    result = fusion.result
    return (
        example(result).requires_grad
        and not safety.may_alias(result, fusion.softmax)
        and (safety.may_be_returned(result) or safety.may_be_written_after(result, result))
    )


def _describe(fusion: Fusion) -> Call:
    masks = [fusion.mask] if fusion.mask else []
    # An inverse that is not broadcast is as large as the logits.
    inverts_all = fusion.invert_mask and nodes.always_equal(
        example(views.base(masks[0])).numel(), example(fusion.input).numel()
    )
    copies = inverts_all or transposes.copies(fusion) > 0
    return Call(
        fusion.softmax,
        fusion.absorbed,
        fusion.input,
        masks,
        copies,
        inverts_mask=fusion.invert_mask,
    )


def _emit(fusion: Fusion) -> Node:
    place = fusion.softmax
    # An explicit dtype keeps autocast out of it, and an explicit `safe` keeps an empty row's NaN.
    options: dict[str, Any] = {"dtype": fusion.dtype, "safe": fusion.safe}
    if fusion.scale is not None:
        options["scale"] = fusion.scale
    if fusion.mask:
        mask = _invert(place, fusion.mask) if fusion.invert_mask else fusion.mask
        options["mask"] = transposes.permute(place, mask, fusion.mask_order)
    if fusion.order:
        options["memory_format"] = torch.preserve_format
    op = torch.ops.softmax_ext.log_softmax if fusion.log else torch.ops.softmax_ext.softmax
    call = nodes.insert(place, op.default, fusion.input, list(fusion.dims), **options)
    return transposes.permute(place, call, fusion.order)


def _invert(place: Node, mask: Node) -> Node:
    # An expanded mask is shrunk first, or its inverse would be as large as the logits.
    for dim, stride in enumerate(example(mask).stride()):
        if nodes.always_equal(stride, 0):
            mask = nodes.insert(place, torch.ops.aten.slice.Tensor, mask, dim, 0, 1)
    return nodes.insert(place, torch.ops.softmax_ext._invert.default, mask)
