"""The one traversal behind every kernel.

A program claims some rows and sees them through tiles of shape (outer, inner, length): rows when
the tile's inner extent is 1, and columns otherwise. An op is a `job`, a named tuple of its
arguments, and four functions:

    load(job, tile, CACHE) -> values                    reads a tile
    summarize(job, values) -> summary                   a tuple of numbers for each row
    fold(job, summaries) -> summary                     combines summaries along their last axis
    finish(job, tile, values, summary, CACHE)           writes a tile

Wide loads come from arithmetic that the compiler can follow, such as `n // 8 * 8`, and from its
own check of each pointer. There is no alignment hint here that could be false.
"""

from typing import NamedTuple

import triton
import triton.language as tl

SUMMARY_SIZE = tl.constexpr(4)  # the most numbers that any op keeps for a row


class Rows(NamedTuple):
    """The rows of one program. Each field broadcasts to (outer, inner, 1)."""

    number: tl.tensor  # its place among the tensor's outer * inner rows
    exists: tl.tensor  # false where the tile overhangs the tensor
    length: tl.tensor
    stride: tl.tensor  # between its elements
    head: tl.tensor  # elements before its body: 0 unless ragged
    body: tl.tensor  # elements that are read in whole vectors: all unless ragged
    start: tl.tensor  # memory offset of the body


class Tile(NamedTuple):
    """Some elements of the rows. Each field broadcasts to (outer, inner, length)."""

    offsets: tl.tensor  # in memory
    columns: tl.tensor  # each element's place in its row
    leads: tl.tensor  # that of the first element in its vector; a mask on this keeps loads wide
    inside: tl.tensor  # whether the row has such a column
    valid: tl.tensor  # and the tensor has such a row


@triton.jit
def claim(outer: tl.tensor, length: tl.tensor, inner: tl.tensor, TILING: tl.constexpr) -> Rows:
    """The rows of this program."""
    INDEX: tl.constexpr = tl.int64 if TILING.huge else tl.int32
    VECTOR: tl.constexpr = TILING.vector
    program, length = tl.program_id(0).to(INDEX), length.to(INDEX)
    stacked = tl.arange(0, TILING.outer)[:, None, None]
    head, body = 0, length
    if TILING.inner > 1:
        stride = inner.to(INDEX) // VECTOR * VECTOR
        across = (stride + TILING.inner - 1) // TILING.inner
        o = program // across * TILING.outer + stacked
        i = program % across * TILING.inner + tl.arange(0, TILING.inner)[None, :, None]
        number, exists = o * stride + i, (o < outer) & (i < stride)
        start = o.to(tl.int64) * length * stride + i
    else:
        stride = 1
        number = program * TILING.outer + stacked
        exists = number < outer
        origin = number.to(tl.int64) * length
        start = (origin + VECTOR - 1) // VECTOR * VECTOR
        if TILING.ragged:
            head = (start - origin).to(INDEX)
        body = (length - head) // VECTOR * VECTOR
    return Rows(number, exists, length, stride, head, body, start)


@triton.jit
def body_tile(rows: Rows, step: tl.tensor, TILING: tl.constexpr) -> Tile:
    places = step * TILING.length + tl.arange(0, TILING.length)[None, None, :]
    leads = places // TILING.vector * TILING.vector
    inside = places < rows.body
    offsets = rows.start + places.to(tl.int64) * rows.stride
    return Tile(offsets, rows.head + places, rows.head + leads, inside, inside & rows.exists)


@triton.jit
def edge_tile(rows: Rows, TILING: tl.constexpr) -> Tile:
    """What lies before and after the body. It is empty unless ragged, and in all splits but one."""
    slots = tl.arange(0, 2 * TILING.vector if TILING.ragged else 1)[None, None, :]
    columns = tl.where(slots < rows.head, slots, slots + rows.body)
    inside = columns < (tl.where(tl.program_id(1) == 0, rows.length, 0) if TILING.ragged else 0)
    offsets = rows.start + (columns - rows.head)
    return Tile(offsets, columns, columns, inside, inside & rows.exists)


@triton.jit
def merge(job: tl.tuple, a: tl.tuple, b: tl.tuple, fold: tl.constexpr) -> tl.tuple:
    """Two summaries as one, in the dtype of the first."""
    pairs = ()
    for k in tl.static_range(len(a)):
        pairs += (tl.join(a[k], b[k].to(a[k].dtype)),)
    return fold(job, pairs)


@triton.jit
def traverse(
    job: tl.tuple,
    rows: Rows,
    partials: tl.tensor,
    TILING: tl.constexpr,
    FINAL: tl.constexpr,
    load: tl.constexpr,
    summarize: tl.constexpr,
    fold: tl.constexpr,
    finish: tl.constexpr,
) -> tl.tuple:
    """Summarizes the rows, finishes each tile, and returns the summary. Either may be None.

    Split rows take two launches, so no program ever waits for another: the first leaves each
    split's summary in `partials`, and the FINAL one folds them and finishes.
    """
    if TILING.ragged or TILING.looped:
        edge = edge_tile(rows, TILING)
        edge_values = load(job, edge, "")
    if TILING.looped:
        steps = (rows.length + TILING.length - 1) // TILING.length
        share = (steps + TILING.splits - 1) // TILING.splits
        first = tl.program_id(1) * share
        last = tl.minimum(first + share, steps)
    else:
        body = body_tile(rows, 0, TILING)
        values = load(job, body, "")

    summary = ()
    if summarize is not None:
        if not TILING.looped:
            summary = summarize(job, values)
            if TILING.ragged:
                summary = merge(job, summary, summarize(job, edge_values), fold)
        elif FINAL and TILING.splits > 1:
            summary = fold(job, load_partials(partials, rows, summarize(job, edge_values), TILING))
        else:
            # Rounding errors add up step by step; only a 16-bit result can hide them.
            CARRY: tl.constexpr = tl.float64 if job.wide else tl.float32
            summary = [part.to(CARRY) for part in summarize(job, edge_values)]
            for step in range(first, last):
                more = summarize(job, load(job, body_tile(rows, step, TILING), ""))
                summary = merge(job, summary, more, fold)
        summary = [part.to(job.dtype)[:, :, None] for part in summary]

    if not FINAL:
        store_partials(partials, rows, summary, TILING)
    elif finish is not None:
        if TILING.looped:
            # Backwards, to meet the end of the first pass while it is still in L2, and marking
            # what is done with so that the rest stays there.
            for back in range(first, last):
                tile = body_tile(rows, last - 1 - (back - first), TILING)
                finish(job, tile, load(job, tile, "evict_first"), summary, "evict_first")
        else:
            finish(job, body, values, summary, "")
        if TILING.ragged:
            finish(job, edge, edge_values, summary, "")
    return summary


@triton.jit
def store_partials(
    partials: tl.tensor, rows: Rows, summary: tl.tuple, TILING: tl.constexpr
) -> None:
    for k in tl.static_range(len(summary)):
        offsets = (rows.number * SUMMARY_SIZE + k) * TILING.splits + tl.program_id(1)
        tl.store(partials + offsets, summary[k], rows.exists)


@triton.jit
def load_partials(
    partials: tl.tensor, rows: Rows, like: tl.tuple, TILING: tl.constexpr
) -> tl.tuple:
    """Every split's summary, side by side; each has as many parts as `like`."""
    summaries = ()
    for k in tl.static_range(len(like)):
        splits = tl.arange(0, TILING.splits)[None, None, :]
        offsets = (rows.number * SUMMARY_SIZE + k) * TILING.splits + splits
        summaries += (tl.load(partials + offsets, rows.exists),)
    return summaries
