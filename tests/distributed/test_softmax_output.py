"""MXNet's operator on DTensors."""

import pytest
import torch

import torch_softmax_ext as ext
from tests.distributed.checks import PAIR, each_layout, shard
from tests.distributed.ranks import on_ranks
from tests.support import value_and_gradient


@each_layout((PAIR, [0]), (PAIR, [1]))
@on_ranks
def test_it_gives_the_results_of_whole_tensors(mesh, splits):
    data, label = torch.randn(4, 6), torch.tensor([5, -1, 0, 2])
    module = ext.SoftmaxOutput(use_ignore=True, normalization="valid")
    expected = value_and_gradient(lambda x: module(x, label), data)
    for labels in (label, shard(label, mesh, [0])):
        sharded = shard(data, mesh, splits).requires_grad_()
        output = module(sharded, labels)
        output.sum().backward()
        torch.testing.assert_close((output.full_tensor(), sharded.grad.full_tensor()), expected)
    with pytest.raises(IndexError, match="label"):
        module(sharded, label + 1)
