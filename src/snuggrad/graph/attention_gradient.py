"""The gradient of attention, decomposed. It recomputes the weights instead of storing them."""

from __future__ import annotations

import math

from snuggrad.core.operators import Op
from snuggrad.graph import build
from snuggrad.graph.attention_scores import capped, without_hidden, without_unseen
from snuggrad.graph.dropout import dropped
from snuggrad.graph.formula import Term, apply, where, widened
from snuggrad.graph.node import Attention, Node


def attention_gradients(
    op: Attention, g: Node, result: Node, inputs: tuple[Node, ...]
) -> list[Node]:
    """Those of the query, the key, the value and, if there is one, the bias."""
    inputs, bounds, seeds = op.unpacked(inputs)
    query, bias, masks = inputs[0], inputs[3:4], inputs[4:]
    key, value = (without_unseen(x, bounds) for x in inputs[1:3])
    batch, heads, queries, _ = query.shape
    key_heads, keys = key.shape[1:3]
    scores = (batch, heads, queries, keys)

    def rows(x: Node) -> Node:
        """The heads that share their keys become more rows of one product."""
        return build.reshape(x, (batch, key_heads, heads // key_heads * queries, x.shape[3]))

    def pairs(a: Node, b: Node) -> Term:
        return Term(build.reshape(build.matmul(rows(a), _transposed(b), is_wide=True), scores))

    def masked(x: Term) -> Term:
        return where(Term(masks[0]), x, 0) if masks else x

    products = capped(op, masked(pairs(build.optimization_barrier(query), key)) * op.scale)
    logits = without_hidden(op, sum(map(widened, bias), products), bounds)
    weights = build.cast(_weights(op, logits).node, g.dtype)
    # The weighted mean of the weights' gradients, found without a pass over them.
    mean = (widened(g) * widened(result)).reduce(Op.ADD, 3)
    of_scores = widened(weights) * (dropped(pairs(g, value), op.dropout, seeds) - mean)
    of_products = masked(of_scores)
    if op.softcap:
        of_products *= 1 - products * products * op.softcap**-2
    scaled = rows(build.cast((of_products * op.scale).node, g.dtype))
    kept = (
        build.cast(dropped(widened(weights), op.dropout, seeds).node, g.dtype) if seeds else weights
    )
    return [
        build.reshape(build.matmul(scaled, key), query.shape),
        build.matmul(_transposed(scaled), rows(query)),
        build.matmul(_transposed(rows(kept)), rows(g)),
        *[build.cast(of_scores.node, x.dtype) for x in bias],
    ]


def _transposed(x: Node) -> Node:
    return build.permute(x, (0, 1, 3, 2))


def _weights(op: Attention, scores: Term) -> Term:
    top = Term(build.reduce(Op.MAXIMUM, build.detached(scores.node), [3]))
    is_fully_masked = top.equals(-math.inf)
    powers = apply(Op.EXP, scores - where(is_fully_masked, 0, top))
    total = powers.reduce(Op.ADD, 3)
    return powers * (1 / (where(is_fully_masked, 1, total) if op.zeroes_masked_rows else total))
