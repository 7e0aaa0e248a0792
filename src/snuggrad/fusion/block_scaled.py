"""Finds block-scaled operands (`graph/block_scaled.py`), so that products read their integers."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.dtypes import float32, int8
from snuggrad.core.operators import Op
from snuggrad.graph import node as ops
from snuggrad.graph.block_scaled import BLOCK
from snuggrad.graph.node import Node

_INLINED = ops.View | ops.Elementwise | ops.Cast | ops.Gather | ops.Fill | ops.Arange


def _behind_views(node: Node) -> Node:
    while isinstance(node.op, ops.View):
        node = node.inputs[0]
    return node


def _integers(node: Node) -> Node | None:
    """If `node` is `integers * scales`, perhaps plus minimums, where neighbours share those."""
    for op in (Op.ADD, Op.MULTIPLY):
        if node.op == ops.Elementwise(op) and isinstance(node.inputs[1].op, ops.Broadcast):
            if node.inputs[1].inputs[0].shape[-1] != 1 or node.dtype is not float32:
                return None
            node = node.inputs[0]
        elif op is Op.MULTIPLY:
            return None
    return (
        node.inputs[0]
        if isinstance(node.op, ops.Cast) and node.inputs[0].dtype.is_integer
        else None
    )


def dequantizing(operand: Node) -> set[Node]:
    """The nodes that make a product's `operand` from packed weights. Empty if it is not so made."""
    root = _behind_views(operand)
    if not _integers(_behind_views(root.inputs[0]) if isinstance(root.op, ops.Cast) else root):
        return set()
    found: set[Node] = set()
    pending, is_packed = [operand], False
    while pending:
        node = pending.pop()
        if isinstance(node.op, ops.Input):
            is_packed |= node.dtype.itemsize == 1
        elif not isinstance(node.op, _INLINED):
            return set()
        elif node not in found:
            found.add(node)
            pending += node.inputs[:1] if isinstance(node.op, ops.Gather) else node.inputs
    return found if is_packed else set()


def dequantized_root(operand: Node) -> Node | None:
    """The last of those nodes that is no view."""
    return _behind_views(operand) if dequantizing(operand) else None


def rounded_activations(product: Node) -> tuple[Node, Node] | None:
    """The left operand and its int8 codes, if both operands of `product` are block-scaled."""
    left = _behind_views(product.inputs[0])
    codes = _integers(left) if left.shape[-1:] == (BLOCK,) else None
    return (
        (left, codes) if codes and codes.dtype is int8 and dequantizing(product.inputs[1]) else None
    )


def inlined_and_materialized(order: Sequence[Node]) -> tuple[set[Node], set[Node]]:
    """Products dequantise their operands themselves, however much work that is."""
    products = [node for node in order if isinstance(node.op, ops.Contract)]
    rounded = dict(filter(None, map(rounded_activations, products)))
    return set(rounded).union(*(dequantizing(x.inputs[1]) for x in products)), {*rounded.values()}
