"""Lets plain ``torch.ops.softmax_ext`` calls use the direct entries too.

Torch's parser spends time on every argument that a call leaves out, and these ops have so many
options that a tiny call would cost more than one to ``torch.ops.aten.softmax``.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from . import _C


def _install(packet: Any, entry: Callable[..., torch.Tensor]) -> None:
    general = packet._op
    defaults = tuple(argument.default_value for argument in packet.default._schema.arguments)

    @wraps(general)
    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = NotImplemented if kwargs else entry(*args, *defaults[len(args) :])
        return general(*args, **kwargs) if result is NotImplemented else result

    packet._op = call


for _name in ("softmax", "log_softmax", "cross_entropy"):
    _install(getattr(torch.ops.softmax_ext, _name), getattr(_C, _name))
