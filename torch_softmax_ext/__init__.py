"""A faster and more accurate softmax, log-softmax and cross-entropy for PyTorch."""

from importlib import import_module as _import_module

from . import _library  # noqa: F401  (this loads the ops)

# isort: split
from . import _compile_cache, _imports, _vmap  # noqa: F401  (these complete them)
from ._override import override
from .functional import cross_entropy, log_softmax, softmax
from .modules import CrossEntropyLoss, LogSoftmax, Softmax
from .mxnet import SoftmaxOutput, softmax_output

_imports.when_imported(
    "torch.distributed.tensor", lambda: _import_module(f"{__name__}._distributed")
)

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
