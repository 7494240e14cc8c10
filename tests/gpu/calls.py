"""Calls of the GPU launchers, described by plain data so that another process can repeat them."""

import math
from typing import NamedTuple

import torch

from torch_softmax_ext import _gpu


class Call(NamedTuple):
    op: str  # softmax, log_softmax or cross_entropy
    shape: tuple[int, int, int]  # outer, length, inner
    dtype: str = "bfloat16"
    backward: bool = False
    output: str | None = None  # its dtype, if not the input's
    mask: str | None = None  # its dtype
    causal: bool = False
    probabilities: bool = False
    smoothing: float = 0.0
    weight: bool = False
    offset: int = 0  # of the input in its storage

    def __str__(self):
        options = [
            name if value is True else f"{name}={value}"
            for name, value in self._asdict().items()
            if name not in ("op", "shape", "dtype") and value
        ]
        return "-".join([self.op, "x".join(map(str, self.shape)), self.dtype, *options])

    def launch(self):
        """Calls the launcher on CPU tensors whose memory is reserved and never touched."""
        dtype = getattr(torch, self.dtype)
        input = torch.empty(math.prod(self.shape) + self.offset, dtype=dtype)[self.offset :]
        (self._loss if self.op == "cross_entropy" else self._softmax)(input)

    def _softmax(self, input):
        outer, length, _ = self.shape
        output = torch.empty_like(input, dtype=getattr(torch, self.output or self.dtype))
        masking = None
        if self.mask or self.causal:  # over (batch, heads, queries, keys), shared by the heads
            mask = self.mask and torch.empty(outer * length, dtype=getattr(torch, self.mask))
            queries = (0, 0, 1, 0) if self.causal else None
            strides = (outer // 4 * length, 0, length, 1)
            masking = mask, (2, 2, outer // 4, length), strides, queries
        options = (*self.shape, self.op == "log_softmax", 0.5, masking is not None, masking)
        if self.backward:
            _gpu.softmax_backward(input, output, output, *options)
        else:
            _gpu.softmax(output, input, *options)

    def _loss(self, input):
        outer, length, inner = self.shape
        compute = torch.promote_types(input.dtype, torch.float32)
        rows, stats = (torch.empty(n * outer * inner, dtype=compute) for n in (1, 2))
        target = input if self.probabilities else torch.zeros(outer * inner, dtype=torch.int64)
        weight = torch.empty(length, dtype=compute) if self.weight else None
        options = (stats, input, target, weight, *self.shape, -100, self.smoothing, 0, length)
        if self.backward:
            _gpu.cross_entropy_backward(input, rows, *options)
        else:
            _gpu.cross_entropy(rows, rows, *options)
