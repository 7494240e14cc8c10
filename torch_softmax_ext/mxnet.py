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

    @property
    def dim(self) -> int:
        """Of the classes."""
        return 1 if self.multi_output else -1


def _divisor(index: Tensor, rule: _Rule, dtype: torch.dtype) -> int | Tensor:
    if rule.normalization == "valid":
        return (index != rule.ignore_label).sum().clamp(min=1).to(dtype)
    if rule.normalization == "batch":
        return max(index.numel(), 1)
    return max(math.prod(index.shape[2:]), 1) if rule.multi_output else 1


def _index_gradient(p: Tensor, label: Tensor, rule: _Rule, overwrite: bool) -> Tensor:
    """``grad_scale * (p - target) / divisor``."""
    dim, index = rule.dim, _without_ignored(label, rule)
    # Under vmap this is also the range check. Subtracting 1 first keeps the digits of a p near 1.
    gradient = (p.scatter_add_ if overwrite else p.scatter_add)(
        dim, index, p.new_full(index.shape, -1)
    )
    if alpha := rule.smooth_alpha:
        share = alpha / max(p.shape[dim] - 1, 1)
        gradient.sub_(share).scatter_add_(dim, index, p.new_full(index.shape, alpha + share))
    factor = rule.grad_scale / _divisor(label, rule, p.dtype)
    if isinstance(factor, Tensor) or factor != 1:
        gradient.mul_(factor)
    return gradient.masked_fill_(label == rule.ignore_label, 0) if rule.use_ignore else gradient


def _without_ignored(label: Tensor, rule: _Rule) -> Tensor:
    return label.masked_fill(label == rule.ignore_label, 0) if rule.use_ignore else label


class _SoftmaxOutput(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(data: Tensor, label: Tensor, rule: _Rule) -> Tensor:
        return softmax(data, rule.dim)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, _Rule], output: Tensor) -> None:
        data, label, ctx.rule = inputs
        # A 16-bit output has lost the digits that p - 1 needs.
        ctx.save_for_backward(data if data.itemsize < 4 else output, label)

    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, None, None]:
        (saved, label), rule = ctx.saved_tensors, ctx.rule
        p = softmax(saved, rule.dim, torch.float32) if saved.itemsize < 4 else saved
        if label.is_floating_point():
            gradient = (p - label).mul_(rule.grad_scale)
        else:
            traced = torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()
            gradient = _index_gradient(p, label, rule, overwrite=p is not saved and not traced)
        return gradient * head if rule.out_grad else gradient, None, None


class _PlainSoftmaxOutput(torch.autograd.Function):
    """The same in the form that torch.func refuses, which costs a quarter as much to enter."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, label: Tensor, rule: _Rule) -> Tensor:
        output = _SoftmaxOutput.forward(data, label, rule)
        _SoftmaxOutput.setup_context(ctx, (data, label, rule), output)
        return output

    backward = staticmethod(_SoftmaxOutput.backward)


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


def _as_indices(label: Tensor, data: Tensor, rule: _Rule) -> Tensor:
    """Checked classes, in the shape of the data with 1 for the classes."""
    shape = list(data.shape)
    classes, expected = shape.pop(rule.dim), tuple(shape)
    if label.shape == expected:
        index = label.long().unsqueeze(rule.dim)
    elif rule.multi_output and any(label.shape == other for other in _other_shapes(*expected)):
        index = label.long().reshape(shape[0], 1, *shape[1:])
    else:
        raise ValueError(
            f"label must have shape {expected} for indices, or that of data for probabilities, "
            f"not {tuple(label.shape)}"
        )
    _check_range(_without_ignored(index, rule), classes)
    return index


def _other_shapes(batch: int, *positions: int) -> list[tuple[int, ...]]:
    """Of a label with multi_output. Compare them one by one: Dynamo's `in` skips symbolic sizes."""
    return [(batch, 1, *positions), (batch, math.prod(positions))]


def _check_range(index: Tensor, classes: int) -> None:
    message = "softmax_output: a label is out of bounds for the classes of data"
    if torch.compiler.is_compiling() or not index.is_cpu:
        torch._assert_async(((index >= 0) & (index < classes)).all(), message)
    elif index.numel() and not torch._C._functorch.is_functorch_wrapped_tensor(index):
        lowest, highest = torch.aminmax(index)
        if lowest.item() < 0 or highest.item() >= classes:
            raise IndexError(message)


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
    flattens = not (multi_output or preserve_shape or data.dim() == 2)
    lines = data.reshape(data.shape[0], math.prod(data.shape[1:])) if flattens else data
    if label.shape == data.shape:
        label = _as_probabilities(label, rule).reshape_as(lines)
    else:
        label = _as_indices(label, lines, rule)
    # Entering an autograd function costs far more than a small softmax.
    if torch.is_grad_enabled() and torch._C._are_functorch_transforms_active():
        output = _SoftmaxOutput.apply(lines, label, rule)
    elif torch.is_grad_enabled() and data.requires_grad:
        output = _PlainSoftmaxOutput.apply(lines, label, rule)
    else:
        output = softmax(lines, rule.dim)
    return output.view_as(data) if flattens else output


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
