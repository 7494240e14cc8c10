"""The one traversal behind every kernel.

An op is a `job`, a named tuple of its arguments, and four functions:

    load(job, tile, CACHE) -> values                reads a tile
    summarize(job, values) -> summary               a tuple of numbers for each row
    fold(job, summaries) -> summary                 combines summaries along their last axis
    finish(job, tile, values, summary, CACHE)       writes a tile

Of the job, the traversal itself reads `dtype`, which it computes in, and `wide`: whether the result
has more than 16 bits. Keep a job's constants at most one tuple deep, and its last field a constant:
otherwise Triton 3.6 loses them inside a loop.
"""

import triton
import triton.language as tl

from .tiles import Rows, empty_tile, tile_at

SUMMARY_SIZE = tl.constexpr(4)  # the most numbers that any op keeps for a row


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
    if TILING.looped:
        slots = rows.length + (2 * TILING.vector if TILING.ragged else 0)
        steps = (slots + TILING.length - 1) // TILING.length
        share = (steps + TILING.splits - 1) // TILING.splits
        begin = tl.program_id(1) * share
        end = tl.minimum(begin + share, steps)
    else:
        tile = tile_at(rows, 0, TILING)
        values = load(job, tile, "")

    summary: tl.tuple = ()
    if summarize is not None:
        summary = summarize(job, load(job, empty_tile(rows), "") if TILING.looped else values)
        if FINAL and TILING.splits > 1:
            summary = fold(job, load_partials(partials, rows, len(summary), TILING))
        elif TILING.looped:
            if TILING.far and job.wide:  # 16 bits would hide the errors that add up
                summary = [part.to(tl.float64) for part in summary]
            for step in range(begin, end):
                more = summarize(job, load(job, tile_at(rows, step, TILING), ""))
                summary = fold(job, side_by_side(summary, more))
        summary = [part.to(job.dtype)[:, :, None] for part in summary]

    if not FINAL:
        store_partials(partials, rows, summary, TILING)
    elif finish is not None:
        if TILING.looped:
            # Backwards, to meet the end of the first pass while it is still in L2, and marking
            # what is done with so that the rest stays there.
            for back in range(begin, end):
                tile = tile_at(rows, end - 1 - (back - begin), TILING)
                finish(job, tile, load(job, tile, "evict_first"), summary, "evict_first")
        else:
            finish(job, tile, values, summary, "")
    return summary


@triton.jit
def side_by_side(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Two summaries along a new last axis, in the dtype of the first."""
    # Not tl.join: Triton 3.6 spreads its layout to the tile, which every thread then holds whole.
    first = tl.arange(0, 2)[None, None, :] == 0
    pairs: tl.tuple = ()
    for k in tl.static_range(len(a)):
        pairs += (tl.where(first, a[k][:, :, None], b[k].to(a[k].dtype)[:, :, None]),)
    return pairs


@triton.jit
def store_partials(
    partials: tl.tensor, rows: Rows, summary: tl.tuple, TILING: tl.constexpr
) -> None:
    for k in tl.static_range(len(summary)):
        offsets = (rows.number * SUMMARY_SIZE + k) * TILING.splits + tl.program_id(1)
        tl.store(partials + offsets, summary[k], rows.exists)


@triton.jit
def load_partials(
    partials: tl.tensor, rows: Rows, PARTS: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """Every split's summary, side by side."""
    splits = tl.arange(0, TILING.splits)[None, None, :]
    summaries: tl.tuple = ()
    for k in tl.static_range(PARTS):
        offsets = (rows.number * SUMMARY_SIZE + k) * TILING.splits + splits
        summaries += (tl.load(partials + offsets, rows.exists),)
    return summaries
