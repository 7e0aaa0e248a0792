"""Sums of products with packed weights, in which unpacking costs more than the product itself.

Where a factor is `integer * scale + least`, neighbours share their scale and their least. So the
sum multiplies by those once for each run of terms, and not once for each term. Like any
other order of summation, that changes only the rounding, unless a term is infinite or nearly so.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import float32
from snuggrad.core.operators import Op
from snuggrad.fusion.kernel import Apply, Convert, Kernel, Literal, Load, Reduction, Ref, Rows
from snuggrad.generators.frame import Point
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value


@dataclass(frozen=True)
class Unpacking:
    """A sum of `(integer * scale + least) * other`, in float32."""

    integer: Ref  # of 8 bits or fewer
    scale: Ref
    least: Ref | None
    other: Ref


def unpacking_of(kernel: Kernel, reduction: Reduction) -> Unpacking | None:
    def sides(ref: Ref, op: Op) -> list[tuple[Ref, ...]]:
        value = kernel.values[ref]
        if isinstance(value, Apply) and value.op is op and value.dtype is float32:
            return list(itertools.permutations(value.arguments))
        return []

    def is_loaded(ref: Ref) -> bool:
        """So it is zero past the end of a row."""
        value = kernel.values[ref]
        return is_loaded(value.argument) if isinstance(value, Convert) else isinstance(value, Load)

    for weight, other in sides(reduction.argument, Op.MULTIPLY) * (reduction.op is Op.ADD):
        sums = [(scaled, least) for scaled, least in sides(weight, Op.ADD) if is_loaded(least)]
        for scaled, least in [(weight, None), *sums]:
            for whole, scale in sides(scaled, Op.MULTIPLY):
                value = kernel.values[whole]
                if (
                    isinstance(value, Convert)
                    and _is_small(kernel, value.argument)
                    and is_loaded(scale)
                ):
                    return Unpacking(value.argument, scale, least, other)
    return None


def _is_small(kernel: Kernel, ref: Ref) -> bool:
    value = kernel.values[ref]
    if isinstance(value, Apply) and value.op is Op.AND:
        masks = (kernel.values[argument] for argument in value.arguments)
        if any(isinstance(mask, Literal) and mask.bits < 256 for mask in masks):
            return value.dtype.is_integer
    return value.dtype.is_integer and value.dtype.itemsize == 1


def add_unpacked(sum_: Unpacking, points: Sequence[Point], lanes: int, total: Value) -> Value:
    """`total` with the terms of `points`, which lie along a row and have `lanes` each.

    `total` may have fewer. Then it takes each vector in parts, which on a GPU costs nothing.
    """
    code, column = points[0].code, points[0].kernel.anchor_as(Rows).column
    runs: dict[tuple[Value, ...], list[tuple[Value, ...]]] = {}
    for point in points:
        other = code.select(point.is_inside(column), point.value(sum_.other), 0)
        shared = [point.value(ref) for ref in (sum_.scale, sum_.least) if ref is not None]
        values = [code.convert(point.value(sum_.integer), float32), other, *shared]
        for first in range(0, lanes, total.lanes):
            parts = tuple(_part(code, value, first, total.lanes) for value in values)
            runs.setdefault(parts[2:], []).append(parts[:2])
    for (scale, *least), ((whole, other), *terms) in runs.items():
        products, others = code.multiply(whole, other), other
        for whole, other in terms:
            products = code.multiply_add(whole, other, products)
            others = code.add(others, other) if least else others
        total = code.multiply_add(products, scale, total)
        total = code.multiply_add(others, least[0], total) if least else total
    return total


def _part(code: Builder, value: Value, first: int, lanes: int) -> Value:
    return value if value.lanes <= lanes else code.shuffle([value], range(first, first + lanes))
