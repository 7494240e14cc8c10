"""Values from every traversal, on both sides of each threshold between them."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import torch_softmax_ext as ext
from tests.support import (
    INF,
    NAN,
    assert_identical,
    class_targets,
    restrided,
    verify_loss,
    verify_softmax,
)
from torch_softmax_ext import _gpu
from torch_softmax_ext._gpu import launch
from torch_softmax_ext._gpu.plan import Chip, Tuning

# The real rules with small tiles, so that small tensors reach every traversal.
SMALL = Tuning(registers=8, threads=32, max_threads=64, chunk_threads=32, ragged_above=16)
SMALL = replace(SMALL, line_bytes=32, sector_bytes=16, programs=1)
TRAVERSALS = {
    "narrow": (70, 5),
    "ragged": (7, 37),
    "split": (2, 520),
    "looped": (3, 520),
    "looped ragged": (3, 531),
    "split ragged": (1, 1501),
    "columns": (5, 6, 12),
    "odd columns": (2, 9, 7),
    "looped columns": (3, 140, 4),
    "split columns": (1, 300, 2),
}
each_traversal = pytest.mark.parametrize("name", TRAVERSALS)


@pytest.fixture
def small_tiles(gpu):
    with launch.pinned(Chip(3, 32), SMALL):
        yield


@pytest.fixture
def shape(small_tiles, name):
    return TRAVERSALS[name]


@pytest.fixture
def tilings():
    """The tiling of each call that the test makes."""
    seen, choose = [], launch.choose

    def record(*arguments):
        plan = choose(*arguments)
        seen.append(plan.tiling)
        return plan

    launch.launcher_for.cache_clear()
    with mock.patch.object(launch, "choose", record):
        yield seen


@each_traversal
def test_each_named_shape_reaches_its_traversal(gpu, shape, tilings, name):
    verify_softmax(ext.softmax, torch.randn(shape, device=gpu), 1)
    tiling = tilings[0]
    assert (tiling.inner > 1) == ("columns" in name)
    assert tiling.chunked == ("split" in name)
    assert bool(tiling.step) == ("split" in name or "looped" in name)
    assert tiling.ragged == ("ragged" in name)


@pytest.mark.parametrize(
    ("field", "dtype", "below", "above"),
    [
        ("ragged", torch.bfloat16, (9, 255), (9, 257)),
        ("last", torch.bfloat16, (9, 775), (9, 777)),
        ("outer", torch.float32, (3, 2048), (3, 2052)),
        ("step", torch.float32, (4, 16384), (4, 16388)),
        ("step", torch.float16, (1, 32775), (1, 32777)),
        ("step", torch.float64, (1, 4096), (1, 4098)),
        ("step", torch.float32, (1, 1024, 8), (1, 1025, 8)),
        ("chunked", torch.float16, (4, 32776), (3, 32776)),
    ],
    ids=str,
)
def test_both_sides_of_each_real_threshold_are_right(gpu, tilings, field, dtype, below, above):
    forward = []
    for shape in (below, above):
        with launch.pinned(Chip(4, 32), Tuning(programs=1)):
            tilings.clear()
            verify_softmax(ext.softmax, torch.randn(shape, device=gpu).to(dtype), 1)
        forward.append(getattr(tilings[0], field))
    assert forward[0] != forward[1]


@each_traversal
def test_log_softmax_keeps_a_peak_near_zero_and_nan_in_its_row(gpu, shape):
    x = torch.randn(shape, device=gpu)
    x[:, -1] = 30
    x[:, : shape[1] // 2] = -INF
    if x[:, 0].numel() > 1:
        x.view(-1)[0] = NAN
    verify_softmax(ext.log_softmax, x, 1)


@each_traversal
@pytest.mark.parametrize("kind", ["classes", "smoothed", "probabilities"])
def test_the_loss_is_right(gpu, shape, kind):
    x = torch.randn(shape, device=gpu).bfloat16()
    target = torch.rand(shape, device=gpu) if kind == "probabilities" else class_targets(x)
    if kind != "probabilities":
        target.view(-1)[1::3] = -100
    weight = torch.rand(shape[1], device=gpu)
    smoothing = 0.0 if kind == "classes" else 0.1
    verify_loss(x, target, weight, label_smoothing=smoothing, reduction="none", dtype=torch.float32)


@each_traversal
@pytest.mark.parametrize("kept", [0, 1])
def test_tiles_of_only_ignored_rows_give_zeros(gpu, shape, kept):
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
def test_every_head_and_tail_of_a_ragged_row_is_right(gpu, small_tiles, length):
    x = torch.randn(length, length, device=gpu).bfloat16()
    verify_loss(x, torch.arange(length, device=gpu), reduction="none")
    verify_softmax(ext.softmax, x + 9 * torch.eye(length, device=gpu).bfloat16())


@pytest.mark.parametrize("name", ["ragged", "split ragged", "looped ragged", "odd columns"])
@pytest.mark.parametrize("offset", [3, 4])
def test_nothing_beside_the_output_is_written(gpu, shape, offset):
    x = restrided(torch.randn(shape, device=gpu), offset=offset)
    memory = torch.full((x.numel() + 32,), 7.0, device=gpu)
    output, run = memory[offset : offset + x.numel()], _gpu.run

    def run_into_memory(prepare, description, _, *arguments):
        device, shape, sizes, ((dtype, _, strides), *forms), *options = description
        forms = (dtype, output.data_ptr() % 16 == 0, strides), *forms
        run(prepare, (device, shape, sizes, forms, *options), output, *arguments)

    with mock.patch.object(_gpu, "run", run_into_memory):
        ext.softmax(x, 1)
    torch.testing.assert_close(output.view_as(x), x.double().softmax(1).float())
    output.fill_(7)
    assert (memory == 7).all()


@pytest.mark.parametrize("length", [10, 200, 531, 2500, 4096])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_loss_of_a_row_has_the_same_bits_in_any_batch(gpu, small_tiles, length, dtype):
    x = torch.randn(5, length, device=gpu).to(dtype) * 5
    target = class_targets(x)

    def losses(rows):
        options = {"reduction": "none", "dtype": torch.float32}
        return ext.cross_entropy(x[rows].clone(), target[rows], **options)

    whole = losses(slice(None))
    for rows in (slice(3, 4), slice(1, 3)):
        assert_identical(losses(rows), whole[rows])


def test_a_rising_row_stays_accurate_over_many_steps(gpu, tilings):
    with launch.pinned(Chip(1, 32), replace(SMALL, registers=4)):
        x = torch.arange(4096.0, device=gpu) / 24007
        verify_softmax(ext.softmax, x)
    assert tilings[0].far


@pytest.mark.parametrize("name", ["ragged", "looped", "split ragged", "columns"])
def test_64_bit_indices_give_the_same_values(gpu, shape, tilings):
    x = torch.randn(shape, device=gpu)
    with mock.patch("torch_softmax_ext._gpu.plan.HUGE", 0):
        verify_softmax(ext.softmax, x, 1, is_causal=x.ndim == 2)
        verify_loss(x, class_targets(x))
    assert all(tiling.huge for tiling in tilings)
