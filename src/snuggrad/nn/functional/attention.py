"""Attention, with dropout on its weights where that is asked for."""

from __future__ import annotations

import math

from snuggrad import random
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.ops import attention
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.functional.activations import softmax
from snuggrad.nn.functional.dense import check_probability
from snuggrad.nn.functional.precision import widened


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale) @ value`, on the axes (..., head, position, feature).

    A boolean mask is true where a query may see a key; any other is added to the scores. With
    `is_causal`, query `i` sees the keys up to `i`. A query that may see no key gives zeros.
    `dropout_p` drops the weights that `dropout` would, and stores neither them nor its mask.
    """
    check_probability(dropout_p)
    return attention.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        dropout=dropout_p,
        draw_seeds=random.dropout_seeds,
    )


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None = None
) -> Tensor:
    """The softmax of the scores, in at least 32 bits."""
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    scores = widened(query @ key.mT) * scale
    if mask is not None:
        scores = xp.where(mask, scores, -math.inf) if mask.dtype is xp.bool else scores + mask
    if is_causal:
        queries, keys = (xp.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = xp.where(keys <= queries[:, None], scores, -math.inf)
    is_fully_masked = (scores == -math.inf).all(-1, keepdims=True)
    return xp.where(is_fully_masked, 0, softmax(xp.where(is_fully_masked, 0, scores)))
