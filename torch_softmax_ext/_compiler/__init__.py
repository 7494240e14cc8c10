"""The `softmax_ext` backend of `torch.compile`: rewrite Dynamo's graph, then run Inductor.

The rewrite comes before autograd, so a loss is still one node and each op brings its own backward.
The price is that an operation has many spellings there, and that tensors can still be written to:
`spellings` and `steps` hide the first from the rules, and `safety` the second.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import nodes, safety
from .loss import rewrite_loss
from .softmax import rewrite_softmax


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one graph for `torch.compile(model, backend="softmax_ext")`."""
    inductor = torch._TorchCompileInductorWrapper(mode, options, dynamic=None)
    return inductor(rewrite(module), example_inputs)


def rewrite(module: GraphModule) -> GraphModule:
    """Move the softmaxes and losses of a graph from Dynamo onto this package's ops, in place."""
    # The bodies of checkpoints, branches and autograd functions are graphs of their own.
    for body in module.modules():
        if isinstance(body, GraphModule):
            nodes.distrust_reshaped_in_place(body.graph)
            safety.chain_writes(body.graph)
            # Losses go first, because one may include a log-softmax.
            for rewrite_node in (rewrite_loss, rewrite_softmax):
                for node in body.graph.nodes:
                    rewrite_node(node)
            body.graph.lint()
            body.recompile()
    return module
