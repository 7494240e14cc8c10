"""Calls of the ops, described by plain data so that another process can repeat them."""

import math
from typing import NamedTuple

import torch

import torch_softmax_ext as ext


class Call(NamedTuple):
    op: str  # softmax, log_softmax or cross_entropy
    shape: tuple[int, int, int]  # outer, length, inner
    dtype: str = "bfloat16"
    backward: bool = False  # alone
    output: str | None = None  # its dtype, if not the input's
    mask: str | None = None  # its dtype
    causal: bool = False
    probabilities: bool = False
    smoothing: float = 0.0
    weight: bool = False
    offset: int = 0  # of the input in its storage
    gap: int = 0  # unused elements after each of its rows
    row_scale: bool = False  # one for each head, or else for each row

    def __str__(self):
        options = [
            name if value is True else f"{name}={value}"
            for name, value in self._asdict().items()
            if name not in ("op", "shape", "dtype") and value
        ]
        return "-".join([self.op, "x".join(map(str, self.shape)), self.dtype, *options])

    def bind(self):
        """The call, on tensors whose memory is reserved and not touched."""
        outer, length, inner = self.shape
        padded = outer, length + self.gap, inner
        storage = torch.empty(math.prod(padded) + self.offset, dtype=getattr(torch, self.dtype))
        input = storage[self.offset :].view(padded)[:, :length]
        return (self._loss if self.op == "cross_entropy" else self._softmax)(input)

    def _softmax(self, input):
        outer, length, inner = self.shape
        dtype, dim, mask = getattr(torch, self.output or self.dtype), 1, None
        if self.mask or self.causal:  # over (batch, heads, queries, keys), shared by the heads
            input, dim = input.view(2, 2, outer // 4, length), 3
        if self.mask:
            mask = torch.empty(2, 1, outer // 4, length, dtype=getattr(torch, self.mask))
        scales = None
        if self.row_scale:
            scales = torch.empty((2, 1, 1) if dim == 3 else (outer, 1, inner))
        options = {
            "scale": 0.5 if scales is None else scales,
            "mask": mask,
            "is_causal": self.causal,
        }
        if not self.backward:
            return lambda: getattr(ext, self.op)(input, dim, dtype, **options)
        grad, output = (torch.empty(input.shape, dtype=dtype) for _ in range(2))
        safe = bool(self.mask or self.causal)
        load = 0.5 if scales is None else None, mask, self.causal, safe, scales
        return lambda: torch.ops.softmax_ext._softmax_backward(
            grad, output, [dim], input.dtype, self.op == "log_softmax", *load
        )

    def _loss(self, input):
        outer, length, inner = self.shape
        target = torch.zeros(outer, inner, dtype=torch.int64)
        if self.probabilities:
            target = torch.empty_like(input)
        weight = torch.empty(length, dtype=input.dtype) if self.weight else None
        if not self.backward:
            return lambda: ext.cross_entropy(input, target, weight, label_smoothing=self.smoothing)
        stats = torch.empty(2, outer, inner, dtype=torch.promote_types(input.dtype, torch.float32))
        tensors = input.new_empty(()), input, target, weight, stats, stats.new_empty(())
        return lambda: torch.ops.softmax_ext._cross_entropy_backward(
            *tensors, -100, 1, self.smoothing, 0, None
        )
