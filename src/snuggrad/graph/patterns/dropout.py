"""Finds dropout as `graph/dropout.py` defines it, so that attention can take it in."""

from __future__ import annotations

import math

from snuggrad.core.dtypes import uint32
from snuggrad.core.operators import Op
from snuggrad.graph import node as ops
from snuggrad.graph.dropout import MULTIPLIER, scale_of
from snuggrad.graph.node import Node
from snuggrad.graph.patterns.matching import behind, definition, number_of, tolerance_of


def as_dropout(result: Node) -> tuple[Node, float, tuple[Node, Node]] | None:
    """Its input, its probability, and the seeds of the rows and of the columns."""
    if not (selected := _operands(result, Op.WHERE)) or number_of(selected[2]) != 0:
        return None
    test, scaled = _operands(selected[0], Op.LESS_EQUAL), _operands(selected[1], Op.MULTIPLY)
    hashed = test and test[1].dtype is uint32 and _operands(test[1], Op.MULTIPLY)
    if not (hashed and scaled and number_of(hashed[1]) == MULTIPLIER):
        return None
    seeds = [behind(x, ops.Broadcast) for x in _operands(hashed[0], Op.XOR)]
    threshold, scale = number_of(behind(test[0], ops.View | ops.Cast)), number_of(scaled[1])
    if not (seeds and threshold and scale and len(result.shape) >= 2):
        return None
    rows, columns = seeds
    p = threshold / 2**32
    is_scaled = math.isclose(scale, scale_of(p), rel_tol=tolerance_of(result.dtype))
    is_outer = rows.shape[-1:] == (1,) and columns.shape[-2:-1] in ((), (1,))
    return (scaled[0], p, (rows, columns)) if is_scaled and is_outer else None


def _operands(node: Node, op: Op) -> tuple[Node, ...]:
    """Empty unless `op` made `node`."""
    how, operands = definition(node)
    return operands if how == ops.Elementwise(op) else ()
