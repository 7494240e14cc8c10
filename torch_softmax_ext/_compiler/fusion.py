"""One call of the softmax op, with the nodes that it stands for."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

Order = tuple[int, ...]


@dataclass(frozen=True)
class Fusion:
    """`result` is the softmax of `input`, with these options. Rules grow it at both ends."""

    softmax: Node
    absorbed: frozenset[Node]
    input: Node
    dims: tuple[int, ...]
    dtype: torch.dtype
    log: bool
    safe: bool
    scale: float | None
    mask: Node | None = None
    invert_mask: bool = False
    mask_order: Order | None = None
    """The permutation that lines the mask up with `input`, if transposes lay between them."""
    order: Order | None = None
    """The one permutation that follows a softmax that was moved ahead of its transposes."""

    @property
    def result(self) -> Node:
        return max(self.absorbed)

    def absorb(self, *nodes: Node, **changes: Any) -> "Fusion":
        return replace(self, absorbed=self.absorbed.union(nodes), **changes)
