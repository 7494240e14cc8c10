"""Which elements a program works on, and how they are read and written.

A program claims some rows and sees them through tiles of shape (outer, inner, length): rows when
the tile's inner extent is 1, and columns otherwise.

Wide accesses come from arithmetic that the compiler can follow, such as `n // 8 * 8`, and from its
own check of each pointer. There is no alignment hint here that could be false.

A ragged row starts anywhere in a vector, so it is a head, a body of whole vectors, and a tail. Its
first tile holds them in the order tail, head, body. The two loose ends, which are read and written
by element, are then in slots that the compiler knows, and the other slots pay nothing for them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Rows(NamedTuple):
    """The rows of one program. Each field broadcasts to (outer, inner, 1)."""

    number: tl.tensor  # its place among the tensor's outer * inner rows
    exists: tl.tensor  # false where the tile overhangs the tensor
    length: tl.tensor
    stride: tl.tensor  # between its elements
    head: tl.tensor  # elements before its body: none unless ragged
    body: tl.tensor  # elements in whole vectors: all unless ragged
    start: tl.tensor  # the body's offset in memory


class Tile(NamedTuple):
    """Some elements of the rows. Each field broadcasts to (outer, inner, length).

    An element's column is `leads + lanes`. A condition on the leads alone keeps accesses wide.
    """

    leads: tl.tensor  # the column of the vector's first element
    lanes: tl.tensor  # the place in that vector
    start: tl.tensor
    offsets: tl.tensor  # in memory, from the start
    inside: tl.tensor  # the row has such a column
    valid: tl.tensor  # and the tensor has such a row
    whole: tl.tensor  # and it is in the body
    loose: tl.tensor  # or in the head or the tail


@triton.jit
def claim(outer: tl.tensor, length: tl.tensor, inner: tl.tensor, TILING: tl.constexpr) -> Rows:
    """The rows of this program."""
    INDEX: tl.constexpr = tl.int64 if TILING.huge else tl.int32
    VECTOR: tl.constexpr = TILING.vector
    program, length = tl.program_id(0).to(INDEX), length.to(INDEX)
    stacked = tl.arange(0, TILING.outer)[:, None, None]
    head = 0
    body = length
    if TILING.inner > 1:
        stride = inner.to(INDEX) // VECTOR * VECTOR
        across = (stride + TILING.inner - 1) // TILING.inner
        o = program // across * TILING.outer + stacked
        i = program % across * TILING.inner + tl.arange(0, TILING.inner)[None, :, None]
        number, exists = o * stride + i, (o < outer) & (i < stride)
        start = o.to(tl.int64) * length * stride + i
    else:
        stride = 1
        number = program * TILING.outer + stacked
        exists = number < outer if TILING.outer > 1 else tl.full(number.shape, True, tl.int1)
        start = number.to(tl.int64) * length
        if TILING.ragged:
            head = -start.to(INDEX) & (VECTOR - 1)
        # Both are multiples of the vector already, or become so; now the compiler knows it.
        start = (start + head) // VECTOR * VECTOR
        body = (length - head) // VECTOR * VECTOR
    return Rows(number, exists, length, stride, head, body, start)


@triton.jit
def tile_at(rows: Rows, step: tl.tensor, TILING: tl.constexpr) -> Tile:
    """The tile that is `step` tiles along the rows."""
    VECTOR: tl.constexpr = TILING.vector if TILING.inner == 1 else 1
    slots = tl.arange(0, TILING.length)[None, None, :]
    lanes = slots % VECTOR if VECTOR > 1 else tl.full((1, 1, 1), 0, tl.int32)
    # Where slot 0 falls in the body. It is added apart from the slots, which are mostly constants.
    first = tl.cast(step, rows.length.dtype) * TILING.length - (2 * VECTOR if TILING.ragged else 0)
    start = rows.start + first.to(tl.int64) * rows.stride
    leads = rows.head + first + slots // VECTOR * VECTOR
    inside = slots < rows.body - first
    if not TILING.looped and TILING.length > VECTOR:
        inside |= slots < TILING.length // 2  # the tile is the smallest that fits: fewer masks
    whole = inside & rows.exists
    loose = tl.full((1, 1, 1), False, tl.int1)
    if TILING.ragged:
        ends = slots < tl.where(first < 0, 2 * VECTOR, 0)
        ends &= slots < 2 * VECTOR  # true already, but this much is known when compiling
        to_tail = (ends & (slots < VECTOR)).to(first.dtype) * (rows.body + 2 * VECTOR)
        start, leads = start + to_tail, leads + to_tail
        # Unsigned, so that one comparison also rules out the columns before the row.
        UNSIGNED: tl.constexpr = tl.uint64 if TILING.huge else tl.uint32
        limit = tl.where(ends & rows.exists, rows.length, 0)
        loose = (leads + lanes).to(UNSIGNED) < limit.to(UNSIGNED)
        whole &= ~ends
        inside = whole | loose
    offsets = slots if TILING.inner == 1 else slots.to(tl.int64) * rows.stride
    return Tile(leads, lanes, start, offsets, inside, whole | loose, whole, loose)


@triton.jit
def empty_tile(rows: Rows) -> Tile:
    """A tile with no valid element, whose summary is that of nothing."""
    zero = tl.full((1, 1, 1), 0, tl.int32)
    never = tl.full(rows.exists.shape, False, tl.int1)
    return Tile(zero, zero, rows.start, zero, never, never, never, never)


@triton.jit
def read(
    data: tl.tensor, tile: Tile, wanted: tl.tensor, DTYPE: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    """The tile's values as DTYPE; undefined unless valid and in a `wanted` vector."""
    pointers = data + tile.start + tile.offsets
    whole = tl.load(pointers, tile.whole & wanted, eviction_policy=CACHE)
    loose = tl.load(pointers, tile.loose & wanted)
    return tl.where(tile.loose, widen(loose, DTYPE), widen(whole, DTYPE))


@triton.jit
def write(data: tl.tensor, tile: Tile, value: tl.tensor, CACHE: tl.constexpr) -> None:
    """Stores the tile's valid elements, rounded to nearest even."""
    DTYPE: tl.constexpr = data.dtype.element_ty
    if DTYPE.primitive_bitwidth == 16:
        value = value.to(tl.float32)  # as torch does; not every chip narrows float64 directly
    if INTERPRETED and DTYPE.is_bf16():  # the interpreter would truncate
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        value = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    pointers = data + tile.start + tile.offsets
    tl.store(pointers, value, tile.whole, eviction_policy=CACHE)
    tl.store(pointers, value, tile.loose)


@triton.jit
def widen(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and value.dtype == tl.bfloat16:  # the interpreter's own cast is inexact
        value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value.to(DTYPE)
