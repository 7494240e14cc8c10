"""The ops in terms of stock ones that both of torch's ONNX exporters translate.

Only ranks and dtypes steer this code. A size that was read in Python would be frozen into the file.
Each function first calls the real op, which checks the arguments. Its result is not used, so the
exporters drop it.

The arithmetic is on tensors of at least one dim, since the TorchScript exporter does that of
scalars in float32. Dims count from the front, since ONNX Runtime does not reduce an empty tensor
along a negative one.
"""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _C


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
    safe = _C.resolve_safe(safe, mask is not None, is_causal)
    overloads = torch.ops.softmax_ext.log_softmax if log else torch.ops.softmax_ext.softmax
    op = overloads.tensor_scale if isinstance(scale, Tensor) else overloads.default
    dtype = op(input, dims, dtype, scale, mask, is_causal).dtype
    _check_dtypes(input=input, scale=scale)
    logits = _to_compute_dtype(input if input.ndim else input.unsqueeze(0), dtype)
    if isinstance(scale, Tensor):
        logits = logits * _to(scale, logits.dtype)
    elif scale is not None:
        logits = _times(logits, scale)
    if mask is not None and mask.dtype == torch.bool:
        logits = logits.masked_fill(~mask, -math.inf)
    elif mask is not None:
        logits = logits + _to(mask, logits.dtype)
    if is_causal:
        queries, keys = (torch.arange(logits.size(dim), device=input.device) for dim in (-2, -1))
        logits = logits.masked_fill(keys > queries.unsqueeze(1), -math.inf)

    reduced = sorted(dim % logits.ndim for dim in dims)
    if len(reduced) == 1:
        output = _along(logits, reduced[0], safe, log)
    else:
        # ONNX's Softmax has one axis, so the dims are moved last and merged.
        others = [dim for dim in range(logits.ndim) if dim not in reduced]
        order, last = others + reduced, len(others)
        moved = _permute(logits, order)
        rows = _reshape(moved, [*moved.shape[:last], math.prod(moved.shape[last:])])
        output = _reshape(_along(rows, last, safe, log), moved.shape)
        output = _permute(output, [order.index(dim) for dim in range(logits.ndim)])
    return _to(output if input.ndim else output.squeeze(0), dtype)


def softmax_output(data: Tensor, label: Tensor, **options: Any) -> Tensor:
    dtype = torch.ops.softmax_ext.softmax_output(data, label, **options).dtype
    along = partial(
        softmax, dtype=dtype, scale=None, mask=None, is_causal=False, safe=False, log=False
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
    dtype = torch.ops.softmax_ext.cross_entropy(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        dtype=dtype,
    ).dtype
    _check_dtypes(input=input, target=target)
    logits, is_batched = _to_compute_dtype(input, dtype), input.ndim > 1
    if not is_batched:
        logits = logits.unsqueeze(0)
        target = target.unsqueeze(0) if target.is_floating_point() else target.reshape(1)
    losses, shares = _row_losses(logits, target, weight, ignore_index, label_smoothing)
    if reduction != "none":
        losses = _total(losses) / _total(shares) if reduction == "mean" else _total(losses)
    return _to(losses if is_batched and reduction == "none" else losses.reshape(()), dtype)


def _row_losses(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and what it adds to the divisor of a mean."""
    if _has_no_classes(logits):
        return logits.sum(1), logits.sum(1)
    # With the classes last, `weight` broadcasts and one formula serves every rank.
    order, last = [0, *range(2, logits.ndim), 1], logits.ndim - 1
    log_p = _along(_permute(logits, order), last, safe=False, log=True)
    weight = None if weight is None else _to(weight, log_p.dtype)

    def unsmoothed(mass: Tensor) -> Tensor:
        return mass - _times(mass, smoothing) if smoothing else mass

    ignored = None
    if target.is_floating_point():
        mass = _permute(_to(target, log_p.dtype), order)
        losses = -_weigh(log_p, unsmoothed(mass if weight is None else mass * weight)).sum(last)
        shares = torch.ones_like(losses)
    else:
        target = _to(target, torch.int64)
        ignored = target == ignore_index
        classes = target.masked_fill(ignored, 0)
        picked = log_p.gather(last, classes.unsqueeze(last)).squeeze(last)
        shares = torch.ones_like(picked) if weight is None else weight[classes]
        losses = -_weigh(picked, unsmoothed(shares))
    if smoothing:
        uniform = log_p if weight is None else _weigh(log_p, weight)
        losses = losses - _times(uniform.mean(last), smoothing)
    if ignored is None:
        return losses, shares
    return losses.masked_fill(ignored, 0), shares.masked_fill(ignored, 0)


def _check_dtypes(**arguments: object) -> None:
    for name, each in arguments.items():
        if not torch.jit.is_tracing() or not isinstance(each, Tensor):
            continue
        if each.is_complex() or each.dtype in (torch.uint16, torch.uint32, torch.uint64):
            raise TypeError(f"{name} is {each.dtype}, which only dynamo=True can export")


def _has_no_classes(logits: Tensor) -> bool:
    """The default exporter fixes a size of 0. With the other, it may stand for any size."""
    if not torch.jit.is_tracing():
        return logits.shape[1] == 0
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        if logits.shape[1] == 0:
            raise ValueError("input has no classes, which only dynamo=True can export")
    return False


def _along(logits: Tensor, dim: int, safe: bool, log: bool) -> Tensor:
    output = torch.log_softmax(logits, dim) if log else torch.softmax(logits, dim)
    if log and logits.dtype == torch.float64:
        # ONNX Runtime's float64 kernel keeps a NaN from the rest of its row.
        output = output.masked_fill(output.isnan().any(dim, keepdim=True), math.nan)
    if safe:
        empty = (logits == -math.inf).all(dim, keepdim=True)
        output = output.masked_fill(empty, -math.inf if log else 0)
    return output


def _weigh(log_p: Tensor, mass: Tensor) -> Tensor:
    """No mass adds nothing, even at a logit of -inf."""
    return mass * log_p.masked_fill((mass == 0) & (log_p == -math.inf), 0)


def _total(values: Tensor) -> Tensor:
    return values.sum(list(range(values.ndim)), keepdim=True)


def _times(tensor: Tensor, number: float) -> Tensor:
    """The default exporter would round a Python number to float32, and drop one that is near 1."""
    if torch.jit.is_tracing():
        return tensor * number
    return tensor * torch.tensor([number], dtype=tensor.dtype, device=tensor.device)


def _reshape(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    if torch.jit.is_tracing():
        return _Reshape.apply(tensor, torch.stack(list(shape)))
    return tensor.reshape(shape)


class _Reshape(torch.autograd.Function):
    """In the TorchScript exporter's own Reshape, a size of 0 stands for the input's size."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, shape: Any) -> Tensor:
        return tensor.reshape(shape.unbind())

    @staticmethod
    def symbolic(graph: Any, tensor: Any, shape: Any) -> Any:
        if graph.opset >= 14:
            return graph.op("Reshape", tensor, shape, allowzero_i=1)
        if 0 in tensor.type().varyingSizes():
            raise ValueError("a tuple as dim of an empty input needs opset_version 14 or later")
        return graph.op("Reshape", tensor, shape)


def _to_compute_dtype(input: Tensor, dtype: torch.dtype) -> Tensor:
    real = input.real if input.is_complex() else input
    return _to(_to(real, dtype), torch.promote_types(dtype, torch.float32))


# The TorchScript exporter writes a node even for a cast or a permutation that changes nothing.
def _to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _permute(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor if order == sorted(order) else tensor.permute(order)
