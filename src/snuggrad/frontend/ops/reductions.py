"""Functions that combine elements along axes. `axis=None` means all of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from snuggrad.core.dtypes import DType, Kind, as_dtype, bool_, int32, int64, uint64
from snuggrad.core.errors import DTypeError, ShapeError
from snuggrad.core.index import high
from snuggrad.core.operators import Op
from snuggrad.core.shapes import product
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.handle import Handle, wrap
from snuggrad.frontend.base.operands import apply, filled, promoted, tensor_node
from snuggrad.frontend.base.sizes import as_axes, as_axis, shown
from snuggrad.graph import build
from snuggrad.graph.node import Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor

Axes = int | Iterable[int] | None


def finish(kept: Node, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    shape = tuple(size for axis, size in enumerate(kept.shape) if keepdims or axis not in axes)
    return wrap(build.reshape(kept, shape))


def _reduce(op: Op, x: Node, axis: Axes, keepdims: bool) -> Tensor:
    axes = as_axes(axis, len(x.shape))
    return finish(build.reduce(op, x, axes), axes, keepdims)


def summable(x: Handle, dtype: DType | None) -> Node:
    """`x` in the dtype that its sums and products have."""
    node = tensor_node(x)
    widest = (
        node.dtype if node.dtype.is_float else uint64 if node.dtype.kind is Kind.UNSIGNED else int64
    )
    return build.cast(node, as_dtype(dtype or widest))


def _non_empty(name: str, x: Node, axis: Axes) -> Node:
    if isinstance(axis, Handle):
        raise DTypeError(f"{name} takes an axis, not a tensor. See sg.maximum and sg.minimum.")
    for reduced in as_axes(axis, len(x.shape)):
        require(
            x.shape[reduced] - 1,
            lambda: ShapeError(f"{name} of no elements: the shape is {x.shape}."),
        )
    return x


def sum(
    x: Handle, /, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """Integers and booleans are summed in 64 bits, and 16-bit floats in float32."""
    return _reduce(Op.ADD, summable(x, dtype), axis, keepdims)


def prod(
    x: Handle, /, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    return _reduce(Op.MULTIPLY, summable(x, dtype), axis, keepdims)


def max(x: Handle, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(Op.MAXIMUM, _non_empty("max", tensor_node(x), axis), axis, keepdims)


def min(x: Handle, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(Op.MINIMUM, _non_empty("min", tensor_node(x), axis), axis, keepdims)


def any(x: Handle, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(Op.MAXIMUM, build.cast(tensor_node(x), bool_), axis, keepdims)


def all(x: Handle, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(Op.MINIMUM, build.cast(tensor_node(x), bool_), axis, keepdims)


def count_nonzero(x: Handle, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return sum(wrap(build.cast(tensor_node(x), bool_)), axis, keepdims=keepdims)


def _average(x: Node, axes: tuple[int, ...], correction: float = 0) -> Node:
    total, count = build.reduce(Op.ADD, x, axes), product([x.shape[axis] for axis in axes])
    divisor = filled(shown(count), total.shape, x.dtype, x.device)
    if correction:
        divisor = build.elementwise(Op.SUBTRACT, divisor, filled(correction, (), x.dtype, x.device))
        divisor = build.elementwise(Op.MAXIMUM, divisor, build.filled_like(divisor, 0))
    return build.elementwise(Op.DIVIDE, total, divisor)


def mean(x: Handle, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    (node,) = promoted([x], to_float=True)
    axes = as_axes(axis, len(node.shape))
    result = _average(build.cast(node, node.dtype.computed_as), axes)
    return finish(build.cast(result, node.dtype), axes, keepdims)


def _spread(x: Handle, axis: Axes, correction: float, keepdims: bool, is_root: bool) -> Tensor:
    (node,) = promoted([x], to_float=True)
    axes, wide = as_axes(axis, len(node.shape)), build.cast(node, node.dtype.computed_as)
    centred = build.elementwise(Op.SUBTRACT, wide, _average(wide, axes))
    result = _average(build.elementwise(Op.MULTIPLY, centred, centred), axes, correction)
    if is_root:  # the root has no slope at zero, where PyTorch's gradient is zero
        is_flat = apply(Op.EQUAL, result, 0)
        result = apply(Op.WHERE, is_flat, 0, apply(Op.SQRT, apply(Op.WHERE, is_flat, 1, result)))
    return finish(build.cast(result, node.dtype), axes, keepdims)


def var(
    x: Handle, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    return _spread(x, axis, correction, keepdims, is_root=False)


def std(
    x: Handle, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    return _spread(x, axis, correction, keepdims, is_root=True)


def _position_of(name: str, op: Op, x: Handle, axis: int | None, keepdims: bool) -> Tensor:
    node = _non_empty(name, tensor_node(x), axis)
    axes = as_axes(axis, len(node.shape))
    kept = tuple(1 if a in axes else size for a, size in enumerate(node.shape))
    along = 0 if axis is None else as_axis(axis, len(node.shape))
    node = build.reshape(node, (node.size,)) if axis is None else node
    is_best = build.elementwise(Op.EQUAL, node, build.reduce(op, node, [along]))
    is_best = build.elementwise(Op.OR, is_best, build.elementwise(Op.NOT_EQUAL, node, node))
    dtype = int32 if high(node.shape[along]) < 2**31 else int64
    places = build.cast(build.positions(node.shape, along, node.device), dtype)
    places = build.elementwise(Op.WHERE, is_best, places, build.filled_like(places, dtype.highest))
    first = build.cast(build.reduce(Op.MINIMUM, places, [along]), int64)
    return finish(build.reshape(first, kept), axes, keepdims)


def argmax(x: Handle, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of the largest element, or of the first NaN."""
    return _position_of("argmax", Op.MAXIMUM, x, axis, keepdims)


def argmin(x: Handle, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of the smallest element, or of the first NaN."""
    return _position_of("argmin", Op.MINIMUM, x, axis, keepdims)
