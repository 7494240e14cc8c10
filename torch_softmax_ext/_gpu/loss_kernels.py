"""Cross-entropy, forward and backward.

Class c of a row has the share t = weight[c] * (confidence * target[c] + smoothing / classes),
where a class target stands for a one-hot row and confidence is 1 - smoothing. The row's loss is
sum(t * -log_softmax(x)), and its gradient is softmax(x) * sum(t) - t.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arithmetic import LN2, exp, expm1, log1p
from .folds import fold_exponentials, fold_sums, spread, total
from .tiles import (
    SHAPE,
    Layout,
    Operand,
    Rows,
    Tile,
    claim,
    locate,
    narrow,
    only,
    read,
    widen,
    write,
)
from .traversal import traverse


class Labels(NamedTuple):
    """What the target says about each row."""

    kept: tl.tensor  # the row exists and is not ignored
    column: tl.tensor  # of its class; -1 if that is not among this tensor's columns
    weight: tl.tensor  # of its class: 1 for probabilities, 0 if not kept


class Job(NamedTuple):
    input: Operand
    probabilities: Operand | None  # None for class targets
    labels: Labels
    weight: tl.tensor  # None, or the weight of each column
    confidence: tl.tensor
    floor: tl.tensor  # smoothing / classes
    backward: tl.tuple  # None, or what finish_scores needs of each row
    dense: tl.constexpr  # whether classes other than the label have a share
    dtype: tl.constexpr  # to compute in
    wide: tl.constexpr


@triton.jit
def load_labels(
    rows: Rows,
    target: tl.tensor,
    weight: tl.tensor,
    ignore_index: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    DTYPE: tl.constexpr,
) -> Labels:
    kept = rows.exists
    column = tl.full(rows.exists.shape, -1, tl.int32)
    label_weight = tl.full(rows.exists.shape, 1, DTYPE)
    if target.dtype.element_ty.is_int():
        label = tl.load(target + rows.number, rows.wanted).to(tl.int64)
        kept &= label != ignore_index
        known = (label >= 0) & (label < classes)
        tl.device_assert(known | ~kept, "cross_entropy: target is out of range")
        kept &= known
        column = label - first_class
        column = tl.where(kept & (column >= 0) & (column < rows.length), column, -1)
        if weight is not None:
            label_weight = widen(tl.load(weight + label, kept), DTYPE)
    return Labels(kept, column.to(rows.length.dtype), tl.where(kept, label_weight, 0))


@triton.jit
def load_scores(job: Job, tile: Tile, CACHE: tl.constexpr) -> tl.tuple:
    """The logits and their shares, which may be anything outside a row or in one not kept."""
    x = read(job.input, tile, tile.inside, job.dtype, CACHE)
    if job.probabilities is None:
        chosen = tile.lanes == job.labels.column - tile.leads
        shares = tl.where(chosen, job.confidence * job.labels.weight, 0)
        if job.dense:
            shares += weigh(job, tile, job.floor)
    else:
        probabilities = read(job.probabilities, tile, tile.inside, job.dtype, CACHE)
        shares = weigh(job, tile, job.confidence * probabilities + job.floor)
    return x, shares, tile.inside


@triton.jit
def weigh(job: Job, tile: Tile, shares: tl.tensor) -> tl.tensor:
    if job.weight is not None:
        shares *= widen(tl.load(job.weight + tile.leads + tile.lanes, tile.readable), job.dtype)
    return shares


@triton.jit
def summarize_scores(job: Job, values: tl.tuple) -> tl.tuple:
    x, shares, inside = values
    zero = tl.zeros((), job.dtype)
    return tl.where(inside, x, -float("inf")), zero, tl.where(inside, shares, 0), zero


@triton.jit
def fold_scores(job: Job, summaries: tl.tuple, WIDTH: tl.constexpr) -> tl.tuple:
    """(peak, rest) and, if dense, sum(t) and sum(t * (peak - x)): sums that cannot cancel."""
    folded = fold_exponentials(summaries, WIDTH, True, False)
    if job.dense:
        gaps = [weighted_gap(summary, folded[0]) for summary in summaries]
        folded += (total([summary[2] for summary in summaries], WIDTH), total(gaps, WIDTH))
    return folded


@triton.jit
def weighted_gap(summary: tl.tuple, peak: tl.tensor) -> tl.tensor:
    """A summary's sum(t * (peak - x)), for a peak that may be above its own."""
    mass = summary[2]
    gap = tl.where(mass == 0, 0, mass * (spread(peak, summary[0]) - summary[0]))
    if len(summary[3].shape) > 0:
        gap += summary[3]
    return gap


@triton.jit
def summarize_shares(job: Job, values: tl.tuple) -> tl.tuple:
    return (summarize_scores(job, values)[2],)


@triton.jit
def finish_scores(
    job: Job, tile: Tile, values: tl.tuple, summary: tl.tuple, CACHE: tl.constexpr
) -> None:
    x, shares, _ = values
    result, grad, peak, log_total, dominant, shortfall, mass = job.backward
    if len(summary) > 0:
        mass = summary[0]
    # The peak goes first: beside a large one, log_total would be rounded away.
    probability = exp(x - peak - log_total, job.wide)
    # A probability above a half is 1 + shortfall, which keeps the digits that a share cancels.
    near = x == dominant
    slope = tl.fma(tl.where(near, shortfall, probability), mass, tl.where(near, mass, 0) - shares)
    write(result, tile, tl.where(job.labels.kept, slope * grad, 0), CACHE)


@triton.jit(do_not_specialize=[*SHAPE, "ignore_index", "classes"])
def loss_kernel(
    input: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    divisor: tl.tensor,
    total_weight: tl.tensor,
    partials: tl.tensor,
    outer: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    splits: tl.tensor,
    chunk: tl.tensor,
    TILING: tl.constexpr,
    FINAL: tl.constexpr,
    sizes: tl.tuple,
    lead_layout: Layout,
    input_layout: Layout,
    target_layout: Layout,
    ignore_index: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    confidence: tl.float64,
    floor: tl.float64,
    DENSE: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
) -> None:
    """The forward pass, or with `grad` the backward.

    Forward, the lead is the input. Each program adds up its rows' losses and weights in `sums`, and
    `result` is None or each row's loss. Backward, the lead is the result, which is the gradient.
    """
    DTYPE: tl.constexpr = stats.dtype.element_ty
    FORWARD: tl.constexpr = grad is None
    LABELLED: tl.constexpr = target.dtype.element_ty.is_int()
    shape = outer, length, inner, splits, chunk
    rows = claim(input if FORWARD else result, lead_layout, sizes, shape, TILING)
    labels = load_labels(rows, target, weight, ignore_index, first_class, classes, DTYPE)
    if LABELLED and TILING.inner == 1:  # in columns, a vector spans several rows
        rows = only(rows, labels.kept)
    logits = locate(input, input_layout, sizes, rows)
    sure, even = tl.full((), confidence, DTYPE), tl.full((), floor, DTYPE)
    peaks = stats + rows.number
    log_totals = peaks + outer.to(tl.int64) * inner

    backward = None
    if not FORWARD:
        mass = labels.weight
        if total_weight is not None:
            mass = sure * labels.weight + even * tl.load(total_weight)
        row_grad = widen(tl.load(grad + rows.number * GRAD_STRIDE, rows.exists), DTYPE)
        if divisor is not None:
            row_grad /= tl.load(divisor)
        peak, log_total = tl.load(peaks, rows.exists), tl.load(log_totals, rows.exists)
        dominant = tl.where(log_total < LN2, peak, float("nan"))
        gradient = locate(result, None, sizes, rows)
        backward = gradient, row_grad, peak, log_total, dominant, expm1(-log_total), mass
    elif FINAL and not DENSE:
        offsets = (labels.column - rows.head).to(tl.int64) * logits.step
        chosen = widen(tl.load(input + logits.start + offsets, labels.column >= 0), DTYPE)

    # With class targets the backward pass knows sum(t) already, and has nothing to summarize.
    summary = traverse(
        Job(
            logits,
            None if LABELLED else locate(target, target_layout, sizes, rows),
            labels,
            None if weight is None else weight + first_class,
            sure,
            even,
            backward,
            DENSE,
            DTYPE,
            FORWARD or input.dtype.element_ty.primitive_bitwidth > 16 or DTYPE.is_fp64(),
        ),
        rows,
        partials,
        TILING,
        FINAL,
        load_scores,
        summarize_scores if FORWARD else None if LABELLED else summarize_shares,
        fold_scores if FORWARD else fold_sums,
        None if FORWARD else finish_scores,
    )

    if FORWARD and FINAL:
        peak, log_total = summary[0], log1p(summary[1])
        if DENSE:
            loss = summary[2] * log_total + summary[3]
        else:
            # A class with a weight of zero adds nothing, even at a logit of -inf.
            loss = labels.weight * (log_total + tl.where(labels.weight == 0, 0, peak - chosen))
            loss = tl.where(labels.column >= 0, loss, 0)
        loss = tl.where(labels.kept, loss, 0)
        if result is not None:
            tl.store(result + rows.number, narrow(loss, result), rows.exists)
        tl.store(peaks, tl.where(labels.kept, peak, 0), rows.exists)
        tl.store(log_totals, tl.where(labels.kept, log_total, 0), rows.exists)
        tl.store(sums + rows.group, tl.sum(loss))
        tl.store(sums + tl.num_programs(0) + rows.group, tl.sum(labels.weight))


@triton.jit(do_not_specialize=["count"])
def reduce_loss_kernel(
    sums: tl.tensor,
    result: tl.tensor,
    divisor: tl.tensor,
    count: tl.tensor,
    MEAN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program adds up the sums of the others. `result` is None if there is no reduction."""
    loss, weight = tl.zeros((STEP,), tl.float64), tl.zeros((STEP,), tl.float64)
    for first in range(0, count, STEP):
        at = first + tl.arange(0, STEP)
        loss += tl.load(sums + at, at < count, 0)
        weight += tl.load(sums + count + at, at < count, 0)
    total_loss, total_weight = tl.sum(loss), tl.sum(weight)
    tl.store(divisor, total_weight)
    if result is not None:
        tl.store(result, narrow(total_loss / total_weight if MEAN else total_loss, result))
