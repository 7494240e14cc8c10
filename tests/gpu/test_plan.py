"""The choice of tiles, which is a plain function of shape, dtype and chip."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from torch_softmax_ext._gpu.plan import Tuning, Work, choose

H100 = 132
BFLOAT16 = Work(itemsize=2, registers=1, aligned=True)
FLOAT32_BACKWARD = Work(itemsize=4, registers=2, aligned=True)


def tiling(outer, length, inner=1, work=BFLOAT16):
    return choose(outer, length, inner, work, H100, Tuning()).tiling


def test_short_rows_share_a_program():
    assert tiling(10**6, 8).outer == Tuning.tile // 8
    assert tiling(10**6, Tuning.tile // 2).outer == 2
    assert tiling(10**6, Tuning.tile // 2 + 8).outer == 1


@pytest.mark.parametrize(("work", "longest"), [(BFLOAT16, 32768), (FLOAT32_BACKWARD, 16384)])
def test_rows_stay_in_registers_while_they_fit(work, longest):
    assert not tiling(1000, longest, work=work).looped
    assert tiling(1000, longest + 8, work=work).looped


def test_only_few_and_long_rows_are_split():
    length = Tuning.row_step * Tuning.split_above
    assert tiling(H100 - 1, length + 8).splits > 1
    assert tiling(H100, length + 8).splits == 1
    assert tiling(1, length).splits == 1
    assert tiling(1, 2**26).splits >= H100


@pytest.mark.parametrize("length", [17, 197, 1001, 1002, 1004, 50257])
def test_odd_rows_keep_the_widest_vector(length):
    assert (tiling(1000, length).ragged, tiling(1000, length).vector) == (True, 8)


@pytest.mark.parametrize(("length", "vector"), [(15, 1), (62, 2), (252, 4), (1000, 8)])
def test_short_or_even_rows_use_the_vector_that_divides_them(length, vector):
    assert (tiling(1000, length).ragged, tiling(1000, length).vector) == (False, vector)


def test_a_misaligned_tensor_is_loaded_by_element():
    assert tiling(1000, 1024, work=BFLOAT16._replace(aligned=False)).vector == 1


def test_columns_narrow_to_stay_in_registers_and_then_loop():
    tilings = [tiling(64, length, 4096) for length in (4, 256, 1024, 1025)]
    assert [(t.inner, t.looped) for t in tilings] == [
        (1024, False),
        (64, False),
        (16, False),
        (64, True),
    ]


def test_a_small_inner_size_stacks_outer_or_splits_the_length():
    assert tiling(1000, 16, 4).outer == Tuning.tile // 64
    assert tiling(1, 2**25, 2).splits >= H100


def test_an_op_with_one_pass_takes_small_tiles():
    assert tiling(1000, 32000, work=BFLOAT16._replace(finishes=False)).length == Tuning.step
    assert tiling(1000, 32000, work=BFLOAT16._replace(summarizes=False)).splits == 4


def test_only_huge_counts_get_64_bit_indices():
    assert not tiling(2**20, 2**20).huge
    assert tiling(1, 2**31 - 1).huge
    assert tiling(2**16, 2, 2**15).huge


sizes = st.integers(0, 33).flatmap(lambda bits: st.integers(max(1, 2**bits // 2), 2**bits))
works = st.builds(
    Work, st.sampled_from([2, 4, 8]), st.sampled_from([1, 2, 4, 8, 16]), st.booleans()
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(sizes, sizes, st.just(1) | sizes, works, st.booleans(), st.integers(1, 400))
def test_every_plan_covers_its_tensor_within_the_limits_of_a_gpu(
    outer, length, inner, work, summarizes, processors
):
    inner = min(inner, max(1, 2**37 // length))
    outer = min(outer, max(1, 2**37 // (length * inner)))
    work = work._replace(summarizes=summarizes)
    tile, programs, warps = choose(outer, length, inner, work, processors, Tuning())
    for extent in (tile.outer, tile.inner, tile.length, tile.vector, tile.splits, warps):
        assert extent.bit_count() == 1
    assert programs * tile.outer * tile.inner >= outer * inner
    assert (tile.inner > 1) == (inner > 1)
    assert tile.ragged or (length if inner == 1 else inner) % tile.vector == 0
    slots = (length // tile.vector + 2) * tile.vector if tile.ragged else length
    assert tile.looped or tile.length // 2 < slots <= tile.length  # the kernel relies on both
    assert tile.outer * tile.inner * tile.length * work.registers <= Tuning.resident
    assert programs < 2**31
    assert tile.splits <= 65535
    assert warps <= 16
