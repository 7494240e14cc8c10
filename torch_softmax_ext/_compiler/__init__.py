"""The `softmax_ext` backend of `torch.compile`: rewrite Dynamo's graph, then run Inductor.

The rewrite comes before autograd, so a loss is still one node and each op brings its own backward.
The price is that an operation has many spellings there, and that tensors can still be written to:
`spellings` and `steps` hide the first from the rules, and `safety` the second. The rules find what
a call may stand for, and `baseline` says whether Inductor does better without it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import nodes, safety
from .baseline import Baseline, Call
from .loss import rewrite_loss
from .softmax import rewrite_softmax


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **settings: Any,
) -> Callable[..., Any]:
    """Compile one graph for `torch.compile(model, backend="softmax_ext")`."""
    # `torch.compile` reads its arguments for Inductor with this class, and has no public way to.
    inductor = torch._TorchCompileInductorWrapper(mode, options, dynamic=None, **settings)
    baseline = Baseline(module, example_inputs, inductor.config)
    return inductor(rewrite(module, baseline.admits), example_inputs)


def rewrite(module: GraphModule, admits: Callable[[Call], bool]) -> GraphModule:
    """Move a graph's softmaxes and losses onto this package's ops, in place, where admitted."""
    # The bodies of checkpoints, branches and autograd functions are graphs of their own.
    for body in module.modules():
        if isinstance(body, GraphModule):
            nodes.distrust_reshaped_in_place(body.graph)
            safety.chain_writes(body.graph)
            # Losses go first, because one may include a log-softmax.
            for rewrite_node in (rewrite_loss, rewrite_softmax):
                for node in body.graph.nodes:
                    rewrite_node(node, admits)
            body.graph.lint()
            body.recompile()
    return module
