"""Attention as one operation, so that the compiler can see it whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from snuggrad.core.dtypes import bool_
from snuggrad.core.errors import DTypeError, ShapeError
from snuggrad.core.index import minimum
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, broadcast_shapes, product
from snuggrad.frontend.base.context import product_dtype
from snuggrad.frontend.base.handle import Handle, wrap
from snuggrad.frontend.base.operands import as_node, promoted
from snuggrad.frontend.base.sizes import shown
from snuggrad.graph import build
from snuggrad.graph.node import Node
from snuggrad.graph.patterns.key_ranges import Masking, as_masking

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


def scaled_dot_product_attention(
    query: Handle,
    key: Handle,
    value: Handle,
    attn_mask: Handle | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout: float = 0.0,
    draw_seeds: Callable[[Shape, str], Iterable[Node]] = lambda *_: (),
) -> Tensor:
    """The function of this name in `nn.functional`, which also gives the source of dropout."""
    q, k, v = promoted([query, key, value], to_float=True)
    q, k, v = (build.cast(x, product_dtype(x.dtype)) for x in (q, k, v))
    shapes = f"query {q.shape}, key {k.shape} and value {v.shape}"
    rank = max(len(x.shape) for x in (q, k, v))
    if (
        min(len(x.shape) for x in (q, k, v)) < 2
        or q.shape[-1] != k.shape[-1]
        or k.shape[-2] != v.shape[-2]
    ):
        raise ShapeError(f"Attention cannot take {shapes}.")
    q, k, v = (build.reshape(x, (1,) * (max(rank, 3) - len(x.shape)) + x.shape) for x in (q, k, v))
    (key_heads,) = broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
    heads = key_heads if q.shape[-3] == 1 else q.shape[-3]
    if key_heads not in (1, heads) and not (enable_gqa and heads % key_heads == 0):
        raise ShapeError(f"The heads of {shapes} do not match. Grouped heads need enable_gqa=True.")
    batch = broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))

    def batched(x: Node, inner: Shape) -> Node:
        return build.reshape(build.broadcast(x, batch + inner), (product(batch), *inner))

    inputs = [
        batched(x, (n, *x.shape[-2:])) for x, n in ((q, heads), (k, key_heads), (v, key_heads))
    ]
    masking = Masking(None)
    if attn_mask is not None:
        mask, scores = as_node(attn_mask, q.device), (heads, q.shape[-2], k.shape[-2])
        if not (mask.dtype is bool_ or mask.dtype.is_float):
            raise DTypeError(f"An attention mask must be bool or floating, not {mask.dtype}.")
        if broadcast_shapes(mask.shape, batch + scores) != batch + scores:
            raise ShapeError(f"A mask of shape {mask.shape} does not fit {shapes}.")
        masking = as_masking(mask, *scores[1:])
        inputs += [batched(_as_bias(masking.mask, q), scores)] if masking.mask else []
        inputs += [batched(x, (*scores[:2], 1)) for x in masking.bounds]
    diagonal = masking.diagonal
    if is_causal:
        diagonal = 0 if diagonal is None else minimum(diagonal, 0)
    scale = 1 / math.sqrt(max(shown(q.shape[-1]), 1)) if scale is None else float(scale)
    if dropout:
        inputs += draw_seeds((product(batch), heads, q.shape[-2], k.shape[-2]), q.device)
    result = build.attention(
        inputs, scale, diagonal, dropout=float(dropout), is_bounded=bool(masking.bounds)
    )
    return wrap(build.reshape(result, (*batch, *result.shape[1:])[-rank:]))


def _as_bias(mask: Node, query: Node) -> Node:
    if mask.dtype is bool_:
        seen, hidden = (build.constant(x, (), query.dtype, query.device) for x in (0, -math.inf))
        return build.elementwise(Op.WHERE, mask, seen, hidden)
    # In 16 bits, a wider mask would lose its digits, and a finite one could become infinite.
    return build.cast(mask, mask.dtype if mask.dtype is query.dtype else query.dtype.computed_as)
