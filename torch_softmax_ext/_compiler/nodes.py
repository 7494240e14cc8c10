"""What Dynamo recorded about a node, and the few edits that the rewrites make to a graph.

Dynamo's examples are fake tensors, which torch has no public way to recognise, to compute with, or
to ask about their layout when a size is unknown. Those private functions are all used from here.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._prims_common import is_contiguous_or_false, is_non_overlapping_and_dense_or_false
from torch._subclasses.fake_tensor import FakeTensor, maybe_get_fake_mode
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from . import spellings

_DISTRUSTED = "softmax_ext_distrusted"


def example(node: Node) -> Any:
    """The fake value that a node had while it was traced; None if it only has an effect."""
    return node.meta.get("example_value")


def is_supported_tensor(argument: object) -> bool:
    """Whether an argument is an ordinary tensor on a device that has kernels here."""
    if not isinstance(argument, Node) or _DISTRUSTED in argument.meta:
        return False
    value = example(argument)
    return (
        # A fake that is made in C++ has its real tensor's class, and so has a `torch.func` wrapper.
        type(value) in (FakeTensor, torch.Tensor, torch.nn.Parameter)
        and not is_functorch_wrapped_tensor(value)
        and value.layout == torch.strided
        and value.device.type in ("cpu", "cuda")
    )


def distrust_reshaped_in_place(graph: Graph) -> None:
    """Keep the rewrites away from tensors that meet `transpose_`, `squeeze_` or the like.

    Their examples show the last shape that they had, which an earlier node did not see.
    """
    reshaped = {
        id(example(node.all_input_nodes[0])) for node in graph.nodes if _reshapes_in_place(node)
    }
    for node in graph.nodes:
        if id(example(node)) in reshaped:
            node.meta[_DISTRUSTED] = True


def _reshapes_in_place(node: Node) -> bool:
    name = getattr(spellings.target(node), "__name__", "")
    op = getattr(torch.ops.aten, name, None) if name[-1:] == "_" and name[0] != "_" else None
    return op is not None and any(
        torch.Tag.inplace_view in getattr(op, overload).tags for overload in op.overloads()
    )


def always_equal(first: Any, second: Any) -> bool:
    """Whether two sizes or shapes agree for every input, without adding a guard."""
    return statically_known_true(sym_eq(first, second))


def is_contiguous(value: torch.Tensor) -> bool:
    """False, and no error, where that depends on the data."""
    return is_contiguous_or_false(value)


def is_dense(value: torch.Tensor) -> bool:
    """Whether some permutation of a tensor is contiguous; False where that depends on the data."""
    return is_non_overlapping_and_dense_or_false(value)


def operands(node: Node) -> list[Node]:
    """The inputs whose elements a node may read or write."""
    called = spellings.target(node)
    if called in spellings.ASKS_FIRST:
        return [argument for argument in node.all_input_nodes if (argument,) != node.args[:1]]
    return node.all_input_nodes[:1] if called in spellings.ASKS_SECOND else node.all_input_nodes


def readers(node: Node) -> list[Node]:
    """The users that may read or write a node's elements."""
    return [user for user in node.users if node in operands(user)]


def only_reader(node: Node) -> Node | None:
    found = readers(node)
    return found[0] if len(found) == 1 else None


def insert(before: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Add a call, with its example, on behalf of the node that it goes before."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args, kwargs)
    node.meta.update(before.meta)
    refresh(node)
    return node


def refresh(node: Node) -> None:
    """Work out a node's example again from those of its inputs."""
    function = spellings.target(node) if node.op == "call_method" else node.target
    args, kwargs = map_arg((node.args, node.kwargs), example)
    fake_mode = maybe_get_fake_mode(example(node))
    assert callable(function) and fake_mode
    with fake_mode, enable_python_dispatcher():
        node.meta["example_value"] = function(*args, **kwargs)


def replace(absorbed: Iterable[Node], result: Node, replacement: Node) -> None:
    """Put one node in the place of several, the last of which is `result`."""
    # Later views of the result share the old example's storage, which is how aliases are found.
    replacement.meta["example_value"] = example(result)
    result.replace_all_uses_with(replacement)
    for node in sorted(absorbed, reverse=True):
        if spellings.target(node) in spellings.IN_PLACE:
            node.replace_all_uses_with(node.all_input_nodes[0])
        # A node that is still asked for its shape stays, and Inductor drops its arithmetic.
        if not node.users:
            node.graph.erase_node(node)
