"""Finds GELU, with `erf` or `tanh`, in any order and grouping of its arithmetic.

The formula is multiplied out into a polynomial, whose coefficients are compared with GELU's.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from snuggrad.core.operators import Op
from snuggrad.graph import composites
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.patterns.matching import definition, is_same, number_of, tolerance_of

# The coefficient of each power of the input and of the gate, which is the one erf or tanh.
_Polynomial = dict[tuple[int, int], float]

_MAX_DEPTH = 10
_GELU = {(1, 0): 0.5, (1, 1): 0.5}
_GATE_INPUTS: dict[Op, _Polynomial] = {
    Op.ERF: {(1, 0): math.sqrt(0.5)},
    Op.TANH: {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)},
}


def as_gelu(result: Node) -> Node | None:
    """`result` as one composite operation, if it is a GELU."""
    for x, gate in itertools.product(_factors(result, 3), _GATE_INPUTS):
        if x.dtype is result.dtype and _Expansion(x, gate).equals(result, _GELU, _MAX_DEPTH):
            return composites.gelu(x, is_exact=gate is Op.ERF)
    return None


def _factors(node: Node, depth: int) -> Iterator[Node]:
    match definition(node):
        case ops.Elementwise(Op.MULTIPLY | Op.DIVIDE), operands if depth:
            for x in operands:
                if number_of(x) is None:
                    yield x
                    yield from _factors(x, depth - 1)
        case ops.Cast(), (x,) if x.dtype.is_float:
            yield x
            yield from _factors(x, depth)


class _Expansion:
    def __init__(self, x: Node, gate: Op) -> None:
        self.x, self.gate = x, gate

    def equals(self, node: Node, wanted: _Polynomial, depth: int) -> bool:
        found, tolerance = self.polynomial(node, depth) or {}, tolerance_of(self.x.dtype)
        return found.keys() == wanted.keys() and all(
            math.isclose(found[term], wanted[term], rel_tol=tolerance) for term in wanted
        )

    def polynomial(self, node: Node, depth: int) -> _Polynomial | None:
        if is_same(node, self.x):
            return {(1, 0): 1.0}
        if (number := number_of(node)) is not None:
            return {(0, 0): number}
        match definition(node) if depth else None:
            case ops.Cast(), (x,) if x.dtype in (self.x.dtype, self.x.dtype.computed_as):
                return self.polynomial(x, depth)
            case ops.Elementwise(self.gate), (x,):
                return {(0, 1): 1.0} if self.equals(x, _GATE_INPUTS[self.gate], depth - 1) else None
            case ops.Elementwise(op), (a, b):
                left = self.polynomial(a, depth - 1)
                right = left and self.polynomial(b, depth - 1)
                return _combined(op, left, right) if left and right else None
        return None


def _combined(op: Op, left: _Polynomial, right: _Polynomial) -> _Polynomial | None:
    number = right.get((0, 0)) if len(right) == 1 else None
    match op:
        case Op.ADD:
            return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}
        case Op.MULTIPLY:
            return _product(left, right)
        case Op.DIVIDE if number:
            return _product(left, {(0, 0): 1 / number})
        case Op.POW if number in (2, 3):
            return _product(left, left if number == 2 else _product(left, left))
    return None


def _product(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    result: _Polynomial = defaultdict(float)
    for (a, first), (b, second) in itertools.product(left.items(), right.items()):
        result[a[0] + b[0], a[1] + b[1]] += first * second
    return result
