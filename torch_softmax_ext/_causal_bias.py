"""Torch's ``CausalBias`` as a mask. It describes a triangle, and its own elements mean nothing."""

from typing import Any

import torch
from torch import Tensor


def is_causal_bias(mask: object) -> bool:
    """Importing the class would import Dynamo, which takes seconds."""
    return isinstance(mask, Tensor) and hasattr(mask, "seq_len_kv")


def resolve_causal_bias(bias: Any, input: Tensor, is_causal: bool) -> tuple[Tensor | None, bool]:
    """The ``mask`` and ``is_causal`` that hide what the bias does."""
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    if input.shape[-2:] != (queries, keys):
        raise ValueError(
            f"mask is a CausalBias for {queries} queries and {keys} keys, but the input's shape "
            f"is {tuple(input.shape)}"
        )
    if bias.variant.name == "UPPER_LEFT" or queries == keys:
        return None, True
    keep = torch.ones(queries, keys, dtype=torch.bool, device=input.device)
    return keep.tril(keys - queries), is_causal
