"""The grouped matmul: a product whose operand is gathered along its batch reads it in place.

In `x @ weights[experts]`, each matrix is one lookup away. So such a gather is as free as a view,
and copying its result would cost as much as the product of a few rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import UnionType

from snuggrad.core.index import Size
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, product
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.walk import rewrite, topological, unreshaped

IN_PLACE = ops.Gather(is_in_place=True)
_TRANSPOSE = 0, 2, 1


def with_gathers_in_place(outputs: list[Node]) -> list[Node]:
    order = topological(outputs)
    if not any(map(_takes_matrices, order)):
        return outputs
    found: set[Node] = set()
    seen: set[tuple[Node, Size]] = set()
    products = (x for x in order if isinstance(x.op, ops.Contract))
    pending = [(x, y.shape[0]) for y in products for x in y.inputs if 1 not in x.shape[1:]]
    while pending:
        node, batch = entry = pending.pop()
        if entry not in seen:
            seen.add(entry)
            if _takes_matrices(node) and node.inputs[1].size == batch:
                found.add(node)
            pending += ((x, batch) for x in _batched_inputs(node, batch))
    new: dict[Node, Node] = {}
    for node in order:
        new[node] = node.with_inputs(tuple(new[x] for x in node.inputs))
        if node in found:
            new[node] = Node(IN_PLACE, new[node].inputs, node.shape, node.dtype, node.device)
            new[node].origin = node.origin
    outputs = [new[node] for node in outputs]
    return rewrite(outputs, _scattered_in_order) if found else outputs


def stored_for_gathers(order: Sequence[Node]) -> set[Node]:
    """Their indices, and the masks on their products, which a GEMM must see to skip padding."""
    indices = {unreshaped(x) for node in order if node.op == IN_PLACE for x in node.inputs[1:]}
    if not indices:
        return set()
    masked = {
        node
        for node in order
        if node.op == ops.Elementwise(Op.WHERE)
        and node.inputs[0].op == ops.Elementwise(Op.LESS)
        and isinstance(_behind(node.inputs[1], ops.Reshape | ops.Cast).op, ops.Contract)
    }
    return masked | {x for x in indices if not isinstance(x.op, ops.Fill)}


def reads_in_place(node: Node) -> bool:
    """Whether `node` is such a gather, behind views and casts, or the codes of one dequantised."""
    return _behind(node, ops.View | ops.Cast | ops.Bitcast | ops.Elementwise).op == IN_PLACE


def _behind(node: Node, kinds: type | UnionType) -> Node:
    while isinstance(node.op, kinds):
        node = node.inputs[0]
    return node


def _scattered_in_order(node: Node) -> Node:
    """The weights' gradient scatters transposed products. Swapped factors save that transpose."""
    if not isinstance(node.op, ops.Scatter):
        return node
    base, values, *indices = node.inputs
    moved = _behind(values, ops.Cast | ops.Reshape)
    if moved.op != ops.Permute(_TRANSPOSE) or not isinstance(moved.inputs[0].op, ops.Contract):
        return node
    left, right = (build.permute(x, _TRANSPOSE) for x in moved.inputs[0].inputs)

    def rebuilt(x: Node) -> Node:
        if x is moved:
            return build.derive(ops.Contract(), (right, left), x.shape, x.dtype)
        return x.with_inputs((rebuilt(x.inputs[0]),))

    return node.with_inputs((base, rebuilt(values), *indices))


def _takes_matrices(node: Node) -> bool:
    return isinstance(node.op, ops.Gather) and len(node.shape) >= len(node.inputs[1].shape) + 2


def _batched_inputs(node: Node, batch: Size) -> Iterator[Node]:
    """The inputs whose elements for one of the batch are used for that one only."""
    if isinstance(node.op, ops.Reshape | ops.Elementwise | ops.Cast | ops.Bitcast):
        yield from node.inputs
    elif (rank := _leading_axes(node.shape, batch)) is None:
        return
    elif isinstance(node.op, ops.Permute):
        yield from node.inputs if node.op.axes[:rank] == tuple(range(rank)) else ()
    elif isinstance(node.op, ops.Broadcast | ops.Slice):
        yield from (x for x in node.inputs if x.shape[:rank] == node.shape[:rank])


def _leading_axes(shape: Shape, size: Size) -> int | None:
    return next((n for n in range(len(shape) + 1) if product(shape[:n]) == size), None)
