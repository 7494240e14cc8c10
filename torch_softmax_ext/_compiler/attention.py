"""Asks Inductor which softmaxes it turns into fused attention.

Fused attention never writes the scores to memory, which no separate softmax can match. Which forms
Inductor knows depends on its release, the device, the dtypes and the settings, and no public
function tells. So a copy of the graph is compiled until Inductor's patterns have run.
"""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

from torch.fx import GraphModule, Node

from . import spellings, steps
from .nodes import example, operands

Origin = tuple[str, ...]


class _PatternsAppliedError(Exception):
    """Ends the trial compilation before any code is generated, and carries its forward graph."""


def could_be_fused(softmax: Node) -> bool:
    """Whether this softmax is worth asking about: it is of batched matrices from a product."""
    step = steps.read(softmax)
    if not isinstance(step, steps.Softmax) or step.log or example(softmax).ndim < 3:
        return False
    sources = {softmax}
    for node in reversed(softmax.graph.nodes):
        if node in sources:
            sources.update(operands(node))
    return any(spellings.target(node) in spellings.PRODUCT for node in sources)


def fused_origins(
    module: GraphModule, example_inputs: Sequence[Any], config: dict[str, Any]
) -> set[Origin]:
    """The origins of the nodes that vanish when Inductor fuses this graph's attention."""
    remaining = _nodes(_after_patterns(module, example_inputs, config))
    # Where the fused kernel cannot serve, as with dropout on the CPU, a match becomes plain ops.
    if not any("_scaled_dot_product" in str(node.target) for node in remaining):
        return set()
    return set(map(origin, _nodes(module))) - set(map(origin, remaining))


def origin(node: Node) -> Origin:
    """Names the node of Dynamo's graph that this one is, or was traced from."""
    return tuple(name for name, _ in node.meta.get("source_fn_stack", ()))


def _nodes(module: GraphModule) -> list[Node]:
    bodies = [body for body in module.modules() if isinstance(body, GraphModule)]
    return [node for body in bodies for node in body.graph.nodes]


def _after_patterns(
    module: GraphModule, example_inputs: Sequence[Any], config: dict[str, Any]
) -> GraphModule:
    from torch._inductor.compile_fx import compile_fx  # which takes seconds to import

    def stop(forward: GraphModule, *_: Any, **__: Any) -> NoReturn:
        raise _PatternsAppliedError(forward)

    # A hit in a cache would skip the patterns.
    config = config | {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    try:
        compile_fx(copy.deepcopy(module), example_inputs, stop, config)
    except _PatternsAppliedError as applied:
        return applied.args[0]
    raise AssertionError("Inductor compiled a graph without its inner compiler")
