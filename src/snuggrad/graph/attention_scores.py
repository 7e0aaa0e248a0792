"""What decomposed attention and its gradient share: the scores, and the keys that are seen."""

from __future__ import annotations

import math
from collections.abc import Sequence

from snuggrad.core.dtypes import int64
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape
from snuggrad.graph import build
from snuggrad.graph.formula import Term, apply, where
from snuggrad.graph.node import Attention, Node


def capped(op: Attention, scores: Term) -> Term:
    return apply(Op.TANH, scores * (1 / op.softcap)) * op.softcap if op.softcap else scores


def without_hidden(op: Attention, scores: Term, bounds: Sequence[Node]) -> Term:
    """-inf above the diagonal, and outside the bounds."""
    shape, device = scores.node.shape, scores.node.device
    if op.diagonal is not None:
        last_seen = Term(build.positions(shape, 2, device, start=op.diagonal))
        scores = where(Term(build.positions(shape, 3, device)) <= last_seen, scores, -math.inf)
    return where(_is_between(shape, 3, *bounds), scores, -math.inf) if bounds else scores


def without_unseen(matrices: Node, bounds: Sequence[Node]) -> Node:
    """Keys or values, with zeros before the first that a query sees and after the last.

    A weight of zero would not hide a NaN there.
    """
    if not bounds:
        return matrices
    batch, heads = matrices.shape[:2]
    first, stop = (
        Term(build.reshape(x, (batch, heads, x.shape[1] // heads * x.shape[2], 1))) for x in bounds
    )
    is_empty = stop <= first
    first = where(is_empty, first.node.dtype.highest, first).reduce(Op.MINIMUM, 2)
    stop = where(is_empty, 0, stop).reduce(Op.MAXIMUM, 2)
    return where(_is_between(matrices.shape, 2, first.node, stop.node), Term(matrices), 0).node


def _is_between(shape: Shape, axis: int, *bounds: Node) -> Term:
    first, stop = (Term(build.cast(x, int64)) for x in bounds)
    key = Term(build.positions(shape, axis, bounds[0].device))
    return (first <= key) & (key < stop)
