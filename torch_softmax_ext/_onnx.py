"""The ops in terms of stock ones that both of torch's ONNX exporters translate.

Only ranks and dtypes steer this code. A size that was read in Python would be frozen into the file.
Each function first calls the real op, which checks the arguments. Its result is not used, so the
exporters drop it.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor


def softmax(
    input: Tensor,
    dims: list[int],
    dtype: torch.dtype | None,
    scale: float | Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
    safe: bool | None,
    log: bool,
) -> Tensor:
    safe = mask is not None or is_causal if safe is None else safe
    overloads = torch.ops.softmax_ext.softmax
    op = overloads.tensor_scale if isinstance(scale, Tensor) else overloads.default
    dtype = op(input, dims, dtype, scale, mask, is_causal).dtype
    logits = _to_compute_dtype(input, dtype)
    if scale is not None:
        logits = logits * (_to(scale, logits.dtype) if isinstance(scale, Tensor) else scale)
    if mask is not None and mask.dtype == torch.bool:
        logits = logits.masked_fill(~mask, -math.inf)
    elif mask is not None:
        logits = logits + _to(mask, logits.dtype)
    if is_causal:
        queries, keys = (torch.arange(logits.size(dim), device=input.device) for dim in (-2, -1))
        logits = logits.masked_fill(keys > queries.unsqueeze(1), -math.inf)

    if logits.ndim == 0:
        output = _along(logits.unsqueeze(0), 0, safe, log).squeeze(0)
    elif len(dims) == 1:
        output = _along(logits, dims[0], safe, log)
    else:
        # ONNX's Softmax has one axis, so the dims are moved last and merged.
        reduced = sorted(dim % logits.ndim for dim in dims)
        order = [dim for dim in range(logits.ndim) if dim not in reduced] + reduced
        moved = _permute(logits, order)
        output = _along(moved.flatten(-len(dims)), -1, safe, log).reshape_as(moved)
        output = _permute(output, [order.index(dim) for dim in range(logits.ndim)])
    return _to(output, dtype)


def softmax_output(data: Tensor, label: Tensor, **options: Any) -> Tensor:
    torch.ops.softmax_ext.softmax_output(data, label, **options)
    along = partial(
        softmax, dtype=None, scale=None, mask=None, is_causal=False, safe=False, log=False
    )
    if options["multi_output"] or options["preserve_shape"]:
        return along(data, [1 if options["multi_output"] else -1])
    if data.ndim == 1:
        return along(data.unsqueeze(1), [1]).squeeze(1)
    return along(data, list(range(1, data.ndim)))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dtype: torch.dtype | None,
) -> Tensor:
    has_classes = not target.is_floating_point()
    dtype = torch.ops.softmax_ext.cross_entropy(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        dtype=dtype,
    ).dtype
    # With the classes last, `weight` broadcasts and one formula serves every rank.
    order = [0, *range(2, input.ndim), 1] if input.ndim > 1 else [0]
    surprisal = -torch.log_softmax(_permute(_to_compute_dtype(input, dtype), order), -1)
    if weight is not None:
        weight = _to(weight, surprisal.dtype)
        surprisal = surprisal * weight

    if has_classes:
        kept = target != ignore_index
        classes = torch.where(kept, target, torch.zeros_like(target))
        losses = surprisal.gather(-1, classes.unsqueeze(-1)).squeeze(-1)
        shares = torch.ones_like(losses) if weight is None else weight[classes]
    else:
        probabilities = _permute(_to(target, surprisal.dtype), order)
        # A probability of 0 adds nothing, even at a logit of -inf.
        losses = (probabilities * surprisal.masked_fill(probabilities == 0, 0)).sum(-1)
        shares = torch.ones_like(losses)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * surprisal.mean(-1)
    if has_classes:
        losses, shares = losses.masked_fill(~kept, 0), shares.masked_fill(~kept, 0)

    if reduction != "none":
        losses = losses.sum() / shares.sum() if reduction == "mean" else losses.sum()
    return _to(losses, dtype)


def _along(logits: Tensor, dim: int, safe: bool, log: bool) -> Tensor:
    output = torch.log_softmax(logits, dim) if log else torch.softmax(logits, dim)
    if safe:
        empty = (logits == -math.inf).all(dim, keepdim=True)
        output = output.masked_fill(empty, -math.inf if log else 0)
    return output


def _to_compute_dtype(input: Tensor, dtype: torch.dtype) -> Tensor:
    return _to(_to(input, dtype), torch.promote_types(dtype, torch.float32))


# The TorchScript exporter writes a node even for a cast or a permutation that changes nothing.
def _to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _permute(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor if order == sorted(order) else tensor.permute(order)
