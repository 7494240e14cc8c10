"""Lets plain ``torch.ops.softmax_ext`` calls use the direct entries too.

Torch's parser spends time on every argument of a schema, and these ops have so many that a tiny
call would cost more than one to ``torch.ops.aten.softmax``. Compiled graphs call these ops too.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from . import _C


def _install(op: Any, schema: torch.FunctionSchema, entry: Callable[..., Any]) -> None:
    # Keywords are matched by identity, and the entries decline an argument that is missing.
    names = tuple(sys.intern(each.name) for each in schema.arguments)
    defaults = tuple(
        each.default_value if each.has_default_value() else NotImplemented
        for each in schema.arguments
    )
    positional = sum(not each.kwarg_only for each in schema.arguments)
    op._op = wraps(op._op)(partial(_C.call_op, entry, op._op, names, defaults, positional))


_PUBLIC = "softmax", "log_softmax", "cross_entropy", "softmax_output"
_PRIVATE = (
    "_softmax_backward",
    "_cross_entropy_forward",
    "_cross_entropy_backward",
    "_labelled_softmax",
)
for _name in (*_PUBLIC, *_PRIVATE):
    _packet, _entry = getattr(torch.ops.softmax_ext, _name), getattr(_C, _name)
    _install(_packet, _packet.default._schema, _entry)
    # Where there are two overloads, each has an entry of its own as well.
    for _overload in _packet.overloads():
        _op = getattr(_packet, _overload)
        _install(_op, _op._schema, getattr(_C, f"{_name}.{_overload}", _entry))
