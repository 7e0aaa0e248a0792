"""Operators on the order of values: sorting, searching, medians and running extremes."""

from __future__ import annotations

import math
from typing import Any

from snuggrad.core.operators import Op
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.vmap import vmap
from snuggrad.graph import build
from snuggrad.pytorch.rules.common import (
    Rule,
    along_axis,
    at,
    differentiable,
    is_size,
    unsigned,
    xp,
)


def _looked_up(find: Rule) -> Rule:
    """A value along an axis and its position, so that among equals only one gets the gradient."""

    def rule(x: Any, axis: int, keep: bool) -> Any:
        where = find(x.detach(), axis)
        return [y if keep else y.squeeze(axis) for y in (xp.take_along_axis(x, where, axis), where)]

    return along_axis(rule)


def _sort(x: Any, axis: int, descending: bool) -> Any:
    order = xp.argsort(x, axis, descending=descending)
    return xp.take_along_axis(x, order, axis), order


def _kth(x: Any, k: int, axis: int, keep: bool) -> Any:
    find = _looked_up(lambda x, axis: xp.argsort(x, axis)[at(x, axis, slice(k - 1, k))])
    return find(x, axis, keep)


def _middle(x: Any, axis: int, skips_nan: bool) -> Any:
    """The position of the lower median. NaNs are sorted last."""
    numbers = xp.sum(x == x, axis, keepdims=True)
    rank = xp.maximum(numbers - 1, 0) // 2
    rank = rank if skips_nan else xp.where(numbers < x.shape[axis], numbers, rank)
    return xp.take_along_axis(xp.argsort(x, axis), rank, axis)


def _shared_gradient(g: Any, result: Any, x: Any, _: bool) -> Any:
    is_equal = (x == result) | (xp.isnan(x) & xp.isnan(result))
    return xp.where(is_equal, g / xp.sum(is_equal), 0)


@differentiable(_shared_gradient)
def _median(x: Any, skips_nan: bool) -> Any:
    if is_size(x.size, 0):
        return xp.full((), math.nan if x.dtype.is_float else x.dtype.lowest, dtype=x.dtype)
    return x.reshape(-1)[_middle(x.reshape(-1), 0, skips_nan)].reshape(())


def _running(op: Op, x: Any, axis: int) -> Any:
    return wrap(build.scan(op, node_of(x), axis % x.ndim))


def _latest(mask: Any, axis: int) -> Any:
    """At each place, the last one so far where `mask` is true."""
    places = wrap(build.positions(node_of(mask).shape, axis % mask.ndim, mask.device))
    return _running(Op.MAXIMUM, xp.where(mask, places, 0), axis)


def _running_extreme(op: Op) -> Rule:
    def rule(x: Any, axis: int) -> Any:
        where = _latest((x == _running(op, x.detach(), axis)) | (x != x), axis)
        return xp.take_along_axis(x, where, axis), where

    return along_axis(rule)


def _most_frequent(x: Any, axis: int) -> Any:
    """The last position of the least such value."""
    ordered, order = _sort(x, axis, False)
    starts = _latest(ordered != xp.roll(ordered, 1, axis), axis)
    lengths = _latest(xp.ones(x.shape, dtype=xp.bool), axis) - starts
    return xp.take_along_axis(order, xp.argmax(lengths, axis, keepdims=True), axis)


def _search(table: Any, x: Any, *, out_int32: bool, right: bool, side: Any, sorter: Any) -> Any:
    table = table if sorter is None else xp.take_along_axis(table, unsigned(sorter), -1)
    return searched(table, x, side or ("right" if right else "left"))


def searched(table: Any, x: Any, side: str) -> Any:
    """`searchsorted`, in which each row of `x` may have a table of its own."""
    if table.ndim == 1:
        return xp.searchsorted(table, x, side=side)
    rows = (y.detach().reshape(math.prod(y.shape[:-1]), y.shape[-1]) for y in (table, x))
    return vmap(lambda a, b: xp.searchsorted(a, b, side=side))(*rows).reshape(x.shape)


RULES: dict[str, Rule] = {
    "max.dim": _looked_up(lambda x, axis: xp.argmax(x, axis, keepdims=True)),
    "min.dim": _looked_up(lambda x, axis: xp.argmin(x, axis, keepdims=True)),
    "sort": along_axis(_sort),
    "sort.stable": along_axis(lambda x, *, dim, descending: _sort(x, dim, descending)),
    "topk": along_axis(lambda x, k, axis, largest: xp.topk(x, k, axis, largest=largest)),
    "kthvalue": _kth,
    "median": lambda x: _median(x, False),
    "nanmedian": lambda x: _median(x, True),
    "median.dim": _looked_up(lambda x, axis: _middle(x, axis, False)),
    "nanmedian.dim": _looked_up(lambda x, axis: _middle(x, axis, True)),
    "mode": _looked_up(_most_frequent),
    "cummax": _running_extreme(Op.MAXIMUM),
    "cummin": _running_extreme(Op.MINIMUM),
    "searchsorted.Tensor searchsorted.Scalar": _search,
    "bucketize.Tensor bucketize.Scalar": lambda x, table, *, out_int32, right: xp.searchsorted(
        table, x, side="right" if right else "left"
    ),
}
