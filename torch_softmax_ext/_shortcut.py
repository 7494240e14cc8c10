"""Lets plain ``torch.ops.softmax_ext`` calls use the direct entries too.

Torch's parser spends time on every argument of a schema, and these ops have so many that a tiny
call would cost more than one to ``torch.ops.aten.softmax``. Compiled graphs call these ops too.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from . import _C


def _install(op: Any, schema: torch.FunctionSchema, entry: Callable[..., Any]) -> None:
    general = op._op
    names = tuple(argument.name for argument in schema.arguments)
    # The entries decline an argument that is missing.
    defaults = tuple(
        argument.default_value if argument.has_default_value() else NotImplemented
        for argument in schema.arguments
    )
    positional = sum(not argument.kwarg_only for argument in schema.arguments)
    # For each number of positional arguments, the defaults of the others by name.
    remaining = [dict(zip(names[n:], defaults[n:], strict=True)) for n in range(positional + 1)]

    def call(*args: Any, **kwargs: Any) -> Any:
        result: Any = NotImplemented
        if len(args) <= positional:
            # An unknown or repeated name makes one argument too many, which the entry declines.
            others = remaining[len(args)] | kwargs if kwargs else remaining[len(args)]
            result = entry(*args, *others.values())
        return general(*args, **kwargs) if result is NotImplemented else result

    # Dynamo would take this frame for the user's, where the caller's is one that it skips.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(call.__code__, skip)
    op._op = wraps(general)(call)


_PUBLIC = ("softmax", "log_softmax", "cross_entropy")
for _name in (*_PUBLIC, "_softmax_backward", "_cross_entropy_forward", "_cross_entropy_backward"):
    _packet = getattr(torch.ops.softmax_ext, _name)
    for _op in (_packet, _packet.default):
        _install(_op, _packet.default._schema, getattr(_C, _name))
