"""The public functions.

Each tries the direct entry first, which takes plain eager arguments and costs less than a call
through ``torch.ops``. Tracers, subclasses and unusual arguments take the general path.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn._reduction import legacy_get_string

from . import _C
from ._general import general_cross_entropy, general_softmax

Dim = int | Sequence[int]


def softmax(
    input: Tensor,
    dim: Dim = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float | Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    safe: bool | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """The softmax of ``input * scale + mask``. With no keyword options it is ``torch.softmax``.

    Args:
        input: The logits.
        dim: The dim to normalise, or several that form one distribution together.
        dtype: The result's dtype, as if the input were cast to it first.
        scale: A number, or a tensor that broadcasts to the input.
        mask: Broadcasts to the input. ``True`` keeps an entry, and a float mask is added.
            It may be a ``CausalBias`` of ``torch.nn.attention.bias``.
        is_causal: Keeps only the lower triangle of the last two dims.
        safe: Gives zeros, not NaN, for a row with nothing left. By default it is on with
            ``mask`` or ``is_causal``.
        memory_format: ``torch.preserve_format`` keeps the input's dim order.

    >>> softmax(torch.zeros(2, 2), is_causal=True)
    tensor([[1.0000, 0.0000],
            [0.5000, 0.5000]])
    """
    if not is_dynamo_compiling():
        result = _C.softmax(input, dim, dtype, scale, mask, is_causal, safe, memory_format)
        if result is not NotImplemented:
            return result
    return general_softmax(input, dim, dtype, scale, mask, is_causal, safe, memory_format, False)


def log_softmax(
    input: Tensor,
    dim: Dim = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float | Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    safe: bool | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """The logarithm of :func:`softmax`, with the same arguments. It stays accurate near zero.

    >>> log_softmax(torch.tensor([17.0, 0.0]))
    tensor([-4.1399e-08, -1.7000e+01])
    """
    if not is_dynamo_compiling():
        result = _C.log_softmax(input, dim, dtype, scale, mask, is_causal, safe, memory_format)
        if result is not NotImplemented:
            return result
    return general_softmax(input, dim, dtype, scale, mask, is_causal, safe, memory_format, True)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """``torch.nn.functional.cross_entropy``, with no temporary of the logits' size.

    Args:
        input: Logits of shape ``(C,)``, ``(N, C)`` or ``(N, C, ...)``.
        target: Integer classes, in the input's shape without ``C``, or probabilities in its shape.
        weight: A weight for each class.
        size_average: Deprecated in torch. With ``reduce``, it takes the place of ``reduction``.
        ignore_index: The class target of rows that do not count.
        reduce: Deprecated likewise.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: The share of each target that is spread over all classes.
        dtype: The loss's dtype, as if the input were cast to it first.

    >>> cross_entropy(torch.zeros(3, 2), torch.tensor([0, 1, -100]), reduction="none")
    tensor([0.6931, 0.6931, 0.0000])
    """
    if size_average is not None or reduce is not None:
        reduction = _legacy_reduction(size_average, reduce)
    arguments = input, target, weight, ignore_index, reduction, label_smoothing, dtype
    if not is_dynamo_compiling():
        result = _C.cross_entropy(*arguments)
        if result is not NotImplemented:
            return result
    return general_cross_entropy(*arguments)


def _legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    if not is_dynamo_compiling():
        return legacy_get_string(size_average, reduce)  # which warns, and cannot be traced
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"
