"""Unusual placements, callers and mistakes are right or raise. None gives a local answer."""

import pytest
import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import torch_softmax_ext as ext
from tests import reference
from tests.conftest import BACKENDS
from tests.distributed.checks import (
    on_a_pair,
    on_a_square,
    shard,
    verify_loss,
    verify_softmax,
)
from tests.distributed.ranks import on_ranks
from tests.support import class_targets, run_python
from torch_softmax_ext import _C


def test_plain_tensors_never_import_dtensor():
    run_python(
        "-c",
        "import sys, torch, torch_softmax_ext as ext\n"
        "ext.softmax(torch.ones(2, 2), [0, 1])\n"
        "ext.cross_entropy(torch.ones(2, 2), torch.ones(2, 2), label_smoothing=0)\n"
        "assert 'torch.distributed.tensor' not in sys.modules",
    )


@on_a_square
@on_ranks
def test_partial_sums_are_added_up_first(mesh):
    terms = torch.randn(2, 2, 4, 3)[tuple(mesh.get_coordinate())]
    input = DTensor.from_local(terms, mesh, [Partial(), Shard(1)])
    output, _ = verify_softmax(False, input)
    assert output.placements[1] == Shard(1)
    verify_loss(input, torch.tensor([0, 5, 3, 2]))


@on_a_square
@on_ranks
def test_strided_shards_are_redistributed(mesh):
    logits = torch.randn(8, 8)
    for dim in [0, 1]:
        strided = [_StridedShard(dim, split_factor=2), Shard(dim)]
        input = distribute_tensor(logits, mesh, strided, src_data_rank=None)
        assert torch.equal(input.full_tensor(), logits)
        verify_softmax(False, input, is_causal=True)
        verify_loss(input, class_targets(logits))


@on_a_pair
@on_ranks
def test_an_incoming_gradient_may_have_other_placements(mesh):
    logits, grad = torch.randn(2, 5, 7)
    input = shard(logits, mesh, [1]).requires_grad_()
    output = ext.softmax(input)
    (gradient,) = torch.autograd.grad(output, input, shard(grad, mesh, [0]))
    reference.softmax_gradient(logits, output.full_tensor(), grad).check(gradient.full_tensor())


@on_a_pair
@on_ranks
def test_a_plain_input_counts_as_replicated_beside_a_dtensor(mesh):
    logits, mask = torch.randn(2, 4, 6)
    output = ext.softmax(logits, mask=shard(mask, mesh, [1]))
    reference.softmax(logits, mask=mask).check(output.to_local())
    target = class_targets(logits)
    loss = ext.cross_entropy(logits, shard(target, mesh, [0]))
    reference.cross_entropy(logits, target)[0].check(loss.to_local())


@on_a_pair
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@on_ranks
def test_modules_and_raw_ops_work_in_any_grad_mode(mesh, mode):
    logits, mask, scale = torch.randn(4, 6), torch.rand(4, 6) < 0.7, torch.tensor(0.5)
    target, ops = class_targets(logits), torch.ops.softmax_ext
    with mode():
        input = shard(logits, mesh, [1])
        reference.softmax(logits).check(ext.Softmax()(input).full_tensor())
        reference.softmax(logits, mask=mask).check(ops.softmax(input, mask=mask).full_tensor())
        scaled = ext.log_softmax(input, scale=scale, mask=mask).full_tensor()
        reference.softmax(logits, log=True, scale=scale, mask=mask).check(scaled)
        for loss in [ext.CrossEntropyLoss(), ops.cross_entropy]:
            reference.cross_entropy(logits, target)[0].check(loss(input, target).to_local())


@on_a_pair
@on_ranks
def test_the_rules_survive_a_reset_of_the_handlers_as_context_parallelism_does(mesh):
    input, dispatcher = shard(torch.randn(4, 6), mesh, [1]), DTensor._op_dispatcher
    verify_softmax(False, input)
    handlers = dispatcher._custom_op_handlers.items()
    dispatcher._custom_op_handlers = {op: each for op, each in handlers if op.namespace == "aten"}
    verify_softmax(False, input)


@pytest.mark.skipif("interpreter" not in BACKENDS, reason="Triton is set up to compile for a GPU")
@on_a_pair
@on_ranks
def test_the_triton_kernels_serve_split_classes(mesh):
    logits = torch.randn(3, 5)
    logits[0, :3] = -torch.inf
    input, previous = shard(logits, mesh, [1]), _C.set_interpret(True)
    verify_softmax(True, input)
    verify_loss(input, torch.tensor([4, 0, -100]), reduction="none")
    verify_loss(input[1:], torch.tensor([1, 3]), torch.rand(5), label_smoothing=0.1)
    _C.set_interpret(previous)


@on_a_pair
@on_ranks
def test_arguments_are_checked_against_global_shapes(mesh):
    input = shard(torch.randn(4, 6), mesh, [0])
    with pytest.raises(ValueError, match="mask of shape"):
        ext.softmax(input, mask=torch.randn(input.to_local().shape))
    with pytest.raises(ValueError, match=r"target .* must have shape \[4\]"):
        ext.cross_entropy(input, torch.zeros(2, dtype=torch.long))
    with pytest.raises(IndexError, match="dim out of range"):
        ext.softmax(input, 2)


@on_a_pair
@on_ranks
def test_another_mesh_is_refused(mesh):
    input, reversed_mesh = shard(torch.randn(4, 6), mesh, [0]), DeviceMesh("cpu", [1, 0])
    with pytest.raises(ValueError, match="mask is on another device mesh"):
        ext.softmax(input, mask=shard(torch.randn(4, 6), reversed_mesh, [0]))


@on_a_pair
@on_ranks
def test_a_rank_outside_the_mesh_is_refused(mesh):
    input = DTensor.from_local(torch.randn(4, 6), DeviceMesh("cpu", [0]), [Shard(1)])
    if mesh.get_rank() == 0:
        verify_softmax(False, input)
    else:
        with pytest.raises(RuntimeError, match="not in the DTensor's device mesh"):
            ext.softmax(input)
