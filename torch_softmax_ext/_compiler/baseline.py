"""Whether a call of an op is no worse than the code that Inductor makes of the same nodes.

Inductor fuses a softmax with the pointwise code and the reductions around it. What passes between
them stays in float32 and is never stored, and a buffer that nothing needs again is overwritten. It
can do none of this with an op that it cannot see into, whose operands and result all lie in memory.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import sym_max
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import attention, spellings, views
from .nodes import always_equal, example, is_supported_tensor, operands

logger = logging.getLogger(__name__)

# The most tensors of the logits' size that a call has at once: the logits or the result that it
# saved, a gradient coming in, one going out, and a mask or target.
_MOST_BUFFERS = 4
# A mask that takes less than one part in this many of the logits' memory does not count.
_NEGLIGIBLE = 16


@dataclass(frozen=True)
class Call:
    """A call of an op that a rewrite would make."""

    node: Node
    """The softmax or the loss itself."""
    absorbed: Collection[Node]
    logits: Node
    others: Sequence[Node]
    """The mask, or the target and the class weights."""
    copies: bool
    """Whether it makes a temporary as large as the logits, such as a copy in another layout."""
    is_loss: bool = False
    inverts_mask: bool = False

    @property
    def result(self) -> Node:
        return max(self.absorbed)


@dataclass
class Baseline:
    """A graph from Dynamo, with what Inductor would be given to compile it."""

    module: GraphModule
    example_inputs: Sequence[Any]
    config: dict[str, Any]

    def admits(self, call: Call) -> bool:
        if self._rounds(call):
            reason = "keeps more than 16 bits"
        elif call.copies or (self._adds_a_buffer(call) and not self._peaks_later(call)):
            reason = "may need less memory"
        elif attention.could_be_fused(call.node) and attention.origin(call.node) in self._fused:
            reason = "turns it into fused attention"
        else:
            return True
        logger.debug("%s: left to Inductor, which %s", call.node, reason)
        return False

    @cached_property
    def _fused(self) -> set[attention.Origin]:
        return attention.fused_origins(self.module, self.example_inputs, self.config)

    def _rounds(self, call: Call) -> bool:
        """Whether the op reads or writes 16 bits where Inductor would not round to them."""
        narrow = filter(_is_16_bit_float, [call.logits, *call.others])
        return not all(self._is_stored(operand, call) for operand in narrow) or (
            _is_16_bit_float(call.result)
            and not all(map(self._reads_memory, views.consumers(call.result)))
        )

    def _adds_a_buffer(self, call: Call) -> bool:
        """Whether the op needs a large tensor that Inductor can do without."""
        made = [other for other in call.others if call.inverts_mask or not self._is_kept(other)]
        if not all(_is_negligible(other, call) for other in made):
            return True
        is_kept, consumers = self._is_kept(call.logits), views.consumers(call.result)
        if not example(call.result).requires_grad:
            if call.is_loss:
                return not (is_kept or self._is_stored(call.logits, call))
            return not (is_kept and any(map(self._reads_memory, consumers)))
        # Inductor writes the logits' gradient over a temporary, or straight into a larger sum.
        base = views.base(call.logits)
        others = [node for node in views.consumers(base) if node not in call.absorbed]
        return not (
            is_kept
            and always_equal(example(base).numel(), example(call.logits).numel())
            and not any(
                is_supported_tensor(node) and example(node).requires_grad for node in others
            )
            and not any(example(other).requires_grad for other in call.others)
            and (call.is_loss or all(map(self._is_boundary, consumers)))
        )

    def _peaks_later(self, call: Call) -> bool:
        """Whether a later matrix product, such as a language model's head, dwarfs the call.

        The call's temporaries are gone by then. Those of its backward take the place of the
        product's gradient, unless the caller supplies that and keeps it.
        """
        logits, result = example(call.logits), example(call.result)
        # What is saved for backward is still there, so it must be no more than Inductor saves.
        if result.requires_grad and not (
            _is_product(views.base(call.logits))
            and not self._is_kept(call.logits)
            and result.itemsize <= logits.itemsize
        ):
            return False
        room = _MOST_BUFFERS * logits.numel() * max(example(call.node).itemsize, result.itemsize)
        is_needed = _is_reduced_later if result.requires_grad else _is_live
        return any(
            statically_known_true(example(node).numel() * example(node).itemsize >= room)
            and is_needed(node)
            for node in call.node.graph.nodes
            if node > call.result and _is_product(node)
        )

    def _is_stored(self, node: Node, call: Call) -> bool:
        """Whether Inductor too reads this tensor from memory: it is an input or a product."""
        base = views.base(node)
        is_written = any(writer not in call.absorbed for writer in views.writers(base))
        return (self._is_boundary(base) or _is_product(base)) and not is_written

    def _is_kept(self, node: Node) -> bool:
        """Whether the caller holds this tensor, so that Inductor may not overwrite it."""
        base = views.base(node)
        return any(map(self._is_boundary, [base, *views.consumers(base)])) and not views.writers(
            base
        )

    def _reads_memory(self, node: Node) -> bool:
        return self._is_boundary(node) or _is_product(node)

    def _is_boundary(self, node: Node) -> bool:
        """Whether this is an input or the output. Inductor may fuse across those of a body."""
        return node.op in ("placeholder", "get_attr", "output") and node.graph is self.module.graph


def _is_product(node: Node) -> bool:
    return spellings.target(node) in spellings.PRODUCT and is_supported_tensor(node)


def _is_reduced_later(node: Node) -> bool:
    """Whether it leads to a product or a scalar, so that the graph itself computes its gradient."""
    return any(
        (_is_product(later) or example(later).ndim == 0) and _is_live(later)
        for later in _descendants(node)
        if is_supported_tensor(later) and example(later).requires_grad
    )


def _is_16_bit_float(node: Node) -> bool:
    return example(node).is_floating_point() and example(node).itemsize == 2


def _is_negligible(node: Node, call: Call) -> bool:
    """Whether this operand holds a number for each row or each class, or is a small mask."""
    value, logits = example(views.base(node)), example(call.logits)
    if call.is_loss:
        return not always_equal(value.numel(), logits.numel())
    # As a quotient, the symbolic sizes that the two share cancel.
    repeats = logits.numel() // sym_max(value.numel(), 1)
    return statically_known_true(repeats * logits.itemsize >= _NEGLIGIBLE * value.itemsize)


def _is_live(node: Node) -> bool:
    """Whether it leads to the output. Inductor drops a product that does not."""
    return any(later.op == "output" for later in _descendants(node))


def _descendants(node: Node) -> set[Node]:
    reached = {node}
    for later in node.graph.nodes:
        if reached.intersection(operands(later)):
            reached.add(later)
    return reached - {node}
