"""Functions that rearrange elements. None copies anything until its result has to be stored."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.core.index import Size, divide, exact_quotient
from snuggrad.core.shapes import broadcast_shapes, product, with_size
from snuggrad.frontend.base.handle import Handle, wrap
from snuggrad.frontend.base.operands import as_number, promoted, tensor_node
from snuggrad.frontend.base.sizes import (
    ShapeLike,
    as_axes,
    as_axis,
    as_integer,
    as_shape,
    as_sizes,
    shown,
)
from snuggrad.graph import build
from snuggrad.graph.node import Node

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


def moveaxis(x: Handle, source: int | Iterable[int], destination: int | Iterable[int], /) -> Tensor:
    """Put the `source` axes at `destination`. The others keep their order."""
    rank = len(tensor_node(x).shape)
    sources, places = as_axes(source, rank), as_axes(destination, rank)
    if len(sources) != len(places):
        raise ShapeError(f"moveaxis needs a destination for each of {source}, not {destination}.")
    order = [axis for axis in range(rank) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


def matrix_transpose(x: Handle, /) -> Tensor:
    return swapaxes(x, -1, -2)


def expand_dims(x: Handle, /, axis: int = 0) -> Tensor:
    node = tensor_node(x)
    at = as_axis(axis, len(node.shape) + 1)
    return wrap(build.reshape(node, (*node.shape[:at], 1, *node.shape[at:])), view_of=x)


def squeeze(x: Handle, /, axis: int | Iterable[int] | None = None) -> Tensor:
    """Drop these axes of size one, or all that there are."""
    node = tensor_node(x)
    axis = [a for a, size in enumerate(x.shape) if size == 1] if axis is None else axis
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


def broadcast_arrays(*arrays: Handle) -> list[Tensor]:
    shape = broadcast_shapes(*(tensor_node(x).shape for x in arrays))
    return [wrap(build.broadcast(tensor_node(x), shape), view_of=x) for x in arrays]


def flatten(x: Handle, /, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """Merge the axes from `start_axis` to `end_axis`, both included."""
    node = tensor_node(x)
    first, last = (as_axis(axis, len(node.shape) or 1) for axis in (start_axis, end_axis))
    if first > last:
        raise ShapeError(f"flatten cannot run from axis {start_axis} back to axis {end_axis}.")
    shape = (*node.shape[:first], product(node.shape[first : last + 1]), *node.shape[last + 1 :])
    return wrap(build.reshape(node, shape), view_of=x)


def flip(x: Handle, /, axis: int | Iterable[int] | None = None) -> Tensor:
    node = tensor_node(x)
    return wrap(flipped(node, *as_axes(axis, len(node.shape))), view_of=x)


def flipped(x: Node, *axes: int) -> Node:
    starts = tuple(size - 1 if a in axes else 0 for a, size in enumerate(x.shape))
    steps = tuple(-1 if a in axes else 1 for a in range(len(x.shape)))
    return build.strided_slice(x, starts, steps, x.shape)


def concat(arrays: Sequence[Handle], /, axis: int | None = 0) -> Tensor:
    if not len(arrays):
        raise ShapeError("There must be at least one tensor to join.")
    if any(as_number(x) is not None for x in arrays):
        raise DTypeError("concat joins tensors, not numbers. Make one with sg.full or sg.asarray.")
    nodes = promoted(list(arrays))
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


def repeated(x: Node, axis: int, times: Size, is_each: bool = False) -> Node:
    """All of one axis several times over or, with `is_each`, each of its elements in turn."""
    size = x.shape[axis]
    single, many = ((size, 1), (size, times)) if is_each else ((1, size), (times, size))
    spread = build.reshape(x, with_size(x.shape, axis, *single))
    spread = build.broadcast(spread, with_size(x.shape, axis, *many))
    return build.reshape(spread, with_size(x.shape, axis, size * times))


def unstack(x: Handle, /, axis: int = 0) -> tuple[Tensor, ...]:
    node = tensor_node(x)
    axis = as_axis(axis, len(node.shape))
    parts = (build.narrow(node, axis, at, 1) for at in range(x.shape[axis]))
    return tuple(wrap(build.reshape(part, with_size(node.shape, axis)), x) for part in parts)


def chunk(x: Handle, /, chunks: int, axis: int = 0) -> tuple[Tensor, ...]:
    """Cut `axis` into `chunks` equal parts. As in PyTorch, the last may be short, or missing."""
    node, chunks = tensor_node(x), as_integer(chunks, "The number of chunks")
    axis = as_axis(axis, len(node.shape))
    if chunks < 1:
        raise InputError(f"The number of chunks must be at least 1, not {chunks}.")
    if (even := exact_quotient(node.shape[axis], chunks)) is not None:
        spans = [(number * even, even) for number in range(chunks)]
    else:
        size = int(x.shape[axis])
        most = -(-size // chunks)
        spans = [(start, min(most, size - start)) for start in range(0, size, most)]
    return tuple(wrap(build.narrow(node, axis, *span), view_of=x) for span in spans)


def tile(x: Handle, repetitions: ShapeLike, /) -> Tensor:
    """The whole of `x`, so many times along each of its last axes."""
    node, counts = tensor_node(x), as_shape(repetitions)
    node = build.reshape(node, (1,) * (len(counts) - len(node.shape)) + node.shape)
    for axis, times in enumerate(counts, len(node.shape) - len(counts)):
        node = repeated(node, axis, times)
    return wrap(node)


def roll(x: Handle, /, shift: ShapeLike, axis: int | Iterable[int] | None = None) -> Tensor:
    """Shift elements by `shift` places, wrapping around. With no axis, in row-major order."""
    node, shifts = tensor_node(x), as_sizes(shift)
    result = build.reshape(node, (node.size,)) if axis is None else node
    axes = list(axis) if isinstance(axis, Iterable) else [axis or 0]
    if len(shifts) not in (1, len(axes)):
        raise ShapeError(f"roll needs one axis for each shift in {shift}, not {axis}.")
    for given, distance in zip(axes, shifts * len(axes), strict=False):
        along = as_axis(given, len(result.shape))
        size = result.shape[along]
        moved = divide(distance, size)[1]
        parts = (
            build.narrow(result, along, size - moved, moved),
            build.narrow(result, along, 0, size - moved),
        )
        result = build.concat(parts, along)
    return wrap(build.reshape(result, node.shape))


def split(*args: Any, **kwargs: Any) -> NoReturn:
    """Not offered: this only says what to use."""
    raise InputError(
        "split takes a number of parts in NumPy, and the size of a part in PyTorch. Use "
        "sg.chunk(x, parts, axis), or slices."
    )
