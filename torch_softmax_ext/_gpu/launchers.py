"""The four entry points, which turn an op's arguments into a launch.

The C++ routes have checked the arguments, allocated the outputs and made the device current. Data
tensors lie in memory as one dense (outer, length, inner) block, and are not empty.

Dynamo is kept out: when an op runs eagerly beside compiled code, it would trace these functions.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .launch import Shape, launch
from .loss_kernels import loss_kernel
from .plan import VECTOR_BYTES, Work
from .softmax_kernels import softmax_kernel

# (mask, sizes, mask_strides, query_strides): `sizes` splits the rows, and ends with the length.
Masking = tuple[Tensor | None, Sequence[int], Sequence[int], Sequence[int] | None]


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
def cross_entropy(
    losses: Tensor,
    weights: Tensor,
    stats: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    outer: int,
    length: int,
    inner: int,
    ignore_index: int,
    smoothing: float,
    first_class: int,
    classes: int,
) -> None:
    shares, data, held = _shares(input, target, smoothing, classes)
    if input.is_cpu and not target.is_floating_point():  # the interpreter skips device assertions
        unknown = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
        if unknown.numel():
            raise IndexError(f"target {unknown[0]} is out of range for {classes} classes")
    arguments = (input, target, weight, stats, ignore_index, first_class, classes, *shares)
    launch(
        loss_kernel,
        (outer, length, inner),
        _work(data, held, stats.dtype, finishes=False),
        input.device,
        stats.dtype,
        (*arguments, losses, weights),
        asserts=True,
    )


@torch.compiler.disable
def cross_entropy_backward(
    result: Tensor,
    grad: Tensor,
    stats: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    outer: int,
    length: int,
    inner: int,
    ignore_index: int,
    smoothing: float,
    first_class: int,
    classes: int,
) -> None:
    shares, data, held = _shares(input, target, smoothing, classes)
    labelled = not target.is_floating_point()
    total_weight = weight.sum() if labelled and smoothing and weight is not None else None
    arguments = (input, target, weight, stats, ignore_index, first_class, classes, *shares)
    launch(
        loss_kernel,
        (outer, length, inner),
        _work((*data, result), held, stats.dtype, summarizes=not labelled),
        input.device,
        stats.dtype,
        (*arguments, result, None, grad, int(grad.numel() > 1), total_weight),
    )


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


def _shares(
    input: Tensor, target: Tensor, smoothing: float, classes: int
) -> tuple[tuple[float, float, bool], tuple[Tensor, ...], int]:
    """The loss kernel's (confidence, floor, DENSE), the data it reads, and the values it holds."""
    data = (input, target) if target.is_floating_point() else (input,)
    dense = len(data) > 1 or smoothing > 0
    return (1.0 - smoothing, smoothing / classes, dense), data, 2 if dense else 1


def _work(data: Sequence[Tensor], held: int, dtype: torch.dtype, **passes: bool) -> Work:
    """The work of an op that holds `held` values of `dtype` for each element of the data."""
    itemsize = addresses = 0
    for tensor in data:
        itemsize = max(itemsize, tensor.itemsize)
        addresses |= tensor.data_ptr()
    # A float64 value takes two registers, and its exp as many again.
    registers = held * (4 if dtype == torch.float64 else 1)
    return Work(itemsize, registers, addresses % VECTOR_BYTES == 0, **passes)
