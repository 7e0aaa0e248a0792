"""Dot products with quantised weights, where dequantising costs more than the product itself.

Where a weight is `integer * scale + minimum`, a group of neighbours shares its scale and its
minimum. So the sum multiplies by those once for each group, and not once for each element. Like any
other order of summation, that changes only the rounding, unless a product is infinite or nearly so.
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
class Dequantization:
    """A sum of `(integer * scale + minimum) * other`, in float32."""

    integer: Ref  # of a few bits
    scale: Ref
    minimum: Ref | None
    other: Ref


def dequantization_of(kernel: Kernel, reduction: Reduction) -> Dequantization | None:
    def sides(ref: Ref, op: Op) -> list[tuple[Ref, ...]]:
        value = kernel.values[ref]
        if isinstance(value, Apply) and value.op is op and value.dtype is float32:
            return list(itertools.permutations(value.arguments))
        return []

    def is_loaded(ref: Ref) -> bool:
        """A loaded value is zero past the end of a row."""
        value = kernel.values[ref]
        if isinstance(value, Apply) and value.op in (Op.MULTIPLY, Op.COPY):  # two levels; a gather
            return all(map(is_loaded, value.arguments[-1 if value.op is Op.COPY else 0 :]))
        return is_loaded(value.argument) if isinstance(value, Convert) else isinstance(value, Load)

    for weight, other in sides(reduction.argument, Op.MULTIPLY) if reduction.op is Op.ADD else []:
        sums = [
            (scaled, minimum) for scaled, minimum in sides(weight, Op.ADD) if is_loaded(minimum)
        ]
        for scaled, minimum in [(weight, None), *sums]:
            for integer, scale in sides(scaled, Op.MULTIPLY):
                value = kernel.values[integer]
                if (
                    isinstance(value, Convert)
                    and _is_small(kernel, value.argument)
                    and is_loaded(scale)
                ):
                    return Dequantization(value.argument, scale, minimum, other)
    return None


def _is_small(kernel: Kernel, ref: Ref) -> bool:
    value = kernel.values[ref]
    if isinstance(value, Apply) and value.op is Op.AND:
        masks = (kernel.values[argument] for argument in value.arguments)
        if any(isinstance(mask, Literal) and mask.bits < 256 for mask in masks):
            return value.dtype.is_integer
    if isinstance(value, Apply) and value.op in (Op.OR, Op.SHIFT_LEFT, Op.SUBTRACT):  # bit fields
        return all(_is_small(kernel, argument) for argument in value.arguments)
    if isinstance(value, Literal):
        return value.dtype.is_integer and value.bits <= 32
    return value.dtype.is_integer and value.dtype.itemsize == 1


def add_dequantized(
    sum_: Dequantization, points: Sequence[Point], lanes: int, total: Value
) -> Value:
    """`total` plus the products at `points`, which lie along a row and have `lanes` each.

    `total` may have fewer lanes. Then it takes each vector in parts, which on a GPU costs nothing.
    """
    code, column = points[0].code, points[0].kernel.anchor_as(Rows).column
    runs: dict[tuple[Value, ...], list[tuple[Value, ...]]] = {}
    for point in points:
        other = code.select(point.is_inside(column), point.value(sum_.other), 0)
        shared = [point.value(ref) for ref in (sum_.scale, sum_.minimum) if ref is not None]
        values = [code.convert(point.value(sum_.integer), float32), other, *shared]
        for first in range(0, lanes, total.lanes):
            parts = tuple(_part(code, value, first, total.lanes) for value in values)
            runs.setdefault(parts[2:], []).append(parts[:2])
    for (scale, *minimum), ((integer, other), *rest) in runs.items():
        products, others = code.multiply(integer, other), other
        for integer, other in rest:
            products = code.multiply_add(integer, other, products)
            others = code.add(others, other) if minimum else others
        total = code.multiply_add(products, scale, total)
        total = code.multiply_add(others, minimum[0], total) if minimum else total
    return total


def _part(code: Builder, value: Value, first: int, lanes: int) -> Value:
    return value if value.lanes <= lanes else code.shuffle([value], range(first, first + lanes))
