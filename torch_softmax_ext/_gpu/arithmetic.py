"""The arithmetic that every kernel shares.

Kernels are compiled with floating-point fusion off, so each operation rounds as it is written:
`x * scale - peak` as one multiply-add would leave a residue at the peak that can overflow.
"""

import math

import triton
import triton.language as tl

from .tiles import INTERPRETED

LN2 = tl.constexpr(math.log(2))


@triton.jit
def exp(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """e**x for x <= 0: within about 2 + |x| units in the last place, or 3 if PRECISE.

    A result that would be subnormal is zero, as it has too few digits to be scaled afterwards.
    """
    if x.dtype == tl.float64:
        result = tl.where(x < -708.3964185322641, 0, tl.exp(x))
    else:
        if PRECISE:  # -inf would make the correction NaN; e**-128 is zero too
            x = tl.maximum(x, -128.0, propagate_nan=tl.PropagateNan.ALL)
        power = x * 1.4426950408889634  # log2(e)
        result = tl.exp2(power)
        if INTERPRETED:  # a GPU's instruction does this itself
            result = tl.where(power < -126, 0, result)
        if PRECISE:  # put back what the product's rounding lost
            result = tl.fma(result, tl.fma(power, -LN2, x), result)
    return result


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x), with the rounding of the sum divided out. The interpreter has no libdevice."""
    total = 1 + x
    return tl.where(total == 1, x, tl.log(total) * (x / (total - 1)))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """e**x - 1 for -1 < x <= 0, with the error of the exponential divided out."""
    power = exp(x, False)
    return tl.where(power == 1, x, (power - 1) * (x / tl.log(power)))


@triton.jit
def sum_both(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Two sums along the last axis in one reduction, so that neither waits in registers."""
    # The interpreter would add the pairs one by one, in Python.
    return (tl.sum(a, 2), tl.sum(b, 2)) if INTERPRETED else tl.reduce((a, b), 2, add_pairs)


@triton.jit
def add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return a + c, b + d


@triton.jit
def fold_exponentials(
    peaks: tl.tensor, rests: tl.tensor, APART: tl.constexpr, PRECISE: tl.constexpr
) -> tl.tuple:
    """Folds the summaries along the last axis into one.

    Some logits are summarised by (peak, rest), where `1 + rest` is the sum of exp(x - peak). So a
    single logit has no rest, and this one function reduces elements, tiles and splits alike. With
    APART, the peak's own 1 never enters the sum, and a tiny rest keeps its relative accuracy.

    The peak is at least the lowest finite number, so that -inf - peak is -inf; logits that are
    all -inf have a rest of -1. `tl.max` skips NaN, but NaN and +inf both make the rest NaN.
    """
    LOWEST: tl.constexpr = (
        -1.7976931348623157e308 if peaks.dtype == tl.float64 else -3.4028234663852886e38
    )
    peak = tl.maximum(tl.max(peaks, 2), LOWEST)
    terms = exp(peaks - peak[:, :, None], PRECISE)
    ones = tl.where(terms == 1, 1.0, 0.0).to(terms.dtype)
    others = terms - ones if APART else terms
    if rests is not None:
        others += rests * terms
    if APART:
        rest, ties = sum_both(others, ones)
        rest += ties - 1
    else:
        rest = tl.sum(others, 2) - 1
    return peak, rest


@triton.jit
def fold_sums(job: tl.tuple, parts: tl.tuple) -> tl.tuple:
    """The fold of an op whose summary is only sums."""
    return [tl.sum(part, 2) for part in parts]
