"""Lets plain ``torch.ops.softmax_ext`` calls use the direct entries too.

Torch's parser spends time on every argument of a schema, and these ops have so many that a tiny
call would cost more than one to ``torch.ops.aten.softmax``. Compiled graphs call these ops too.
"""

import sys
from functools import partial, wraps

import torch

from . import _C


def _install(name: str) -> None:
    packet = getattr(torch.ops.softmax_ext, name)
    arguments = packet.default._schema.arguments
    # Keywords are matched by identity, and the entries decline an argument that is missing.
    names = tuple(sys.intern(each.name) for each in arguments)
    defaults = tuple(
        each.default_value if each.has_default_value() else NotImplemented for each in arguments
    )
    positional = sum(not each.kwarg_only for each in arguments)
    for op in (packet, packet.default):
        call = partial(_C.call_op, getattr(_C, name), op._op, names, defaults, positional)
        op._op = wraps(op._op)(call)


for _name in ("softmax", "log_softmax", "cross_entropy", "softmax_output"):
    _install(_name)
for _name in ("softmax_backward", "cross_entropy_forward", "cross_entropy_backward"):
    _install(f"_{_name}")
_install("_labelled_softmax")
