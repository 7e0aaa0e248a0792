"""`x[key]` and `x[key] = value`, by NumPy's rules."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import Kind, bool_, int64
from snuggrad.core.errors import IndexingError, InputError, ShapeError
from snuggrad.core.index import Size, ceil_divide, high, minimum
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape, broadcast_shapes, product
from snuggrad.frontend.base.context import active, require
from snuggrad.frontend.base.handle import Handle, exclusively, node_of, point_at, wrap
from snuggrad.frontend.base.operands import apply, as_node, as_number, filled, size_node, upload
from snuggrad.frontend.base.sizes import Dynamic, as_integer, as_size
from snuggrad.frontend.ops.creation import asarray
from snuggrad.frontend.ops.data_dependent import true_positions
from snuggrad.graph import build
from snuggrad.graph.node import Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


@dataclass
class _Selection:
    """A key, as a strided window and then index tensors on some axes of that.

    The axes under a mask are merged into one. The mask is a vector until `resolve` is called.
    """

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

    def resolve(self) -> list[Node]:
        """Replace each mask with the positions where it is true. Gives the indices."""
        for axis, index in self.indices.items():
            if index.dtype is bool_:
                self.indices[axis] = true_positions(index, "Indexing with a boolean mask")
        try:
            broadcast_shapes(*(index.shape for index in self.indices.values()))
        except ShapeError as error:
            raise IndexingError(f"The indices do not fit each other. {error}") from None
        return list(self.indices.values())

    def view(self, x: Node) -> Node:
        """The window of `x`, with the indexed axes first."""
        window = build.strided_slice(x, tuple(self.starts), tuple(self.steps), tuple(self.window))
        return build.permute(
            build.reshape(window, tuple(self.shape)), [*self.indices, *self.others]
        )

    def written(self, x: Node, view: Node) -> Node:
        """`x` with its view replaced."""
        values = build.permute(view, _inverse([*self.indices, *self.others]))
        values = build.reshape(values, tuple(self.window))
        return build.update(x, tuple(self.starts), tuple(self.steps), values)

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
    gathered = build.gather(selection.view(node), selection.resolve())
    return wrap(build.permute(gathered, selection.result_order()))


def set_item(x: Handle, key: Any, value: Any) -> None:
    with exclusively(x):
        _set_item(x, key, value)


def _set_item(x: Handle, key: Any, value: Any) -> None:
    if x._base is not None and x._base() is not None:
        raise InputError(
            "This tensor is a view of another, which the assignment would not reach. Assign in "
            "one step, as in `cache[layer, :, pos] = k`, or take a `.copy()` first."
        )
    node = node_of(x)
    selection, values = _select(node, key, _scatters_in_place(key)), _as_values(value, node)
    view, indices = selection.view(node), list(selection.indices.values())
    if _is_one_fill(selection, values):
        mask = build.reshape(indices[0], view.shape[:1] + (1,) * len(selection.others))
        view = apply(Op.WHERE, mask, _arranged(values, selection, (1, *view.shape[1:])), view)
    elif indices:
        indices = selection.resolve()
        shape = broadcast_shapes(*(index.shape for index in indices)) + view.shape[len(indices) :]
        view = build.scatter(Op.COPY, view, indices, _arranged(values, selection, shape))
    else:
        view = _arranged(values, selection, view.shape)
    point_at(x, selection.written(node, view))


def _scatters_in_place(key: Any) -> bool:
    """Whether `jit` writes `x[rows, 3] = y` in place, taking the integers as index tensors."""
    parts = key if isinstance(key, tuple) else (key,)
    tensors = [x for x in parts if isinstance(x, Handle)]
    return (
        bool(tensors and active.capture and not active.capture.is_eager)
        and all(x.dtype.is_integer for x in tensors)
        and all(isinstance(x, Handle | Dynamic) or type(x) is int for x in parts)
    )


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _as_values(value: Any, x: Node) -> Node:
    if (number := as_number(value)) is not None:
        return filled(number, (), x.dtype, x.device)
    if isinstance(value, list | tuple):
        value = asarray(value, dtype=x.dtype, device=x.device)
    return build.cast(as_node(value, x.device), x.dtype)


def _is_one_fill(selection: _Selection, values: Node) -> bool:
    """Whether one mask picks places that all get the same, so that their number is not needed."""
    if [index.dtype for index in selection.indices.values()] != [bool_]:
        return False
    from_end = len(selection.shape) - selection.position
    return len(values.shape) < from_end or values.shape[-from_end] == 1


def _arranged(values: Node, selection: _Selection, gathered: Shape) -> Node:
    """`values`, which are laid out as NumPy would, in the shape that a gather gives."""
    order = selection.result_order()
    shape = tuple(gathered[axis] for axis in order)
    padded = (1,) * (len(values.shape) - len(shape)) + shape
    pairs = zip(values.shape[::-1], padded[::-1], strict=False)
    if any(own not in (1, size) for own, size in pairs):
        raise ShapeError(
            f"A value of shape {values.shape} cannot be assigned to a place of shape {shape}."
        )
    return build.permute(build.reshape(build.broadcast(values, padded), shape), _inverse(order))


def _select(x: Node, key: Any, gathers_integers: bool = False) -> _Selection:
    parts = [_as_part(part, x.device) for part in (key if isinstance(key, tuple) else (key,))]
    used = sum(map(_axes_used, parts))
    ellipses = sum(part is Ellipsis for part in parts)
    if ellipses > 1:
        raise IndexingError("An index can have only one ellipsis (...).")
    if used > len(x.shape):
        raise IndexingError(f"Too many indices for the shape {x.shape}.")
    selection, sizes = _Selection(), iter(x.shape)
    picking: list[tuple[int, int]] = []  # for integers and tensors: place in key, and in result
    for place, part in enumerate(parts if ellipses else [*parts, Ellipsis]):
        if part is None:
            selection.shape.append(1)
        elif part is Ellipsis or isinstance(part, slice):
            for span in [slice(None)] * (len(x.shape) - used) if part is Ellipsis else [part]:
                selection.add(*_span(span, next(sizes)))
                selection.shape.append(selection.window[-1])
        else:
            picking.append((place, len(selection.others)))
            if isinstance(part, Node | np.ndarray):
                covered = tuple(next(sizes) for _ in range(_axes_used(part)))
                selection.indices[len(selection.shape)] = _as_index(part, covered, x.device)
                selection.shape.append(product(covered))
                for size in covered:
                    selection.add(0, 1, size)
            elif gathers_integers:
                index = build.arange(1, x.device, _position(part, size := next(sizes)))
                selection.indices[len(selection.shape)] = build.reshape(index, ())
                selection.shape.append(size)
                selection.add(0, 1, size)
            else:
                selection.add(_position(part, next(sizes)), 1, 1)
    # Index tensors stay in their place if they stand together, and otherwise go first.
    if picking and picking[-1][0] - picking[0][0] == len(picking) - 1:
        selection.position = picking[0][1]
    return selection


def _as_part(part: Any, device: str) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if isinstance(part, list | tuple | range | bool | np.bool):
        part = np.asarray(part, np.int64 if np.size(part) == 0 else None)
    if isinstance(part, Handle | np.ndarray):
        if _kind(part) not in "biu":
            raise IndexingError(f"An index must hold integers or booleans, not {part.dtype}.")
        return as_node(part, device) if isinstance(part, Handle) else part
    if not hasattr(part, "__index__"):
        raise IndexingError(f"A tensor cannot be indexed with {part!r}.")
    return as_size(part)


def _kind(part: Any) -> str:
    kind: str = (part.dtype if isinstance(part, np.ndarray) else part.dtype.numpy).kind
    return kind


def _axes_used(part: Any) -> int:
    if isinstance(part, Node | np.ndarray) and _kind(part) == "b":
        return len(part.shape)
    return int(part is not None and part is not Ellipsis)


def _as_index(part: Node | NDArray[Any], sizes: Shape, device: str) -> Node:
    """What is known on the host is checked, and counted, now."""
    if _kind(part) == "b":
        if any(own not in (0, size) for own, size in zip(part.shape, sizes, strict=True)):
            raise IndexingError(f"A mask of shape {part.shape} does not fit axes of sizes {sizes}.")
        if part.size == 0:
            return build.arange(0, device)
        if isinstance(part, Node):
            return build.reshape(part, (part.size,))
        return upload(np.flatnonzero(part), int64, device)
    if isinstance(part, np.ndarray):
        for extreme in (part.min(), part.max()) if part.size else ():
            _position(int(extreme), sizes[0])
        part = as_node(part, device)
    return from_start(part, sizes[0])


def _position(index: Size, size: Size) -> Size:
    position = index + size if high(index) < 0 else index
    for room in (position, size - 1 - position):
        require(
            room,
            lambda: IndexingError(f"Index {index} is out of range for an axis of size {size}."),
        )
    return position


def from_start(index: Node, size: Size) -> Node:
    """Negative indices count from the end."""
    room = size * high(index.size) - index.size  # negative only for some indices into no elements
    require(room, lambda: IndexingError("An axis of size 0 cannot be indexed."))
    if index.dtype.kind is Kind.UNSIGNED:
        return index
    index = build.cast(index, int64)
    from_end = apply(Op.ADD, index, size_node(size, index.device))
    return apply(Op.WHERE, apply(Op.LESS, index, 0), from_end, index)


def _span(span: slice, size: Size) -> tuple[Size, int, Size]:
    """Start, step and length. Dynamic bounds must be in range; others are clamped."""
    step = 1 if span.step is None else as_integer(span.step, "The step of a slice")
    if step == 0:
        raise IndexingError("The step of a slice must not be zero.")
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, is_lower: bool) -> Size:
        if given is None:
            return first if is_lower else last
        at = as_size(given)
        at = at + size if high(at) < 0 else at
        if not isinstance(given, Dynamic):
            # Past the other end the slice is empty anyway. Without that clamp, the lengths of
            # x[1:] and x[:-1] are seen to be equal.
            return -minimum(-at, -first) if is_lower else minimum(at, last)
        for room in (at, last - at):
            require(
                room,
                lambda: IndexingError(
                    f"The slice bound {given} is outside an axis of size {size}."
                ),
            )
        return at

    start = bound(span.start, step > 0)
    stop = bound(span.stop, step < 0)
    length = ceil_divide(stop - start if step > 0 else start - stop, abs(step))
    return start, step, -minimum(-length, 0)
