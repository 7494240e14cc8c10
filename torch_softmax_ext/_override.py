"""Serves torch's own softmax and log-softmax with this package's kernels."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from . import _C

P = ParamSpec("P")
T = TypeVar("T")


class override:
    """Makes torch's own softmax and log-softmax, forward and backward, use these kernels.

    Like ``torch.set_grad_enabled``, it takes effect when called. In a ``with`` statement it ends
    with the block, and called alone it lasts for the process. Blocks nest.

    It affects every thread. Enter and leave it while no other thread runs torch, and run the
    backward pass inside it.

    >>> with override():
    ...     torch.tensor([17.0, 0.0]).log_softmax(0)
    tensor([-4.1399e-08, -1.7000e+01])
    """

    _holds = 0

    def __init__(self) -> None:
        self._hold(1)
        self._entered = False

    def __enter__(self) -> None:
        if self._entered:
            self._hold(1)
        self._entered = True

    def __exit__(self, *exception: object) -> None:
        self._hold(-1)

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        """As a decorator, it is on only while the function runs."""
        self.__enter__()
        self.__exit__()

        @wraps(function)
        def overridden(*args: P.args, **kwargs: P.kwargs) -> T:
            with self:
                return function(*args, **kwargs)

        return overridden

    @staticmethod
    def _hold(change: int) -> None:
        was_on = override._holds > 0
        override._holds += change
        if was_on != (override._holds > 0):
            _C.set_override(not was_on)
