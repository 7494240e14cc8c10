"""The one traversal behind every kernel.

An op is a `job`, a named tuple of its arguments, and four functions:

    load(job, tile, CACHE) -> values                reads a tile
    summarize(job, values) -> summary               a tuple of numbers for each element
    fold(job, summaries, WIDTH) -> summary          combines several, as folds.py describes
    finish(job, tile, values, summary, CACHE)       writes a tile, given its rows' summary

Of the job, the traversal itself reads `dtype`, which it computes in, and `wide`: whether the result
has more than 16 bits. Keep a job's constants at most one tuple deep, and its last field a constant:
otherwise Triton 3.6 loses them inside a loop.
"""

import triton
import triton.language as tl

from .partials import load_partials, store_partials
from .tiles import Rows, empty_tile, last_step, loop_bounds, whole_step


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
    """Summarizes the rows, finishes each tile, and returns the summary. Either may be None."""
    if TILING.step:
        summary = stream(job, rows, partials, TILING, FINAL, load, summarize, fold, finish)
    else:
        summary = hold(job, rows, TILING, load, summarize, fold, finish)
    return summary


@triton.jit
def hold(
    job: tl.tuple,
    rows: Rows,
    TILING: tl.constexpr,
    load: tl.constexpr,
    summarize: tl.constexpr,
    fold: tl.constexpr,
    finish: tl.constexpr,
) -> tl.tuple:
    """Keeps the rows in registers, and so reads them once."""
    tiles = last_step(rows, TILING)
    values = load_all(job, tiles, load, "")
    summary: tl.tuple = ()
    if summarize is not None:
        summary = fold(job, summarize_all(job, values, summarize), 1)
    if finish is not None:
        for k in tl.static_range(len(tiles)):
            finish(job, tiles[k], values[k], summary, "")
    return summary


@triton.jit
def stream(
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
    """Loops over the chunk, once to summarize and once to finish.

    Rows of several chunks take two launches: the first leaves each chunk's summary in `partials`,
    and the FINAL one folds them and finishes.
    """
    summary: tl.tuple = ()
    if FINAL and partials is not None:
        nothing = fold(job, (summarize(job, load(job, empty_tile(rows), "")),), 1)
        summary = fold(job, (load_partials(partials, rows, nothing, TILING),), 1)
    elif summarize is not None:
        summary = summarize_chunk(job, rows, TILING, load, summarize, fold)

    if not FINAL:
        store_partials(partials, rows, summary)
    elif finish is not None:
        # Backwards, to meet the end of the first pass while it is still in L2.
        STEP: tl.constexpr = TILING.step * TILING.length
        begin, last = loop_bounds(rows, TILING)
        finish_step(job, last_step(rows, TILING), summary, load, finish)
        for back in range(0, last - begin, STEP):
            finish_step(job, whole_step(rows, last - STEP - back, TILING), summary, load, finish)
    return summary


@triton.jit
def summarize_chunk(
    job: tl.tuple,
    rows: Rows,
    TILING: tl.constexpr,
    load: tl.constexpr,
    summarize: tl.constexpr,
    fold: tl.constexpr,
) -> tl.tuple:
    """Each thread keeps a running summary of its own elements. They meet once, at the end."""
    FAR: tl.constexpr = TILING.far and job.wide  # 16 bits would hide the errors that add up
    begin, last = loop_bounds(rows, TILING)
    if rows.wanted.numel == 1:
        begin = tl.where(tl.max(rows.wanted.to(tl.int32)) != 0, begin, last)
    end = load_all(job, last_step(rows, TILING), load, "")
    running = fold(job, summarize_all(job, end, summarize), TILING.threads)
    if FAR:
        running = cast_all(running, tl.float64)
    for done in range(0, last - begin, TILING.step * TILING.length):
        values = load_all(job, whole_step(rows, begin + done, TILING), load, "")
        more = summarize_all(job, values, summarize)
        if FAR:
            more = (cast_all(fold(job, more, TILING.threads), tl.float64),)
        more += (running,)
        running = fold(job, more, TILING.threads)
    return fold(job, (cast_all(running, job.dtype),), 1)


@triton.jit
def finish_step(
    job: tl.tuple, tiles: tl.tuple, summary: tl.tuple, load: tl.constexpr, finish: tl.constexpr
) -> None:
    """All loads come before the first store, which they could not otherwise overtake."""
    CACHE: tl.constexpr = "evict_first" if len(summary) > 0 else ""  # spares what is still to come
    values = load_all(job, tiles, load, CACHE)
    for k in tl.static_range(len(tiles)):
        finish(job, tiles[k], values[k], summary, CACHE)


# These are functions because Triton lets a comprehension's variable leak into the next loop.


@triton.jit
def load_all(job: tl.tuple, tiles: tl.tuple, load: tl.constexpr, CACHE: tl.constexpr) -> tl.tuple:
    return [load(job, tile, CACHE) for tile in tiles]


@triton.jit
def summarize_all(job: tl.tuple, values: tl.tuple, summarize: tl.constexpr) -> tl.tuple:
    return [summarize(job, each) for each in values]


@triton.jit
def cast_all(summary: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    return [part.to(DTYPE) for part in summary]
