"""One call of the softmax op, with the nodes that it stands for."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

Order = tuple[int, ...]


@dataclass(frozen=True)
class Transposed:
    """What follows a softmax that was moved ahead of its transposes."""

    order: Order
    """The one permutation that remains."""
    layout: Order | None
    """The result's dims as they must lie in memory, slowest first; None if nothing can tell."""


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
    transposed: Transposed | None = None

    @property
    def result(self) -> Node:
        return max(self.absorbed)

    def absorb(self, *nodes: Node, **changes: Any) -> "Fusion":
        return replace(self, absorbed=self.absorbed.union(nodes), **changes)
