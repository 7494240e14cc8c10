"""Which elements a program works on, and how they are read and written.

A program claims a chunk of some rows, and sees it as tiles of shape (outer, inner, length): rows
when the inner extent is 1, and columns otherwise. A tile gives each thread one vector of a row, so
the plan decides how many threads share a row, and a row may take any number of tiles.

A ragged row starts anywhere in a vector. It is a head, a body of whole vectors, and a tail. The
head and the tail share a small tile of their own, which is read and written by element.

Wide accesses come from arithmetic that the compiler can follow, such as `n // 8 * 8`, and from its
own check of each argument. There is no alignment hint here that could be false.
"""

from typing import NamedTuple

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# The arguments that every kernel hands to `claim`. No kernel is compiled for their values.
SHAPE = ["outer", "length", "inner", "splits", "chunk"]


class Layout(NamedTuple):
    """Where a tensor's elements lie.

    Triton notes which arguments are 1 or a multiple of 16. In these units, that tells it whether
    vectors are contiguous and aligned.
    """

    strides: tl.tuple  # in bytes, for each dim that makes up `outer`
    step: tl.tensor  # in bytes, along the length of a column
    unit: tl.tensor  # in elements, along a vector: the length of a row, or `inner`


class Divisor(NamedTuple):
    """A size, with what it takes to divide a number below 2**30 by it in one multiplication."""

    value: tl.tensor
    reciprocal: tl.tensor  # a shift, above the 32 bits of a multiplier


class Rows(NamedTuple):
    """The rows of one program, and its chunk of them. A field broadcasts to (outer, inner, 1)."""

    outer: tl.tensor  # the index along `outer`
    inner: tl.tensor
    number: tl.tensor  # the place among the tensor's outer * inner rows
    exists: tl.tensor  # false where the tile overhangs the tensor
    length: tl.tensor
    head: tl.tensor  # elements before the body: none unless ragged
    body: tl.tensor  # elements in whole vectors: all unless ragged
    start: tl.tensor  # the body's offset in the lead, the tensor that the tiles are aligned to
    step: tl.tensor  # and the lead's stride along the length
    group: tl.tensor  # the number of these rows among the programs' groups of rows
    split: tl.tensor  # which chunk of them is this program's
    splits: tl.tensor
    chunk: tl.tensor  # elements in each chunk but the last
    wanted: tl.tensor  # the rows to read


class Operand(NamedTuple):
    """One tensor's part of the rows."""

    data: tl.tensor
    start: tl.tensor  # the offset of each row's body
    step: tl.tensor


class Tile(NamedTuple):
    """Some elements of the rows. Each field broadcasts to (outer, inner, length).

    An element's column is `leads + lanes`. A condition on the leads alone keeps accesses wide.
    """

    first: tl.tensor  # an element lies `first + slots` after the start of the body
    slots: tl.tensor
    leads: tl.tensor  # the column of the vector's first element
    lanes: tl.tensor  # the place in that vector
    inside: tl.tensor  # the row has such a column
    readable: tl.tensor  # and the row is wanted
    writable: tl.tensor  # or it exists


@triton.jit
def claim(
    lead: tl.tensor, layout: Layout, sizes: tl.tuple, shape: tl.tuple, TILING: tl.constexpr
) -> Rows:
    """The rows of this program. The lead is dense if it has no `layout`."""
    INDEX: tl.constexpr = tl.int64 if TILING.huge else tl.int32
    VECTOR: tl.constexpr = TILING.vector
    outer, length, inner, splits, chunk = [tl.cast(size, INDEX) for size in shape]
    group, split = tl.program_id(0).to(INDEX), tl.zeros((), INDEX)
    if TILING.chunked:
        group, split = divide(group, splits)
    o = tl.arange(0, TILING.outer)[:, None, None]
    i = tl.zeros((1, 1, 1), INDEX)
    if TILING.inner > 1:
        inner = inner // VECTOR * VECTOR
        down, across = divide(group, (inner + TILING.inner - 1) // TILING.inner)
        o += down * TILING.outer
        i = across * TILING.inner + tl.arange(0, TILING.inner)[None, :, None]
        wanted = i < inner
    else:
        inner = 1
        o += group * TILING.outer
        wanted = tl.full((1, 1, 1), True, tl.int1)
    exists = wanted
    if TILING.outer > 1:  # a row past the end reads the last one again, which takes no mask
        exists &= o < outer
        o = tl.minimum(o, outer - 1)

    if layout is None:
        start, step, across_offsets = o.to(tl.int64) * length * inner, inner, i
    else:
        start, step, across_offsets = offsets_in(lead, layout, sizes, o, i)
    head = 0
    body = length
    # What is rounded here is a multiple of the vector already; now the compiler knows it.
    if TILING.inner > 1:
        step = step // VECTOR * VECTOR
    else:
        if TILING.ragged:
            head = -start.to(INDEX) & (VECTOR - 1)
        body = (length - head) // VECTOR * VECTOR
    start = (start + head) // VECTOR * VECTOR + across_offsets
    chunk = chunk // TILING.length * TILING.length
    number = o * inner + i
    return Rows(
        o, i, number, exists, length, head, body, start, step, group, split, splits, chunk, wanted
    )


@triton.jit
def only(rows: Rows, wanted: tl.tensor) -> Rows:
    """The same rows, of which the others will not be read."""
    return Rows(*rows[:-1], wanted)


@triton.jit
def locate(data: tl.tensor, layout: Layout, sizes: tl.tuple, rows: Rows) -> Operand:
    """The rows in a tensor, which lies like the lead if it has no `layout`."""
    if layout is None:
        start, step = rows.start, rows.step
    else:
        start, step, across_offsets = offsets_in(data, layout, sizes, rows.outer, rows.inner)
        start += across_offsets + tl.cast(rows.head, tl.int64) * step
    return Operand(data, start, step)


@triton.jit
def offsets_in(
    data: tl.tensor, layout: Layout, sizes: tl.tuple, o: tl.tensor, i: tl.tensor
) -> tl.tuple:
    """In elements: the offsets along `outer`, the stride of a row, and those along `inner`."""
    ITEMSIZE: tl.constexpr = (data.dtype.element_ty.primitive_bitwidth + 7) // 8
    start = project(o, sizes, [stride // ITEMSIZE for stride in layout.strides])
    step = layout.step // ITEMSIZE if i.shape[1] > 1 else layout.unit
    return start, step, i.to(tl.int64) * layout.unit


@triton.jit
def project(number: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """sum(index * strides), for the index that a number stands for. `sizes` lacks the first dim."""
    total = 0
    for dim in tl.static_range(len(strides) - 1, 0, -1):
        number, index = divide_by(number, sizes[dim - 1])
        total += index.to(tl.int64) * strides[dim]
    return total + number.to(tl.int64) * strides[0]


@triton.jit
def divide(number: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    """The quotient and the remainder. Neither is negative, and unsigned division is shorter."""
    UNSIGNED: tl.constexpr = tl.uint64 if number.dtype == tl.int64 else tl.uint32
    divisor = tl.cast(divisor, number.dtype)
    quotient = (number.to(UNSIGNED) // divisor.to(UNSIGNED)).to(number.dtype)
    return quotient, number - quotient * divisor


@triton.jit
def divide_by(number: tl.tensor, divisor: Divisor) -> tl.tuple:
    """The same, in a third of the instructions."""
    if number.dtype == tl.int64:
        quotient = number // divisor.value
    else:
        product = tl.umulhi(number.to(tl.uint32) * 2, divisor.reciprocal.to(tl.uint32))
        # Unsigned, or the interpreter would take the multiplier's top bit for a sign.
        shift = divisor.reciprocal.to(tl.uint64) >> 32
        quotient = (product >> shift.to(tl.uint32)).to(tl.int32)
    return quotient, number - quotient * divisor.value


@triton.jit
def loop_bounds(rows: Rows, TILING: tl.constexpr) -> tl.tuple:
    """Where a chunk begins, and where its last step does. The steps before that are whole."""
    begin = rows.split * rows.chunk
    last = begin
    if TILING.step:
        STEP: tl.constexpr = TILING.step * TILING.length
        longest = rows.length // TILING.vector * TILING.vector if TILING.ragged else rows.length
        last += (tl.minimum(longest - begin, rows.chunk) - 1) // STEP * STEP
    return begin, last


@triton.jit
def whole_step(rows: Rows, first: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """The tiles of one step of a loop."""
    tiles: tl.tuple = ()
    for k in tl.static_range(tl.constexpr(TILING.step)):
        tiles += (body_tile(rows, first, k, TILING, True),)
    return named(tiles)


@triton.jit
def last_step(rows: Rows, TILING: tl.constexpr) -> tl.tuple:
    """The tiles that end a chunk, which are all of it unless there is a loop."""
    first = loop_bounds(rows, TILING)[1]
    tiles: tl.tuple = ()
    for k in tl.static_range(tl.constexpr(TILING.last)):
        tiles += (body_tile(rows, first, k, TILING, k < TILING.whole),)
    if TILING.ragged:
        tiles += (edge_tile(rows, TILING),)
    return named(tiles)


@triton.jit
def named(tiles: tl.tuple) -> tl.tuple:
    """In Triton 3.6, a tuple that is appended to another loses the names of its fields."""
    return [Tile(*tile) for tile in tiles]


@triton.jit
def body_tile(
    rows: Rows, step: tl.tensor, K: tl.constexpr, TILING: tl.constexpr, WHOLE: tl.constexpr
) -> Tile:
    """Tile K of the step that starts at `step`."""
    first, slots = step + K * TILING.length, tl.arange(0, TILING.length)[None, None, :]
    inside = tl.full((1, 1, 1), True, tl.int1) if WHOLE else slots < rows.body - first
    tile = make_tile(rows, first, slots, inside, TILING.length // TILING.threads)
    # Added in int64, where it cannot wrap, the constant becomes a part of the load instruction.
    return Tile(tl.cast(step, tl.int64) + K * TILING.length, *tile[1:])


@triton.jit
def edge_tile(rows: Rows, TILING: tl.constexpr) -> Tile:
    """The head and then the tail, which belong to the first chunk."""
    # Within one warp, unless each thread needs a slot for its running summary.
    WIDTH: tl.constexpr = TILING.threads if TILING.step or TILING.threads < 32 else 32
    slots = tl.arange(0, WIDTH)[None, None, :]
    first = tl.where(slots < rows.head, 0, rows.body) - rows.head
    return make_tile(
        rows, first, slots, slots < tl.where(rows.split == 0, rows.length - rows.body, 0), 1
    )


@triton.jit
def empty_tile(rows: Rows) -> Tile:
    """A tile with no element inside, whose summary is that of nothing."""
    zero = tl.zeros((1, 1, 1), tl.int32)
    return make_tile(rows, zero, zero, zero != 0, 1)


@triton.jit
def make_tile(
    rows: Rows, first: tl.tensor, slots: tl.tensor, inside: tl.tensor, VECTOR: tl.constexpr
) -> Tile:
    leads = rows.head + first + slots // VECTOR * VECTOR
    lanes = slots % VECTOR if VECTOR > 1 else tl.zeros((1, 1, 1), tl.int32)
    return Tile(first, slots, leads, lanes, inside, inside & rows.wanted, inside & rows.exists)


@triton.jit
def pointers_to(operand: Operand, tile: Tile) -> tl.tensor:
    # In this order, rows share the first sum, and the tiles of a step differ by a constant.
    slots = operand.data + tile.slots.to(tl.int64) * operand.step + operand.start
    return slots + tile.first.to(tl.int64) * operand.step


@triton.jit
def read(
    operand: Operand, tile: Tile, wanted: tl.tensor, DTYPE: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    """The tile's values as DTYPE; undefined unless readable and in a `wanted` vector."""
    values = tl.load(pointers_to(operand, tile), tile.readable & wanted, eviction_policy=CACHE)
    return widen(values, DTYPE)


@triton.jit
def write(operand: Operand, tile: Tile, values: tl.tensor, CACHE: tl.constexpr) -> None:
    pointers = pointers_to(operand, tile)
    tl.store(pointers, narrow(values, pointers), tile.writable, eviction_policy=CACHE)


@triton.jit
def widen(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and values.dtype == tl.bfloat16:  # the interpreter's own cast is inexact
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def narrow(values: tl.tensor, pointers: tl.tensor) -> tl.tensor:
    """The values in the dtype that the pointers store, rounded to nearest even."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if DTYPE.primitive_bitwidth == 16:
        values = values.to(tl.float32)  # as torch does; not every chip narrows float64 directly
    if INTERPRETED and DTYPE.is_bf16():  # the interpreter would truncate
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(DTYPE)
