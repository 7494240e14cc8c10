"""Ranks exchange a few numbers a row at most, and nothing where they need not."""

import pytest
import torch

import torch_softmax_ext as ext
from tests.distributed.checks import (
    PAIR,
    SQUARE,
    Collectives,
    each_function,
    each_layout,
    on_a_pair,
    on_a_square,
    shard,
)
from tests.distributed.ranks import on_ranks
from tests.support import class_targets

ROWS = 6


def record(call, input):
    """The collectives of the forward pass, and of the backward pass."""
    with Collectives(input.device_mesh) as forward:
        output = call(input.requires_grad_())
    with Collectives(input.device_mesh) as backward:
        output.backward(torch.ones_like(output))
    return forward, backward


@each_layout((PAIR, [None]), (PAIR, [0]), (SQUARE, [1, 0]))
@each_function
@on_ranks
def test_whole_rows_need_no_collective(mesh, splits, log):
    function, mask = ext.log_softmax if log else ext.softmax, torch.rand(3, 5, 7) < 0.5
    input = shard(torch.randn(3, 5, 7), mesh, splits)
    forward, backward = record(lambda x: function(x, mask=mask, is_causal=True), input)
    assert forward.axes == backward.axes == []


@on_a_square
@each_function
@pytest.mark.parametrize("length", [10, 1000])
@on_ranks
def test_split_rows_exchange_two_numbers_forward_and_one_backward(mesh, log, length):
    input = shard(torch.randn(2 * ROWS, length), mesh, [0, 1])
    forward, backward = record(ext.log_softmax if log else ext.softmax, input)
    assert (forward.axes, forward.bytes) == ([1], 2 * ROWS * 4)
    assert (backward.axes, backward.bytes) == ([1], ROWS * 4)


@on_a_square
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("classes", [10, 1000])
@on_ranks
def test_split_classes_exchange_four_numbers_a_row_and_none_backward(mesh, reduction, classes):
    logits = torch.randn(2 * ROWS, classes)
    loss = ext.CrossEntropyLoss(torch.rand(classes), reduction=reduction, label_smoothing=0.1)
    target = class_targets(logits)
    forward, backward = record(lambda x: loss(x, target), shard(logits, mesh, [0, 1]))
    reduces = reduction != "none"
    assert forward.axes == [1] + [0] * reduces
    assert forward.bytes == (4 * ROWS + 2 * reduces) * 4
    assert backward.axes == []


@on_a_pair
@on_ranks
def test_a_loss_over_sharded_rows_exchanges_only_its_sum_and_divisor(mesh):
    logits = torch.randn(ROWS, 10)
    target = shard(class_targets(logits), mesh, [0])
    forward, backward = record(lambda x: ext.cross_entropy(x, target), shard(logits, mesh, [0]))
    assert (forward.axes, forward.bytes, backward.axes) == ([0], 2 * 4, [])
