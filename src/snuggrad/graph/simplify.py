"""Exact rewrites: common-subexpression elimination, constant folding and merging views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from snuggrad.core.index import high
from snuggrad.core.operators import Op, identity
from snuggrad.core.shapes import Shape, broadcast_shapes, product
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.evaluate import evaluate_node
from snuggrad.graph.node import Node
from snuggrad.graph.walk import rewrite


def simplify(outputs: Sequence[Node]) -> list[Node]:
    known: dict[Any, Node] = {}

    def simplest(node: Node) -> Node:
        node = _simpler(node)
        return known.setdefault((node.op, node.inputs, node.shape, node.dtype), node)

    return rewrite(outputs, simplest)


def unbroadcast(node: Node, depth: int = 6) -> Node:
    """A node that broadcasts to `node`, in which elementwise work comes before its broadcasts."""
    match node.op if depth else None:
        case ops.Broadcast():
            return unbroadcast(node.inputs[0], depth)
        case ops.Constant():
            return Node(node.op, (), (1,) * len(node.shape), node.dtype, node.device)
        case ops.Elementwise() | ops.Cast():
            parts = [unbroadcast(x, depth - 1) for x in node.inputs]
            if (shape := broadcast_shapes(*(x.shape for x in parts))) != node.shape:
                inputs = tuple(build.broadcast(x, shape) for x in parts)
                return build.derive(node.op, inputs, shape, node.dtype)
    return node


def _simpler(node: Node) -> Node:
    if not node.inputs:
        return node
    first = node.inputs[0]
    if 0 in map(high, node.shape):
        return build.filled_like(node, 0)
    match node.op, first.op:
        case view, fill if isinstance(view, ops.View) and isinstance(fill, ops.Fill):
            return Node(fill, (), node.shape, node.dtype, node.device)
        case ops.Reshape(), ops.Reshape():
            return build.reshape(first.inputs[0], node.shape)
        case ops.Broadcast(), ops.Broadcast():
            return build.broadcast(first.inputs[0], node.shape)
        case ops.Permute(outer), ops.Permute(inner):
            return build.permute(first.inputs[0], [inner[axis] for axis in outer])
        case ((ops.Elementwise() | ops.Cast() | ops.Bitcast()), ops.Constant()):
            return _folded(node)
        case ops.Cast(), ops.Cast() if _is_round_trip(node):
            return first.inputs[0]
        case ((ops.Update() | ops.Scatter()), _) if high(node.inputs[1].size) == 0:
            return first
        case ops.Contract(), _ if high(first.size) == 0:
            return build.filled_like(node, 0)
        case ops.Reduce(op, _), _ if high(first.size) == 0:
            return build.filled_like(node, identity(op, node.dtype))
        case ops.Reduce(_, axis) | ops.Scan(_, axis), _ if first.shape[axis] == 1:
            return first
        case ops.Reduce(Op.ADD, axis), ops.Elementwise(Op.MULTIPLY):
            return _as_contraction(first, axis, node.shape) or node
    return node


def _is_round_trip(cast: Node) -> bool:
    """Whether it narrows a widened 16-bit float back, which changes no value."""
    (wide,), dtype = cast.inputs, cast.dtype
    return dtype.is_half and wide.dtype is dtype.computed_as and wide.inputs[0].dtype is dtype


def _folded(node: Node) -> Node:
    """Compute an operation on constants now, in its own dtype."""
    if not all(isinstance(x.op, ops.Constant) for x in node.inputs):
        return node

    def single(x: Node) -> Node:
        return Node(x.op, x.inputs, (), x.dtype, x.device)

    value = evaluate_node(single(node), [evaluate_node(single(x), (), {}) for x in node.inputs], {})
    bits = int(np.array(value).view(f"u{node.dtype.itemsize}"))
    return Node(ops.Constant(bits), (), node.shape, node.dtype, node.device)


def _as_contraction(products: Node, axis: int, shape: Shape) -> Node | None:
    """Recognise a sum of products as a matrix product: each side repeats where the other varies."""
    if not all(isinstance(x.op, ops.Broadcast) for x in products.inputs):
        return None
    left, right = (x.inputs[0] for x in products.inputs)
    others = [a for a in range(len(shape)) if a != axis]
    rows = [a for a in others if right.shape[a] == 1 and left.shape[a] != 1]
    columns = [a for a in others if left.shape[a] == 1 and right.shape[a] != 1]
    batch = [a for a in others if a not in rows + columns]
    if not (rows and columns and left.shape[axis] == right.shape[axis] == products.shape[axis]):
        return None

    def matrices(x: Node, unused: list[int], *groups: list[int]) -> Node:
        moved = build.permute(x, [a for group in (unused, *groups) for a in group])
        return build.reshape(moved, tuple(product([x.shape[a] for a in g]) for g in groups))

    result = build.matmul(
        matrices(left, columns, batch, rows, [axis]), matrices(right, rows, batch, [axis], columns)
    )
    order = [*batch, *rows, *columns, axis]
    sizes = [left.shape[a] for a in batch + rows] + [right.shape[a] for a in columns]
    result = build.reshape(result, (*sizes, 1))
    result = build.permute(result, [order.index(a) for a in range(len(shape))])
    return build.broadcast(result, shape)
