"""Functions that rearrange elements. None copies anything until its result has to be stored."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from snuggrad.core.errors import ShapeError
from snuggrad.core.index import exact_quotient
from snuggrad.core.shapes import product, with_size
from snuggrad.frontend.handle import Handle, wrap
from snuggrad.frontend.operands import promoted, tensor_node
from snuggrad.frontend.sizes import ShapeLike, as_axes, as_axis, as_shape, as_sizes, shown
from snuggrad.graph import build

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


def reshape(x: Handle, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """One size may be -1, which stands for whatever is left."""
    node, sizes = tensor_node(x), as_sizes(shape)
    wanted = sizes
    if sizes.count(-1) == 1:
        rest = exact_quotient(node.size, product([size for size in sizes if size != -1]))
        sizes = sizes if rest is None else with_size(sizes, sizes.index(-1), rest)
    if -1 in sizes or product(sizes) != node.size:
        raise ShapeError(f"A tensor of shape {node.shape} cannot be reshaped to {wanted}.")
    return wrap(build.reshape(node, as_shape(map(shown, sizes))), view_of=None if copy else x)


def permute_dims(x: Handle, /, axes: Iterable[int]) -> Tensor:
    node, axes = tensor_node(x), tuple(axes)
    if len(axes) != len(node.shape):
        raise ShapeError(f"The axes {axes} do not list all those of the shape {node.shape}.")
    return wrap(build.permute(node, as_axes(axes, len(axes))), view_of=x)


def swapaxes(x: Handle, axis1: int, axis2: int, /) -> Tensor:
    axes = list(range(len(tensor_node(x).shape)))
    a, b = as_axis(axis1, len(axes)), as_axis(axis2, len(axes))
    axes[a], axes[b] = b, a
    return permute_dims(x, axes)


def matrix_transpose(x: Handle, /) -> Tensor:
    return swapaxes(x, -1, -2)


def expand_dims(x: Handle, /, axis: int = 0) -> Tensor:
    node = tensor_node(x)
    at = as_axis(axis, len(node.shape) + 1)
    return wrap(build.reshape(node, (*node.shape[:at], 1, *node.shape[at:])), view_of=x)


def squeeze(x: Handle, /, axis: int | Iterable[int]) -> Tensor:
    node = tensor_node(x)
    axes = as_axes(axis, len(node.shape))
    if any(node.shape[a] != 1 for a in axes):
        raise ShapeError(f"Axis {axis} of the shape {node.shape} is not of size one.")
    shape = tuple(size for a, size in enumerate(node.shape) if a not in axes)
    return wrap(build.reshape(node, shape), view_of=x)


def broadcast_to(x: Handle, /, shape: ShapeLike) -> Tensor:
    node, sizes = tensor_node(x), as_shape(shape)
    pairs = zip(reversed(node.shape), reversed(sizes), strict=False)
    if len(node.shape) > len(sizes) or any(own not in (1, size) for own, size in pairs):
        raise ShapeError(f"The shape {node.shape} does not broadcast to {sizes}.")
    return wrap(build.broadcast(node, sizes), view_of=x)


def flip(x: Handle, /, axis: int | Iterable[int] | None = None) -> Tensor:
    node = tensor_node(x)
    axes = as_axes(axis, len(node.shape))
    starts = tuple(size - 1 if a in axes else 0 for a, size in enumerate(node.shape))
    steps = tuple(-1 if a in axes else 1 for a in range(len(node.shape)))
    return wrap(build.strided_slice(node, starts, steps, node.shape), view_of=x)


def concat(arrays: Sequence[Handle], /, axis: int | None = 0) -> Tensor:
    if not arrays:
        raise ShapeError("concat needs at least one tensor.")
    nodes = promoted(arrays)
    if axis is None:
        nodes, axis = [build.reshape(node, (node.size,)) for node in nodes], 0
    axis = as_axis(axis, len(nodes[0].shape))
    if len({(len(node.shape), with_size(node.shape, axis)) for node in nodes}) > 1:
        shapes = ", ".join(map(str, dict.fromkeys(node.shape for node in nodes)))
        raise ShapeError(
            f"The shapes {shapes} differ in more than axis {axis}, so cannot be joined."
        )
    return wrap(build.concat(nodes, axis))


def stack(arrays: Sequence[Handle], /, axis: int = 0) -> Tensor:
    if len(shapes := dict.fromkeys(tensor_node(x).shape for x in arrays)) > 1:
        raise ShapeError(f"stack needs equal shapes, not {', '.join(map(str, shapes))}.")
    return concat([expand_dims(x, axis) for x in arrays], axis)
