"""Reads a node, however it is spelled, as one of the few steps that the rewrites know."""

import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from . import spellings
from .nodes import example, is_supported_tensor, only_reader

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Step:
    input: Node


@dataclass(frozen=True)
class Softmax(Step):
    dims: tuple[int, ...]
    log: bool = False
    scale: float | None = None
    safe: bool = False


@dataclass(frozen=True)
class Scale(Step):
    factor: float


@dataclass(frozen=True)
class Add(Step):
    other: Node


@dataclass(frozen=True)
class Hide(Step):
    """Sets entries to -inf: those where `mask` equals `hidden`."""

    mask: Node
    hidden: bool


@dataclass(frozen=True)
class Permute(Step):
    order: tuple[int, ...]


class Cast(Step): ...


class Reshape(Step): ...


class Contiguous(Step): ...


class Slice(Step): ...


def read(node: Node | None) -> Step | None:
    """The step that a node takes from one plain tensor to another, if it is a known one."""
    if node is None or not is_supported_tensor(node):
        return None
    called = spellings.target(node)
    reader = next((reader for names, reader in _READERS if called in names), None)
    step = call_with_arguments(reader, node) if reader else None
    if step is None or not is_supported_tensor(step.input):
        return None
    before, after = example(step.input), example(node)
    if before.device != after.device or before.dtype not in FLOATS:
        return None
    # `view` also reinterprets bits.
    return None if isinstance(step, Reshape) and before.dtype != after.dtype else step


def call_with_arguments(reader: Callable[..., Any], node: Node) -> Any:
    """`reader(node, *its arguments)`; None if it has one, such as `out`, that the reader lacks."""
    try:
        bound = inspect.signature(reader).bind(node, *node.args, **node.kwargs)
    except TypeError:
        return None
    return reader(*bound.args, **bound.kwargs)


def _softmax(
    node: Node,
    input: Node,
    dim: Any = None,
    *_: Any,
    axis: Any = None,
    dtype: Any = None,  # The result's example has the dtype, with autocast applied.
    half_to_float: Any = None,
    _stacklevel: Any = None,
) -> Step | None:
    if dim is None:
        implicit = 0 if example(node).ndim in (0, 1, 3) else 1  # torch.nn's deprecated default
        dim = implicit if axis is None else axis
    called = spellings.target(node)
    return _over(
        input,
        dim,
        log=called in spellings.LOG_SOFTMAX,
        scale=-1.0 if called in spellings.SOFTMIN else None,
        safe=called in spellings.SAFE_SOFTMAX,
    )


def _own_softmax(
    node: Node,
    input: Node,
    dim: Any = -1,
    dtype: Any = None,
    scale: Any = None,
    mask: Any = None,
    is_causal: Any = False,
    safe: Any = None,
    memory_format: Any = None,
) -> Step | None:
    if mask is not None or is_causal or any(isinstance(option, Node) for option in (scale, safe)):
        return None
    if memory_format not in (None, torch.contiguous_format):
        return None
    log = spellings.target(node) in spellings.OWN_LOG_SOFTMAX
    return _over(input, dim, log=log, scale=scale, safe=bool(safe))


def _over(input: Node, dim: Any, **options: Any) -> Step | None:
    dims = dim if isinstance(dim, list | tuple) else [dim]
    if not is_supported_tensor(input) or not all(isinstance(dim, int) for dim in dims):
        return None
    rank = max(example(input).ndim, 1)
    return Softmax(input, tuple(sorted(dim % rank for dim in dims)), **options)


def _mul(node: Node, input: Any, other: Any) -> Step | None:
    tensor, factor = (input, other) if isinstance(input, Node) else (other, input)
    return Scale(tensor, float(factor)) if _is_ordinary(factor) else None


def _div(node: Node, input: Any, other: Any) -> Step | None:
    return Scale(input, 1 / other) if _is_ordinary(other) else None


def _is_ordinary(number: Any) -> bool:
    """Whether this is a constant that, like its reciprocal, is a normal float32."""
    tiny = torch.finfo(torch.float32).tiny
    return isinstance(number, int | float) and tiny <= abs(number) <= 1 / tiny


def _neg(node: Node, input: Node) -> Step:
    return Scale(input, -1.0)


def _add(node: Node, input: Any, other: Any) -> Step | None:
    return Add(input, other) if is_supported_tensor(other) else None


def _masked_fill(node: Node, input: Node, mask: Node, value: Any) -> Step | None:
    return Hide(input, mask, hidden=True) if _is_minus_infinity(value) else None


def _where(node: Node, condition: Node, input: Any, other: Any) -> Step | None:
    if _is_minus_infinity(other):
        return Hide(input, condition, hidden=False)
    return _masked_fill(node, other, condition, input)


def _where_method(node: Node, input: Node, condition: Node, other: Any) -> Step | None:
    return _where(node, condition, input, other)


def _is_minus_infinity(value: Any) -> bool:
    if isinstance(value, Node):
        position = spellings.CONSTANT.get(spellings.target(value))
        # A second reader might have written to it.
        if position is None or position >= len(value.args) or only_reader(value) is None:
            return False
        value = value.args[position]
    return isinstance(value, float) and value == -math.inf


def _cast(node: Node, input: Node, *_: Any, **options: Any) -> Step | None:
    return None if "memory_format" in options else Cast(input)


def _permute(node: Node, input: Node, *args: Any, **kwargs: Any) -> Step | None:
    if not is_supported_tensor(input) or node.all_input_nodes != [input]:
        return None
    # Each stride of the probe is its dim's number, so torch itself parses and wraps the dims.
    rank = example(input).ndim
    probe = torch.empty_strided([2] * rank, tuple(range(rank)), device="meta")
    return Permute(input, spellings.target(node)(probe, *args, **kwargs).stride())


def _attribute(node: Node, input: Node, name: str) -> Step | None:
    return _permute(node, input, name) if name in ("T", "mT") else None


def _reshape(node: Node, input: Node, *_: Any, **__: Any) -> Step:
    return Reshape(input)


def _contiguous(node: Node, input: Node) -> Step:
    return Contiguous(input)


def _getitem(node: Node, input: Node, index: Any) -> Step | None:
    # A tensor or a list may repeat an entry, whose gradients would then be summed.
    parts = index if isinstance(index, tuple) else (index,)
    return None if any(isinstance(part, Node | list | tuple) for part in parts) else Slice(input)


_READERS: list[tuple[spellings.Spellings, Callable[..., Step | None]]] = [
    (spellings.SOFTMAX | spellings.LOG_SOFTMAX, _softmax),
    (spellings.SOFTMIN | spellings.SAFE_SOFTMAX, _softmax),
    (spellings.OWN_SOFTMAX | spellings.OWN_LOG_SOFTMAX, _own_softmax),
    (spellings.MUL, _mul),
    (spellings.DIV, _div),
    (spellings.NEG, _neg),
    (spellings.ADD, _add),
    (spellings.MASKED_FILL, _masked_fill),
    (spellings.WHERE, _where),
    (spellings.WHERE_METHOD, _where_method),
    (spellings.CAST, _cast),
    (spellings.PERMUTE, _permute),
    (frozenset({getattr}), _attribute),
    (spellings.RESHAPE, _reshape),
    (spellings.CONTIGUOUS, _contiguous),
    (frozenset({operator.getitem}), _getitem),
]
