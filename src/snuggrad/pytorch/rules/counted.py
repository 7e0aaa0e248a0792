"""Operators whose results have a size that depends on values.

Each reads that size from the device, so it runs under `jit` only if an argument gives the size.
"""

from __future__ import annotations

import math
from typing import Any

from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.ops.data_dependent import counted, true_positions
from snuggrad.pytorch.rules.common import Rule, at, checked, unsigned, written, xp


def _where_true(mask: Any, what: str) -> Any:
    return wrap(true_positions(node_of(mask.astype(xp.bool).reshape(-1)), what))


def _first_true(mask: Any, size: Any) -> Any:
    """The flat positions of so many true elements. Where they run out, it is the mask's size."""
    ends = xp.cumulative_sum(mask.astype(xp.bool).reshape(-1))
    return xp.searchsorted(ends, xp.arange(size), side="right")


def _coordinates(flat: Any, shape: Any) -> Any:
    columns = [flat // math.prod(shape[axis + 1 :]) % n for axis, n in enumerate(shape)]
    return xp.stack(columns, 1) if columns else xp.zeros((flat.size, 0), dtype=xp.int64)


def _nonzero_static(x: Any, *, size: Any, fill_value: int) -> Any:
    flat = _first_true(x, size)
    return xp.where(flat[:, None] < x.size, _coordinates(flat, x.shape), fill_value)


def _masked_select(x: Any, mask: Any) -> Any:
    x, mask = xp.broadcast_arrays(x, mask)
    return x.reshape(-1)[_where_true(mask, "masked_select")]


def _owners(counts: Any, *, output_size: Any) -> Any:
    """Each position of `counts`, as many times as it says."""
    if output_size is None:
        return xp.repeat(xp.arange(counts.size), counts)
    places = xp.searchsorted(xp.cumulative_sum(counts), xp.arange(output_size), side="right")
    return checked(places, (counts.sum() == output_size) & xp.all(counts >= 0))


def _bincount(x: Any, weights: Any, least: int) -> Any:
    size = counted(xp.concat([x.astype(xp.int64) + 1, xp.full((1,), least)]).max(), "bincount")
    weights = xp.ones(x.shape, dtype=xp.int64) if weights is None else weights
    return xp.index_add(xp.zeros(size, dtype=weights.dtype), 0, unsigned(x), weights)


def _distinct(x: Any, axis: Any, sorts: bool, what: str) -> list[Any]:
    """The runs of equal slices or, without an axis, elements; each one's run; and their lengths."""
    axis = axis if x.ndim else None
    slices = x.detach().reshape(-1) if axis is None else xp.moveaxis(x.detach(), axis, 0)
    length = slices.shape[0]
    rows, places = slices.reshape(length, math.prod(slices.shape[1:])), xp.arange(length)
    order = places
    for column in reversed(range(rows.shape[1] if sorts else 0)):
        order = order[xp.argsort(rows[order, column])]
    is_first = (places == 0) | xp.any(rows[order] != rows[xp.roll(order, 1)], 1)
    starts = _where_true(is_first, what)
    runs = written(places, order, xp.cumulative_sum(is_first) - 1)
    counts = xp.diff(starts, append=xp.full((1,), length))
    if axis is None:
        return [slices[order[starts]], runs.reshape(x.shape), counts]
    return [x.detach()[at(x, axis, order[starts])], runs, counts]


RULES: dict[str, Rule] = {
    "nonzero": lambda x: _coordinates(_where_true(x, "nonzero"), x.shape),
    "nonzero_static": _nonzero_static,
    "masked_select": _masked_select,
    "repeat_interleave.Tensor": _owners,
    "bincount": _bincount,
    "_unique2": lambda x, _sorted, _inverse, _counts: _distinct(x, None, True, "unique"),
    "unique_dim": lambda x, axis, _sorted, _inverse, _counts: _distinct(x, axis, True, "unique"),
    "unique_consecutive": lambda x, _inverse, _counts, axis: _distinct(
        x, axis, False, "unique_consecutive"
    ),
}
