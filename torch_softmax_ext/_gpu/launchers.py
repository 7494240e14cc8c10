"""The four entry points, which turn an op's arguments into a launch.

The C++ routes have checked the arguments, allocated the outputs and made the device current. Data
tensors lie in memory as one dense (outer, length, inner) block, and are not empty.

Dynamo is kept out: when an op runs eagerly beside compiled code, it would trace these functions.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .launch import Shape, launch
from .loss_kernels import loss_kernel
from .plan import VECTOR_BYTES, Work
from .softmax_kernels import softmax_kernel

# (mask, sizes, mask_strides, query_strides): `sizes` splits the rows, and ends with the length.
Masking = tuple[Tensor | None, Sequence[int], Sequence[int], Sequence[int] | None]


class Loss(NamedTuple):
    """What both directions of a loss are given. The data may be some of the classes."""

    stats: Tensor
    input: Tensor
    target: Tensor
    weight: Tensor | None
    outer: int
    length: int
    inner: int
    ignore_index: int
    smoothing: float
    first_class: int
    classes: int


@torch.compiler.disable
def softmax(
    output: Tensor,
    input: Tensor,
    outer: int,
    length: int,
    inner: int,
    log: bool,
    scale: float,
    safe: bool,
    masking: Masking | None,
) -> None:
    _softmax((output, input, None, scale, log, safe), (outer, length, inner), masking)


@torch.compiler.disable
def softmax_backward(
    result: Tensor,
    grad: Tensor,
    output: Tensor,
    outer: int,
    length: int,
    inner: int,
    log: bool,
    scale: float,
    safe: bool,
    masking: Masking | None,
) -> None:
    _softmax((result, output, grad, scale, log, safe), (outer, length, inner), masking)


@torch.compiler.disable
def cross_entropy(losses: Tensor, weights: Tensor, *fields: Any) -> None:
    loss = Loss(*fields)
    target = loss.target
    if target.is_cpu and not target.is_floating_point():  # the interpreter skips device assertions
        unknown = target[((target < 0) | (target >= loss.classes)) & (target != loss.ignore_index)]
        if unknown.numel():
            raise IndexError(f"target {unknown[0]} is out of range for {loss.classes} classes")
    _loss(loss, (losses, weights), None)


@torch.compiler.disable
def cross_entropy_backward(result: Tensor, grad: Tensor, *fields: Any) -> None:
    loss = Loss(*fields)
    total_weight = None
    if loss.smoothing and loss.weight is not None and not loss.target.is_floating_point():
        total_weight = loss.weight.sum()
    _loss(loss, (result, None, grad, int(grad.numel() > 1), total_weight), result)


def _loss(loss: Loss, own_arguments: tuple[Any, ...], gradient: Tensor | None) -> None:
    input, target, stats, smoothing = loss.input, loss.target, loss.stats, loss.smoothing
    soft = target.is_floating_point()
    dense = soft or smoothing > 0
    data, held = (input, target) if soft else (input,), 2 if dense else 1
    if gradient is None:
        work = _work(data, held, stats.dtype, finishes=False)
    else:
        work = _work((*data, gradient), held, stats.dtype, summarizes=soft)
    shares = 1.0 - smoothing, smoothing / loss.classes, dense
    labelling = loss.ignore_index, loss.first_class, loss.classes
    arguments = input, target, loss.weight, stats, *labelling, *shares, *own_arguments
    shape = loss.outer, loss.length, loss.inner
    launch(loss_kernel, shape, work, input.device, stats.dtype, arguments, asserts=gradient is None)


def _softmax(arguments: tuple[Any, ...], shape: Shape, masking: Masking | None) -> None:
    result, source, grad, _, log, _ = arguments
    dtype = torch.float64 if torch.float64 in (result.dtype, source.dtype) else torch.float32
    data = (result, source) if grad is None else (result, source, grad)
    # The precise exp of a float32 softmax holds a logit beside its exponential.
    held = 2 if grad is not None or (result.dtype == torch.float32 and not log) else 1
    if masking is not None:
        mask, sizes, mask_strides, query_strides = masking
        held *= 2  # for the mask, or for a condition on each element
        strides = step = vector = None
        if mask is not None:
            strides, step = _of_rows(mask_strides, 0), mask_strides[-1]
            vector = math.gcd(VECTOR_BYTES, *strides)
        queries = None if query_strides is None else _of_rows(query_strides, 0)
        arguments += (_of_rows(sizes, 1), mask, strides, step, vector, queries)
    launch(softmax_kernel, shape, _work(data, held, dtype), result.device, dtype, arguments)


def _of_rows(values: Sequence[int], single: int) -> tuple[int, ...]:
    """The entries for the dims that number the rows. A single row is given one such dim."""
    return tuple(values[:-1]) or (single,)


def _work(data: Sequence[Tensor], held: int, dtype: torch.dtype, **passes: bool) -> Work:
    """The work of an op that holds `held` values of `dtype` for each element of the data."""
    itemsize = addresses = 0
    for tensor in data:
        itemsize = max(itemsize, tensor.itemsize)
        addresses |= tensor.data_ptr()
    # A float64 value takes two registers, and its exp as many again.
    registers = held * (4 if dtype == torch.float64 else 1)
    return Work(itemsize, registers, addresses % VECTOR_BYTES == 0, **passes)
