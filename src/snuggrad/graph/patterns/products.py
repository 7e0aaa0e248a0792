"""The entry to the patterns that end in an elementwise product or quotient: GELU and the norms.

It runs for every such operation that is built, so the first test must be cheap. It follows the
deeper operand for a few steps, in search of an `erf`, a `tanh` or a square root.
"""

from __future__ import annotations

from snuggrad.core.operators import Op
from snuggrad.graph.build import ELEMENTWISE
from snuggrad.graph.node import Broadcast, Cast, Node
from snuggrad.graph.patterns.gelu import as_gelu
from snuggrad.graph.patterns.norms import as_norm

_ADD, _MULTIPLY, _DIVIDE = (ELEMENTWISE[op] for op in (Op.ADD, Op.MULTIPLY, Op.DIVIDE))
_ERF, _TANH, _SQRT, _POW = (ELEMENTWISE[op] for op in (Op.ERF, Op.TANH, Op.SQRT, Op.POW))
_MAX_STEPS = 8


def recognised(result: Node) -> Node:
    """`result`, or the composite operation that it spells out."""
    x = result
    while x.op is not _MULTIPLY and x.op is not _DIVIDE:  # it is tracked, or cast to 16 bits
        x = x.inputs[0]
    try:
        a, b = x.inputs
        x = a if a.depth > b.depth else b
        op = x.op
        if op is _MULTIPLY or op is _DIVIDE:  # GELU's half may be applied last
            a, b = x.inputs
            x = a if a.depth > b.depth else b
            op = x.op
        if op is _ADD:
            a, b = x.inputs
            op = a.op if a.depth > b.depth else b.op
            matcher = as_gelu if op is _ERF or op is _TANH else None
        elif type(op) is Broadcast:
            (x,) = x.inputs
            op = x.op
            is_root = op is _SQRT or op is _DIVIDE or op is _POW or type(op) is Cast
            matcher = as_norm if is_root else None
        else:
            matcher = as_gelu if type(op) is Cast and _follows_gate(x) else None
    except ValueError:  # another thread has just computed an operand, which dropped its inputs
        return result
    return result if matcher is None else matcher(result) or result


def _follows_gate(x: Node) -> bool:
    """The same test for GELU, for a formula with casts between its steps."""
    for _ in range(_MAX_STEPS):
        inputs, op = x.inputs, x.op
        if not (op is _ADD or op is _MULTIPLY or op is _DIVIDE or type(op) is Cast):
            return op is _ERF or op is _TANH
        x = inputs[0] if inputs[0].depth > inputs[-1].depth else inputs[-1]
    return False
