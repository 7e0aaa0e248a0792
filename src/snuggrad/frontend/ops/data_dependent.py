"""Functions whose results have a size that depends on values.

Each reads one number from the device, the size, so none can run under `jit`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from snuggrad.core.dtypes import bool_, int32, int64
from snuggrad.core.errors import CaptureError, InputError, ShapeError
from snuggrad.core.index import Size, high
from snuggrad.core.operators import Op
from snuggrad.core.shapes import strides_of
from snuggrad.engine.realize import realize
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.handle import Handle, wrap
from snuggrad.frontend.base.operands import apply, as_number, integer_node, tensor_node
from snuggrad.frontend.base.sizes import as_axis, as_shape
from snuggrad.frontend.ops.binary_search import bisected
from snuggrad.frontend.ops.manipulation import moveaxis, repeated
from snuggrad.graph import build
from snuggrad.graph.node import Node
from snuggrad.runtime.registry import get_device

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _refuse_capture(what: str) -> None:
    if active.capture:
        raise CaptureError(
            f"{what} cannot run inside jit or vmap: the size of its result depends on values, "
            "and a program's memory is planned before it runs. Call it outside, or keep the shape "
            "with sg.where(mask, a, b) or x[mask] = number."
        )


def _total(ends: Node) -> int:
    """The last of some running sums: the number that is read from the device."""
    realize([ends])
    return int(wrap(build.narrow(ends, 0, ends.size - 1, 1)).item()) if ends.size else 0


def counted(size: Handle, what: str) -> int:
    """A size that the device has computed."""
    _refuse_capture(what)
    return _total(build.reshape(tensor_node(size), (1,)))


def _expanded(ends: Node, total: Size) -> Node:
    """Each position of a vector of counts, as many times as it says."""
    return bisected(ends, build.cast(build.arange(total, ends.device), ends.dtype), is_right=True)


def running_counts(mask: Node) -> Node:
    """How many elements of a vector of booleans are true, up to and with each."""
    return build.scan(Op.ADD, build.cast(mask, int32 if high(mask.size) < 2**31 else int64), 0)


def positions_of_true(ends: Node, total: Size) -> Node:
    """Where a mask is true, from its `running_counts` and their last, which may be dynamic."""
    # With many threads, a scatter is slow, since it applies its updates in order.
    if not get_device(ends.device).target.capabilities.uses_thread_pool:
        return _expanded(ends, total)
    # A true position is the last with its count of those before it, so it is what stays there.
    before = build.narrow(build.pad(ends, 0, 1, 0, 0), 0, 0, ends.size)
    places = build.constant(0, (total + 1,), int64, ends.device)
    places = build.scatter(Op.COPY, places, [before], build.arange(ends.size, ends.device))
    return build.narrow(places, 0, 0, total)


def true_positions(mask: Node, what: str) -> Node:
    """Where a vector of booleans is true."""
    _refuse_capture(what)
    ends = running_counts(mask)
    return positions_of_true(ends, _total(ends))


def nonzero(x: Handle, /) -> tuple[Tensor, ...]:
    """The positions of the elements that are not zero: one vector for each axis."""
    node = tensor_node(x)
    if not node.shape:
        raise ShapeError("nonzero needs at least one axis.")
    flat = true_positions(build.cast(build.reshape(node, (node.size,)), bool_), "nonzero")
    if len(node.shape) == 1:
        return (wrap(flat),)
    return tuple(
        wrap(apply(Op.REMAINDER, apply(Op.FLOOR_DIVIDE, flat, high(stride)), high(size)))
        for size, stride in zip(node.shape, strides_of(node.shape), strict=True)
    )


def repeat(x: Handle, repeats: int | Sequence[int] | Handle, /, axis: int | None = None) -> Tensor:
    """Each element several times: all equally often, which works under `jit`, or each its own."""
    node = tensor_node(x)
    node = build.reshape(node, (node.size,)) if axis is None else node
    axis = as_axis(axis or 0, len(node.shape))
    if (times := as_number(repeats)) is not None:
        return wrap(repeated(node, axis, as_shape(times)[0], is_each=True))
    _refuse_capture("repeat with a count for each element")
    counts = build.cast(integer_node(repeats, node.device, "Repeats"), int64)
    if counts.shape not in ((), (1,), (node.shape[axis],)):
        raise ShapeError(f"Repeats of shape {counts.shape} do not fit {node.shape[axis]} elements.")
    counts = build.broadcast(counts, (node.shape[axis],))
    if wrap(apply(Op.LESS, counts, 0)).any():
        raise InputError("Repeats must not be negative.")
    rows = tensor_node(moveaxis(wrap(node), axis, 0))
    ends = build.scan(Op.ADD, counts, 0)
    return moveaxis(wrap(build.gather(rows, [_expanded(ends, _total(ends))])), 0, axis)


def _unique(x: Handle, name: str) -> UniqueAll:
    """Only the results that are read are ever computed."""
    _refuse_capture(name)
    node = tensor_node(x)
    flat, size = build.reshape(node, (node.size,)), high(node.size)
    order, lead = build.argsort(flat, 0), min(size, 1)
    realize([order])
    ordered = build.gather(flat, [order])
    differs = apply(Op.NOT_EQUAL, *(build.narrow(ordered, 0, at, size - lead) for at in (lead, 0)))
    starts = true_positions(build.pad(differs, 0, lead, 0, True), name)
    ends = build.pad(build.narrow(starts, 0, lead, starts.size - lead), 0, 0, lead, size)
    groups = build.scan(Op.ADD, build.cast(build.pad(differs, 0, lead, 0, False), int64), 0)
    inverse = build.scatter(Op.COPY, build.filled_like(order, 0), [order], groups)
    return UniqueAll(
        wrap(build.gather(ordered, [starts])),
        wrap(build.gather(order, [starts])),
        wrap(build.reshape(inverse, node.shape)),
        wrap(apply(Op.SUBTRACT, ends, starts)),
    )


def unique_all(x: Handle, /) -> UniqueAll:
    """The distinct values in ascending order, where each is first, which each element is, and how
    many there are of each. No NaN equals another.
    """
    return _unique(x, "unique_all")


def unique_counts(x: Handle, /) -> UniqueCounts:
    found = _unique(x, "unique_counts")
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Handle, /) -> UniqueInverse:
    found = _unique(x, "unique_inverse")
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Handle, /) -> Tensor:
    return _unique(x, "unique_values").values
