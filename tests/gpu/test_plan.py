"""The choice of tiles, which is a plain function of shape, dtype and chip."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from torch_softmax_ext._gpu.operands import divisor
from torch_softmax_ext._gpu.plan import HUGE, Chip, Shape, Tuning, Work, choose

H100 = Chip(processors=132, warp=32)
BFLOAT16 = Work(itemsize=2, registers=1, vector=8, alike=True)
LOSS = BFLOAT16._replace(finishes=False)


def plan(outer, length, inner=1, work=BFLOAT16, chip=H100):
    return choose(Shape(outer, length, inner), work, chip, Tuning())


def test_short_rows_share_a_program():
    assert [plan(10**6, length).tiling.outer > 1 for length in (8, 1000, 8192)] == [1, 1, 0]


@pytest.mark.parametrize("length", [8, 197, 16384, 32768])
def test_rows_that_fit_in_registers_are_read_once(length):
    assert not plan(1000, length).tiling.step


def test_of_rows_that_are_read_twice_only_few_are_split():
    assert plan(1, 2**26).splits >= H100.processors
    assert plan(1000, 2**26).splits == 1


@pytest.mark.parametrize("length", [1001, 1002, 1004, 50257])
def test_odd_rows_keep_the_widest_vector(length):
    tiling = plan(1000, length).tiling
    assert (tiling.ragged, tiling.vector) == (True, 8)


def test_a_misaligned_tensor_is_loaded_by_element():
    assert plan(1000, 1024, work=BFLOAT16._replace(vector=1, alike=False)).tiling.vector == 1


def test_a_small_inner_size_stacks_outer_or_splits_the_length():
    assert plan(1000, 16, 4).tiling.outer > 1
    assert plan(1, 2**25, 2).splits >= H100.processors


@pytest.mark.parametrize("classes", [10, 1000, 50257, 128256, 2**24])
def test_the_chunks_of_a_loss_depend_on_neither_the_batch_nor_the_chip(classes):
    small = Chip(processors=4, warp=32)
    plans = [plan(rows, classes, 1, LOSS, chip) for rows in (1, 300) for chip in (H100, small)]
    assert len({(each.tiling, each.splits, each.chunk) for each in plans}) == 1


def test_only_huge_counts_get_64_bit_indices():
    assert not plan(2**20, 2**20).tiling.huge
    assert plan(1, 2**31 - 1).tiling.huge
    assert plan(2**16, 2, 2**15).tiling.huge


sizes = st.integers(0, 33).flatmap(lambda bits: st.integers(max(1, 2**bits // 2), 2**bits))


@st.composite
def works(draw):
    itemsize, registers = draw(st.sampled_from([2, 4, 8])), draw(st.sampled_from([1, 2, 4, 8]))
    vector = min(16 // itemsize, draw(st.sampled_from([1, 2, 4, 8])))
    passes = draw(st.sampled_from([(True, True), (True, False), (False, True)]))
    return Work(itemsize, registers, vector, draw(st.booleans()), *passes)


chips = st.builds(Chip, st.integers(1, 400), st.sampled_from([32, 64]))


@settings(max_examples=500, derandomize=True, deadline=None)
@given(sizes, sizes, st.just(1) | sizes, works(), chips)
def test_every_plan_covers_its_tensor_within_the_limits_of_a_gpu(outer, length, inner, work, chip):
    inner = min(inner, max(1, 2**37 // length))
    outer = min(outer, max(1, 2**37 // (length * inner)))
    tile, groups, splits, chunk, warps = plan(outer, length, inner, work, chip)
    for extent in (tile.outer, tile.inner, tile.length, tile.vector, tile.splits, warps):
        assert extent.bit_count() == 1
    assert groups * tile.outer * tile.inner >= outer * inner
    assert (tile.inner > 1) == (inner > 1)
    assert tile.ragged or (length if inner == 1 else inner) % tile.vector == 0
    assert not tile.ragged or tile.threads >= 2 * (tile.vector - 1)  # a slot for each loose end

    body = length // tile.vector * tile.vector if tile.ragged else length
    assert (splits - 1) * chunk < body <= splits * chunk
    step = tile.step * tile.length
    for size in (min(body, chunk), body - (splits - 1) * chunk):  # the first chunk, and the last
        end = (size - 1) % step + 1 if step else size
        assert tile.whole * tile.length < end <= tile.last * tile.length
    if splits > 1:  # no chunk runs on into the next
        assert ((chunk - 1) % step + 1 if step else chunk) == tile.last * tile.length
    if work.summarizes and splits > 1:
        assert tile.outer == 1 and splits <= tile.splits  # as partials.py lays them out
    assert groups * splits < 2**31
    assert warps * chip.warp <= 1024


@settings(max_examples=500, derandomize=True, deadline=None)
@given(sizes.filter(lambda size: size <= HUGE), st.integers(0, HUGE - 1))
def test_a_divisor_divides_exactly(size, number):
    shift, multiplier = divmod(divisor(size).reciprocal, 2**32)
    worst = HUGE // size * size - 1
    for each in (number, worst, HUGE - 1):
        assert 2 * each * multiplier >> 32 + shift == each // size
