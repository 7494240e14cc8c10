"""The arithmetic that every kernel shares.

Kernels are compiled with floating-point fusion off, so each operation rounds as it is written:
`x * scale - peak` as one multiply-add would leave a residue at the peak that can overflow.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def read(
    pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, CACHE: tl.constexpr = ""
) -> tl.tensor:
    """Loads floats as DTYPE. Entries outside the mask are undefined."""
    value = tl.load(pointers, mask, eviction_policy=CACHE)
    if INTERPRETED and value.dtype == tl.bfloat16:  # the interpreter's own cast is inexact
        value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value.to(DTYPE)


@triton.jit
def write(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor, CACHE: tl.constexpr = "") -> None:
    """Stores floats, rounded to nearest even."""
    if pointers.dtype.element_ty.primitive_bitwidth == 16:
        value = value.to(tl.float32)  # as torch does; not every chip narrows float64 directly
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:  # the interpreter would truncate
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        value = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, value, mask, eviction_policy=CACHE)


@triton.jit
def exp(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """e**x for x <= 0: within about 2 + |x| units in the last place, or 3 if PRECISE."""
    if x.dtype == tl.float64:
        result = tl.exp(x)
    else:
        if PRECISE:  # -inf would make the correction NaN; e**-128 is zero too
            x = tl.maximum(x, -128.0, propagate_nan=tl.PropagateNan.ALL)
        power = x * 1.4426950408889634  # log2(e)
        result = tl.exp2(power)
        if PRECISE:  # put back what the product's rounding lost
            result = tl.fma(result, tl.fma(power, -0.6931471805599453, x), result)
    return result


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x), with the rounding of the sum divided out. The interpreter has no libdevice."""
    total = 1 + x
    return tl.where(total == 1, x, tl.log(total) * (x / (total - 1)))


@triton.jit
def fold_exponentials(
    peaks: tl.tensor, rests: tl.tensor, APART: tl.constexpr, PRECISE: tl.constexpr
) -> tl.tuple:
    """Folds the summaries along the last axis into one.

    Some logits are summarised by (peak, rest), where `1 + rest` is the sum of exp(x - peak). So a
    single logit is (x, 0), and this one function reduces elements, tiles and splits alike. With
    APART, the peak's own 1 never enters the sum, and a tiny rest keeps its relative accuracy.

    The peak is at least the lowest finite number, so that -inf - peak is -inf; logits that are
    all -inf have a rest of -1. `tl.max` skips NaN, but NaN and +inf both make the rest NaN.
    """
    LOWEST: tl.constexpr = (
        -1.7976931348623157e308 if peaks.dtype == tl.float64 else -3.4028234663852886e38
    )
    peak = tl.maximum(tl.max(peaks, 2), LOWEST)
    gaps = peaks - peak[:, :, None]
    terms = (1 + rests) * exp(gaps, PRECISE)
    if APART:
        ties = tl.sum(tl.where(gaps == 0, 1, 0), 2)
        rest = tl.sum(tl.where(gaps == 0, rests, terms), 2) + (ties - 1)
    else:
        rest = tl.sum(terms, 2) - 1
    return peak, rest


@triton.jit
def fold_sums(job: tl.tuple, parts: tl.tuple) -> tl.tuple:
    """The fold of an op whose summary is only sums."""
    return [tl.sum(part, 2) for part in parts]
