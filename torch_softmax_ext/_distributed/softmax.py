"""Softmax and log-softmax on shards."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._prims_common import canonicalize_dims
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _C
from .layout import Layout
from .statistics import NONE, merge, never_empty

_ops = torch.ops.softmax_ext


def forward(
    log: bool,
    whole: Tensor,
    input: Tensor,
    dim: Sequence[int] = (-1,),
    dtype: torch.dtype | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    safe: bool | None = None,
    memory_format: torch.memory_format | None = None,
) -> DTensor:
    layout, dims = Layout.of(input, mask), sorted(canonicalize_dims(input.dim(), dim))
    safe = _C.resolve_safe(safe, mask is not None, is_causal)
    x, dtype = layout.local(input), whole.dtype
    mask = _local_mask(layout, mask, x)
    if is_causal and (triangle := _shifted_triangle(layout, input, x)) is not None:
        if mask is not None and mask.is_floating_point():  # The kernels take only one mask.
            x = _ops._logits(x, dtype, scale, mask, False)
            dtype, scale, mask = x.dtype, None, None
        mask, is_causal = triangle if mask is None else mask & triangle, False
    if layout.axes(dims):
        logits = _ops._logits(x, dtype, scale, mask, is_causal)
        return layout.wrap(_across_ranks(layout, logits, dims, safe, log), whole)
    op = _ops.log_softmax if log else _ops.softmax
    return layout.wrap(op(x, dims, dtype, scale, mask, is_causal, safe, memory_format), whole)


def backward(
    whole: Tensor,
    grad: Tensor,
    output: Tensor,
    dim: Sequence[int],
    input_dtype: torch.dtype,
    log: bool,
    scale: float | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    safe: bool = False,
) -> DTensor:
    layout, dims = Layout.of(output, grad, mask), canonicalize_dims(output.dim(), dim)
    g, y = layout.local(grad), layout.local(output)
    mask = _local_mask(layout, mask, y)
    if is_causal and (triangle := _shifted_triangle(layout, output, y)) is not None:
        mask, is_causal = triangle if mask is None else mask & triangle, False
    if not layout.axes(dims):
        result = _ops._softmax_backward(g, y, dims, input_dtype, log, scale, mask, is_causal, safe)
        return layout.wrap(result, whole)

    def hide(values: Tensor) -> Tensor:
        values = values if mask is None else values.where(mask, 0)
        return values.tril() if is_causal else values

    compute = torch.promote_types(y.dtype, torch.float32)
    g, y = (g if log else hide(g)).to(compute), y.to(compute)
    sums = [(g if log else g * y).sum(dims, keepdim=True)]
    if safe:
        sums.append((y != (-math.inf if log else 0)).any(dims, keepdim=True).to(compute))
    totals = layout.gather(dims, *sums).sum(1)
    result = g - y.exp().mul_(totals[0]) if log else (g - totals[0]).mul_(y)
    if scale is not None:
        result.mul_(scale)
    if safe:
        result.masked_fill_(totals[1] == 0, 0)
    return layout.wrap(hide(result), whole)


def _across_ranks(layout: Layout, logits: Tensor, dims: list[int], safe: bool, log: bool) -> Tensor:
    """Each rank reduces its part of a row, and finishes it once it has the others' statistics."""
    row_shape = [1 if dim in dims else size for dim, size in enumerate(logits.shape)]
    first, length = dims[0], math.prod(logits.shape[dim] for dim in dims)
    outer, inner = math.prod(row_shape[:first]), math.prod(row_shape[first:])
    together = logits.movedim(dims, list(range(first, first + len(dims))))
    lines = never_empty(together.reshape(outer, length, inner), 1)
    any_class = lines.new_zeros((outer, inner), dtype=torch.long)
    _, stats, _ = _ops._cross_entropy_forward(lines, any_class, None, -1, NONE, 0, lines.dtype)

    peaks, log_sums = layout.gather(dims, *stats.reshape(2, *row_shape))
    peak, log_sum, _ = merge(peaks, log_sums)
    if safe:
        log_sum = log_sum.masked_fill((log_sums == -math.inf).all(0), 0)
    shifted = logits - peak.to(logits.dtype)
    if log:
        return shifted.sub_(log_sum.to(logits.dtype))
    return shifted.exp_().div_(log_sum.exp().to(logits.dtype))


def _local_mask(layout: Layout, mask: Tensor | None, shard: Tensor) -> Tensor | None:
    """The part of a mask that broadcasts to this rank's shard of the input."""
    if mask is None:
        return None
    first = shard.dim() - mask.dim()
    dims = [None if size == 1 else dim for dim, size in enumerate(mask.shape, first)]
    return layout.renumbered(dims).part(mask, shard.shape[first:])


def _shifted_triangle(layout: Layout, input: Tensor, shard: Tensor) -> Tensor | None:
    """The shard's causal mask, or None if it starts on the diagonal, as `is_causal` assumes."""
    query, key = (layout.start(dim, input.shape[dim]) for dim in range(input.dim())[-2:])
    if statically_known_true(query == key):
        return None
    return shard.new_ones(shard.shape[-2:], dtype=torch.bool).tril(query - key)
