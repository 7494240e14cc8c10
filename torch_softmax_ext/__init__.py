"""A faster and more accurate softmax, log-softmax and cross-entropy for PyTorch."""

from . import _library, _shortcut, _vmap  # noqa: F401  (these load and complete the ops)
from ._override import override
from .functional import cross_entropy, log_softmax, softmax
from .modules import CrossEntropyLoss, LogSoftmax, Softmax
from .mxnet import SoftmaxOutput, softmax_output

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyLoss",
    "LogSoftmax",
    "Softmax",
    "SoftmaxOutput",
    "cross_entropy",
    "log_softmax",
    "override",
    "softmax",
    "softmax_output",
]
