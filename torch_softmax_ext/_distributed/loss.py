"""Cross-entropy on shards."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .layout import Layout
from .statistics import MEAN, NONE, merge, never_empty

_ops = torch.ops.softmax_ext


class _Shard:
    """This rank's part of a loss's arguments, and the layouts of its results."""

    def __init__(self, input: Tensor, target: Tensor, weight: Tensor | None) -> None:
        self.dim = min(1, input.dim() - 1)
        self.classes = input.shape[self.dim]
        self.row_dims = [dim for dim in range(input.dim()) if dim != self.dim]
        self.layout = Layout.of(input, target, weight)
        if target.is_floating_point() or self.classes == 0:  # The kernels take these only whole.
            self.layout = self.layout.only(self.row_dims)
        self.rows = self.layout.renumbered(self.row_dims)
        self.stats = self.layout.renumbered([None, *self.row_dims])
        self.replicated = self.layout.only([])

        self.input = self.layout.local(input)
        self.row_shape = [self.input.size(dim) for dim in self.row_dims]
        if target.is_floating_point():
            self.target = self.layout.part(target, self.input.shape)
        else:
            self.target = self.rows.part(target, self.row_shape)
        self.weight = None if weight is None else self.replicated.local(weight)
        self.is_split = bool(self.layout.axes([self.dim]))
        self.first, self.length = (
            self.layout.start(self.dim, self.classes),
            self.input.size(self.dim),
        )
        self.window: tuple[int, ...] = ()  # The kernels' first_class and classes.
        if self.is_split:
            self.input = never_empty(self.input, self.dim)
            self.window = self.first if self.length > 0 else 0, self.classes

    def mass(self, ignore_index: int, smoothing: float) -> Tensor:
        """How much of each row's weighted and smoothed target lies on this shard's classes."""
        target, end = self.target.long(), self.first + self.length
        point = ((self.first <= target) & (target < end)).double()
        spread: Tensor | int = self.length
        if self.weight is not None:
            point = point * self.weight.take(target.clamp(0, self.classes - 1))
            classes = torch.arange(self.length, device=target.device) + self.first
            spread = self.weight.take(classes).sum(dtype=torch.float64)
        mass = (1 - smoothing) * point + smoothing * spread / self.classes
        return mass.where(target != ignore_index, 0)


def forward(
    wholes: tuple[Tensor, Tensor, Tensor],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: int,
    smoothing: float,
    dtype: torch.dtype,
) -> tuple[DTensor, DTensor, DTensor]:
    shard, compute = _Shard(input, target, weight), torch.promote_types(dtype, torch.float32)
    loss, stats, divisor = _ops._cross_entropy_forward(
        shard.input, shard.target, shard.weight, ignore_index, NONE, smoothing, compute,
        *shard.window,
    )  # fmt: skip
    if shard.is_split:
        mass = shard.mass(ignore_index, smoothing).to(compute)
        loss, stats = _join(*shard.layout.gather([shard.dim], loss, mass, *stats))
    if reduction != NONE:
        loss, divisor = shard.layout.gather(shard.row_dims, loss.sum().to(compute), divisor).sum(1)
    if reduction == MEAN:
        loss = loss / divisor
    # Only a mean reads its divisor, so that of unreduced rows is not worth a collective.
    return (
        (shard.rows if reduction == NONE else shard.replicated).wrap(loss, wholes[0]),
        shard.stats.wrap(stats, wholes[1]),
        shard.replicated.wrap(divisor, wholes[2]),
    )


def backward(
    whole: Tensor,
    grad: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    divisor: Tensor,
    ignore_index: int,
    reduction: int,
    smoothing: float,
) -> DTensor:
    shard = _Shard(input, target, weight)
    grad = (shard.rows if reduction == NONE else shard.replicated).part(grad, shard.row_shape)
    result = _ops._cross_entropy_backward(
        grad, shard.input, shard.target, shard.weight, shard.stats.local(stats),
        shard.replicated.local(divisor), ignore_index, reduction, smoothing, *shard.window,
    )  # fmt: skip
    return shard.layout.wrap(result.narrow(shard.dim, 0, shard.length), whole)


def _join(losses: Tensor, masses: Tensor, peaks: Tensor, log_sums: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and statistics of whole rows, from each rank's along dim 0.

    A class's log-probability is the one within its shard, plus the shard's log-share of the row.
    """
    peak, log_sum, log_shares = merge(peaks, log_sums)
    # A shard of only -inf has no loss of its own, and costs nothing unless it has mass.
    within = losses.masked_fill(log_sums == -math.inf, 0)
    between = masses * log_shares.masked_fill((masses == 0) & (log_shares == -math.inf), 0)
    return (within - between).sum(0), torch.stack([peak, log_sum])
