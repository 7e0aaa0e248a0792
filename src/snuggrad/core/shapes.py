"""Shapes, and positions in row-major storage."""

from __future__ import annotations

import math
from collections.abc import Sequence

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import ShapeError
from snuggrad.core.index import Expr, Size, divide, high

Shape = tuple[int | Expr, ...]


def product(sizes: Sequence[Size]) -> Size:
    result: Size = math.prod(sizes)
    return result


def most_bytes(shape: Shape, dtype: DType) -> int:
    """The bytes that a value takes when every symbol is at its bound."""
    return max(high(product(shape)), 0) * dtype.itemsize


def strides_of(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(position: Sequence[Size], shape: Shape) -> Size:
    offset: Size = 0
    for index, size in zip(position, shape, strict=True):
        offset = offset * size + index
    return offset


def unflatten(offset: Size, shape: Shape) -> Shape:
    position = []
    for size in reversed(shape[1:]):
        offset, index = divide(offset, size)
        position.append(index)
    return (offset, *reversed(position)) if shape else ()


def with_size(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ShapeError(
                    f"Shapes {' and '.join(map(str, shapes))} do not broadcast: "
                    f"{result[axis]} meets {size} on axis {axis - len(result)}."
                )
    return tuple(result)
