"""The functions' general path: argument types, then ONNX export, DTensor or ``torch.ops``."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from . import _onnx

_ops = torch.ops.softmax_ext

_NONE = type(None)
_TENSOR = (Tensor,)
_INTEGER = (int, torch.SymInt, Integral)
_NUMBER = (float, torch.SymFloat, *_INTEGER)


def _expect(name: str, value: object, types: tuple[type, ...], description: str) -> None:
    # A proxy of torch.fx.symbolic_trace may stand for anything.
    if not isinstance(value, (*types, torch.fx.Proxy)):
        raise TypeError(f"{name} must be {description}, not {type(value)}")


def _plain_number(value: Any) -> Any:
    """The ops do not take NumPy's numbers, which Dynamo presents as arrays with no dims."""
    is_array = type(value).__name__ == "ndarray" and value.ndim == 0
    is_other_real = isinstance(value, Real) and not isinstance(value, (float, int))
    return float(value) if is_array or is_other_real else value


def _prepare_dtensor(**tensors: Any) -> list[Any]:
    """Importing DTensor takes seconds, so its rules wait until the user has one."""
    if not any(type(each).__name__ == "DTensor" for each in tensors.values()):
        return list(tensors.values())
    from ._distributed import prepare

    return prepare(tensors)


def softmax(
    input: Tensor,
    dim: Any,
    dtype: torch.dtype | None,
    scale: Any,
    mask: Tensor | None,
    is_causal: bool,
    safe: bool | None,
    memory_format: torch.memory_format,
    log: bool,
) -> Tensor:
    dims = list(dim) if isinstance(dim, (tuple, list, range)) else [dim]
    _expect("input", input, _TENSOR, "a Tensor")
    for each in dims:
        if isinstance(each, bool):
            raise TypeError("dim must be an int or a tuple of ints, not bool")
        _expect("dim", each, _INTEGER, "an int or a tuple of ints")
    _expect("dtype", dtype, (torch.dtype, _NONE), "a torch.dtype or None")
    scale = _plain_number(scale)
    _expect("scale", scale, (_NONE, *_TENSOR, *_NUMBER), "a real number, a Tensor or None")
    _expect("mask", mask, (*_TENSOR, _NONE), "a Tensor or None")
    _expect("is_causal", is_causal, (bool, torch.SymBool), "a bool")
    _expect("safe", safe, (bool, _NONE), "a bool or None")
    _expect("memory_format", memory_format, (torch.memory_format,), "a torch.memory_format")

    if torch.onnx.is_in_onnx_export():
        safe = mask is not None or is_causal if safe is None else safe
        return _onnx.softmax(input, dims, dtype, scale, mask, is_causal, safe, log)
    input, scale, mask = _prepare_dtensor(input=input, scale=scale, mask=mask)
    packet = _ops.log_softmax if log else _ops.softmax
    op = packet.tensor_scale if isinstance(scale, Tensor) else packet
    return op(input, dims, dtype, scale, mask, is_causal, safe, memory_format)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dtype: torch.dtype | None,
) -> Tensor:
    _expect("input", input, _TENSOR, "a Tensor")
    _expect("target", target, _TENSOR, "a Tensor")
    _expect("weight", weight, (*_TENSOR, _NONE), "a Tensor or None")
    _expect("ignore_index", ignore_index, _INTEGER, "an int")
    _expect("reduction", reduction, (str,), "a str")
    label_smoothing = _plain_number(label_smoothing)
    _expect("label_smoothing", label_smoothing, _NUMBER, "a number")
    _expect("dtype", dtype, (torch.dtype, _NONE), "a torch.dtype or None")

    if torch.onnx.is_in_onnx_export():
        return _onnx.cross_entropy(
            input, target, weight, ignore_index, reduction, label_smoothing, dtype
        )
    input, target, weight = _prepare_dtensor(input=input, target=target, weight=weight)
    return _ops.cross_entropy(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        dtype=dtype,
    )
