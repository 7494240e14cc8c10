"""The functions' general path: argument types, then ONNX export, DTensor or ``torch.ops``."""

from typing import Any

import torch
from torch import Tensor

from . import _onnx
from ._causal_bias import is_causal_bias, resolve_causal_bias
from ._checks import as_number, expect, expect_bool, expect_integer, expect_optional

_ops = torch.ops.softmax_ext


def _prepare_dtensor(**tensors: Any) -> Any:
    """Importing DTensor takes seconds, so its rules are not imported with this file."""
    for each in tensors.values():
        if isinstance(each, Tensor) and each.__class__.__name__ == "DTensor":
            from ._distributed import prepare

            return prepare(tensors)
    return tensors.values()


def general_softmax(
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
    dims = [*dim] if not isinstance(dim, int) and isinstance(dim, (tuple, list, range)) else [dim]
    expect("input", input, Tensor, "a Tensor")
    for each in dims:
        expect_integer("dim", each, "an int or a tuple of ints")
    expect_optional("dtype", dtype, torch.dtype, "a torch.dtype")
    if scale is not None and not isinstance(scale, Tensor):
        scale = as_number("scale", scale, "a real number, a Tensor or None")
    expect_optional("mask", mask, Tensor, "a Tensor")
    expect_bool("is_causal", is_causal)
    expect_optional("safe", safe, bool, "a bool")
    expect("memory_format", memory_format, torch.memory_format, "a torch.memory_format")
    if mask is not None and is_causal_bias(mask):
        mask, is_causal = resolve_causal_bias(mask, input, is_causal)

    if torch.onnx.is_in_onnx_export():
        return _onnx.softmax(input, dims, dtype, scale, mask, is_causal, safe, log)
    input, scale, mask = _prepare_dtensor(input=input, scale=scale, mask=mask)
    packet = _ops.log_softmax if log else _ops.softmax
    op = packet.tensor_scale if isinstance(scale, Tensor) else packet
    return op(input, dims, dtype, scale, mask, is_causal, safe, memory_format)


def general_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dtype: torch.dtype | None,
) -> Tensor:
    expect("input", input, Tensor, "a Tensor")
    expect("target", target, Tensor, "a Tensor")
    expect_optional("weight", weight, Tensor, "a Tensor")
    expect_integer("ignore_index", ignore_index)
    expect("reduction", reduction, str, "a str")
    label_smoothing = as_number("label_smoothing", label_smoothing)
    expect_optional("dtype", dtype, torch.dtype, "a torch.dtype")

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


def general_softmax_output(
    data: Tensor,
    label: Tensor,
    grad_scale: float,
    ignore_label: float,
    use_ignore: bool,
    multi_output: bool,
    preserve_shape: bool,
    normalization: str,
    out_grad: bool,
    smooth_alpha: float,
) -> Tensor:
    expect("data", data, Tensor, "a Tensor")
    expect("label", label, Tensor, "a Tensor")
    expect("normalization", normalization, str, "a str")
    # MXNet programs often write a flag as 0 or 1.
    options = {
        "grad_scale": as_number("grad_scale", grad_scale),
        "ignore_label": as_number("ignore_label", ignore_label),
        "use_ignore": bool(use_ignore),
        "multi_output": bool(multi_output),
        "preserve_shape": bool(preserve_shape),
        "normalization": normalization,
        "out_grad": bool(out_grad),
        "smooth_alpha": as_number("smooth_alpha", smooth_alpha),
    }
    if torch.onnx.is_in_onnx_export():
        return _onnx.softmax_output(data, label, **options)
    return _ops.softmax_output(*_prepare_dtensor(data=data, label=label), **options)
