"""Decompositions of large operations into primitives, for when no generator takes them whole."""

from __future__ import annotations

import math

from snuggrad.core.index import Size, minimum
from snuggrad.core.operators import Op, identity
from snuggrad.core.shapes import product, with_size
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.attention_scores import capped, without_hidden, without_unseen
from snuggrad.graph.build import cast, elementwise, filled_like, reshape
from snuggrad.graph.dropout import dropped
from snuggrad.graph.formula import Term
from snuggrad.graph.node import Attention, Node


def decompose_attention(node: Node) -> Node:
    assert isinstance(node.op, Attention)
    inputs, bounds, seeds = node.op.unpacked(node.inputs)
    query, key, value = *inputs[:2], without_unseen(inputs[2], bounds)
    batch, heads, queries, features = query.shape
    key_heads, keys = key.shape[1:3]
    # The heads that share their keys become more rows of one product.
    rows = (batch, key_heads, heads // key_heads * queries)
    factors = reshape(query, (*rows, features)), build.permute(key, (0, 1, 3, 2))
    # Before they are scaled, the scores may overflow float16.
    scores = reshape(build.matmul(*factors, is_wide=True), (batch, heads, queries, keys))
    scores = capped(node.op, Term(scores) * node.op.scale).node
    for mask in inputs[4:]:
        scores = elementwise(Op.WHERE, mask, scores, filled_like(scores, 0))
    for bias in inputs[3:4]:
        scores = elementwise(Op.ADD, scores, cast(bias, scores.dtype))
    scores = without_hidden(node.op, Term(scores), bounds).node
    softmax = Term(_softmax(scores, node.op.zeroes_masked_rows))
    weights = cast(dropped(softmax, node.op.dropout, seeds).node, node.dtype)
    return reshape(build.matmul(reshape(weights, (*rows, keys)), value), node.shape)


def decompose_scatter(node: Node) -> Node:
    """As a reduction over all steps for each row, which suits few rows and many steps."""
    assert isinstance(node.op, ops.Scatter) and node.op.op is not Op.COPY
    (base, values, *indices), op = node.inputs, node.op.op
    table, steps = base.shape[: len(indices)], values.shape[0]
    rows = build.arange(product(table), base.device)
    chosen = build.gather(reshape(rows, table), indices)  # which tests their range
    is_hit = elementwise(Op.EQUAL, reshape(chosen, (steps, 1, 1)), reshape(rows, (rows.size, 1)))
    values = reshape(values, (steps, 1, product(values.shape[1:])))
    spread = elementwise(Op.WHERE, is_hit, values, filled_like(values, identity(op, node.dtype)))
    return elementwise(op, base, reshape(build.reduce(op, spread, [0]), base.shape))


def _softmax(scores: Node, zeroes_masked_rows: bool) -> Node:
    """Softmax along the last axis."""
    top = build.reduce(Op.MAXIMUM, scores, [3])
    is_fully_masked = elementwise(Op.EQUAL, top, filled_like(top, -math.inf))
    top = elementwise(Op.WHERE, is_fully_masked, filled_like(top, 0), top)
    powers = elementwise(Op.EXP, elementwise(Op.SUBTRACT, scores, top))
    total = build.reduce(Op.ADD, powers, [3])
    if zeroes_masked_rows:
        total = elementwise(Op.WHERE, is_fully_masked, filled_like(top, 1), total)
    return elementwise(Op.DIVIDE, powers, total)


def decompose_contract(node: Node, depth_last: bool) -> Node:
    """Multiply, then sum: the fast form when one side is a vector.

    The products have the axes (batch, m, k, n) or, with `depth_last`, (batch, m, n, k).
    """
    left, right = (cast(x, node.dtype.computed_as) for x in node.inputs)
    (batch, m, k), n = left.shape, right.shape[2]
    sides = [reshape(left, (batch, m, k, 1)), reshape(right, (batch, 1, k, n))]
    if depth_last or n == 1:
        sides = [build.permute(x, (0, 1, 3, 2) if depth_last else (0, 3, 2, 1)) for x in sides]
    total = build.reduce(Op.ADD, elementwise(Op.MULTIPLY, *sides), [3 if depth_last else 2])
    return reshape(cast(total, node.dtype), node.shape)


def slice_along(x: Node, axis: int, start: Size, step: int, length: Size) -> Node:
    rank = len(x.shape)
    steps = tuple(step if a == axis else 1 for a in range(rank))
    return build.strided_slice(
        x, with_size((0,) * rank, axis, start), steps, with_size(x.shape, axis, length)
    )


def decompose_fold(node: Node) -> Node:
    """Each element sums the few windows that reach it, so nothing is written twice."""
    assert isinstance(node.op, ops.Fold)
    (x,), axis, dilation = node.inputs, node.op.axis, node.op.dilation
    size, length = x.shape[axis + 1], node.shape[axis]
    before, after = x.shape[:axis], x.shape[axis + 2 :]
    if size == node.op.step and dilation == 1:  # the windows do not overlap
        return spaced(reshape(x, (*before, x.shape[axis] * size, *after)), axis, 1, 0, length)
    assert isinstance(size, int), "windows that overlap have a fixed size"
    reach = (size - 1) * dilation
    apart = spaced(x, axis, node.op.step, reach, length + reach)
    pairs = reshape(
        build.windows(apart, axis, size, 1, dilation), (*before, length, size**2, *after)
    )
    reaching = slice_along(pairs, axis + 1, size - 1, max(size - 1, 1), size)  # the antidiagonal
    return reshape(build.reduce(Op.ADD, reaching, [axis + 1]), node.shape)


def spaced(x: Node, axis: int, step: int, first: Size, length: Size) -> Node:
    """Zeros of this `length` along `axis`, with element `i` of `x` at `first + i * step`."""
    count = x.shape[axis]
    x = build.pad(reshape(x, with_size(x.shape, axis, count, 1)), axis + 1, 0, step - 1, 0)
    x = reshape(x, (*x.shape[:axis], count * step, *x.shape[axis + 2 :]))
    cut, short = -minimum(first, 0), -minimum(first + count * step - length, 0)
    return slice_along(build.pad(x, axis, first + cut, short, 0), axis, cut, 1, length)
