"""Rewrites a small write to a large tensor as a map, so that the tensor can stream through.

Such a write is otherwise made in place, for which the whole tensor must be on the device.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from snuggrad.core.dtypes import int32, uint64
from snuggrad.core.index import high, low
from snuggrad.core.operators import Op
from snuggrad.graph import build
from snuggrad.graph.build import elementwise, filled_like
from snuggrad.graph.node import Node, Scatter, Update
from snuggrad.graph.walk import rewrite

MAX_SHARE = 0.25  # of the tensor, for the values and for a scatter's table of slots


def with_streamed_writes(outputs: Sequence[Node], least_bytes: float) -> Sequence[Node]:
    """For tensors of more than `least_bytes`. No bit changes."""

    def rule(node: Node) -> Node:
        if not isinstance(node.op, Scatter | Update) or node.nbytes <= least_bytes:
            return node
        values, most = node.inputs[1], MAX_SHARE * node.nbytes
        if type(node.size) is not int or low(values.size) < 1 or values.nbytes > most:
            return node
        if isinstance(node.op, Update):
            return _selected(node, node.op)
        rows = node.size * high(values.shape[0]) // high(values.size)
        return _through_slots(node, node.op.op) if int32.itemsize * rows <= most else node

    return rewrite(outputs, rule)


def _through_slots(node: Node, op: Op) -> Node:
    """Scatters into a compact table, in which each row that is written has one slot."""
    base, values, *indices = node.inputs
    table = build.constant(-1, base.shape[: len(indices)], int32, node.device)
    steps = build.cast(build.arange(values.shape[0], node.device), int32)
    slots = build.scatter(Op.COPY, table, indices, steps)
    rows = filled_like(values, 0) if op is Op.COPY else build.gather(base, indices)
    is_written = elementwise(Op.LESS, table, slots)
    slots = elementwise(Op.MAXIMUM, slots, filled_like(slots, 0))
    compact = build.scatter(op, rows, [build.gather(slots, indices)], values)
    is_written = build.reshape(is_written, table.shape + (1,) * len(values.shape[1:]))
    return elementwise(Op.WHERE, is_written, build.gather(compact, [slots]), base)


def _selected(node: Node, op: Update) -> Node:
    (base, values), indices, conditions = node.inputs, [], []
    for axis, (start, step) in enumerate(zip(op.starts, op.steps, strict=True)):
        offset = build.positions(base.shape, axis, node.device, -start)
        index = elementwise(Op.FLOOR_DIVIDE, offset, stride := filled_like(offset, step))
        length = build.cast(build.arange(1, node.device, values.shape[axis]), uint64)
        is_inside = elementwise(Op.LESS, build.cast(index, uint64), length)
        is_hit = elementwise(Op.EQUAL, elementwise(Op.MULTIPLY, index, stride), offset)
        indices.append(elementwise(Op.WHERE, is_inside, index, filled_like(index, 0)))
        conditions += [is_inside, is_hit]
    is_written = functools.reduce(functools.partial(elementwise, Op.AND), conditions)
    return elementwise(Op.WHERE, is_written, build.gather(values, indices), base)
