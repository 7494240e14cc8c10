"""DTensor calls compile to one graph, forward and backward."""

from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import torch_softmax_ext as ext
from tests import reference
from tests.distributed import ranks
from tests.distributed.checks import (
    LINE,
    PAIR,
    SQUARE,
    Collectives,
    each_layout,
    on_a_pair,
    shard,
    verify_loss,
    verify_softmax,
)
from tests.distributed.ranks import on_ranks
from tests.support import class_targets


def compiled(function, backend="aot_eager", dynamic=False):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)


@pytest.fixture
def _fresh_pair():
    if group := ranks.groups.pop(2, None):
        group.close()


@on_a_pair
@pytest.mark.usefixtures("_fresh_pair")
@on_ranks
def test_the_first_dtensor_may_be_made_inside_a_compiled_function(mesh):
    def step(local, target):
        logits = torch.distributed.tensor.DTensor.from_local(local, mesh, input.placements)
        return ext.cross_entropy(logits, target).to_local()

    logits = torch.randn(4, 6)
    input, target = shard(logits, mesh, [1]), class_targets(logits)
    loss = compiled(step)(input.to_local(), target)
    reference.cross_entropy(logits, target)[0].check(loss)


@each_layout((PAIR, [0]), (LINE, [1]))
@on_ranks
def test_a_compiled_masked_softmax_is_right(mesh, splits):
    input = shard(torch.randn(7, 9), mesh, splits)
    verify_softmax(False, input, mask=torch.rand(9) < 0.8, is_causal=True, wrap=compiled)


@each_layout((PAIR, [0]), (PAIR, [1]))
@on_ranks
def test_a_scale_with_one_value_a_row_is_right_compiled_or_not(mesh, splits):
    input, scale = shard(torch.randn(7, 9), mesh, splits), torch.randn(7, 1)
    verify_softmax(False, input, scale=scale)
    verify_softmax(False, input, scale=scale, wrap=compiled)


@each_layout((SQUARE, [0, 1]))
@on_ranks
def test_a_compiled_loss_is_right_and_has_no_collective_backward(mesh, splits):
    logits, weight, function = torch.randn(7, 9), torch.rand(9), compiled(ext.cross_entropy)
    input, target = shard(logits, mesh, splits).requires_grad_(), class_targets(logits)
    verify_loss(input, target, weight, label_smoothing=0.1, wrap=lambda _: function)
    loss = function(input, target, weight, label_smoothing=0.1)
    with Collectives(mesh) as backward:
        loss.backward()
    assert backward.axes == []


@on_a_pair
@on_ranks
def test_one_graph_serves_changing_sizes(mesh):
    loss = compiled(ext.cross_entropy, dynamic=True)
    for shape, stance in [((5, 8), "default"), ((7, 12), "fail_on_recompile")]:
        logits = torch.randn(shape)
        input = shard(logits, mesh, [1])
        with torch.compiler.set_stance(stance):
            verify_loss(input, class_targets(logits), wrap=lambda _: loss)


@on_a_pair
@on_ranks
def test_inductor_does_not_serve_a_rank_the_cached_graph_of_another(mesh):
    logits = torch.randn(4, 6)
    input, target = shard(logits, mesh, [1]), shard(class_targets(logits), mesh, [None])
    for _ in range(2):  # The second finds what both ranks have cached.
        verify_loss(input, target, wrap=partial(compiled, backend="inductor"))


needs_one_rank = pytest.mark.skipif(
    not hasattr(torch.compiler.config, "compile_on_one_rank"), reason="this torch has no such flag"
)


def verify_offsets(mesh, splits, shape, wrap):
    """Makes each call that depends on where a shard starts."""
    logits = torch.randn(shape)
    input = shard(logits, mesh, splits)
    verify_loss(input, class_targets(logits), torch.rand(shape[1]), label_smoothing=0.1, wrap=wrap)
    verify_softmax(False, input, mask=torch.rand(shape) < 0.8, is_causal=True, wrap=wrap)


@needs_one_rank
@each_layout((PAIR, [0]), (PAIR, [1]), (SQUARE, [0, 1]), (SQUARE, [1, 1]))
@on_ranks
def test_under_compile_on_one_rank_every_rank_traces_the_same_graphs(mesh, splits):
    graphs, everyones = [], [None] * mesh.size()

    def record(module, inputs):
        graphs.append(module.code)
        return module

    with torch.compiler.config.patch(compile_on_one_rank=True):
        backend = aot_autograd(fw_compiler=record)
        verify_offsets(mesh, splits, (6, 8), partial(compiled, backend=backend))
    torch.distributed.all_gather_object(everyones, graphs)
    assert len(graphs) == 4
    assert everyones == [graphs] * mesh.size()


@needs_one_rank
@each_layout(
    (PAIR, [0]),
    (PAIR, [1]),
    pytest.param(SQUARE, [1, 1], marks=pytest.mark.slow),
    pytest.param(LINE, [1], marks=pytest.mark.slow),
)
@on_ranks
def test_under_compile_on_one_rank_shards_may_be_uneven(mesh, splits):
    with torch.compiler.config.patch(compile_on_one_rank=True):
        verify_offsets(mesh, splits, (5, 5), partial(compiled, backend="inductor"))
