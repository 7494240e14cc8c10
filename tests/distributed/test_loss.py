"""Cross-entropy on DTensors gives what one process gives."""

import pytest
import torch
from torch.distributed.tensor.experimental import implicit_replication

import torch_softmax_ext as ext
from tests.distributed.checks import (
    LINE,
    PAIR,
    SQUARE,
    each_layout,
    on_a_pair,
    on_a_square,
    placements,
    shard,
    verify_loss,
)
from tests.distributed.ranks import on_ranks
from tests.support import DTYPES, INF, NAN, class_targets

each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
split_classes = each_layout((PAIR, [1]), (LINE, [1]))


@each_layout(
    *[(PAIR, [dim]) for dim in (None, 0, 1, 2)],
    *[(LINE, [dim]) for dim in (0, 1)],
    *[(SQUARE, splits) for splits in ([0, 1], [1, 2], [1, 1], [2, 0], [None, 1])],
)
@each_reduction
@on_ranks
def test_weights_ignoring_and_smoothing_are_right_in_any_layout(mesh, splits, reduction):
    logits = torch.randn(3, 9, 5)  # Four ranks leave an empty shard of each dim.
    input, target, weight = shard(logits, mesh, splits), class_targets(logits), torch.rand(9)
    verify_loss(input, target, reduction=reduction)
    target[0] = 2
    options = {"reduction": reduction, "ignore_index": 2, "label_smoothing": 0.2}
    verify_loss(input, target, **options)
    loss, gradient = verify_loss(input, target, weight, **options)
    assert gradient.placements == placements(splits)
    kept = {0: 0, 2: 1} if reduction == "none" else {}
    assert loss.placements == placements([kept.get(dim) for dim in splits])


@on_a_square
@on_ranks
def test_targets_and_weights_may_be_sharded_in_any_way(mesh):
    logits = torch.randn(7, 11)
    weight = shard(torch.rand(11), mesh, [None, 0])
    for splits in [[0, None], [None, 0], [0, 0], [None, None]]:
        target = shard(class_targets(logits).int(), mesh, splits)
        verify_loss(shard(logits, mesh, [0, 1]), target, weight, label_smoothing=0.1)


@split_classes
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@on_ranks
def test_special_values_in_one_shard_reach_the_whole_row(mesh, splits, smoothing):
    rows = [
        ([-INF, -INF, -INF, 1, 2], 4),
        ([-INF, -INF, -INF, 1, 2], 0),
        ([1, -INF, -INF, -INF, -INF], 0),
        ([-INF] * 5, 1),
        ([NAN, 0, 0, 0, 0], 4),
        ([NAN, 0, 0, 0, INF], -100),
        ([torch.finfo(torch.float32).min] * 5, 3),
        ([1e8, 0, 0, 0, 1e8], 0),
        ([0, -9, -9, -9, 17], 4),
    ]
    input, target = map(torch.tensor, zip(*rows, strict=True))
    for weight in [None, torch.tensor([0.0, 0, 0, 1, 2])]:
        options = {"reduction": "none", "label_smoothing": smoothing}
        verify_loss(shard(input, mesh, splits), target, weight, **options)


@each_layout((PAIR, [0]), (PAIR, [1]))
@on_ranks
def test_every_dtype_rounds_once(mesh, splits):
    for dtype in DTYPES:
        logits = (3 * torch.randn(20, 301)).to(dtype)
        input, target = shard(logits, mesh, splits), class_targets(logits)
        verify_loss(input, target, torch.rand(301).to(dtype), label_smoothing=0.1)
        verify_loss(input, target, dtype=torch.float32)


@each_layout((PAIR, [0]), (PAIR, [1]))
@on_ranks
def test_a_float16_mean_over_many_rows_is_finite(mesh, splits):
    logits = torch.randn(140_000, 2).half()
    loss, _ = verify_loss(shard(logits, mesh, splits), class_targets(logits))
    assert loss.to_local().isfinite()


@each_layout((PAIR, [0]), (PAIR, [1]), (SQUARE, [0, 1]))
@each_reduction
@on_ranks
def test_probability_targets_are_right(mesh, splits, reduction):
    input, target = shard(torch.randn(5, 7), mesh, splits), torch.rand(5, 7)
    verify_loss(input, target, torch.rand(7), reduction=reduction, label_smoothing=0.1)


@on_a_pair
@each_reduction
@on_ranks
def test_one_row_no_rows_and_only_ignored_rows_work(mesh, reduction):
    verify_loss(shard(torch.randn(7), mesh, [0]), torch.tensor(5), reduction=reduction)
    for rows in [0, 3]:
        input, target = shard(torch.randn(rows, 6), mesh, [1]), torch.full((rows,), -100)
        loss = ext.cross_entropy(input, target, reduction=reduction).to_local()
        assert (loss.isnan() if reduction == "mean" else loss == 0).all()


@split_classes
@on_ranks
def test_a_target_out_of_bounds_raises_on_every_rank_of_its_row(mesh, splits):
    for target in [-1, 5]:
        with pytest.raises(IndexError, match="out of bounds for 5 classes"):
            ext.cross_entropy(shard(torch.randn(1, 5), mesh, splits), torch.tensor([target]))


@each_layout((PAIR, [0]), (PAIR, [1]))
@on_ranks
def test_derivatives_with_no_kernel_need_implicit_replication(mesh, splits):
    def derivatives(function, input, target, soft):
        loss = function(input.requires_grad_(), target)
        (gradient,) = torch.autograd.grad(loss, input, create_graph=True)
        total = gradient.pow(2).sum() + function(input, soft.requires_grad_())
        return torch.autograd.grad(total, [input, soft])

    logits, soft = torch.rand(2, 4, 6, dtype=torch.float64)
    arguments = shard(logits, mesh, splits), class_targets(logits), shard(soft, mesh, splits)
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        derivatives(ext.cross_entropy, *arguments)
    with implicit_replication():
        actual = [each.full_tensor() for each in derivatives(ext.cross_entropy, *arguments)]
    expected = derivatives(torch.nn.functional.cross_entropy, logits, arguments[1], soft)
    torch.testing.assert_close(actual, expected)
