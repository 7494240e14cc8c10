"""Apache MXNet's SoftmaxOutput: probabilities forward, the cross-entropy gradient backward."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .functional import softmax
from .modules import _Options


class _Rule(NamedTuple):
    """How the gradient comes from the labels."""

    grad_scale: float
    ignore_label: int
    use_ignore: bool
    multi_output: bool
    normalization: str
    out_grad: bool
    smooth_alpha: float


def _index_gradient(p: Tensor, label: Tensor, rule: _Rule) -> Tensor:
    """``grad_scale * (p - target) / divisor``, for ``p`` of shape (outer, classes, inner)."""
    outer, classes, inner = p.shape
    factor: float | Tensor
    if rule.normalization == "valid":
        factor = rule.grad_scale / (label != rule.ignore_label).sum().clamp(min=1).to(p.dtype)
    else:
        factor = rule.grad_scale / max(outer * inner if rule.normalization == "batch" else inner, 1)
    index = _without_ignored(label, rule)
    # gather is also the range check. Subtracting 1 first keeps the digits of a p near 1.
    at_label = p.gather(1, index) - 1
    if rule.smooth_alpha:
        p, at_label = p - rule.smooth_alpha / max(classes - 1, 1), at_label + rule.smooth_alpha
    gradient = p.scatter(1, index, at_label).mul_(factor)
    return gradient.masked_fill_(label == rule.ignore_label, 0) if rule.use_ignore else gradient


def _without_ignored(label: Tensor, rule: _Rule) -> Tensor:
    return label.masked_fill(label == rule.ignore_label, 0) if rule.use_ignore else label


class _SoftmaxOutput(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(data: Tensor, label: Tensor, rule: _Rule) -> Tensor:
        return softmax(data, 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, _Rule], output: Tensor) -> None:
        data, label, ctx.rule = inputs
        # A 16-bit output has lost the digits that p - 1 needs.
        ctx.recompute = data.element_size() < 4
        ctx.save_for_backward(data if ctx.recompute else output, label)

    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, None, None]:
        saved, label = ctx.saved_tensors
        p = softmax(saved, 1, torch.float32) if ctx.recompute else saved
        rule = ctx.rule
        if label.is_floating_point():
            gradient = (p - label).mul_(rule.grad_scale)
        else:
            gradient = _index_gradient(p, label, rule)
        return gradient * head if rule.out_grad else gradient, None, None


def _layout(
    data: Tensor, multi_output: bool, preserve_shape: bool
) -> tuple[tuple[int, int, int], list[tuple[int, ...]]]:
    """The data as (outer, classes, inner), and the shapes that index labels may have."""
    first, *rest = data.shape
    if multi_output:
        inner = math.prod(rest[1:])
        return (first, rest[0], inner), [(first, *rest[1:]), (first, 1, *rest[1:]), (first, inner)]
    if preserve_shape:
        return (math.prod(data.shape[:-1]), data.shape[-1], 1), [tuple(data.shape[:-1])]
    return (first, math.prod(rest), 1), [(first,)]


def _check_arguments(data: Tensor, label: Tensor, rule: _Rule) -> None:
    for name, tensor in (("data", data), ("label", label)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}")
    if data.dim() < 1 + rule.multi_output:
        mode = " with multi_output" if rule.multi_output else ""
        raise ValueError(f"data needs at least {1 + rule.multi_output} dims{mode}")
    if label.device != data.device:
        raise ValueError(f"label is on device {label.device}, but data is on {data.device}")
    if label.is_complex():
        raise TypeError(f"label must be real, not {label.dtype}")
    if rule.normalization not in ("null", "batch", "valid"):
        raise ValueError(
            f"normalization must be 'null', 'batch' or 'valid', not {rule.normalization!r}"
        )
    if not 0 <= rule.smooth_alpha <= 1:
        raise ValueError(f"smooth_alpha must be between 0 and 1, not {rule.smooth_alpha}")
    if rule.multi_output and rule.smooth_alpha:
        raise ValueError("smooth_alpha cannot be combined with multi_output")


def _as_probabilities(label: Tensor, rule: _Rule) -> Tensor:
    for name, default in (("normalization", "null"), ("use_ignore", False), ("smooth_alpha", 0)):
        if getattr(rule, name) != default:
            raise ValueError(f"{name} has no meaning for a label of probabilities")
    return label if label.is_floating_point() else label.float()


def _as_indices(label: Tensor, classes: int, rule: _Rule) -> Tensor:
    index = label.long()
    checked = _without_ignored(index, rule)
    valid = checked.clamp(0, classes - 1) == checked
    message = "softmax_output: a label is out of bounds for the classes of data"
    if torch.compiler.is_compiling() or not label.is_cpu:
        torch._assert_async(valid.all(), message)
    elif not torch._C._functorch.is_functorch_wrapped_tensor(valid) and not valid.all():
        raise IndexError(message)
    return index


def softmax_output(
    data: Tensor,
    label: Tensor,
    *,
    grad_scale: float = 1.0,
    ignore_label: float = -1.0,
    use_ignore: bool = False,
    multi_output: bool = False,
    preserve_shape: bool = False,
    normalization: str = "null",
    out_grad: bool = False,
    smooth_alpha: float = 0.0,
) -> Tensor:
    """Returns probabilities, and gives ``data`` the gradient of a cross-entropy with ``label``.

    The backward pass is not the derivative of the result: the operator ends a network, and stands
    in for its loss.

    Args:
        data: The logits. By default all dims after the first are the classes.
        label: Class indices, integer or float, or probabilities in the shape of ``data``.
        grad_scale: A factor on the gradient.
        ignore_label: The label that ``use_ignore`` and ``normalization="valid"`` leave out.
        use_ignore: Gives positions with that label a zero gradient.
        multi_output: The classes lie along dim 1.
        preserve_shape: The classes lie along the last dim.
        normalization: ``"null"``, ``"batch"`` or ``"valid"``: what the gradient is divided by.
        out_grad: Multiplies the gradient by the incoming one, which is otherwise discarded.
        smooth_alpha: The share of the target that is spread over the other classes.

    >>> data = torch.zeros(1, 2, requires_grad=True)
    >>> softmax_output(data, torch.tensor([1])).sum().backward()
    >>> data.grad
    tensor([[ 0.5000, -0.5000]])
    """
    rule = _Rule(
        grad_scale,
        int(ignore_label),
        use_ignore,
        bool(multi_output),
        normalization,
        out_grad,
        smooth_alpha,
    )
    _check_arguments(data, label, rule)
    (outer, classes, inner), label_shapes = _layout(data, multi_output, preserve_shape)
    if label.shape == data.shape:
        label = _as_probabilities(label, rule).reshape(outer, classes, inner)
    elif any(label.shape == shape for shape in label_shapes):
        label = _as_indices(label, classes, rule).reshape(outer, 1, inner)
    else:
        raise ValueError(
            f"label must have shape {label_shapes[0]} for indices or {tuple(data.shape)} for "
            f"probabilities, not {tuple(label.shape)}"
        )
    lines = data.reshape(outer, classes, inner)
    # Entering an autograd function costs far more than a small softmax.
    needs_rule = torch.is_grad_enabled() and (
        data.requires_grad or torch._C._are_functorch_transforms_active()
    )
    return (_SoftmaxOutput.apply(lines, label, rule) if needs_rule else softmax(lines, 1)).view_as(
        data
    )


class SoftmaxOutput(_Options):
    """:func:`softmax_output` as a module.

    >>> SoftmaxOutput(normalization="batch")(torch.zeros(1, 2), torch.tensor([1]))
    tensor([[0.5000, 0.5000]])
    """

    def __init__(
        self,
        *,
        grad_scale: float = 1.0,
        ignore_label: float = -1.0,
        use_ignore: bool = False,
        multi_output: bool = False,
        preserve_shape: bool = False,
        normalization: str = "null",
        out_grad: bool = False,
        smooth_alpha: float = 0.0,
    ) -> None:
        super().__init__()
        self._keep(grad_scale=grad_scale, ignore_label=ignore_label, use_ignore=use_ignore)
        self._keep(multi_output=multi_output, preserve_shape=preserve_shape)
        self._keep(normalization=normalization, out_grad=out_grad, smooth_alpha=smooth_alpha)

    def forward(self, data: Tensor, label: Tensor) -> Tensor:
        names = (*_Rule._fields, "preserve_shape")
        return softmax_output(data, label, **{name: getattr(self, name) for name in names})
