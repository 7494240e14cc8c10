"""Replaces `cross_entropy`, or `nll_loss` of a log-softmax, with one call of the op."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.nn import _reduction

from . import casts, nodes, safety, spellings, steps
from .baseline import Call
from .nodes import always_equal, example, is_supported_tensor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Loss:
    input: Node
    target: Node
    weight: Node | None
    options: dict[str, Any]


def rewrite_loss(node: Node, admits: Callable[[Call], bool]) -> None:
    """Rewrite `node` if it is a cross-entropy."""
    loss = _read(node)
    if loss is None:
        return
    dtype = example(node).dtype
    absorbed, logits = [node], loss.input
    if spellings.target(node) in spellings.NLL_LOSS | spellings.ATEN_NLL_LOSS:
        source = _before_log_softmax(logits)
        if source is None or not safety.can_merge([logits, node], node):
            return
        absorbed, logits = [logits, node], source
    if not casts.widens(example(logits).dtype, dtype):
        return
    logits = casts.cast_last(absorbed[0], logits)
    while (source := casts.uncast(logits, dtype)) and safety.can_merge([logits, *absorbed], node):
        absorbed, logits = [logits, *absorbed], source
    others = [loss.target, loss.weight] if loss.weight else [loss.target]
    if not admits(Call(node, absorbed, logits, others, _copies(logits, loss.target), is_loss=True)):
        return
    if example(node).requires_grad and safety.may_be_written_after(node, logits):
        # The op saves the logits, which stock does not. Inductor drops a clone that is not needed.
        logits = nodes.insert(node, torch.clone, logits)
    op = torch.ops.softmax_ext.cross_entropy.default
    call = nodes.insert(node, op, logits, loss.target, loss.weight, dtype=dtype, **loss.options)
    logger.debug("%s: moved %s onto softmax_ext's cross_entropy", node, absorbed)
    nodes.replace(absorbed, node, call)


def _copies(logits: Node, target: Node) -> bool:
    """Whether the op may copy logits with gaps, or probabilities that lie in another order."""
    input, probabilities = example(logits), example(target)
    if probabilities.is_floating_point() and not always_equal(
        probabilities.stride(), input.stride()
    ):
        return True
    return not (nodes.is_dense(input) or always_equal(input.stride(_class_dim(logits)), 1))


def _class_dim(logits: Node) -> int:
    return min(1, example(logits).ndim - 1)


def _before_log_softmax(node: Node) -> Node | None:
    """The logits, if `node` is their plain log-softmax over the class dim."""
    step = steps.read(node)
    if step is None or step != steps.Softmax(step.input, (_class_dim(node),), log=True):
        return None
    return step.input if casts.widens(example(step.input).dtype, example(node).dtype) else None


def _read(node: Node) -> _Loss | None:
    called = spellings.target(node)
    if called in spellings.CROSS_ENTROPY | spellings.NLL_LOSS:
        loss = steps.call_with_arguments(_functional, node)
    elif called in spellings.ATEN_CROSS_ENTROPY | spellings.ATEN_NLL_LOSS:
        loss = steps.call_with_arguments(_aten, node)
    else:
        return None
    return loss if loss and is_supported_tensor(node) and _is_supported(loss) else None


def _is_supported(loss: _Loss) -> bool:
    tensors = [loss.input, loss.target] + ([loss.weight] if loss.weight else [])
    return (
        all(map(is_supported_tensor, tensors))
        and (example(loss.target).dtype == torch.int64 or example(loss.target).is_floating_point())
        and not any(isinstance(option, Node) for option in loss.options.values())
        and 0 <= loss.options["label_smoothing"] <= 1
    )


def _functional(
    node: Node,
    input: Node,
    target: Node,
    weight: Node | None = None,
    size_average: bool | None = None,
    ignore_index: Any = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> _Loss:
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce, emit_warning=False)
    number = _reduction.get_enum(reduction)
    return _aten(node, input, target, weight, number, ignore_index, label_smoothing)


def _aten(
    node: Node,
    input: Node,
    target: Node,
    weight: Node | None = None,
    reduction: int = 1,
    ignore_index: Any = -100,
    label_smoothing: Any = 0.0,
) -> _Loss:
    options = {
        "reduction": ("none", "mean", "sum")[reduction],
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
    }
    return _Loss(input, target, weight, options)
