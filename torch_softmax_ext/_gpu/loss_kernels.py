"""Cross-entropy, forward and backward.

Class c of a row has the share t = weight[c] * (confidence * target[c] + smoothing / classes),
where a class target stands for a one-hot row and confidence is 1 - smoothing. The row's loss is
sum(t * -log_softmax(x)), and its gradient is softmax(x) * sum(t) - t.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arithmetic import LN2, exp, expm1, fold_exponentials, fold_sums, log1p, sum_both
from .tiles import Rows, Tile, claim, read, widen, write
from .traversal import traverse


class Labels(NamedTuple):
    """What the target says about each row."""

    kept: tl.tensor  # the row exists and is not ignored
    column: tl.tensor  # of its class; -1 if that is not among this tensor's columns
    weight: tl.tensor  # of its class: 1 for probabilities, 0 if not kept


class Job(NamedTuple):
    input: tl.tensor
    target: tl.tensor
    labels: Labels
    wanted: tl.tensor  # the rows to read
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
    if target.dtype.element_ty == tl.int64:
        label = tl.load(target + rows.number, rows.exists)
        kept &= label != ignore_index
        known = (label >= 0) & (label < classes)
        tl.device_assert(known | ~kept, "cross_entropy: target is out of range")
        kept &= known
        column = label - first_class
        column = tl.where(kept & (column >= 0) & (column < rows.length), column, -1)
        if weight is not None:
            label_weight = tl.load(weight + label, kept)
    return Labels(kept, column.to(rows.length.dtype), tl.where(kept, label_weight, 0))


@triton.jit
def load_scores(job: Job, tile: Tile, CACHE: tl.constexpr) -> tl.tuple:
    """The logits and their shares."""
    wanted, valid = job.wanted, tile.valid & job.labels.kept
    x = read(job.input, tile, wanted, job.dtype, CACHE)
    if job.target.dtype.element_ty == tl.int64:
        chosen = tile.lanes == job.labels.column - tile.leads
        shares = tl.where(chosen, job.confidence * job.labels.weight, 0)
        if job.dense:
            shares += weigh(job, tile, job.floor)
    else:
        probabilities = read(job.target, tile, wanted, job.dtype, CACHE)
        shares = weigh(job, tile, job.confidence * probabilities + job.floor)
    return tl.where(valid, x, -float("inf")), tl.where(valid, shares, 0)


@triton.jit
def weigh(job: Job, tile: Tile, shares: tl.tensor) -> tl.tensor:
    if job.weight is not None:
        shares *= tl.load(job.weight + tile.leads + tile.lanes, tile.inside)
    return shares


@triton.jit
def summarize_scores(job: Job, values: tl.tuple) -> tl.tuple:
    x, shares = values
    return fold_scores(job, (x, None, shares, None))


@triton.jit
def fold_scores(job: Job, parts: tl.tuple) -> tl.tuple:
    """(peak, rest) and, if dense, sum(t) and sum(t * (peak - x)): sums that cannot cancel."""
    summary = fold_exponentials(parts[0], parts[1], True, False)
    if job.dense:
        masses = parts[2]
        spreads = tl.where(masses == 0, 0, masses * (summary[0][:, :, None] - parts[0]))
        if parts[3] is not None:
            spreads += parts[3]
        summary += sum_both(masses, spreads)
    return summary


@triton.jit
def summarize_shares(job: Job, values: tl.tuple) -> tl.tuple:
    return (tl.sum(values[1], 2),)


@triton.jit
def finish_scores(
    job: Job, tile: Tile, values: tl.tuple, summary: tl.tuple, CACHE: tl.constexpr
) -> None:
    x, shares = values
    result, grad, peak, log_total, likely, shortfall, mass = job.backward
    if len(summary) > 0:
        mass = summary[0]
    # The peak goes first: beside a large one, log_total would be rounded away.
    slope = exp(x - peak - log_total, job.wide) * mass - shares
    # Near a probability of 1, expm1 keeps the digits. Only a peak can be that likely.
    slope = tl.where(x == likely, shortfall * mass + (mass - shares), slope)
    write(result, tile, tl.where(job.labels.kept, slope * grad, 0), CACHE)


@triton.jit
def load_nothing(job: tl.tuple, tile: Tile, CACHE: tl.constexpr) -> tl.tensor:
    return tl.zeros(tile.valid.shape, tl.float32)


@triton.jit
def finish_ignored(
    job: tl.tuple, tile: Tile, zeros: tl.tensor, summary: tl.tuple, CACHE: tl.constexpr
) -> None:
    write(job[0], tile, zeros, CACHE)


@triton.jit(do_not_specialize=["outer", "length", "inner", "ignore_index", "classes"])
def loss_kernel(
    outer: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    partials: tl.tensor,
    TILING: tl.constexpr,
    FINAL: tl.constexpr,
    input: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    ignore_index: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    confidence: tl.float64,
    floor: tl.float64,
    DENSE: tl.constexpr,
    result: tl.tensor,
    weights: tl.tensor = None,
    grad: tl.tensor = None,
    GRAD_STRIDE: tl.constexpr = None,
    total_weight: tl.tensor = None,
) -> None:
    """The forward pass, whose result is each row's loss, or with `grad` the backward."""
    DTYPE: tl.constexpr = stats.dtype.element_ty
    FORWARD: tl.constexpr = grad is None
    rows = claim(outer, length, inner, TILING)
    labels = load_labels(rows, target, weight, ignore_index, first_class, classes, DTYPE)
    sure, even = tl.full((), confidence, DTYPE), tl.full((), floor, DTYPE)
    peaks = stats + rows.number
    log_totals = peaks + outer.to(tl.int64) * inner

    # With class targets the backward pass knows sum(t) already, and has nothing to summarize.
    LABELLED: tl.constexpr = target.dtype.element_ty == tl.int64
    if LABELLED and TILING.inner == 1:  # noqa: SIM102 (this much is decided when compiling)
        if tl.max(labels.kept.to(tl.int32)) == 0:
            if not FORWARD:
                traverse(
                    (result,),
                    rows,
                    partials,
                    TILING,
                    FINAL,
                    load_nothing,
                    None,
                    None,
                    finish_ignored,
                )
            elif FINAL:
                outputs = result + rows.number, weights + rows.number, peaks, log_totals
                for k in tl.static_range(len(outputs)):
                    tl.store(outputs[k], 0, rows.exists)
            return

    backward = None
    if not FORWARD:
        mass = labels.weight
        if total_weight is not None:
            mass = sure * labels.weight + even * tl.load(total_weight)
        row_grad = tl.load(grad + rows.number * GRAD_STRIDE, labels.kept)
        peak, log_total = tl.load(peaks, labels.kept), tl.load(log_totals, labels.kept)
        likely = tl.where(log_total < LN2, peak, float("nan"))
        backward = result, row_grad, peak, log_total, likely, expm1(-log_total), mass
    elif not DENSE:
        offsets = rows.start + (labels.column - rows.head).to(tl.int64) * rows.stride
        chosen = widen(tl.load(input + offsets, labels.column >= 0), DTYPE)

    summary = traverse(
        Job(
            input,
            target,
            labels,
            labels.kept if TILING.inner == 1 else rows.exists,  # a vector spans several columns
            None if weight is None else weight + first_class,
            sure,
            even,
            backward,
            DENSE,
            DTYPE,
            result.dtype.element_ty.primitive_bitwidth > 16 or DTYPE.is_fp64(),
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
        tl.store(result + rows.number, tl.where(labels.kept, loss, 0), rows.exists)
        tl.store(weights + rows.number, labels.weight, rows.exists)
        tl.store(peaks, tl.where(labels.kept, peak, 0), rows.exists)
        tl.store(log_totals, tl.where(labels.kept, log_total, 0), rows.exists)
