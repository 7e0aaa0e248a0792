"""Operators whose results have a size that depends on values.

Each gives a `Counted`: first the count, on the device, and then the results for that count.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import ShapeError
from snuggrad.core.index import high
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.base.sizes import as_axis, as_size
from snuggrad.frontend.ops.data_dependent import positions_of_true, running_counts
from snuggrad.onnx.table import rule
from snuggrad.onnx.values import Counted


@rule("Finish", host="count")
def finished(count: Any, *saved: Tensor, finish: Callable[..., Any]) -> Any:
    """No file has this operator. It is the part of another that follows its count."""
    return finish(count, *saved)


def where_true(mask: Tensor, then: Callable[..., Any], *saved: Tensor) -> Counted:
    """`then` takes the flat positions at which `mask` is true, and `saved`."""
    ends = wrap(running_counts(node_of(mask.reshape(-1))))

    def finish(count: Any, ends: Tensor, *saved: Tensor) -> Any:
        return then(wrap(positions_of_true(node_of(ends), as_size(count))), *saved)

    count = sg.sum(ends[-1:], dtype=sg.int64)  # of one element, or of none
    return Counted(count, high(as_size(mask.size)), (ends, *saved), finish)


@rule("NonZero")
def nonzero(x: Tensor) -> Counted:
    shape = x.shape

    def coordinates(flat: Tensor) -> Tensor:
        rows = [flat // math.prod(shape[axis + 1 :]) % n for axis, n in enumerate(shape)]
        return sg.stack(rows) if rows else sg.zeros((0, flat.size), dtype=sg.int64)

    return where_true(x.astype(sg.bool), coordinates)


@rule("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Counted:
    if condition.ndim != 1:
        raise ShapeError(f"Its condition must be a vector, not of the shape {condition.shape}.")
    x = x.reshape(-1) if axis is None else x
    return where_true(condition, lambda chosen, x: sg.take(x, chosen, axis=axis or 0), x)


@rule("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Counted:
    """The distinct slices, where each is first, which each slice is, and how many there are."""
    x, along = (x.reshape(-1), 0) if axis is None else (x, as_axis(axis, x.ndim))
    length = x.shape[along]
    rows = sg.moveaxis(x, along, 0).reshape(
        length, math.prod(x.shape[:along] + x.shape[along + 1 :])
    )
    order = _lexical_order(rows)
    starts = _differ(rows[order])

    def results(places: Tensor, x: Tensor, order: Tensor, starts: Tensor) -> list[Tensor]:
        firsts, groups = order[places], sg.cumulative_sum(starts, dtype=sg.int64) - 1
        ends = sg.concat([places, sg.full((1,), length, dtype=sg.int64)])
        counts = ends[1:] - places
        if not sorted:  # in the order of their first occurrences
            moves = sg.argsort(firsts)
            firsts, counts, groups = firsts[moves], counts[moves], _inverse(moves)[groups]
        return [sg.take(x, firsts, axis=along), firsts, groups[_inverse(order)], counts]

    return where_true(starts, results, x, order, starts)


def _differ(rows: Tensor) -> Tensor:
    """Whether each row is the first, or differs from the one before it."""
    places = sg.arange(rows.shape[0])
    return sg.any(rows != rows[sg.maximum(places - 1, 0)], axis=1) | (places == 0)


def _inverse(order: Tensor) -> Tensor:
    places = sg.zeros_like(order)
    places[order] = sg.arange(order.shape[0])
    return places


def _lexical_order(rows: Tensor) -> Tensor:
    """Each round ranks pairs of neighbouring columns, so their number is halved."""
    length, width = rows.shape
    if width == 0:
        return sg.arange(length)
    while width > 1:
        order = sg.argsort(rows, axis=0)
        ordered = sg.take_along_axis(rows, order, axis=0)
        steps = ordered != ordered[sg.maximum(sg.arange(length) - 1, 0)]
        ranks = sg.cumulative_sum(steps, axis=0, dtype=sg.int64)
        ranks = sg.take_along_axis(ranks, sg.argsort(order, axis=0), axis=0)
        ranks, width = sg.pad(ranks, [(0, 0), (0, width % 2)]), (width + 1) // 2
        rows = ranks[:, 0::2] * length + ranks[:, 1::2]
    return sg.argsort(rows[:, 0])
