"""The entry point, and how each op's call becomes launches.

The C++ routes have checked the arguments, allocated the outputs and made the device current, and no
tensor is empty. They pass a description of the call, which holds everything but the tensors'
addresses and `scale`. It is turned into a launcher once, so a repeated call only looks that up.
"""

from typing import Any

import torch
from torch import Tensor

from .launch import Launcher, bind, bind_traversal, is_interpreted, launcher_for, plan_for
from .loss_kernels import loss_kernel, reduce_loss_kernel
from .operands import Form, Geometry, with_known_zeros
from .softmax_kernels import softmax_kernel

REDUCE_THREADS = 512  # of the one program that adds up a loss


@torch.compiler.disable  # or an op that runs eagerly beside compiled code would be traced from here
def run(prepare: Any, description: tuple[Any, ...], *arguments: Any) -> None:
    launcher_for(prepare, description)(*arguments)


def softmax(
    device: torch.device,
    shape: tuple[int, int, int],
    sizes: tuple[int, ...],
    forms: tuple[Any, ...],
    queries: tuple[int, ...] | None,
    *flags: bool,
) -> Launcher:
    """Takes (result, source, grad), and then the load's tensors and numbers.

    It is the forward pass, or with `grad` the backward.
    """
    geometry = Geometry(shape, sizes)
    result, source, grad, *others = (form and Form(*form) for form in forms)
    dtype = torch.float64 if torch.float64 in (result.dtype, source.dtype) else torch.float32
    held = 1 if grad is None else 2
    work = geometry.work([form for form in (result, source, grad) if form], held, dtype)
    plan = plan_for(geometry.shape, work, device)
    layouts = map(geometry.layout, (source, grad, *others))
    settings = geometry.divisors, *layouts, queries and with_known_zeros(queries[:-1]), *flags
    return bind_traversal(softmax_kernel, device, dtype, geometry.shape, work, plan, settings)


def cross_entropy(
    device: torch.device,
    shape: tuple[int, int, int],
    sizes: tuple[int, ...],
    forms: tuple[Any, ...],
    mean: bool,
    *options: Any,
) -> Launcher:
    """Takes (input, target, weight, stats, losses, sums, total, divisor).

    Either `losses` or `total` is None. `sums` is room for two numbers a row.
    """
    rows, groups = _loss_rows(device, Geometry(shape, sizes), forms[:4], None, None, *options)
    fixed = groups, mean, 4 * REDUCE_THREADS
    reduce = bind(reduce_loss_kernel, device, 1, REDUCE_THREADS // 32, fixed)

    def launch(
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        stats: Tensor,
        losses: Tensor | None,
        sums: Tensor,
        total: Tensor | None,
        divisor: Tensor,
    ) -> None:
        rows(input, target, weight, stats, losses, sums, None, None, None)
        reduce(sums, total, divisor)

    if not is_interpreted(device) or forms[1][0].is_floating_point:
        return launch
    ignore_index, _, _, classes = options

    def check_and_launch(input: Tensor, target: Tensor, *rest: Any) -> None:
        labels = target.long()  # the interpreter skips device assertions
        unknown = labels[((labels < 0) | (labels >= classes)) & (labels != ignore_index)]
        if unknown.numel():
            raise IndexError(f"target {unknown[0]} is out of range for {classes} classes")
        launch(input, target, *rest)

    return check_and_launch


def cross_entropy_backward(
    device: torch.device,
    shape: tuple[int, int, int],
    sizes: tuple[int, ...],
    forms: tuple[Any, ...],
    grad_stride: int,
    *options: Any,
) -> Launcher:
    """Takes (input, target, weight, stats, result, grad, divisor). Only a mean has a divisor."""
    geometry, result = Geometry(shape, sizes), Form(*forms[4])
    rows, _ = _loss_rows(device, geometry, forms[:4], result, grad_stride, *options)
    _, smoothing, _, _ = options
    sums_weights = smoothing and not forms[1][0].is_floating_point

    def launch(
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        stats: Tensor,
        result: Tensor,
        grad: Tensor,
        divisor: Tensor | None,
    ) -> None:
        total = weight.sum(dtype=stats.dtype) if sums_weights and weight is not None else None
        rows(input, target, weight, stats, result, None, grad, divisor, total)

    return launch


def _loss_rows(
    device: torch.device,
    geometry: Geometry,
    forms: tuple[Any, ...],
    gradient: Form | None,
    grad_stride: int | None,
    ignore_index: int,
    smoothing: float,
    first_class: int,
    classes: int,
) -> tuple[Launcher, int]:
    """Either direction's launcher of `loss_kernel`, and its number of groups of rows."""
    input, target, _, stats = (form and Form(*form) for form in forms)
    soft = target.dtype.is_floating_point
    dense = soft or smoothing > 0
    data, held = [input, target] if soft else [input], 2 if dense else 1
    if gradient is None:
        lead, work = input, geometry.work(data, held, stats.dtype, finishes=False)
    else:
        lead, work = gradient, geometry.work([*data, gradient], held, stats.dtype, summarizes=soft)
    plan = plan_for(geometry.shape, work, device)
    layouts = geometry.layout(lead), geometry.layout(input, lead), geometry.layout(target, lead)
    labelling = ignore_index, first_class, classes
    shares = 1.0 - smoothing, smoothing / classes, dense
    settings = geometry.divisors, *layouts, *labelling, *shares, grad_stride
    launcher = bind_traversal(
        loss_kernel, device, stats.dtype, geometry.shape, work, plan, settings, gradient is None
    )
    return launcher, plan.groups
