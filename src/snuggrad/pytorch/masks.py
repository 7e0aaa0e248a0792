"""Replaces constant attention masks with `is_causal`, or drops them. torch evaluates the masks."""

from __future__ import annotations

from typing import Any

import torch

from snuggrad.pytorch.constants import constant_value
from snuggrad.pytorch.names import arguments_of


def simplify_masks(graph: Any) -> None:
    """transformers builds a causal mask out of `arange` when it is traced.

    Attention that is told that it is causal skips half of its work, and reads no mask.
    """
    known: dict[Any, Any] = {}
    attention = torch.ops.aten.scaled_dot_product_attention.default
    for node in graph.find_nodes(op="call_function", target=attention):
        given = arguments_of(node)
        mask = given.get("attn_mask") and constant_value(given["attn_mask"], known)
        sizes = [given[name].meta["val"].shape[-2] for name in ("query", "key")]
        if mask is None or given.get("is_causal") or not all(type(n) is int for n in sizes):
            continue
        seen = mask if mask.dtype is torch.bool else mask == 0
        if mask.dtype is not torch.bool and not (seen | mask.isneginf()).all():
            continue
        is_causal = bool((seen == torch.ones(sizes, dtype=torch.bool, device="cpu").tril()).all())
        if is_causal or seen.all():
            node.args, node.kwargs = (), given | {"attn_mask": None, "is_causal": is_causal}
