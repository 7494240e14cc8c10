"""Joins the statistics of a row's shards, which the loss kernel gives, into the whole row's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_ops = torch.ops.softmax_ext

NONE, MEAN = 0, 1  # The internal ops' numbers for these reductions.


class Statistics(NamedTuple):
    """In float64, which costs little for a few numbers a row and adds no rounding of its own."""

    peak: Tensor
    log_sum: Tensor  # log(sum(exp(x - peak))), or NaN for a row of only -inf
    log_shares: Tensor  # For each rank, the logarithm of the probability that its shard holds.


def merge(peaks: Tensor, log_sums: Tensor) -> Statistics:
    """Merges along dim 0, the ranks. No step cancels, so a log-sum near zero keeps its digits."""
    peak = peaks.amax(0).double()
    totals = (peaks - peak) + log_sums
    log_shares = _ops.log_softmax(totals, 0)
    return Statistics(peak, totals.amax(0) - log_shares.amax(0), log_shares)


def never_empty(logits: Tensor, dim: int) -> Tensor:
    """The kernels need a class, so an empty shard stands in as one logit of -inf."""
    if logits.shape[dim] > 0:
        return logits
    return logits.new_full((*logits.shape[:dim], 1, *logits.shape[dim + 1 :]), -math.inf)
