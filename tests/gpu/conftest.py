import pytest
import torch

from torch_softmax_ext import _C


@pytest.fixture
def gpu():
    """The device that reaches the Triton kernels: a GPU, or else the CPU and the interpreter."""
    previous = _C.set_interpret(not torch.cuda.is_available())
    yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _C.set_interpret(previous)
