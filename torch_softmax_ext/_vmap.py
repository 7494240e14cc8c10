"""``torch.vmap`` rules: the batch becomes a new first dim of one call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import canonicalize_dims

_ops = torch.ops.softmax_ext


def _batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _batched_call(
    op: torch._ops.OpOverload, info: Any, in_dims: Sequence[int | None], *arguments: Any
) -> tuple[Tensor, int]:
    names = [argument.name for argument in op._schema.arguments]
    call = dict(zip(names, arguments, strict=False))
    batch_dims = dict(zip(names, in_dims, strict=False))
    data = [name for name in ("input", "grad", "output") if name in call]
    call |= {name: _batch_first(call[name], batch_dims[name], info.batch_size) for name in data}
    rank = call[data[0]].dim() - 1
    if call.get("is_causal") and rank < 2:
        raise ValueError(f"is_causal needs an input of at least two dims, not {rank}")
    broadcast = [name for name in names if name not in data and torch.is_tensor(call.get(name))]
    for name in broadcast:
        tensor = _batch_first(call[name], batch_dims[name], 1)
        call[name] = tensor[(slice(None), *[None] * (rank + 1 - tensor.dim()))]
    call["dim"] = [dim + 1 for dim in canonicalize_dims(rank, call.get("dim", [-1]))]
    if rank > 0:
        return op(**call), 0
    # Each scalar is a row of its own.
    call |= {name: call[name][:, None] for name in (*data, *broadcast)}
    return op(**call).squeeze(1), 0


def _batched_labelled_softmax(
    info: Any, in_dims: Sequence[int | None], *arguments: Any
) -> tuple[Tensor, int]:
    data, label = (_batch_first(arguments[i], in_dims[i], info.batch_size) for i in (0, 1))
    dim, batch_dims, *rule = arguments[2:]
    return _ops._labelled_softmax(data, label, dim + 1, batch_dims + 1, *rule), 0


torch.library.register_vmap(_ops._labelled_softmax.default, _batched_labelled_softmax)
for _op in (_ops.softmax, _ops.log_softmax, _ops._softmax_forward, _ops._softmax_backward):
    torch.library.register_vmap(_op.default, partial(_batched_call, _op.default))
