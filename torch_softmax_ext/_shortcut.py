"""Lets plain ``torch.ops.softmax_ext`` calls use the direct entries too.

Torch's parser spends time on every argument of a schema, and these ops have so many that a tiny
call would cost more than one to ``torch.ops.aten.softmax``.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from . import _C


def _install(packet: Any, entry: Callable[..., torch.Tensor]) -> None:
    general, schema = packet._op, packet.default._schema
    names = tuple(argument.name for argument in schema.arguments)
    defaults = tuple(argument.default_value for argument in schema.arguments)
    positional = sum(not argument.kwarg_only for argument in schema.arguments)
    # For each number of positional arguments, the defaults of the others by name.
    remaining = [dict(zip(names[n:], defaults[n:], strict=True)) for n in range(positional + 1)]

    @wraps(general)
    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        result: Any = NotImplemented
        if len(args) <= positional:
            # An unknown or repeated name makes one argument too many, which the entry declines.
            others = remaining[len(args)] | kwargs if kwargs else remaining[len(args)]
            result = entry(*args, *others.values())
        return general(*args, **kwargs) if result is NotImplemented else result

    packet._op = call


for _name in ("softmax", "log_softmax", "cross_entropy"):
    _install(getattr(torch.ops.softmax_ext, _name), getattr(_C, _name))
