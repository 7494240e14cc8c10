"""Rules that fold the arithmetic around a softmax into its options.

The op casts, then scales, then masks. The rules walk back from the softmax, so they must meet
these in the opposite order. Each returns a larger fusion, or None.
"""

import torch
from torch.fx import Node

from . import casts, steps
from .fusion import Fusion
from .nodes import always_equal, example, is_supported_tensor, only_reader


def cast_before(fusion: Fusion) -> Fusion | None:
    source = casts.uncast(fusion.input, fusion.dtype)
    return None if source is None else fusion.absorb(fusion.input, input=source)


def cast_after(fusion: Fusion) -> Fusion | None:
    cast = only_reader(fusion.result)
    if cast is None or not isinstance(steps.read(cast), steps.Cast):
        return None
    dtype = example(cast).dtype
    restores = (
        dtype == example(fusion.input).dtype
        and casts.compute_dtype(dtype) == fusion.dtype
        # The backward pass reads the output, and would lose the digits that the cast drops.
        and not example(fusion.result).requires_grad
    )
    return fusion.absorb(cast, dtype=dtype) if restores or dtype == fusion.dtype else None


def scale(fusion: Fusion) -> Fusion | None:
    step = steps.read(fusion.input)
    if isinstance(step, steps.Scale) and fusion.scale is None and _can_load(fusion, step.input):
        return fusion.absorb(fusion.input, input=step.input, scale=step.factor)
    return None


def added_mask(fusion: Fusion) -> Fusion | None:
    step = steps.read(fusion.input)
    if not isinstance(step, steps.Add):
        return None
    pairs = [(step.input, step.other), (step.other, step.input)]
    # If either term could be the logits, prefer the one whose scale will fold too.
    pairs.sort(key=lambda pair: not isinstance(steps.read(pair[0]), steps.Scale))
    for logits, mask in pairs:
        exact = casts.widens(example(mask).dtype, casts.compute_dtype(fusion.dtype))
        if exact and _can_mask(fusion, logits, mask):
            return fusion.absorb(fusion.input, input=logits, mask=mask)
    return None


def boolean_mask(fusion: Fusion) -> Fusion | None:
    step = steps.read(fusion.input)
    if (
        isinstance(step, steps.Hide)
        and _can_mask(fusion, step.input, step.mask)
        and example(step.mask).dtype == torch.bool
    ):
        return fusion.absorb(
            fusion.input, input=step.input, mask=step.mask, invert_mask=step.hidden
        )
    return None


def fuses_masks(fusion: Fusion) -> bool:
    """Whether the kernels apply a mask to this call themselves, rather than into a temporary."""
    input = example(fusion.input)
    if input.is_cpu:
        return len(fusion.dims) == 1
    return fusion.dims == (input.ndim - 1,) and fusion.order is None


def _can_mask(fusion: Fusion, logits: Node, mask: Node) -> bool:
    return (
        fusion.mask is None
        and fusion.scale is None
        and fuses_masks(fusion)
        and is_supported_tensor(mask)
        and example(mask).device == example(logits).device
        and _can_load(fusion, logits)
    )


def _can_load(fusion: Fusion, logits: Node) -> bool:
    """Whether the op may read `logits` and do the arithmetic that now makes its input."""
    before, after = example(logits), example(fusion.input)
    return (
        always_equal(before.shape, after.shape)
        and casts.widens(before.dtype, after.dtype)
        and casts.widens(after.dtype, fusion.dtype)
        # Only 16-bit roundings may go: `x - 1e9` forgets `x` in float32, but not in float64.
        and (after.dtype.itemsize == 2 or after.dtype == fusion.dtype)
    )
