"""Softmax and log-softmax, forward and backward."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arithmetic import exp, log1p
from .folds import fold_exponentials, fold_sums
from .masking import Masking, add_float_mask, visibility
from .tiles import SHAPE, Layout, Operand, Tile, claim, locate, project, read, write
from .traversal import traverse


class Job(NamedTuple):
    result: Operand
    source: Operand  # forward: the input. Backward: the forward's output
    grad: Operand | None  # backward only
    scale: tl.tensor  # one number, or one for each row
    masking: Masking
    log: tl.constexpr
    safe: tl.constexpr
    dtype: tl.constexpr  # to compute in
    wide: tl.constexpr  # whether the result has more than 16 bits


@triton.jit
def load_logits(job: Job, tile: Tile, CACHE: tl.constexpr) -> tl.tensor:
    wanted, visible = visibility(job.masking, tile)
    x = read(job.source, tile, wanted, job.dtype, CACHE) * job.scale
    return tl.where(visible, add_float_mask(job.masking, tile, wanted, x), -float("inf"))


@triton.jit
def summarize_logits(job: Job, x: tl.tensor) -> tl.tuple:
    return x, tl.zeros((), x.dtype)


@triton.jit
def fold_logits(job: Job, summaries: tl.tuple, WIDTH: tl.constexpr) -> tl.tuple:
    return fold_exponentials(summaries, WIDTH, job.log or job.wide, job.wide and not job.log)


@triton.jit
def finish_logits(
    job: Job, tile: Tile, x: tl.tensor, summary: tl.tuple, CACHE: tl.constexpr
) -> None:
    peak, rest = summary
    if job.safe:  # a row of only -inf then divides by 1, not by 0
        rest = tl.where(rest == -1, 0, rest)
    # In a row that one program holds, the compiler reuses the fold's exponentials.
    y = x - peak - log1p(rest) if job.log else exp(x - peak, job.wide) * (1 / (1 + rest))
    write(job.result, tile, y, CACHE)


@triton.jit
def load_gradient(job: Job, tile: Tile, CACHE: tl.constexpr) -> tl.tuple:
    wanted, visible = visibility(job.masking, tile)
    y = read(job.source, tile, wanted, job.dtype, CACHE)
    grad = read(job.grad, tile, tile.inside if job.log else wanted, job.dtype, CACHE)
    return y, grad, visible, tile.inside


@triton.jit
def summarize_gradient(job: Job, values: tl.tuple) -> tl.tuple:
    """The term of the sum that the gradient needs and, if safe, whether there is a probability."""
    y, grad, visible, inside = values
    # A hidden entry's gradient still enters log-softmax's sum, as it does after masked_fill.
    parts: tl.tuple = (tl.where(inside, grad, 0) if job.log else tl.where(visible, grad * y, 0),)
    if job.safe:
        parts += ((visible & (y != (-float("inf") if job.log else 0))).to(y.dtype),)
    return parts


@triton.jit
def finish_gradient(
    job: Job, tile: Tile, values: tl.tuple, summary: tl.tuple, CACHE: tl.constexpr
) -> None:
    y, grad, visible, _ = values
    result = grad - exp(y, job.wide) * summary[0] if job.log else y * (grad - summary[0])
    if job.safe:
        visible &= summary[1] != 0
    write(job.result, tile, tl.where(visible, result * job.scale, 0), CACHE)


@triton.jit(do_not_specialize=SHAPE)
def softmax_kernel(
    result: tl.tensor,
    source: tl.tensor,
    grad: tl.tensor,
    mask: tl.tensor,
    row_scale: tl.tensor,
    scale: tl.float64,
    partials: tl.tensor,
    outer: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    splits: tl.tensor,
    chunk: tl.tensor,
    TILING: tl.constexpr,
    FINAL: tl.constexpr,
    sizes: tl.tuple,
    source_layout: Layout,
    grad_layout: Layout,
    mask_layout: Layout,
    row_scale_layout: Layout,
    query_strides: tl.tuple,
    LOG: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    """The forward pass, or with `grad` the backward. The result is dense."""
    FORWARD: tl.constexpr = grad is None
    RESULT: tl.constexpr = result.dtype.element_ty
    DOUBLE: tl.constexpr = source.dtype.element_ty.is_fp64() or RESULT.is_fp64()
    DTYPE: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    rows = claim(result, None, sizes, (outer, length, inner, splits, chunk), TILING)
    query = None
    if query_strides is not None:
        query = project(rows.outer, sizes, query_strides).to(rows.outer.dtype)
    if row_scale is None:
        factor = tl.full((), scale, DTYPE)
    else:
        starts = locate(row_scale, row_scale_layout, sizes, rows).start
        factor = tl.load(row_scale + starts, rows.wanted).to(DTYPE)
    # The job is built in the call: in an assignment, Triton would turn its constants into tensors.
    traverse(
        Job(
            locate(result, None, sizes, rows),
            locate(source, source_layout, sizes, rows),
            None if FORWARD else locate(grad, grad_layout, sizes, rows),
            factor,
            Masking(None if mask is None else locate(mask, mask_layout, sizes, rows), query),
            LOG,
            SAFE,
            DTYPE,
            DOUBLE or RESULT.is_fp32(),
        ),
        rows,
        partials,
        TILING,
        FINAL,
        load_logits if FORWARD else load_gradient,
        summarize_logits if FORWARD else summarize_gradient,
        fold_logits if FORWARD else fold_sums,
        finish_logits if FORWARD else finish_gradient,
    )
