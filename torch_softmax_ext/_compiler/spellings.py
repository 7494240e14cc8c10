"""The functions, methods, operators and ATen ops under which an operation appears in a graph."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

Spellings = frozenset[Any]


def target(node: Node) -> Any:
    """What a node calls, as the sets below name it; None if it calls nothing."""
    if node.op == "call_method":
        return getattr(torch.Tensor, str(node.target), None)
    if node.op == "call_function":
        return getattr(node.target, "overloadpacket", node.target)
    return None


def _named(*names: str) -> Spellings:
    homes = (torch, torch.Tensor, torch.ops.aten)
    return frozenset(getattr(home, name) for name in names for home in homes if hasattr(home, name))


SOFTMAX = _named("softmax", "_softmax", "special_softmax") | {F.softmax, torch.special.softmax}
LOG_SOFTMAX = _named("log_softmax", "_log_softmax", "special_log_softmax") | {
    F.log_softmax,
    torch.special.log_softmax,
}
SAFE_SOFTMAX = _named("_safe_softmax")
SOFTMIN = frozenset({F.softmin})
OWN_SOFTMAX = frozenset({torch.ops.softmax_ext.softmax})
OWN_LOG_SOFTMAX = frozenset({torch.ops.softmax_ext.log_softmax})

CROSS_ENTROPY = frozenset({F.cross_entropy})
NLL_LOSS = frozenset({F.nll_loss})
# These order their arguments differently, and take the reduction as a number.
ATEN_CROSS_ENTROPY = _named("cross_entropy_loss") | {torch._C._nn.cross_entropy_loss}  # type: ignore[attr-defined]
ATEN_NLL_LOSS = _named("nll_loss", "nll_loss_nd") | {torch._C._nn.nll_loss_nd}  # type: ignore[attr-defined]

MUL = _named("mul", "mul_", "multiply") | {operator.mul, operator.imul}
DIV = _named("div", "div_", "divide", "true_divide") | {operator.truediv, operator.itruediv}
NEG = _named("neg", "neg_", "negative") | {operator.neg}
ADD = _named("add", "add_") | {operator.add, operator.iadd}
MASKED_FILL = _named("masked_fill", "masked_fill_")
WHERE = frozenset({torch.where, torch.ops.aten.where})
WHERE_METHOD = frozenset({torch.Tensor.where})
# Those of the spellings above that write their first argument.
IN_PLACE = _named("mul_", "div_", "neg_", "add_", "masked_fill_") | {
    operator.imul,
    operator.itruediv,
    operator.iadd,
}

CAST = _named("to", "_to_copy", "type", "type_as") | {
    getattr(torch.Tensor, name) for name in ("half", "bfloat16", "float", "double")
}
PERMUTE = _named("permute", "transpose", "t", "swapaxes", "swapdims", "movedim", "moveaxis")
PERMUTE |= {torch.ops.aten.mT, torch.ops.aten.numpy_T}  # `.mT` and `.T` in newer releases
RESHAPE = _named("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten")
CONTIGUOUS = _named("contiguous")

MATMUL = _named("matmul", "bmm", "mm") | {operator.matmul}
# Inductor leaves these to a library, which reads and writes whole tensors.
PRODUCT = MATMUL | _named("addmm", "baddbmm", "einsum", "linear") | {F.linear}
# These return their argument itself when they have nothing to do.
NO_OP = CAST | CONTIGUOUS | RESHAPE | _named("dropout") | {F.dropout}

# Factories of a constant tensor, with the position of its value among their arguments.
CONSTANT = {
    **dict.fromkeys(_named("tensor", "scalar_tensor"), 0),
    **dict.fromkeys(_named("full", "full_like", "new_tensor"), 1),
    **dict.fromkeys(_named("new_full"), 2),
}

# These ask their first argument for its shape, dtype or device, and never for its elements.
ASKS_FIRST = _named("size", "sym_size", "numel", "full_like", "new_full", "new_tensor")
# These ask the same of their second.
ASKS_SECOND = _named("to", "type_as", "view_as", "reshape_as", "expand_as")
