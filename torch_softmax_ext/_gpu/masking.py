"""The mask and the causal rule, as a part of the load step."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arithmetic import read
from .traversal import Tile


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
def mask_pointers(masking: Masking, tile: Tile) -> tl.tensor:
    start = project(masking.number, masking.sizes, masking.mask_strides)
    start = start // masking.mask_vector * masking.mask_vector
    return masking.mask + start + tile.columns.to(tl.int64) * masking.mask_step


@triton.jit
def visibility(masking: Masking, tile: Tile) -> tl.tuple:
    """Which entries are worth loading (whole vectors of them), and which are not hidden."""
    wanted, visible = tile.valid, tile.valid
    if masking.query_strides is not None:
        query = project(masking.number, masking.sizes, masking.query_strides)
        query = query.to(masking.number.dtype)
        wanted &= tile.leads <= query
        visible &= tile.columns <= query
    if masking.mask is not None and masking.mask.dtype.element_ty == tl.int1:
        visible &= tl.load(mask_pointers(masking, tile), wanted)
    return wanted, visible


@triton.jit
def add_float_mask(masking: Masking, tile: Tile, wanted: tl.tensor, x: tl.tensor) -> tl.tensor:
    if masking.mask is not None and masking.mask.dtype.element_ty != tl.int1:
        x += read(mask_pointers(masking, tile), wanted, x.dtype)
    return x
