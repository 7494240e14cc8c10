"""The ops on DTensors.

Each op has a handler, which runs below autograd on the local shards. DTensor's sharding strategies
would not do: they cannot tell a kernel where its shard starts, nor put a collective inside an op.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed._functional_collectives import _are_we_tracing
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_map_only

from .. import _compile_cache
from . import loss, softmax

_ops = torch.ops.softmax_ext


def prepare(arguments: dict[str, Any]) -> list[Any]:
    """Readies a call. Plain tensors are replicated above autograd, to get plain gradients back."""
    if not torch.compiler.is_dynamo_compiling():
        _register()  # Again, since torch's context parallelism may put an older table back.
    mesh = next(each.device_mesh for each in arguments.values() if isinstance(each, DTensor))
    for name, each in arguments.items():
        if isinstance(each, DTensor) and each.device_mesh != mesh:
            raise ValueError(f"{name} is on another device mesh than the arguments before it")
    return [
        DTensor.from_local(each, mesh, [Replicate()] * mesh.ndim)
        if isinstance(each, Tensor) and not isinstance(each, DTensor)
        else each
        for each in arguments.values()
    ]


def _register() -> None:
    DTensor._op_dispatcher._custom_op_handlers.update(_HANDLERS)


@torch.no_grad()  # A local shard may itself require a gradient.
def _on_shards(rule: Callable[..., Any], op: OpOverload, args: tuple, kwargs: dict) -> Any:
    if _are_we_tracing():
        _cache_graphs_by_rank()
    # Checks the global shapes, so that every rank raises alike, and describes the results.
    whole = op(*tree_map_only(Tensor, _meta, args))
    return rule(whole, *args)


def _labelled_softmax(op: OpOverload, args: tuple, kwargs: dict) -> Any:
    """Its one kernel, which serves every device, checks the local labels and calls the softmax."""
    data, label, *rule = args
    return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), data, label.to_local(), *rule)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _cache_graphs_by_rank() -> None:
    """A compiled graph holds its rank's offsets, but torch's cache would serve it to any rank."""
    if getattr(torch.compiler.config, "compile_on_one_rank", False):
        _compile_cache.key.pop("rank", None)  # Such a graph finds its offsets when it runs.
    else:
        _compile_cache.key["rank"] = torch.distributed.get_rank()


_HANDLERS: dict[OpOverload, Any] = {
    _ops.softmax.default: partial(_on_shards, partial(softmax.forward, False)),
    _ops.log_softmax.default: partial(_on_shards, partial(softmax.forward, True)),
    _ops._softmax_backward.default: partial(_on_shards, softmax.backward),
    _ops._cross_entropy_forward.default: partial(_on_shards, loss.forward),
    _ops._cross_entropy_backward.default: partial(_on_shards, loss.backward),
    # Inference mode skips the dispatch key that takes a composite op apart.
    _ops.cross_entropy.default: lambda op, args, kwargs: op.decompose(*args, **kwargs),
    _ops.softmax_output.default: lambda op, args, kwargs: op.decompose(*args, **kwargs),
    _ops._labelled_softmax.default: _labelled_softmax,
}
_register()
