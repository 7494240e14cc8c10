"""The Triton back end: launchers, which the C++ routes import on the first GPU call.

plan.py chooses how to cut a tensor into tiles, traversal.py walks them, and softmax_kernels.py and
loss_kernels.py say what to do with each. docs/gpu.md has the whole picture.
"""

import os

from torch_softmax_ext import _C

if _C.interpreting():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported

try:
    import triton  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "torch_softmax_ext needs Triton for GPU tensors: run `pip install triton`", name="triton"
    ) from error

from .launchers import cross_entropy, cross_entropy_backward, run, softmax

__all__ = ["cross_entropy", "cross_entropy_backward", "run", "softmax"]
