"""The functions as ``nn.Module``s."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ._causal_bias import is_causal_bias
from .functional import Dim, cross_entropy, log_softmax, softmax


class _Options(nn.Module):
    """A module that keeps its constructor's arguments as attributes of the same names."""

    def _keep(self, **options: Any) -> None:
        for name, value in options.items():
            is_data = isinstance(value, Tensor) and not is_causal_bias(value)
            if is_data and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def extra_repr(self) -> str:
        shown = []
        for name, parameter in inspect.signature(type(self).__init__).parameters.items():
            value = getattr(self, name, parameter.default)
            if isinstance(value, Tensor):
                shown.append(f"{name}=<tensor of shape {tuple(value.shape)}>")
            elif name == "dim" or value != parameter.default:
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)


class _Normalisation(_Options):
    _log: ClassVar[bool]

    dim: Dim
    dtype: torch.dtype | None
    scale: float | Tensor | None
    mask: Tensor | None
    is_causal: bool
    safe: bool | None
    memory_format: torch.memory_format

    def __init__(
        self,
        dim: Dim = -1,
        dtype: torch.dtype | None = None,
        *,
        scale: float | Tensor | None = None,
        mask: Tensor | None = None,
        is_causal: bool = False,
        safe: bool | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__()
        self._keep(dim=dim, dtype=dtype, scale=scale, mask=mask, is_causal=is_causal)
        self._keep(safe=safe, memory_format=memory_format)

    # torch.save cannot pickle a memory format, so its name is stored.
    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"memory_format": str(self.memory_format).split(".")[-1]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"memory_format": getattr(torch, state["memory_format"])})

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """A ``mask`` given here takes the place of the module's own."""
        return (log_softmax if self._log else softmax)(
            input,
            self.dim,
            self.dtype,
            scale=self.scale,
            mask=self.mask if mask is None else mask,
            is_causal=self.is_causal,
            safe=self.safe,
            memory_format=self.memory_format,
        )


class Softmax(_Normalisation, nn.Softmax):  # type: ignore[misc]
    """:func:`softmax` as a module. A tensor option is a buffer, unless it is an ``nn.Parameter``.

    >>> Softmax(dim=0)(torch.zeros(2), mask=torch.tensor([True, False]))
    tensor([1., 0.])
    """

    _log = False


class LogSoftmax(_Normalisation, nn.LogSoftmax):  # type: ignore[misc]
    """:func:`log_softmax` as a module, with the arguments of :class:`Softmax`.

    >>> LogSoftmax()(torch.zeros(2))
    tensor([-0.6931, -0.6931])
    """

    _log = True


class CrossEntropyLoss(_Options, nn.CrossEntropyLoss):
    """:func:`cross_entropy` as a module. Its state dict is that of ``nn.CrossEntropyLoss``.

    >>> CrossEntropyLoss(reduction="sum")(torch.zeros(2, 2), torch.tensor([0, 1]))
    tensor(1.3863)
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.dtype = dtype

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            dtype=self.dtype,
        )
