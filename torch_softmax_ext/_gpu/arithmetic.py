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
