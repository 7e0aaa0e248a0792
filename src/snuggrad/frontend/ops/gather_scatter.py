"""Functions that read and add elements at positions that a tensor holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from snuggrad.core.dtypes import bool_, int32, promote
from snuggrad.core.errors import DTypeError, ShapeError
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, with_size
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.handle import Handle, wrap
from snuggrad.frontend.base.operands import (
    Operand,
    converted,
    integer_node,
    tensor_node,
    unconverted,
)
from snuggrad.frontend.base.sizes import as_axis, shown
from snuggrad.frontend.ops.indexing import from_start, get_item
from snuggrad.frontend.ops.manipulation import broadcast_to, moveaxis
from snuggrad.graph import build
from snuggrad.graph.node import Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


def take(x: Handle, indices: Handle, /, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, which only a vector may leave out."""
    node = tensor_node(x)
    if axis is None and len(node.shape) != 1:
        raise ShapeError(f"take needs an axis for a tensor of {len(node.shape)} dimensions.")
    before = [slice(None)] * as_axis(axis or 0, len(node.shape))
    return get_item(x, (*before, wrap(integer_node(indices, node.device, "Indices"))))


def take_along_axis(x: Handle, indices: Handle, /, axis: int = -1) -> Tensor:
    """For axis 1, `result[i, j]` is `x[i, indices[i, j]]`. The other axes broadcast."""
    node = tensor_node(x)
    axis = as_axis(axis, len(node.shape))
    return wrap(gathered_along(node, _along(indices, node, axis), axis))


def scatter_add(x: Handle, /, axis: int, index: Handle, source: Operand) -> Tensor:
    """A new tensor: for axis 1, `x` with each `source[i, j]` added at `[i, index[i, j]]`."""
    node = tensor_node(x)
    axis = as_axis(axis, len(node.shape))
    positions = _along(index, node, axis)
    for other, (own, size) in enumerate(zip(positions.shape, node.shape, strict=True)):
        if other != axis:
            require(
                size - own,
                lambda: ShapeError(f"An index of shape {positions.shape} exceeds {node.shape}."),
            )
    values = _addend(x, source, positions.shape)
    return _added(node, _coordinates(positions.shape, positions, axis), values)


def index_add(x: Handle, /, axis: int, index: Handle, source: Operand) -> Tensor:
    """A new tensor: for axis 0, `x` with each `source[i]` added to its slice `index[i]`."""
    node = tensor_node(x)
    axis, positions = as_axis(axis, len(node.shape)), integer_node(index, node.device, "Indices")
    if len(positions.shape) != 1:
        raise ShapeError(f"index_add takes a vector of indices, not the shape {positions.shape}.")
    values = _addend(x, source, with_size(node.shape, axis, positions.size))
    order = [axis, *(other for other in range(len(node.shape)) if other != axis)]
    rows = from_start(positions, node.shape[axis])
    return moveaxis(
        _added(build.permute(node, order), [rows], build.permute(values, order)), 0, axis
    )


def combined(op: Op, x: Handle, indices: Sequence[Handle], values: Handle) -> Tensor:
    """`x` with `values` combined by `op` into `x[*indices]`. Only a sum has a gradient."""
    node = tensor_node(x)
    wide = int32 if node.dtype is bool_ else node.dtype.computed_as
    base, given = (build.cast(tensor_node(y), wide) for y in (x, values))
    result = build.scatter(op, base, list(map(tensor_node, indices)), given)
    return wrap(build.cast(result, node.dtype))


def gathered_along(x: Node, positions: Node, axis: int) -> Node:
    """`take_along_axis`, for positions that are not negative."""
    return build.gather(x, _coordinates(x.shape, positions, axis))


def _coordinates(shape: Shape, positions: Node, axis: int) -> list[Node]:
    """An index for every axis: `positions` for one, and each element's own place for the rest."""
    ones = (1,) * len(shape)
    return [
        positions if a == axis else build.positions(with_size(ones, a, size), a, positions.device)
        for a, size in enumerate(shape)
    ]


def _along(indices: Any, x: Node, axis: int) -> Node:
    positions = integer_node(indices, x.device, "Indices")
    if len(positions.shape) != len(x.shape):
        raise ShapeError(
            f"The indices, of shape {positions.shape}, need as many axes as the shape {x.shape}."
        )
    return from_start(positions, x.shape[axis])


def _addend(x: Handle, source: Operand, shape: Shape) -> Node:
    (node, given), dtype = unconverted([x, source])
    if dtype is not node.dtype and not node.dtype.is_float:
        raise DTypeError(f"Values of {dtype} cannot be added into a tensor of {node.dtype}.")
    (values,) = converted([given], promote(dtype, node.dtype.computed_as), node.device)
    return tensor_node(broadcast_to(wrap(values), map(shown, shape)))


def _added(x: Node, indices: list[Node], values: Node) -> Tensor:
    total = build.scatter(Op.ADD, build.cast(x, values.dtype), indices, values)
    return wrap(build.cast(total, x.dtype))
