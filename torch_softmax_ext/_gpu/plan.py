"""Chooses how a tensor is cut into tiles. Plain Python: a function of shape, dtype and device."""

import math
from dataclasses import dataclass
from typing import NamedTuple

VECTOR_BYTES = 16  # the widest load or store of one thread
FAR_STEPS = 8  # a step can cost a running sum 2 of the 32 units of error that it is allowed
MAX_SPLITS = 2**15  # a grid's second axis stops at 65,535
HUGE = 2**30  # counts up to this stay within int32 when they are rounded up to whole tiles


@dataclass(frozen=True)
class Tuning:
    """Every tuning constant. Tile sizes count 32-bit registers: one a float32 value.

    They are reasoned from an H100's resources, not timed; benchmarks/gpu_sweep.py times them.
    """

    # Short rows share a tile this big: four warps, each thread with several loads in flight.
    tile: int = 4096
    # Short ragged rows get one warp, whose threads then hold more of the body for each loose end.
    ragged_tile: int = 1024
    # The largest tile: half of a multiprocessor's registers. Anything longer is read twice.
    resident: int = 32768
    # A step along a long row. Two such programs fill a multiprocessor, which keeps few enough
    # rows in flight for their second read to hit L2.
    row_step: int = 16384
    # A step along long columns or a split row, where more and smaller programs are wanted.
    step: int = 8192
    # Registers of data in a thread; with its addresses and masks that makes about 64.
    per_thread: int = 32
    # The most threads that AMD allows; NVIDIA's threads may then have 128 registers each.
    max_warps: int = 16
    # Rows that are not whole vectors go ragged above this length times the square of the vector
    # that does divide them. Shorter ones would be mostly shared vectors, stored by element.
    ragged_above: int = 16
    # A tile of columns is a cache line wide, and narrows to a memory sector to stay in registers.
    line_bytes: int = 128
    sector_bytes: int = 32
    # Splitting takes a second launch, which costs about as much as this many steps.
    split_above: int = 4
    # A split aims at this many programs a multiprocessor: as many as it can hold at once.
    split_programs: int = 4


class Work(NamedTuple):
    """What an op asks of the tiles."""

    itemsize: int  # of its widest data tensor
    registers: int  # that one element holds between the load and the finish; a power of two
    aligned: bool  # whether every data tensor starts on a vector
    summarizes: bool = True  # if not, its elements are independent
    finishes: bool = True  # if not, it writes only a few numbers for each row


@dataclass(frozen=True)
class Tiling:
    """The part of a plan that is compiled into the kernel, so it holds no exact size."""

    outer: int  # the tile's extent along each axis
    inner: int
    length: int
    vector: int  # elements to one load
    ragged: bool  # rows start anywhere in a vector
    looped: bool  # a row takes several tiles, and is read twice
    splits: int  # programs that share a row
    far: bool  # a program takes so many steps that their rounding errors would show
    huge: bool  # row and column numbers need int64; memory offsets always have it


class Plan(NamedTuple):
    tiling: Tiling
    programs: int  # for each split
    warps: int


def choose(
    outer: int, length: int, inner: int, work: Work, processors: int, tuning: Tuning
) -> Plan:
    """The plan for an (outer, length, inner) tensor on a chip with that many multiprocessors."""
    widest = VECTOR_BYTES // work.itemsize if work.aligned else 1
    vector = math.gcd(widest, length if inner == 1 else inner)
    ragged = inner == 1 and vector < widest and length > tuning.ragged_above * vector**2
    if ragged:
        vector = widest
    # Elements that are loaded one by one each need an address and a mask too.
    registers = work.registers * (2 if vector < min(widest, 4) or not work.aligned else 1)
    if vector == 1 and inner > 1:  # and in columns, that address is not a constant step away
        registers = max(registers, 4)
    tile = (tuning.ragged_tile if ragged else tuning.tile) // registers
    twice = work.summarizes and work.finishes  # or big tiles would save no second read
    resident = (tuning.resident if twice else tuning.step) // registers
    if inner > 1 and twice:  # each thread also keeps the summaries of several columns
        resident //= 2

    along = ceil_power((length // vector + 2) * vector if ragged else length)
    line = min(ceil_power(inner), tuning.line_bytes // work.itemsize)
    sector = min(ceil_power(inner), tuning.sector_bytes // work.itemsize)
    looped = along * sector > resident
    if looped:
        across = line
        along = tuning.step // registers // across
        if inner == 1 and twice:
            # In a loop, a pair of 16-bit values that were loaded as vectors shares one register.
            packed = registers == 2 and work.itemsize == 2 and work.aligned
            along = tuning.row_step // (1 if packed else registers)
    else:
        across = min(ceil_power(inner), max(tile // along, line), resident // along)
    stacked = 1 if looped else max(1, tile // (along * across))
    programs = ceil_div(outer, stacked) * ceil_div(inner, across)

    splits = 1
    idle = programs < processors * (1 if inner == 1 and twice else tuning.row_step // tuning.step)
    if looped and not work.summarizes:
        splits = min(floor_power(ceil_div(length, along)), MAX_SPLITS)
    elif looped and idle and length > along * tuning.split_above:
        along = tuning.step // registers // across
        wanted = ceil_power(ceil_div(processors * tuning.split_programs, programs))
        # Every split has a step to take, and their summaries together fit in one tile.
        splits = min(wanted, floor_power(length // along), along, MAX_SPLITS)

    warps = stacked * across * along * registers // (32 * tuning.per_thread)
    far = length > along * splits * FAR_STEPS
    huge = max(outer * inner, length) > HUGE
    tiling = Tiling(stacked, across, along, vector, ragged, looped, splits, far, huge)
    return Plan(tiling, programs, min(max(warps, 1), tuning.max_warps))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()


def floor_power(n: int) -> int:
    """The largest power of two that is at most n."""
    return 1 << (n.bit_length() - 1)
