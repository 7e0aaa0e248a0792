"""Binary search as a graph: a fixed number of gathers, so each element searches for itself."""

from __future__ import annotations

from snuggrad.core.dtypes import int64
from snuggrad.core.index import high, low
from snuggrad.core.operators import Op
from snuggrad.frontend.base.operands import apply, size_node
from snuggrad.graph import build
from snuggrad.graph.node import Node


def bisected(table: Node, values: Node, is_right: bool) -> Node:
    """How many elements of the ascending vector `table` are below each value, or not above it."""
    (length,) = table.shape
    end = size_node(length, table.device)
    # A dynamic table may be empty when the program runs, and must still have something to read.
    margin = int(low(length) == 0)
    table = build.pad(table, 0, margin, 0, 0)
    count = build.constant(0, values.shape, int64, values.device)
    for power in reversed(range(high(length).bit_length())):
        tried = apply(Op.MINIMUM, apply(Op.ADD, count, 1 << power), end)
        last = build.gather(table, [apply(Op.ADD, tried, margin - 1)])
        is_before = apply(Op.LESS_EQUAL if is_right else Op.LESS, last, values)
        if values.dtype.is_float:
            is_nan = apply(Op.NOT_EQUAL, values, values)
            is_nan = is_nan if is_right else apply(Op.AND, is_nan, apply(Op.EQUAL, last, last))
            is_before = apply(Op.OR, is_before, is_nan)
        count = apply(Op.WHERE, is_before, tried, count)
    return count
