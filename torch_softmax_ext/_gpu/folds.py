"""Reductions of several tiles along their length.

Each leaves WIDTH numbers for a row. If that is the number of threads along a row, every thread
reduces only its own elements, and none waits for another. If it is 1, the whole program does.
A scalar in a summary stands for zero, and costs nothing.
"""

import triton
import triton.language as tl

from .arithmetic import exp


@triton.jit
def fold_exponentials(
    summaries: tl.tuple, WIDTH: tl.constexpr, APART: tl.constexpr, PRECISE: tl.constexpr
) -> tl.tuple:
    """Folds summaries that start with (peak, rest), where `1 + rest` is the sum of exp(x - peak).

    A single logit is its own peak, with a rest of zero, so this one function reduces elements,
    threads and chunks alike. With APART, the peak's own 1 never enters the sum, and a tiny rest
    keeps its relative accuracy.

    The peak is at least the lowest finite number, so that -inf - peak is -inf; logits that are
    all -inf have a rest of -1. The maximum skips NaN, but NaN and +inf both make the rest NaN.
    """
    DTYPE: tl.constexpr = summaries[0][0].dtype
    LOWEST: tl.constexpr = -1.7976931348623157e308 if DTYPE.is_fp64() else -3.4028234663852886e38
    peak = tl.maximum(reduce_tiles([summary[0] for summary in summaries], WIDTH, True), LOWEST)
    others: tl.tuple = ()
    ties: tl.tuple = ()
    for k in tl.static_range(len(summaries)):
        terms = exp(summaries[k][0] - spread(peak, summaries[k][0]), PRECISE)
        ones = tl.where(terms == 1, 1.0, 0.0).to(DTYPE)
        part = terms - ones if APART else terms
        if len(summaries[k][1].shape) > 0:
            part = tl.fma(summaries[k][1], terms, part)
        others += (part,)
        ties += (ones,)
    return peak, total(others, WIDTH) + (total(ties, WIDTH) - 1 if APART else -1)


@triton.jit
def fold_sums(job: tl.tuple, summaries: tl.tuple, WIDTH: tl.constexpr) -> tl.tuple:
    """The fold of an op whose summary is only sums."""
    sums: tl.tuple = ()
    for k in tl.static_range(len(summaries[0])):
        sums += (total([summary[k] for summary in summaries], WIDTH),)
    return sums


@triton.jit
def total(tiles: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    return reduce_tiles(tiles, WIDTH, False)


@triton.jit
def reduce_tiles(tiles: tl.tuple, WIDTH: tl.constexpr, MAXIMUM: tl.constexpr) -> tl.tensor:
    """Tiles of the first one's length are combined before they are shortened."""
    result = tiles[0]
    for k in tl.static_range(1, len(tiles)):
        if tiles[k].shape[2] == tiles[0].shape[2]:
            result = combine(result, tiles[k], MAXIMUM)
    result = shorten(result, WIDTH, MAXIMUM)
    for k in tl.static_range(1, len(tiles)):
        if tiles[k].shape[2] != tiles[0].shape[2]:
            result = combine(result, shorten(tiles[k], WIDTH, MAXIMUM), MAXIMUM)
    return result


@triton.jit
def combine(a: tl.tensor, b: tl.tensor, MAXIMUM: tl.constexpr) -> tl.tensor:
    return tl.maximum(a, b) if MAXIMUM else a + b


@triton.jit
def shorten(tile: tl.tensor, WIDTH: tl.constexpr, MAXIMUM: tl.constexpr) -> tl.tensor:
    """Reduces runs of neighbours to one number each."""
    RUN: tl.constexpr = tile.shape[2] // WIDTH
    if WIDTH == 1:  # after a reshape, the compiler would give every thread the whole tile
        tile = tl.max(tile, 2, keep_dims=True) if MAXIMUM else tl.sum(tile, 2, keep_dims=True)
    elif RUN > 1:
        runs = tl.reshape(tile, (tile.shape[0], tile.shape[1], WIDTH, RUN))
        tile = tl.max(runs, 3) if MAXIMUM else tl.sum(runs, 3)
    return tile


@triton.jit
def spread(folded: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Repeats each number of a fold for the run of the tile that it came from."""
    WIDTH: tl.constexpr = folded.shape[2]
    if WIDTH > 1 and tile.shape[2] > WIDTH:
        runs = tl.broadcast_to(
            folded[:, :, :, None], (tile.shape[0], tile.shape[1], WIDTH, tile.shape[2] // WIDTH)
        )
        folded = tl.reshape(runs, tile.shape)
    return folded
