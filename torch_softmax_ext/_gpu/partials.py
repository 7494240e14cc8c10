"""How the programs that share a row pass on the summaries of their chunks.

`partials` holds the numbers as integers. Where programs wait for each other it starts as UNWRITTEN,
so each number is its own flag, and no order between accesses is needed.
"""

import triton
import triton.language as tl

from .tiles import INTERPRETED, Rows

SUMMARY_SIZE = tl.constexpr(4)  # the most numbers that any op keeps for a row
UNWRITTEN = tl.constexpr(-1)  # a NaN that no arithmetic makes. If one did, it would only cost time
# How often a program looks for the others' summaries: for about a millisecond, where the usual wait
# is a microsecond. The interpreter runs one program at a time.
PATIENCE = tl.constexpr(1 if INTERPRETED else 2000)


@triton.jit
def slots_of(partials: tl.tensor, rows: Rows, split: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    INNER: tl.constexpr = rows.inner.shape[1]
    chunk = rows.group.to(tl.int64) * rows.splits + split
    return partials + (chunk * SUMMARY_SIZE + PART) * INNER + tl.arange(0, INNER)[None, :, None]


@triton.jit
def store_partials(partials: tl.tensor, rows: Rows, split: tl.tensor, summary: tl.tuple) -> None:
    for k in tl.static_range(len(summary)):
        bits = summary[k].to(partials.dtype.element_ty, bitcast=True)
        tl.store(slots_of(partials, rows, split, k), bits, cache_modifier=".cg")


@triton.jit
def load_partials(
    partials: tl.tensor, rows: Rows, nothing: tl.tuple, TILING: tl.constexpr
) -> tl.tuple:
    """Every chunk's summary side by side, padded with `nothing`, and whether one is missing.

    The padding gives each thread numbers of its own to read. If two read the same one, they might
    disagree on whether it is there.
    """
    splits = tl.arange(0, TILING.splits)[None, None, :]
    summaries: tl.tuple = ()
    missing = False
    for k in tl.static_range(len(nothing)):
        bits = tl.load(slots_of(partials, rows, splits, k), splits < rows.splits, 0, volatile=True)
        part = bits.to(nothing[k].dtype, bitcast=True)
        summaries += (tl.where(splits < rows.splits, part, nothing[k]),)
        missing |= bits == UNWRITTEN
    return summaries, tl.max(missing.to(tl.int32)) != 0


@triton.jit
def await_partials(
    partials: tl.tensor, rows: Rows, nothing: tl.tuple, TILING: tl.constexpr
) -> tl.tuple:
    """The same, as soon as none is missing or the program's patience is spent."""
    summaries, missing = load_partials(partials, rows, nothing, TILING)
    tries = 0
    while missing & (tries < PATIENCE):
        summaries, missing = load_partials(partials, rows, nothing, TILING)
        tries += 1
    return summaries, missing
