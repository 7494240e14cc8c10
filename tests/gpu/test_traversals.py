"""Values from every traversal, on both sides of each threshold between them."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import torch_softmax_ext as ext
from tests.support import INF, NAN, class_targets, restrided, verify_loss, verify_softmax
from torch_softmax_ext._gpu import launch
from torch_softmax_ext._gpu.plan import Tuning

# The real rules with small tiles, so that small tensors reach every traversal.
SMALL = Tuning(tile=512, ragged_tile=512, resident=1024, row_step=512, step=512, split_above=2)
SMALL = replace(SMALL, line_bytes=32, sector_bytes=16, split_programs=1)
PROCESSORS = 3
TRAVERSALS = {
    "narrow": (70, 5),
    "ragged": (7, 37),
    "looped": (3, 520),
    "looped ragged": (3, 531),
    "split": (1, 1501),
    "columns": (5, 6, 12),
    "odd columns": (2, 9, 7),
    "looped columns": (3, 130, 16),
    "split columns": (1, 300, 2),
}
each_traversal = pytest.mark.parametrize("shape", TRAVERSALS.values(), ids=list(TRAVERSALS))


@pytest.fixture
def small_tiles(gpu):
    with launch.pinned(PROCESSORS, SMALL):
        yield


@pytest.fixture
def tilings():
    """The tiling of each call that the test makes."""
    seen, choose = [], launch.choose

    def record(*arguments):
        plan = choose(*arguments)
        seen.append(plan.tiling)
        return plan

    with mock.patch.object(launch, "choose", record):
        yield seen


@pytest.mark.parametrize("name", TRAVERSALS)
def test_each_named_shape_reaches_its_traversal(gpu, small_tiles, tilings, name):
    verify_softmax(ext.softmax, torch.randn(TRAVERSALS[name], device=gpu), 1)
    tiling = tilings[0]
    assert (tiling.inner > 1) == ("columns" in name)
    assert (tiling.splits > 1) == ("split" in name)
    assert tiling.looped == ("looped" in name or "split" in name)
    assert tiling.ragged == ("ragged" in name or name == "split")


@pytest.mark.parametrize(
    ("field", "dtype", "below", "above"),
    [
        ("ragged", torch.bfloat16, (9, 15), (9, 17)),
        ("ragged", torch.float16, (9, 62), (9, 66)),
        ("ragged", torch.bfloat16, (5, 252), (5, 260)),
        ("outer", torch.float32, (3, 1024), (3, 1028)),
        ("length", torch.bfloat16, (9, 247), (9, 249)),
        ("looped", torch.float32, (1, 16384), (1, 16388)),
        ("looped", torch.float16, (1, 32768), (1, 32776)),
        ("looped", torch.bfloat16, (2, 32759), (2, 32761)),
        ("looped", torch.float64, (1, 8192), (1, 8194)),
        ("looped", torch.float32, (1, 1024, 8), (1, 1025, 8)),
        ("splits", torch.float16, (1, 65536), (1, 65544)),
        ("inner", torch.float32, (1, 256, 32), (1, 257, 32)),
    ],
    ids=str,
)
def test_both_sides_of_each_real_threshold_are_right(gpu, tilings, field, dtype, below, above):
    forward = []
    for shape in (below, above):
        with launch.pinned(2, Tuning(split_programs=1)):
            tilings.clear()
            verify_softmax(ext.softmax, torch.randn(shape, device=gpu).to(dtype), 1)
        forward.append(getattr(tilings[0], field))
    assert forward[0] != forward[1]


@each_traversal
def test_log_softmax_keeps_a_peak_near_zero_and_nan_in_its_row(gpu, small_tiles, shape):
    x = torch.randn(shape, device=gpu)
    x[:, -1] = 30
    x[:, : shape[1] // 2] = -INF
    if x[:, 0].numel() > 1:
        x.view(-1)[0] = NAN
    verify_softmax(ext.log_softmax, x, 1)


@each_traversal
@pytest.mark.parametrize("kind", ["classes", "smoothed", "probabilities"])
def test_the_loss_is_right(gpu, small_tiles, shape, kind):
    x = torch.randn(shape, device=gpu).bfloat16()
    target = torch.rand(shape, device=gpu) if kind == "probabilities" else class_targets(x)
    if kind != "probabilities":
        target.view(-1)[1::3] = -100
    weight = torch.rand(shape[1], device=gpu)
    smoothing = 0.0 if kind == "classes" else 0.1
    verify_loss(x, target, weight, label_smoothing=smoothing, reduction="none", dtype=torch.float32)


@each_traversal
@pytest.mark.parametrize("kept", [0, 1])
def test_tiles_of_only_ignored_rows_give_zeros(gpu, small_tiles, shape, kept):
    x = torch.randn(shape, device=gpu)
    target = class_targets(x)
    x[kept:], target[kept:] = NAN, -100
    loss, gradient = verify_loss(x, target, reduction="none", label_smoothing=0.1 * kept)
    assert not loss[kept:].any()
    assert not gradient[kept:].any()


@pytest.mark.parametrize("length", [5, 37, 531])
@pytest.mark.parametrize("boolean", [True, False])
def test_masks_follow_the_columns_of_every_row(gpu, small_tiles, function, length, boolean):
    x = torch.randn(2, 2, length, device=gpu).half()
    mask = torch.randn(2, 1, length, device=gpu)
    mask[0] = -INF
    verify_softmax(function, x, mask=mask > -1 if boolean else mask, scale=-2, is_causal=length < 9)


def test_a_causal_row_stops_anywhere_in_a_ragged_row(gpu, small_tiles, function):
    verify_softmax(function, torch.randn(40, 37, device=gpu).bfloat16(), is_causal=True)


@pytest.mark.parametrize("length", range(17, 24))
def test_every_head_and_tail_of_a_ragged_row_is_right(gpu, length):
    x = torch.randn(length, length, device=gpu).bfloat16()
    verify_loss(x, torch.arange(length, device=gpu), reduction="none")


@pytest.mark.parametrize("name", ["ragged", "looped ragged", "odd columns"])
@pytest.mark.parametrize("offset", [3, 4])
def test_nothing_beside_the_output_is_written(gpu, small_tiles, name, offset):
    from torch_softmax_ext import _gpu

    x = restrided(torch.randn(TRAVERSALS[name], device=gpu), offset=offset)
    memory = torch.full((x.numel() + 32,), 7.0, device=gpu)
    output = memory[offset : offset + x.numel()]
    _gpu.softmax(output, x, *(*x.shape, 1)[:3], False, 1.0, False, None)
    torch.testing.assert_close(output.view_as(x), x.double().softmax(1).float())
    output.fill_(7)
    assert (memory == 7).all()


def test_a_rising_row_stays_accurate_over_many_steps(gpu, tilings):
    with launch.pinned(1, replace(SMALL, row_step=64, resident=64)):
        x = torch.arange(512.0, device=gpu) / 3001
        verify_softmax(ext.softmax, x)
    assert tilings[0].far


@pytest.mark.parametrize("name", ["ragged", "split", "columns"])
def test_64_bit_indices_give_the_same_values(gpu, small_tiles, tilings, name):
    x = torch.randn(TRAVERSALS[name], device=gpu)
    with mock.patch("torch_softmax_ext._gpu.plan.HUGE", 0):
        verify_softmax(ext.softmax, x, 1, is_causal=x.ndim == 2)
        verify_loss(x, class_targets(x))
    assert all(tiling.huge for tiling in tilings)
