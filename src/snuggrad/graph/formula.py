"""Arithmetic on nodes with Python's operators, so that gradient rules read as formulas."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from snuggrad.core.operators import Op
from snuggrad.graph import build
from snuggrad.graph.node import Node


def _operator(op: Op, is_swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda a, b: apply(op, b, a) if is_swapped else apply(op, a, b)


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    node: Node

    __add__ = __radd__ = _operator(Op.ADD)
    __mul__ = __rmul__ = _operator(Op.MULTIPLY)
    __sub__, __rsub__ = _operator(Op.SUBTRACT), _operator(Op.SUBTRACT, is_swapped=True)
    __truediv__, __rtruediv__ = _operator(Op.DIVIDE), _operator(Op.DIVIDE, is_swapped=True)
    __lt__, __gt__ = _operator(Op.LESS), _operator(Op.LESS, is_swapped=True)
    __le__, __ge__ = _operator(Op.LESS_EQUAL), _operator(Op.LESS_EQUAL, is_swapped=True)
    __and__, __or__, equals = _operator(Op.AND), _operator(Op.OR), _operator(Op.EQUAL)

    def __neg__(self) -> Term:
        return apply(Op.NEGATIVE, self)

    def reduce(self, op: Op, *axes: int) -> Term:
        return Term(build.reduce(op, self.node, axes))


def widened(node: Node) -> Term:
    """16-bit floats are computed in float32."""
    return Term(build.cast(node, node.dtype.computed_as))


def apply(op: Op, *operands: Term | float) -> Term:
    return Term(build.elementwise(op, *_nodes(operands)))


def where(condition: Term, chosen: Term | float, otherwise: Term | float) -> Term:
    return Term(build.elementwise(Op.WHERE, condition.node, *_nodes((chosen, otherwise))))


def _nodes(operands: tuple[Term | float, ...]) -> list[Node]:
    like = next(x.node for x in operands if isinstance(x, Term))
    return [x.node if isinstance(x, Term) else build.filled_like(like, x) for x in operands]
