"""The range of keys that each query sees, and the span of several queries' ranges."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from snuggrad.core.dtypes import int32
from snuggrad.core.index import Size, minimum
from snuggrad.core.operators import Op
from snuggrad.fusion.attention import BOUNDS
from snuggrad.generators.attention.operands import Parts, at_least
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value

Combine = Callable[[Op, Value], Value]  # over the lanes or the threads that hold other queries


@dataclass(frozen=True)
class Range:
    """It is empty unless `first < stop`."""

    first: Size
    stop: Size

    def cut_to(self, first: Size, stop: Size) -> Range:
        return Range(at_least(self.first, first), minimum(self.stop, stop))

    def room(self, place: Size) -> Size:
        """Negative outside the range."""
        return minimum(place - self.first, self.stop - 1 - place)


def bounds_of(parts: Parts, batch: Size, query: Size) -> tuple[Value, Value]:
    """The first key and the stop, as they are stored. A query past the end has a stop of zero."""
    point = parts.frame.at({parts.anchor.batch: batch, parts.anchor.query: query})
    first, stop = (point.value(parts.refs[name]) for name in BOUNDS)
    return first, parts.code.select(point.is_inside(parts.anchor.query), stop, 0)


def is_between(code: Builder, first: Value, stop: Value, key: Size) -> Value:
    place = code.convert(code.position(key), int32)
    return code.apply(Op.AND, code.apply(Op.LESS_EQUAL, first, place), code.less(place, stop))


def as_range(code: Builder, limits: Iterable[Value], extent: Size) -> Range:
    """Two numbers as indices, which are made to lie within `extent`."""
    most = code.convert(code.position(extent), int32)
    first, stop = (compute(code, Op.MINIMUM, x, most) for x in limits)
    first, stop = (code.select(code.less(x, 0), 0, x) for x in (first, stop))
    return Range(code.bind(first, extent + 1) + 0, code.bind(stop, extent + 1) + 0)


class Span:
    """Collects the union of ranges, with any gaps filled, or else their intersection."""

    def __init__(self, code: Builder, lanes: int = 1, is_union: bool = True) -> None:
        self.code, self.is_union = code, is_union
        order = 1 if is_union else -1
        self.ops = (Op.MINIMUM, Op.MAXIMUM)[::order]
        self.neutral = (int32.highest, 0)[::order]
        self.limits = [code.register(x, int32, lanes) for x in self.neutral]

    def add(self, first: Value, stop: Value) -> None:
        code = self.code
        counts = code.less(first, stop) if self.is_union else None
        for limit, op, x, neutral in zip(
            self.limits, self.ops, (first, stop), self.neutral, strict=True
        ):
            code.assign(limit, compute(code, op, code.read(limit), code.select(counts, x, neutral)))

    def total(self, combine: Combine, extent: Size) -> Range:
        limits = zip(self.ops, map(self.code.read, self.limits), strict=True)
        return as_range(self.code, [combine(op, x) for op, x in limits], extent)
