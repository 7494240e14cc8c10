"""Compares calls on DTensors with the float64 reference on whole tensors."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import torch_softmax_ext as ext
from tests import reference

# In a table of placements, a number is a sharded dim and None a replica.
PAIR, LINE, SQUARE = (2,), (4,), (2, 2)

on_a_pair = pytest.mark.parametrize("mesh", [PAIR], ids=["pair"])
on_a_square = pytest.mark.parametrize("mesh", [SQUARE], ids=["square"])
each_function = pytest.mark.parametrize("log", [False, True], ids=["softmax", "log_softmax"])


def each_layout(*layouts):
    return pytest.mark.parametrize(("mesh", "splits"), layouts, ids=str)


def placements(splits):
    return tuple(Replicate() if dim is None else Shard(dim) for dim in splits)


def shard(tensor, mesh, splits):
    """Every rank draws the same tensors, so each can cut its own shard."""
    return distribute_tensor(tensor.detach(), mesh, placements(splits), src_data_rank=None)


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def verify_softmax(log, input, dim=-1, dtype=None, *, grad=None, wrap=lambda f: f, **options):
    """Checks values and gradients, and returns the output and the input's gradient."""
    input = input.detach().requires_grad_()
    output = wrap(ext.log_softmax if log else ext.softmax)(input, dim, dtype, **options)
    assert output.dtype == (dtype or input.dtype)
    grad = torch.randn(output.shape).to(output.dtype) if grad is None else grad
    (gradient,) = torch.autograd.grad(output, input, _like(grad, output))

    options = {name: whole(value) for name, value in options.items() if name != "memory_format"}
    x, y = whole(input.detach()), whole(output.detach())
    reference.softmax(x, dim, dtype, log=log, **options).check(y)
    reference.softmax_gradient(x, y, grad, dim, log=log, **options).check(whole(gradient))
    return output, gradient


def verify_loss(input, target, weight=None, *, wrap=lambda f: f, **options):
    """Checks values and gradients, and returns the loss and the input's gradient."""
    input = input.detach().requires_grad_()
    loss = wrap(ext.cross_entropy)(input, target, weight, **options)
    assert loss.dtype == (options.get("dtype") or input.dtype)
    grad = torch.randn(loss.shape).to(loss.dtype)
    (gradient,) = torch.autograd.grad(loss, input, _like(grad, loss))

    wholes = map(whole, (input.detach(), target, weight))
    expected = reference.cross_entropy(*wholes, grad=grad, **options)
    expected[0].check(loss.full_tensor())
    expected[1].check(gradient.full_tensor())
    return loss, gradient


class Collectives(TorchDispatchMode):
    """Records the mesh axis of each collective, and the bytes that this rank sends into it."""

    def __init__(self, mesh):
        super().__init__()
        self.names = [mesh.get_group(axis).group_name for axis in range(mesh.ndim)]
        self.axes, self.bytes = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and its local calls come back here.
        if "c10d" in op.namespace and len(args) > 1:
            self.axes.append(self.names.index(args[-1]))
            self.bytes += args[0].nbytes
        return op(*args, **kwargs or {})


def _like(tensor, other):
    return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)
