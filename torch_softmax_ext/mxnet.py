"""Apache MXNet's SoftmaxOutput: probabilities forward, the cross-entropy gradient backward."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _C
from ._general import general_softmax_output
from .modules import _Options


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
    modes = use_ignore, multi_output, preserve_shape
    arguments = data, label, grad_scale, ignore_label, *modes, normalization, out_grad, smooth_alpha
    if not is_dynamo_compiling():
        result = _C.softmax_output(*arguments)
        if result is not NotImplemented:
            return result
    return general_softmax_output(*arguments)


class SoftmaxOutput(_Options):
    """:func:`softmax_output` as a module.

    >>> SoftmaxOutput(normalization="batch")(torch.zeros(1, 2), torch.tensor([1]))
    tensor([[0.5000, 0.5000]])
    """

    grad_scale: float
    ignore_label: float
    use_ignore: bool
    multi_output: bool
    preserve_shape: bool
    normalization: str
    out_grad: bool
    smooth_alpha: float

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
        return softmax_output(
            data,
            label,
            grad_scale=self.grad_scale,
            ignore_label=self.ignore_label,
            use_ignore=self.use_ignore,
            multi_output=self.multi_output,
            preserve_shape=self.preserve_shape,
            normalization=self.normalization,
            out_grad=self.out_grad,
            smooth_alpha=self.smooth_alpha,
        )
