"""How one launch passes the summaries of a row's chunks on to the next."""

import triton
import triton.language as tl

from .tiles import Rows

SUMMARY_SIZE = tl.constexpr(4)  # the most numbers that any op keeps for a row


@triton.jit
def slots_of(partials: tl.tensor, rows: Rows, split: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    INNER: tl.constexpr = rows.inner.shape[1]
    chunk = rows.group.to(tl.int64) * rows.splits + split
    return partials + (chunk * SUMMARY_SIZE + PART) * INNER + tl.arange(0, INNER)[None, :, None]


@triton.jit
def store_partials(partials: tl.tensor, rows: Rows, summary: tl.tuple) -> None:
    for k in tl.static_range(len(summary)):
        tl.store(slots_of(partials, rows, rows.split, k), summary[k])


@triton.jit
def load_partials(
    partials: tl.tensor, rows: Rows, nothing: tl.tuple, TILING: tl.constexpr
) -> tl.tuple:
    """Every chunk's summary side by side, padded with `nothing`."""
    splits = tl.arange(0, TILING.splits)[None, None, :]
    summaries: tl.tuple = ()
    for k in tl.static_range(len(nothing)):
        part = tl.load(slots_of(partials, rows, splits, k), splits < rows.splits)
        summaries += (tl.where(splits < rows.splits, part, nothing[k]),)
    return summaries
