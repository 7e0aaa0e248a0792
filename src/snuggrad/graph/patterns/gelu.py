"""Recognises GELU where a model spells it out, in any order and grouping of its arithmetic.

It works on any kind of graph, so that both importers share it. A formula is multiplied out into a
polynomial, whose coefficients are compared with GELU's.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# What makes a value: a number, or "add", "mul", "div", "pow", "erf" or "tanh" with its operands.
Recipe = float | tuple[str, Sequence[Any]] | None
# The coefficient of each power of the input and of the gate, which is the one erf or tanh.
_Polynomial = dict[tuple[int, int], float]

_MAX_DEPTH = 10
_GELU = {(1, 0): 0.5, (1, 1): 0.5}
_GATES: dict[str, tuple[str, _Polynomial]] = {
    "erf": ("none", {(1, 0): math.sqrt(0.5)}),
    "tanh": ("tanh", {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)}),
}


def find_gelu(
    result: Any, recipe_of: Callable[[Any], Recipe], tolerance: float = 1e-6
) -> tuple[Any, str] | None:
    """The input and the `approximate` of the GELU that `result` is, if it is one."""
    for x, gate in itertools.product(_factors(result, recipe_of, 3), _GATES):
        expansion = _Expansion(x, gate, recipe_of, tolerance)
        if expansion.equals(result, _GELU, _MAX_DEPTH):
            return x, _GATES[gate][0]
    return None


def _factors(value: Any, recipe_of: Callable[[Any], Recipe], depth: int) -> Iterator[Any]:
    match recipe_of(value):
        case ("mul" | "div", operands) if depth:
            for x in operands:
                if not isinstance(recipe_of(x), float):
                    yield x
                    yield from _factors(x, recipe_of, depth - 1)


class _Expansion:
    def __init__(
        self, x: Any, gate: str, recipe_of: Callable[[Any], Recipe], tolerance: float
    ) -> None:
        self.x, self.gate, self.recipe_of, self.tolerance = x, gate, recipe_of, tolerance

    def equals(self, value: Any, wanted: _Polynomial, depth: int) -> bool:
        found = self.polynomial(value, depth) or {}
        return found.keys() == wanted.keys() and all(
            math.isclose(found[term], wanted[term], rel_tol=self.tolerance) for term in wanted
        )

    def polynomial(self, value: Any, depth: int) -> _Polynomial | None:
        if value == self.x:
            return {(1, 0): 1.0}
        match self.recipe_of(value) if depth else None:
            case float(number):
                return {(0, 0): number}
            case (self.gate, [inner]) if self.equals(inner, _GATES[self.gate][1], depth - 1):
                return {(0, 1): 1.0}
            case (str(op), [a, b]):
                left = self.polynomial(a, depth - 1)
                right = left and self.polynomial(b, depth - 1)
                return _combined(op, left, right) if left and right else None
        return None


def _combined(op: str, left: _Polynomial, right: _Polynomial) -> _Polynomial | None:
    number = right.get((0, 0)) if len(right) == 1 else None
    match op:
        case "add":
            return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}
        case "mul":
            return _product(left, right)
        case "div" if number:
            return _product(left, {(0, 0): 1 / number})
        case "pow" if number in (2, 3):
            return _product(left, left if number == 2 else _product(left, left))
    return None


def _product(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    result: _Polynomial = defaultdict(float)
    for (a, first), (b, second) in itertools.product(left.items(), right.items()):
        result[a[0] + b[0], a[1] + b[1]] += first * second
    return result
