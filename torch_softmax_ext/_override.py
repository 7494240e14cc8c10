"""Serves torch's own softmax and log-softmax with this package's kernels."""

import inspect
from collections.abc import AsyncGenerator, Callable
from functools import wraps
from typing import Any, Never, cast

from torch.utils._contextlib import context_decorator

from . import _C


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

    def __init__(self, *mistaken: Never) -> None:
        if mistaken:
            raise TypeError(
                "override takes no arguments. As a decorator it needs parentheses: @override()"
            )
        self._hold(1)
        self._entered = False

    def __enter__(self) -> None:
        if self._entered:
            self._hold(1)
        self._entered = True

    def __exit__(self, *exception: object) -> None:
        self._hold(-1)

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        """As a decorator, it is on only while the function runs: off at a ``yield``.

        It stays on at an ``await``, which may be waiting for a thread that runs torch.
        """
        self.__enter__()
        self.__exit__()
        if inspect.isasyncgenfunction(function):
            return cast(F, _wrap_async_generator(function))
        if inspect.iscoroutinefunction(function):
            return cast(F, _wrap_coroutine(function))
        return cast(F, context_decorator(lambda: override(), function))

    @staticmethod
    def _hold(change: int) -> None:
        was_on = override._holds > 0
        override._holds += change
        if was_on != (override._holds > 0):
            _C.set_override(not was_on)


def _wrap_coroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    async def overridden(*args: Any, **kwargs: Any) -> Any:
        with override():
            return await function(*args, **kwargs)

    return overridden


def _wrap_async_generator(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    async def overridden(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        step = generator.asend(None)
        while True:
            try:
                with override():
                    item = await step
            except StopAsyncIteration:
                return
            try:
                step = generator.asend((yield item))
            except GeneratorExit:
                with override():
                    await generator.aclose()
                raise
            except BaseException as error:
                step = generator.athrow(error)

    return overridden
