"""Attention and its gradients as fused kernels, where the target has a family for them.

An `Attend` node is one part of a kernel. Its inputs are batches of matrices, one for each head:

    part                     inputs
    result, log_sums         query, key, value[, bias]
    query                    query, key, value, gradient, log_sums, dots[, bias]
    key, value               the same

`log_sums` is the base-2 logarithm of each softmax's denominator, and `dots` is the sum over the
features of the result times its gradient. The last three parts are the gradients of those inputs.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, counter, high
from snuggrad.core.operators import Op
from snuggrad.core.shapes import flatten
from snuggrad.core.target import Target
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.kernel import Call
from snuggrad.fusion.layout import ALIGNED, with_rows_contiguous
from snuggrad.fusion.lower import Body
from snuggrad.graph import build
from snuggrad.graph.attention_gradient import attention_gradients
from snuggrad.graph.decompose import decompose_attention
from snuggrad.graph.node import Attend, Attention, AttentionGradient, Node

_KERNELS = {
    "result": "forward",
    "log_sums": "forward",
    "query": "query",
    "key": "keys",
    "value": "keys",
}


def lower_attention(node: Node, target: Target) -> Node:
    if isinstance(node.op, Attention):
        if not _can_fuse(node.op, node.inputs, target):
            return decompose_attention(node)
        inputs = _by_head(node.inputs)
        return build.reshape(_part(node.op, "result", inputs, inputs[0]), node.shape)
    assert isinstance(node.op, AttentionGradient)
    attention, operand, (result, gradient, *given) = node.op.attention, node.op.operand, node.inputs
    if not _can_fuse(attention, given, target):
        return attention_gradients(attention, gradient, result, tuple(given))[operand]
    query, key, value, *bias = inputs = _by_head(given)
    wide = (build.cast(build.reshape(x, query.shape), float32) for x in (result, gradient))
    dots = build.reduce(Op.ADD, build.elementwise(Op.MULTIPLY, *wide), [2])
    gradient = with_rows_contiguous(build.reshape(gradient, query.shape))
    inputs = [query, key, value, gradient, _part(attention, "log_sums", inputs, dots), dots, *bias]
    batch, heads, *matrix = node.shape
    if (sharers := given[0].shape[1] // heads) == 1:
        part = _part(attention, ("query", "key", "value")[operand], inputs, inputs[operand])
    else:  # each head that shares these keys adds to their gradient
        part = _part(attention, ("key", "value")[operand - 1], inputs, build.cast(key, float32))
        part = build.reduce(Op.ADD, build.reshape(part, (batch, heads, sharers, *matrix)), [2])
    return build.reshape(build.cast(part, node.dtype), node.shape)


def _can_fuse(attention: Attention, inputs: Sequence[Node], target: Target) -> bool:
    query, key, value = inputs[:3]
    sizes = (*query.shape, *key.shape, attention.diagonal or 0)
    return (
        target.has_wgmma
        and query.dtype.is_half
        and all(isinstance(size, int) for size in sizes)
        and attention.scale > 0
        and key.shape == value.shape
        and high(key.shape[3]) in range(ALIGNED, 129, ALIGNED)
        and min(high(query.shape[2]), high(key.shape[2])) >= 16
    )


def _by_head(inputs: Sequence[Node]) -> list[Node]:
    batch, heads = inputs[0].shape[:2]

    def matrices(x: Node) -> Node:
        own, matrix = x.shape[1], x.shape[2:]
        shared = build.broadcast(
            build.reshape(x, (batch, own, 1, *matrix)), (batch, own, heads // own, *matrix)
        )
        return build.reshape(shared, (batch * heads, *matrix))

    return [*(with_rows_contiguous(matrices(x)) for x in inputs[:3]), *map(matrices, inputs[3:])]


def _part(attention: Attention, part: str, inputs: Sequence[Node], like: Node) -> Node:
    return build.derive(Attend(attention, part), tuple(inputs), like.shape, like.dtype)


def factors_of(node: Node) -> tuple[Node, ...]:
    """The inputs that tensor cores read."""
    assert isinstance(node.op, Attend)
    return node.inputs[: 3 if _KERNELS[node.op.part] == "forward" else 4]


def kernel_of(node: Node) -> Hashable:
    """Equal for the parts that one kernel computes."""
    assert isinstance(node.op, Attend)
    return node.op.attention, _KERNELS[node.op.part], node.inputs


def attention_call(parts: Sequence[Node], stored: Container[Node]) -> Call:
    first, body = parts[0], Body(stored)
    assert isinstance(first.op, Attend)
    (heads, queries, features), keys = first.inputs[0].shape, first.inputs[1].shape[1]
    batch, query, key, feature = map(
        counter, ("batch", "query", "key", "feature"), (heads, queries, keys, features)
    )

    def offset(name: str, node: Node) -> Size:
        row = key if name in ("key", "value") else query
        column = key if name == "bias" else 0 if name in ("log_sums", "dots") else feature
        return flatten((batch, row, column), node.shape)

    backward = ("gradient", "log_sums", "dots") * (_KERNELS[first.op.part] != "forward")
    named = zip(("query", "key", "value", *backward, "bias"), first.inputs, strict=False)
    operands = tuple((name, body.element(node, offset(name, node))) for name, node in named)
    results = {}
    for node in parts:
        assert isinstance(node.op, Attend)
        value = body.add(ir.Product(float32, node.op.part))
        value = body.add(ir.Convert(node.dtype, value)) if node.dtype.is_half else value
        results[node] = offset(node.op.part, node), value
    scale, diagonal = first.op.attention.scale, first.op.attention.diagonal
    reach = None if diagonal is None else high(diagonal)
    return body.to_call(ir.Attending(batch, query, key, feature, scale, reach, operands), results)
