"""Where a tensor's shards lie, and how its companions are cut to match."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols


@dataclass(frozen=True)
class Layout:
    """For each axis of a mesh, the tensor dim that it splits, or None where it replicates."""

    mesh: DeviceMesh
    splits: tuple[int | None, ...]

    @staticmethod
    def of(tensor: Tensor, *companions: Tensor | None) -> "Layout":
        """The tensor's plain shards. Partial and strided placements become replicas."""
        mesh = next(each.device_mesh for each in (tensor, *companions) if isinstance(each, DTensor))
        if mesh.get_coordinate() is None:
            raise RuntimeError("this rank is not in the DTensor's device mesh, so it must not call")
        placements = _spec(tensor, mesh).placements
        return Layout(mesh, tuple(p.dim if type(p) is Shard else None for p in placements))

    def only(self, dims: Collection[int]) -> "Layout":
        return replace(self, splits=tuple(dim if dim in dims else None for dim in self.splits))

    def renumbered(self, dims: Sequence[int | None]) -> "Layout":
        """The layout of a tensor whose dim i runs along our dims[i]."""
        splits = self.only([dim for dim in dims if dim is not None]).splits
        return replace(self, splits=tuple(None if s is None else dims.index(s) for s in splits))

    def axes(self, dims: Collection[int]) -> list[int]:
        """The mesh axes that split any of these dims."""
        return [a for a, dim in enumerate(self.splits) if dim in dims and self.mesh.size(a) > 1]

    def start(self, dim: int, size: int) -> int:
        """Where this rank's shard starts along a dim of this global size.

        Under `compile_on_one_rank` it is a symbol with no value, so nothing may branch on it.
        """
        start = 0
        for axis in self.axes([dim]):
            rank = cast(int, self.mesh._sym_get_coordinate(axis))
            size, offset = Shard.local_shard_size_and_offset(size, self.mesh.size(axis), rank)
            start += offset
        return start

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's shard, after any redistribution. A plain tensor counts as replicated."""
        shard = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        current, wanted = _spec(tensor, self.mesh), self._spec(tensor)
        return shard if current == wanted else redistribute_local_tensor(shard, current, wanted)

    def part(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """The same, for a tensor that must match a shard whose `shape` is known.

        Under `compile_on_one_rank`, torch's own cut would have sizes that are not.
        """
        starts = {dim: self.start(dim, tensor.size(dim)) for dim in self.splits if dim is not None}
        is_cut = _spec(tensor, self.mesh) == self._spec(tensor)
        if is_cut or not has_free_unbacked_symbols(list(starts.values())):
            return self.local(tensor)
        part = self.only([]).local(tensor)
        for dim, start in starts.items():
            part = part.index_select(dim, torch.arange(shape[dim], device=part.device) + start)
        return part

    def wrap(self, shard: Tensor, whole: Tensor) -> DTensor:
        """The DTensor with this local shard, and the shape, dtype and dim order of `whole`."""
        order = whole.dim_order()
        shard = shard.to(whole.dtype).permute(order).contiguous()
        shard = shard.movedim(tuple(range(len(order))), order)
        return DTensor(shard, self._spec(whole), requires_grad=False)

    def gather(self, dims: Collection[int], *values: Tensor) -> Tensor:
        """Exchanges values among the ranks that split `dims`, with one collective an axis.

        The result's shape is (len(values), ranks, *values[0].shape).
        """
        axes = self.axes(dims)
        placements = [Shard(0) if a in axes else Replicate() for a in range(self.mesh.ndim)]
        ours = torch.stack(values).unsqueeze(0)
        return DTensor.from_local(ours, self.mesh, placements).full_tensor().transpose(0, 1)

    def _spec(self, whole: Tensor) -> DTensorSpec:
        placements: list[Placement] = [Replicate() if d is None else Shard(d) for d in self.splits]
        meta = TensorMeta(whole.shape, whole.stride(), whole.dtype)
        return DTensorSpec(self.mesh, tuple(placements), meta)


def _spec(tensor: Tensor, mesh: DeviceMesh) -> DTensorSpec:
    if isinstance(tensor, DTensor):
        return tensor._spec
    return Layout(mesh, (None,) * mesh.ndim)._spec(tensor)
