"""Rewrites a graph into operations that the target's generators run well."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.index import ceil_divide, high
from snuggrad.core.operators import Op, identity
from snuggrad.core.shapes import product, with_size
from snuggrad.core.target import Target
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.decompose import decompose_attention, decompose_contract
from snuggrad.graph.node import Node
from snuggrad.graph.simplify import simplify
from snuggrad.graph.walk import rewrite, unreshaped


def prepare(outputs: Sequence[Node], target: Target) -> list[Node]:
    """Needs a verified graph. Gives outputs that are distinct, and each computed by a kernel."""
    outputs = simplify(rewrite(outputs, _without_attention))
    outputs = simplify(rewrite(outputs, _without_vector_products))
    outputs = rewrite(outputs, lambda node: _split_if_long(_with_real_base(node), target))
    distinct: dict[Node, None] = {}
    for node in map(unreshaped, outputs):
        is_taken = node in distinct or isinstance(node.op, ops.Input | ops.Parameter)
        distinct[build.elementwise(Op.COPY, node) if is_taken else node] = None
    return list(distinct)


def _without_attention(node: Node) -> Node:
    return decompose_attention(node) if isinstance(node.op, ops.Attention) else node


def _without_vector_products(node: Node) -> Node:
    is_vector_product = isinstance(node.op, ops.Contract) and 1 in node.shape[1:]
    return decompose_contract(node) if is_vector_product else node


def _with_real_base(node: Node) -> Node:
    """A parameter is one number, so it has no elements that an update could change."""
    if isinstance(node.op, ops.Update | ops.Scatter):
        base, *others = node.inputs
        if isinstance(unreshaped(base).op, ops.Parameter):
            return node.with_inputs((build.elementwise(Op.COPY, base), *others))
    return node


def _split_if_long(node: Node, target: Target) -> Node:
    """Reduce in two steps where one would leave cores idle, or let rounding errors pile up."""
    if not isinstance(node.op, ops.Reduce):
        return node
    (x,), op, axis = node.inputs, node.op.op, node.op.axis
    length, is_strided = x.shape[axis], product(x.shape[axis + 1 :]) != 1
    if is_strided:
        is_idle, shortest = high(node.size) < 16 * target.cores, 256
        is_long = high(length) > (1 << 12 if is_idle else 1 << 16)
    else:
        is_idle, shortest = high(node.size) < 2 * target.cores, 4096
        is_long = high(length) > (1 << 16 if is_idle else 1 << 20)
    if not is_long:
        return node
    chunk = max(shortest, 1 << (high(length).bit_length() + 1) // 2)
    chunks = ceil_divide(length, chunk)
    padded = build.pad(x, axis, 0, chunks * chunk - length, identity(op, x.dtype))
    parts = build.reshape(padded, with_size(x.shape, axis, chunks, chunk))
    total = build.reduce(op, build.reduce(op, parts, [axis + 1]), [axis])
    return build.reshape(total, node.shape)
