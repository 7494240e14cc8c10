"""The mask and the causal rule, as a part of the load step."""

from typing import NamedTuple

import triton
import triton.language as tl

from .tiles import Tile, widen


class Masking(NamedTuple):
    """Rows are numbered over `sizes`; the strides turn that into a mask offset or a query index."""

    number: tl.tensor  # of each row
    sizes: tl.tuple
    mask: tl.tensor  # None, boolean or float
    mask_strides: tl.tuple
    mask_step: tl.tensor  # its stride along the row
    mask_vector: tl.constexpr  # divides all of mask_strides
    query_strides: tl.tuple  # None unless causal


@triton.jit
def project(number: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """sum(index * stride), for the index that `number` stands for."""
    total = 0
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        total += (number % sizes[dim]).to(tl.int64) * strides[dim]
        number //= sizes[dim]
    return total + number.to(tl.int64) * strides[0]


@triton.jit
def load_mask(masking: Masking, tile: Tile, wanted: tl.tensor) -> tl.tensor:
    start = project(masking.number, masking.sizes, masking.mask_strides)
    start = start // masking.mask_vector * masking.mask_vector
    start += tile.leads.to(tl.int64) * masking.mask_step
    offsets = start + tile.lanes.to(tl.int64) * masking.mask_step
    return tl.load(masking.mask + offsets, wanted & tile.valid)


@triton.jit
def visibility(masking: Masking, tile: Tile) -> tl.tuple:
    """Which entries are worth loading (whole vectors of them), and which are not hidden."""
    wanted, visible = tl.full((1, 1, 1), True, tl.int1), tile.valid
    if masking.query_strides is not None:
        query = project(masking.number, masking.sizes, masking.query_strides)
        ahead = query.to(masking.number.dtype) - tile.leads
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
