"""Matrix products, outer products and diagonals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from snuggrad.core.dtypes import bool_
from snuggrad.core.errors import DTypeError, ShapeError
from snuggrad.core.index import minimum
from snuggrad.core.shapes import product, with_size
from snuggrad.frontend.base.context import product_dtype
from snuggrad.frontend.base.handle import Handle, wrap
from snuggrad.frontend.base.operands import Operand, converted, promoted, tensor_node, unconverted
from snuggrad.frontend.base.sizes import as_axes, as_axis, as_integer
from snuggrad.graph import build
from snuggrad.graph.node import Node
from snuggrad.graph.patterns.attention import as_attention, may_be_softmax

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


def factors(name: str, values: Sequence[Operand]) -> list[Node]:
    """The operands of a product, in the dtype that it is computed in."""
    operands, dtype = unconverted(values)
    if dtype is bool_:
        raise DTypeError(f"{name} takes numbers, not bool. Convert with astype.")
    device = next(x.device for x in operands if isinstance(x, Node))
    return [converted([x], product_dtype(dtype), device)[0] for x in operands]


def product_of(a: Node, b: Node) -> Node:
    """`build.matmul`, or attention if this product is its last step."""
    result = build.matmul(a, b)
    return (may_be_softmax(a) and as_attention(result)) or result


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """As in NumPy: a vector counts as one row or one column, and leading axes broadcast."""
    a, b = factors("matmul", [x1, x2])
    if not (a.shape and b.shape):
        raise ShapeError("matmul takes vectors and matrices, not single numbers. Use * for those.")
    left = build.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
    right = build.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise ShapeError(
            f"matmul cannot multiply shapes {a.shape} and {b.shape}: "
            f"the inner sizes {left.shape[-1]} and {right.shape[-2]} differ."
        )
    result = product_of(left, right)
    *batch, rows, columns = result.shape
    kept = [size for size, x in ((rows, a), (columns, b)) if len(x.shape) > 1]
    return wrap(build.reshape(result, (*batch, *kept)))


def grouped(x: Node, *groups: Sequence[int]) -> Node:
    """`x` with each group of axes merged into one. The groups must name every axis."""
    moved = build.permute(x, [axis for group in groups for axis in group])
    return build.reshape(moved, tuple(product([x.shape[a] for a in group]) for group in groups))


def tensordot(x1: Operand, x2: Operand, /, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Sum products over the last `axes` of `x1` and the first of `x2`, or two lists of axes."""
    a, b = factors("tensordot", [x1, x2])
    if not isinstance(axes, Sequence):
        count = as_integer(axes, "axes")
        if not 0 <= count <= min(len(a.shape), len(b.shape)):
            raise ShapeError(f"tensordot cannot sum over {count} axes of {a.shape} and {b.shape}.")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ShapeError(f"tensordot takes one list of axes for each tensor, not {axes}.")
    in_a, in_b = as_axes(axes[0], len(a.shape)), as_axes(axes[1], len(b.shape))
    if [a.shape[axis] for axis in in_a] != [b.shape[axis] for axis in in_b]:
        raise ShapeError(f"The axes {in_a} of {a.shape} and {in_b} of {b.shape} differ in size.")
    rows = [axis for axis in range(len(a.shape)) if axis not in in_a]
    columns = [axis for axis in range(len(b.shape)) if axis not in in_b]
    result = build.matmul(grouped(a, rows, in_a), grouped(b, in_b, columns))
    return wrap(
        build.reshape(result, (*(a.shape[n] for n in rows), *(b.shape[n] for n in columns)))
    )


def vecdot(x1: Operand, x2: Operand, /, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`. The other axes broadcast."""
    lines = []
    for node in factors("vecdot", [x1, x2]):
        along = as_axis(axis, len(node.shape))
        others = [[a] for a in range(len(node.shape)) if a != along]
        lines.append(grouped(node, *others, [along]))
    a, b = lines
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot needs equal lengths, not {a.shape[-1]} and {b.shape[-1]}.")
    row = build.reshape(a, with_size(a.shape, len(a.shape) - 1, 1, a.shape[-1]))
    result = build.matmul(row, build.reshape(b, (*b.shape, 1)))
    return wrap(build.reshape(result, result.shape[:-2]))


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """The matrix of `x1[i] * x2[j]`, for two vectors."""
    a, b = promoted([x1, x2])
    if len(a.shape) != 1 or len(b.shape) != 1:
        raise ShapeError(f"outer takes two vectors, not the shapes {a.shape} and {b.shape}.")
    return wrap(build.reshape(a, (*a.shape, 1))) * wrap(b)


def diagonal(x: Handle, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements at `i` along `axis1` and `i + offset` along `axis2`, as a new last axis."""
    node, offset = tensor_node(x), as_integer(offset, "The offset")
    axes = as_axes((axis1, axis2), len(node.shape))
    starts = max(-offset, 0), max(offset, 0)
    length = minimum(node.shape[axes[0]] - starts[0], node.shape[axes[1]] - starts[1])
    indices = [build.arange(-minimum(-length, 0), node.device, start) for start in starts]
    others = [axis for axis in range(len(node.shape)) if axis not in axes]
    found = build.gather(build.permute(node, [*axes, *others]), indices)
    return wrap(build.permute(found, [*range(1, len(found.shape)), 0]))
