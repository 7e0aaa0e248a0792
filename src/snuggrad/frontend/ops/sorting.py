"""Sorting, and searching in what is sorted. Every sort is stable, and NaN counts as largest."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.core.operators import Op
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.handle import Handle, wrap
from snuggrad.frontend.base.operands import (
    Operand,
    apply,
    converted,
    size_node,
    tensor_node,
    unconverted,
)
from snuggrad.frontend.base.sizes import as_axis, as_size
from snuggrad.frontend.ops.binary_search import bisected
from snuggrad.frontend.ops.gather_scatter import gathered_along, take
from snuggrad.frontend.ops.manipulation import flipped
from snuggrad.graph import build
from snuggrad.graph.node import Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _order(x: Node, axis: int, descending: bool) -> Node:
    if not descending:
        return build.argsort(x, axis)
    # Reversing twice keeps equal elements in order. Negating would fail on NaN and on integers.
    order = flipped(build.argsort(flipped(x, axis), axis), axis)
    return apply(Op.SUBTRACT, size_node(x.shape[axis] - 1, x.device), order)


def argsort(
    x: Handle, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    node = tensor_node(x)
    return wrap(_order(node, as_axis(axis, len(node.shape)), descending))


def sort(x: Handle, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The values alone. `argsort` gives their positions."""
    node = tensor_node(x)
    axis = as_axis(axis, len(node.shape))
    return wrap(gathered_along(node, _order(node, axis, descending), axis))


def topk(x: Handle, /, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `k` largest or smallest elements along `axis`, the most extreme first."""
    node, count = tensor_node(x), as_size(k)
    axis = as_axis(axis, len(node.shape))
    for room in (count, node.shape[axis] - count):
        require(room, lambda: ShapeError(f"topk cannot take {k} of {node.shape[axis]} elements."))
    positions = build.narrow(_order(node, axis, largest), axis, 0, count)
    return TopK(wrap(gathered_along(node, positions, axis)), wrap(positions))


def searchsorted(
    x1: Handle, x2: Operand, /, *, side: str = "left", sorter: Handle | None = None
) -> Tensor:
    """Where each of `x2` would go in the sorted vector `x1`: left or right of its equals."""
    if side not in ("left", "right"):
        raise InputError(f"side must be 'left' or 'right', not {side!r}.")
    if len(tensor_node(x1).shape) != 1:
        raise ShapeError(f"searchsorted looks in a vector, not in the shape {x1.shape}.")
    ordered = x1 if sorter is None else take(x1, sorter)
    if tensor_node(ordered).shape != tensor_node(x1).shape:
        raise ShapeError(f"The sorter has the shape {ordered.shape}, and the vector {x1.shape}.")
    operands, dtype = unconverted([ordered, x2])
    table, values = (converted([x], dtype, x1.device)[0] for x in operands)
    return wrap(bisected(table, values, is_right=side == "right"))
