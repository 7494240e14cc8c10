"""Chooses how a tensor is cut into tiles. Plain Python: a function of shape, dtype and chip."""

import math
from dataclasses import dataclass
from typing import NamedTuple

VECTOR_BYTES = 16  # the widest load or store of one thread
FAR_STEPS = 8  # a step can cost a running sum 2 of the 32 units of error that it is allowed
HUGE = 2**30  # counts up to this stay within int32 when they are rounded up to whole tiles


@dataclass(frozen=True)
class Tuning:
    """Every tuning constant. benchmarks/gpu_sweep.py times other values of each."""

    registers: int = 32  # that a thread fills with data
    threads: int = 128  # of a program, unless one row needs more
    max_threads: int = 1024  # of a program that holds a whole row; half where those would spill
    chunk_threads: int = 256  # of a program that takes a part of one, or loops along it
    row_threads: int = 8  # that share a short row at least, so that their accesses coalesce
    ragged_above: int = 256  # shorter odd rows are read by element: their loose ends cost too much
    line_bytes: int = 128  # that columns read side by side, if a program has the threads
    sector_bytes: int = 32  # and at least
    programs: int = 4  # for each multiprocessor; with fewer, long rows are split


class Shape(NamedTuple):
    outer: int
    length: int
    inner: int


class Chip(NamedTuple):
    processors: int
    warp: int  # threads


class Work(NamedTuple):
    """What an op asks of the tiles."""

    itemsize: int  # of its widest data tensor
    registers: int  # that one element holds between the load and the finish; a power of two
    vector: int  # the most elements to a load that the tensors' addresses and strides allow
    alike: bool  # whether the data tensors are all dense and start on a vector
    summarizes: bool = True  # if not, its elements are independent
    finishes: bool = True  # if not, it writes only a few numbers for each row

    @property
    def holds(self) -> bool:
        """Whether keeping a row in registers would spare reading it again."""
        return self.summarizes and self.finishes


class Team(NamedTuple):
    """How the threads of a program share its rows."""

    vector: int  # elements to one load
    ragged: bool  # rows start anywhere in a vector
    across: int  # threads along `inner`
    along: int  # threads along the length
    threads: int  # in all; the rest take further rows
    tiles: int  # the most vectors that a thread holds at once
    steps: int = 0  # that a program takes along the length; 0 for no loop
    growing: bool = False  # the length may change at every call, as a decoder's keys do


@dataclass(frozen=True)
class Tiling:
    """The part of a plan that is compiled into the kernel, so it holds no exact size."""

    outer: int  # a tile's extent along each axis
    inner: int
    length: int
    threads: int  # along the length
    vector: int
    ragged: bool
    step: int  # tiles in each step of the loop, or 0 if the rows stay in registers
    last: int  # tiles in the last step, or in all
    whole: int  # how many of those lie inside every row
    chunked: bool  # several programs share a row
    splits: int  # room for their summaries
    far: bool  # a program takes so many steps that their rounding errors would show
    huge: bool  # row and column numbers need int64; memory offsets always have it


class Plan(NamedTuple):
    tiling: Tiling
    groups: int  # of rows
    splits: int  # programs for each group
    chunk: int  # elements of a row for each of those
    warps: int


def choose(shape: Shape, work: Work, chip: Chip, tuning: Tuning) -> Plan:
    team = (for_rows if shape.inner == 1 else for_columns)(shape, work, tuning)
    if tiles_for(shape, team) > team.tiles:
        team = for_long(shape, work, team, chip, tuning)
    return cut(shape, team, chip)


def for_rows(shape: Shape, work: Work, tuning: Tuning) -> Team:
    widest = VECTOR_BYTES // work.itemsize
    whole = math.gcd(work.vector, shape.length) == widest
    ragged = not whole and work.alike and work.finishes and shape.length > tuning.ragged_above
    vector = widest if whole or ragged else 1
    tiles = max(1, tuning.registers // work.registers // vector)
    vectors = shape.length // vector
    along = ceil_power(ceil_div(vectors, tiles * (1 if work.holds else FAR_STEPS)))
    # By element, a thread takes a few, which share the cost of finding the row and of reducing it.
    few = ceil_power(ceil_div(vectors, 1 if vector > 1 else 4 if vectors <= 16 else 8))
    along = max(along, min(few, tuning.row_threads), 2 * vector if ragged else 1)
    if along > (most_threads(work, tuning) if work.holds else tuning.chunk_threads):
        along = tuning.chunk_threads
    return Team(vector, ragged, 1, along, max(along, tuning.threads), tiles, growing=work.holds)


def for_columns(shape: Shape, work: Work, tuning: Tuning) -> Team:
    held = max(1, tuning.registers // work.registers)
    wanted = max(4 // work.itemsize, floor_power(max(1, held // shape.length)))
    vector = math.gcd(work.vector, shape.inner, wanted)
    tiles = max(1, held // vector)
    vectors = ceil_power(shape.inner // vector)
    line, sector = (
        min(vectors, max(1, size // (vector * work.itemsize)))
        for size in (tuning.line_bytes, tuning.sector_bytes)
    )
    along = ceil_power(ceil_div(shape.length, tiles))
    side_by_side = vectors * vector * work.itemsize  # bytes; if few, the threads along add theirs
    along = max(along, min(floor_power(shape.length), 2 * tuning.sector_bytes // side_by_side))
    most = most_threads(work, tuning) // 2  # each tile has an address of its own
    if not work.holds or along * sector > most:
        along = min(along, max(1, tuning.chunk_threads // line))
    across = min(vectors, max(tuning.threads // along, min(line, most // along)))
    return Team(vector, False, across, along, max(across * along, tuning.threads), tiles)


def most_threads(work: Work, tuning: Tuning) -> int:
    """Beyond 16 bits, a forward pass keeps both logits and exponentials, and float64 far more."""
    return tuning.max_threads // (1 if work.itemsize == 2 or work.registers == 2 else 2)


def for_long(shape: Shape, work: Work, team: Team, chip: Chip, tuning: Tuning) -> Team:
    """For rows that are longer than a program's registers."""
    steps = ceil_div(tiles_for(shape, team), team.tiles)
    most = max(1, team.along * team.tiles // 4)  # chunks, whose summaries a program has to hold
    if team.threads > team.across * team.along:
        return team._replace(steps=steps)
    if not work.finishes:
        return team._replace(steps=max(FAR_STEPS, ceil_div(steps, most)))
    if work.holds and work.registers == 1 and shape.inner == 1 and shape.outer >= chip.processors:
        # The widest programs leave the fewest rows in flight, which L2 must keep for a second pass.
        # They have half the registers, which is too few for a backward pass.
        threads = most_threads(work, tuning)
        team = team._replace(along=threads, threads=threads, tiles=ceil_div(team.tiles, 2))
        return team._replace(steps=ceil_div(tiles_for(shape, team), team.tiles))
    groups = shape.outer * ceil_div(shape.inner, team.across * team.vector)
    splits = min(most, ceil_div(chip.processors * tuning.programs, groups))
    return team._replace(steps=ceil_div(steps, splits))


def cut(shape: Shape, team: Team, chip: Chip) -> Plan:
    """The tiles and the grid that follow from a team."""
    needed, extent = tiles_for(shape, team), extent_of(shape, team)
    splits = ceil_div(needed, team.tiles * team.steps) if team.steps else 1
    per_chunk = ceil_div(needed, splits)
    step = team.tiles if team.steps else 0
    last = (per_chunk - 1) % team.tiles + 1
    lacking = splits * per_chunk - needed  # tiles, in the last chunk
    if splits == 1 and team.growing:
        whole, last = bracket(last, 1 if team.vector > 1 else 2)
    elif lacking < last and not team.growing:  # all chunks end in the same step
        whole = last - lacking - 1
    else:
        per_chunk, whole, last = step * team.steps, 0, step

    stacked = team.threads // (team.across * team.along)
    across = 1 if shape.inner == 1 else team.across * team.vector
    if not step:  # a thread with registers to spare takes several rows
        spare = floor_power(max(1, team.tiles // last))
        wider = min(spare, ceil_power(shape.inner) // across)
        across, stacked = across * wider, stacked * spare // wider
    tiling = Tiling(
        outer=stacked,
        inner=across,
        length=extent,
        threads=team.along,
        vector=team.vector,
        ragged=team.ragged,
        step=step,
        last=last,
        whole=whole,
        chunked=splits > 1,
        splits=max(ceil_power(splits), team.threads // across) if splits > 1 else 1,
        far=team.steps > FAR_STEPS,
        huge=max(shape.outer * shape.inner, shape.length) > HUGE,
    )
    groups = ceil_div(shape.outer, stacked) * ceil_div(shape.inner, across)
    return Plan(tiling, groups, splits, per_chunk * extent, max(1, team.threads // chip.warp))


def extent_of(shape: Shape, team: Team) -> int:
    """How much of the length one tile covers."""
    return team.along * (team.vector if shape.inner == 1 else 1)


def tiles_for(shape: Shape, team: Team) -> int:
    body = shape.length // team.vector * team.vector if team.ragged else shape.length
    return ceil_div(body, extent_of(shape, team))


def bracket(n: int, least: int) -> tuple[int, int]:
    """The neighbours in 0, 1, 2, 3, 4, 6, 8, 12, 16, 24... with low < n <= high.

    They lie at least `least` apart. One kernel serves every count between them, which keeps a
    growing length from compiling often.
    """
    width = max(least, ceil_power(n) // 4)
    high = ceil_div(n, width) * width
    return high - width, high


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()


def floor_power(n: int) -> int:
    """The largest power of two that is at most n."""
    return 1 << (n.bit_length() - 1)
