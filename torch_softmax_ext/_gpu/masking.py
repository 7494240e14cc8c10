"""The mask and the causal rule, as a part of the load step."""

from typing import NamedTuple

import triton
import triton.language as tl

from .tiles import Tile, widen


class Masking(NamedTuple):
    mask: tl.tensor  # None, or a pointer to each row's mask, boolean or float
    step: tl.tensor  # the mask's stride along the row
    query: tl.tensor  # None unless causal: the last column that each row sees


@triton.jit
def project(number: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """sum(index * strides), for the index into `sizes` that a row's number stands for."""
    total = 0
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        total += (number % sizes[dim]).to(tl.int64) * strides[dim]
        number //= sizes[dim]
    return total + number.to(tl.int64) * strides[0]


@triton.jit
def load_mask(masking: Masking, tile: Tile, wanted: tl.tensor) -> tl.tensor:
    vectors = masking.mask + tile.leads.to(tl.int64) * masking.step
    return tl.load(vectors + tile.lanes.to(tl.int64) * masking.step, wanted & tile.valid)


@triton.jit
def visibility(masking: Masking, tile: Tile) -> tl.tuple:
    """Which vectors are worth loading, and which entries are valid and not hidden."""
    wanted, visible = tl.full((1, 1, 1), True, tl.int1), tile.valid
    if masking.query is not None:
        ahead = masking.query - tile.leads
        wanted &= ahead >= 0
        visible &= ahead >= tile.lanes
    if masking.mask is not None and masking.mask.dtype.element_ty == tl.int1:
        visible &= load_mask(masking, tile, wanted)
    return wanted, visible


@triton.jit
def add_float_mask(masking: Masking, tile: Tile, wanted: tl.tensor, x: tl.tensor) -> tl.tensor:
    if masking.mask is not None and masking.mask.dtype.element_ty != tl.int1:
        x += widen(load_mask(masking, tile, wanted), x.dtype)
    return x
