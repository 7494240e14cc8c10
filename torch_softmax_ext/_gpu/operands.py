"""What the C++ routes say about a call's tensors, in the terms of the plan and of the kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from .plan import VECTOR_BYTES, Shape, Work
from .tiles import Divisor, Layout


class Form(NamedTuple):
    """All that a compiled kernel may assume of a tensor."""

    dtype: torch.dtype
    aligned: bool  # it starts on a vector
    # Along the dims that number the rows, and then along the length. None unless the tiles walk it.
    strides: tuple[int, ...] | None


def divisor(size: int) -> Divisor:
    """The multiplier is made odd, or Triton would compile apart for multiples of 16."""
    shift = (size - 1).bit_length()
    return Divisor(size, shift << 32 | (2 ** (31 + shift) // size + 1) | 1)


def with_known_zeros(strides: Sequence[int]) -> tuple[int | tl.constexpr, ...]:
    """A kernel then spends nothing on finding its index along a dim that is broadcast."""
    return tuple(stride or tl.constexpr(0) for stride in strides)


class Geometry:
    """Dims of these sizes number the rows. With an `inner` size, that is a part of the last."""

    def __init__(self, shape: Sequence[int], sizes: Sequence[int]) -> None:
        self.shape = Shape(*shape)
        self.outer_sizes = (*sizes[:-1], sizes[-1] // self.shape.inner)
        self.divisors = tuple(map(divisor, self.outer_sizes[1:]))
        _, length, inner = shape
        outer = [
            math.prod(self.outer_sizes[dim + 1 :]) * length * inner for dim in range(len(sizes))
        ]
        self.dense = self._normalize(outer, inner, 1)

    def strides(self, form: Form) -> tuple[int, ...]:
        """Along each outer dim, then along a column (0 for rows), and last along a vector."""
        assert form.strides is not None
        *slower, fastest, step = form.strides
        inner = self.shape.inner
        return self._normalize([*slower, fastest * inner], step, fastest if inner > 1 else step)

    def layout(self, form: Form | None, lead: Form | None = None) -> Layout | None:
        """None for a tensor that lies like the lead, which by default is dense."""
        if form is None or form.strides is None:
            return None
        strides = self.strides(form)
        if strides == (self.dense if lead is None else self.strides(lead)):
            return None
        *outer, step = (stride * form.dtype.itemsize for stride in strides[:-1])
        return Layout(with_known_zeros(outer), step, strides[-1])

    def work(self, data: Sequence[Form], held: int, dtype: torch.dtype, **passes: bool) -> Work:
        """The work of an op that holds `held` values of `dtype` for each element of the data."""
        itemsize = max(form.dtype.itemsize for form in data)
        aligned = all(form.aligned for form in data)
        strides = [self.strides(form) for form in data]
        jumps = [stride for each in strides for stride in each[:-1]]
        vector = math.gcd(VECTOR_BYTES // itemsize, *jumps) if aligned else 1
        alike = aligned and all(each == self.dense for each in strides)
        # A float64 value takes two registers, and its exp as many again.
        registers = held * (4 if dtype == torch.float64 else 1)
        return Work(itemsize, registers, vector, alike, **passes)

    def _normalize(self, outer: Sequence[int], step: int, unit: int) -> tuple[int, ...]:
        used = [stride * (size > 1) for stride, size in zip(outer, self.outer_sizes, strict=True)]
        return *used, step * (self.shape.inner > 1), unit
