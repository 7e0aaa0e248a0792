"""`x[key]` and `x[key] = value`, by NumPy's rules."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from snuggrad.core.dtypes import Kind, bool_, int64
from snuggrad.core.errors import IndexingError, InputError, ShapeError
from snuggrad.core.index import Size, ceil_divide, high, minimum
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, broadcast_shapes
from snuggrad.frontend.capture import require
from snuggrad.frontend.handle import Handle, node_of, point_at, wrap
from snuggrad.frontend.operands import as_node, as_number, filled, tensor_node
from snuggrad.frontend.sizes import Dynamic, as_axis, as_size
from snuggrad.graph import build
from snuggrad.graph.node import Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


@dataclass
class _Selection:
    """A key, as a strided window and then index tensors on some axes of that."""

    starts: list[Size] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    window: list[Size] = field(default_factory=list)
    shape: list[Size] = field(default_factory=list)  # the window, with axes added and dropped
    indices: dict[int, Node] = field(default_factory=dict)  # by axis of `shape`
    position: int = 0  # of the indices' axes in the result

    def add(self, start: Size, step: int, length: Size) -> None:
        self.starts.append(start)
        self.steps.append(step)
        self.window.append(length)

    @property
    def others(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.indices]

    def view(self, x: Node) -> Node:
        """The window of `x`, with the indexed axes first."""
        window = build.strided_slice(x, tuple(self.starts), tuple(self.steps), tuple(self.window))
        return build.permute(
            build.reshape(window, tuple(self.shape)), [*self.indices, *self.others]
        )

    def result_order(self) -> list[int]:
        """The permutation from what a gather gives to what NumPy gives."""
        rank = max((len(index.shape) for index in self.indices.values()), default=0)
        rest = list(range(rank, rank + len(self.others)))
        return [*rest[: self.position], *range(rank), *rest[self.position :]]


def get_item(x: Handle, key: Any) -> Tensor:
    node = node_of(x)
    selection = _select(node, key)
    if not selection.indices:
        return wrap(selection.view(node), view_of=x)
    gathered = build.gather(selection.view(node), list(selection.indices.values()))
    return wrap(build.permute(gathered, selection.result_order()))


def set_item(x: Handle, key: Any, value: Any) -> None:
    if x._base is not None and x._base() is not None:
        raise InputError(
            "This tensor is a view of another, which the assignment would not reach. Assign in "
            "one step, as in `cache[layer, :, pos] = k`, or take a `.copy()` first."
        )
    node = node_of(x)
    if isinstance(key, Handle | np.ndarray) and (mask := as_node(key, node.device)).dtype is bool_:
        point_at(x, _masked(node, mask, value))
        return
    selection = _select(node, key)
    indices, view = list(selection.indices.values()), selection.view(node)
    shape = broadcast_shapes(*(index.shape for index in indices)) + view.shape[len(indices) :]
    order = selection.result_order()
    values = build.permute(_assigned(value, node, tuple(shape[a] for a in order)), _inverse(order))
    if indices:
        values = build.scatter(Op.COPY, view, indices, values)
        values = build.permute(values, _inverse([*selection.indices, *selection.others]))
    values = build.reshape(values, tuple(selection.window))
    point_at(x, build.update(node, tuple(selection.starts), tuple(selection.steps), values))


def take(x: Handle, indices: Handle, /, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, which only a vector may leave out."""
    rank = len(tensor_node(x).shape)
    if axis is None and rank != 1:
        raise ShapeError(f"take needs an axis for a tensor of {rank} dimensions.")
    return get_item(x, (*[slice(None)] * as_axis(axis or 0, rank), indices))


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _assigned(value: Any, x: Node, shape: Shape) -> Node:
    if (number := as_number(value)) is not None:
        return filled(number, shape, x.dtype, x.device)
    node = as_node(np.asarray(value) if isinstance(value, list | tuple) else value, x.device)
    extra = max(len(node.shape) - len(shape), 0)
    padded = (1,) * extra + shape
    if any(own not in (1, size) for own, size in zip(node.shape[::-1], padded[::-1], strict=False)):
        raise ShapeError(
            f"A value of shape {node.shape} cannot be assigned to a place of shape {shape}."
        )
    return build.reshape(build.broadcast(build.cast(node, x.dtype), padded), shape)


def _masked(x: Node, mask: Node, value: Any) -> Node:
    rank = len(mask.shape)
    if mask.shape != x.shape[:rank]:
        raise IndexingError(f"A mask of shape {mask.shape} does not fit the shape {x.shape}.")
    mask = build.reshape(mask, mask.shape + (1,) * (len(x.shape) - rank))
    return build.elementwise(Op.WHERE, mask, _assigned(value, x, x.shape[rank:]), x)


def _select(x: Node, key: Any) -> _Selection:
    parts = [_as_part(part, x.device) for part in (key if isinstance(key, tuple) else (key,))]
    used = sum(part is not None and part is not Ellipsis for part in parts)
    ellipses = sum(part is Ellipsis for part in parts)
    if used > len(x.shape) or ellipses > 1:
        raise IndexingError(f"Too many indices for the shape {x.shape}.")
    selection, sizes = _Selection(), iter(x.shape)
    picking: list[
        tuple[int, int]
    ] = []  # for integers and tensors: place in the key, and in the result
    for place, part in enumerate(parts + [Ellipsis] * (not ellipses)):
        if part is None:
            selection.shape.append(1)
        elif part is Ellipsis or isinstance(part, slice):
            for span in [slice(None)] * (len(x.shape) - used) if part is Ellipsis else [part]:
                selection.add(*_span(span, next(sizes)))
                selection.shape.append(selection.window[-1])
        else:
            picking.append((place, len(selection.others)))
            size = next(sizes)
            if isinstance(part, Node):
                selection.indices[len(selection.shape)] = _from_start(part, size)
                selection.add(0, 1, size)
                selection.shape.append(size)
            else:
                selection.add(_position(part, size), 1, 1)
    # Index tensors stay in their place if they stand together, and otherwise go first.
    if picking and picking[-1][0] - picking[0][0] == len(picking) - 1:
        selection.position = picking[0][1]
    return selection


def _as_part(part: Any, device: str) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if isinstance(part, list | tuple | range):
        part = np.asarray(part, None if len(part) else np.int64)
    if isinstance(part, Handle | np.ndarray):
        node = as_node(part, device)
        if node.dtype.is_integer:
            return node
        raise IndexingError(f"An index tensor must hold integers, not {node.dtype}.")
    if isinstance(part, bool) or not hasattr(part, "__index__"):
        raise IndexingError(f"A tensor cannot be indexed with {part!r}.")
    return as_size(part)


def _position(index: Size, size: Size) -> Size:
    position = index + size if high(index) < 0 else index
    for room in (position, size - 1 - position):
        require(
            room,
            lambda: IndexingError(f"Index {index} is out of range for an axis of size {size}."),
        )
    return position


def _from_start(index: Node, size: Size) -> Node:
    """Negative indices count from the end."""
    if index.nbytes:
        require(size - 1, lambda: IndexingError("An axis of size 0 cannot be indexed."))
    if index.dtype.kind is Kind.UNSIGNED:
        return index
    index = build.cast(index, int64)
    length = build.reshape(build.arange(1, index.device, start=size), ())
    is_negative = build.elementwise(Op.LESS, index, build.filled_like(index, 0))
    return build.elementwise(Op.WHERE, is_negative, build.elementwise(Op.ADD, index, length), index)


def _span(span: slice, size: Size) -> tuple[Size, int, Size]:
    """Start, step and length. Dynamic bounds must be in range; others are clamped."""
    step = 1 if span.step is None else operator.index(span.step)
    if step == 0:
        raise IndexingError("The step of a slice must not be zero.")
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        at = as_size(given)
        at = at + size if high(at) < 0 else at
        if not isinstance(given, Dynamic):
            return -minimum(-minimum(at, last), -first)
        for room in (at, last - at):
            require(
                room,
                lambda: IndexingError(
                    f"The slice bound {given} is outside an axis of size {size}."
                ),
            )
        return at

    start = bound(span.start, first if step > 0 else last)
    stop = bound(span.stop, last if step > 0 else first)
    length = ceil_divide(stop - start if step > 0 else start - stop, abs(step))
    return start, step, -minimum(-length, 0)
