"""The mask and the causal rule, as a part of the load step."""

from typing import NamedTuple

import triton
import triton.language as tl

from .tiles import Operand, Tile, read


class Masking(NamedTuple):
    mask: Operand | None  # boolean or float
    query: tl.tensor  # None unless causal: the last column that each row sees


@triton.jit
def visibility(masking: Masking, tile: Tile) -> tl.tuple:
    """Which vectors are worth loading, and which entries are inside the row and not hidden."""
    wanted, visible = tl.full((1, 1, 1), True, tl.int1), tile.inside
    if masking.query is not None:
        ahead = masking.query - tile.leads
        wanted &= ahead >= 0
        visible &= ahead >= tile.lanes
    if masking.mask is not None and masking.mask.data.dtype.element_ty == tl.int1:
        visible &= read(masking.mask, tile, wanted, tl.int1, "")
    return wanted, visible


@triton.jit
def add_float_mask(masking: Masking, tile: Tile, wanted: tl.tensor, x: tl.tensor) -> tl.tensor:
    if masking.mask is not None and masking.mask.data.dtype.element_ty != tl.int1:
        x += read(masking.mask, tile, wanted, x.dtype, "")
    return x
