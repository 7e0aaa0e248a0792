"""Float arguments under `jit` as run-time values.

A function is captured with a stand-in for the float. What Python computes from it goes on a tape,
which each replay evaluates for its own value. The capture serves every value for which the
function's comparisons come out the same.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from snuggrad.core.dtypes import Number


@dataclass(frozen=True)
class _Entry:
    function: Callable[..., Any]
    operands: tuple[Any, ...]  # numbers, and stand-ins
    outcome: bool | None  # of a test


@dataclass
class FloatTape:
    """Its values are the call's floats, and then the result of each entry."""

    floats: Sequence[float]  # at the capture
    live: frozenset[int] = frozenset()  # which of those have stand-ins. The others may not change.
    entries: list[_Entry] = field(default_factory=list)
    has_escaped: bool = False  # Python has used a value in a way that the tape cannot repeat

    def arguments(self) -> list[Any]:
        return [
            RunTimeFloat(self, n, x) if n in self.live else x for n, x in enumerate(self.floats)
        ]

    def record(self, function: Callable[..., Any], *operands: Any) -> Any:
        try:
            result = function(*[x.value if type(x) is RunTimeFloat else x for x in operands])
        except ArithmeticError:
            self.has_escaped = True  # the function may catch it, and so branch on the value
            raise
        if type(result) not in (float, bool):
            self.has_escaped = True
            return result
        self.entries.append(_Entry(function, operands, result if type(result) is bool else None))
        position = len(self.floats) + len(self.entries) - 1
        return result if type(result) is bool else RunTimeFloat(self, position, result)

    def values_for(self, floats: Sequence[float]) -> list[Number] | None:
        """None if the function would take another path with these floats, or raise."""
        if not changed_floats(self.floats, floats) <= self.live:
            return None
        values: list[Number] = list(floats)
        for entry in self.entries:
            operands = [
                values[x.position] if type(x) is RunTimeFloat else x for x in entry.operands
            ]
            try:
                values.append(result := entry.function(*operands))
            except ArithmeticError:
                return None
            if type(result) is not float if entry.outcome is None else result != entry.outcome:
                return None
        return values


def changed_floats(before: Sequence[float], now: Sequence[float]) -> frozenset[int]:
    return frozenset(n for n, x in enumerate(now) if x.hex() != before[n].hex())


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: RunTimeFloat, other: Any) -> Any:
        if hasattr(other, "_node"):  # a tensor, whose own operator takes the stand-in
            return NotImplemented
        own = self if type(other) in (RunTimeFloat, float, int, bool) else float(self)
        operands = (other, own) if is_reflected else (own, other)
        return self.tape.record(function, *operands) if own is self else function(*operands)

    return method


def _unary(function: Callable[[Any], Any]) -> Any:
    return lambda self: self.tape.record(function, self)


def _escaping(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(float(self), *others)


class RunTimeFloat:
    """It passes for a float without being one, since C code reads a float's value unseen."""

    __slots__ = ("position", "tape", "value")

    def __init__(self, tape: FloatTape, position: int, value: float) -> None:
        self.tape, self.position, self.value = tape, position, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def __float__(self) -> float:
        self.tape.has_escaped = True
        return self.value

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __lt__, __le__, __eq__ = _binary(operator.lt), _binary(operator.le), _binary(operator.eq)
    __gt__, __ge__, __ne__ = _binary(operator.gt), _binary(operator.ge), _binary(operator.ne)
    __neg__, __abs__, __bool__ = _unary(operator.neg), _unary(abs), _unary(bool)
    __hash__, __repr__, __format__ = _escaping(hash), _escaping(repr), _escaping(format)
    __getattr__, __reduce_ex__ = _escaping(getattr), _escaping(float.__reduce_ex__)
