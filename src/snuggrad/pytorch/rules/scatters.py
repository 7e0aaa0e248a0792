"""Operators that combine values at the positions in a tensor."""

from __future__ import annotations

from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.core.operators import Op, identity
from snuggrad.frontend.ops.gather_scatter import combined
from snuggrad.pytorch.rules.common import Rule, as_vector, at, checked, differentiable, unsigned, xp
from snuggrad.pytorch.rules.indexing import coordinates, cropped, writing
from snuggrad.pytorch.rules.order import searched

_OPS = {"sum": Op.ADD, "mean": Op.ADD, "prod": Op.MULTIPLY, "amax": Op.MAXIMUM, "amin": Op.MINIMUM}
_OPS |= {"add": Op.ADD, "multiply": Op.MULTIPLY, "max": Op.MAXIMUM, "min": Op.MINIMUM}


def _counts(x: Any, key: Any, counted: Any) -> Any:
    """How many of the values for each place are `counted`."""
    return combined(Op.ADD, xp.zeros(x.shape, dtype=xp.int32), key, xp.asarray(counted))


def _start(x: Any, op: Op, include_self: bool, key: Any) -> Any:
    if include_self:
        return x
    neutral = xp.full((), identity(op, x.dtype), dtype=x.dtype)
    return xp.where(_counts(x, key, True) > 0, neutral, x)


def _extreme_gradient(g: Any, best: Any, x: Any, values: Any, key: Any) -> Any:
    """Equals share it. PyTorch counts `x` among them even if it is not included."""
    is_best = values == best[key]
    share = g / xp.maximum(_counts(x, key, is_best) + (x == best), 1)
    return xp.where(x == best, share, 0), xp.where(is_best, share[key], 0)


def _product_gradient(g: Any, start: Any, values: Any, key: Any) -> Any:
    """Each factor gets the product of the others, which needs no division by a zero."""
    own, factors = (xp.where(x == 0, 1, x) for x in (start, values))
    product = g * combined(Op.MULTIPLY, own.detach(), key, factors.detach())
    zeros = _counts(start, key, values == 0) + (start == 0)
    return (
        xp.where(zeros == (start == 0), product / own, 0),
        xp.where(zeros[key] == (values == 0), product[key] / factors, 0),
    )


def _gradient(g: Any, result: Any, x: Any, values: Any, op: Op, keeps: bool, *key: Any) -> Any:
    if op is Op.MULTIPLY:
        own, given = _product_gradient(g, _start(x, op, keeps, key), values, key)
    else:
        own, given = _extreme_gradient(g, result, x, values, key)
    return own if keeps else xp.where(_counts(x, key, True) > 0, 0, g), given, *(None for _ in key)


def _combined(x: Any, values: Any, op: Op, include_self: bool, *key: Any) -> Any:
    return combined(op, _start(x, op, include_self, key), key, values)


def _reduced(x: Any, key: Any, values: Any, how: str, include_self: bool) -> Any:
    """`key` holds an index for each of the first axes of `x`."""
    if (op := _OPS.get(how)) is None:
        raise InputError(f"The reduction must be one of {', '.join(_OPS)}, not {how!r}.")
    combine = _combined if op is Op.ADD else differentiable(_gradient)(_combined)
    result = combine(x, values, op, include_self, *key)
    if how != "mean":
        return result
    counts = xp.maximum(_counts(x, key, True) + int(include_self), 1)
    return result / counts if x.dtype.is_float else result // counts


def _scatter_reduce(x: Any, axis: int, index: Any, y: Any, how: str, *, include_self: bool) -> Any:
    def scatter(x: Any, axis: int, index: Any, y: Any) -> Any:
        y = cropped(y, index) if hasattr(y, "dtype") else xp.full(index.shape, y, dtype=x.dtype)
        return _reduced(x, coordinates(axis, index), y, how, include_self)

    return writing(scatter)(x, axis, index, y)


def _index_reduce(x: Any, axis: int, index: Any, y: Any, how: str, *, include_self: bool) -> Any:
    rows, values = (xp.moveaxis(as_vector(a), axis, 0) for a in (x, y))
    result = _reduced(rows, (unsigned(as_vector(index)),), values, how, include_self)
    return xp.moveaxis(result, 0, axis).reshape(x.shape)


def _segment_reduce(
    x: Any, how: str, *, lengths: Any, offsets: Any, axis: int, unsafe: bool, initial: Any
) -> Any:
    """What lies before the first segment or after the last goes to two more, which are dropped."""
    axis %= x.ndim
    if offsets is None:
        offsets = xp.cumulative_sum(lengths, -1, include_initial=True)
        offsets = offsets if unsafe else checked(offsets, offsets[..., -1:] == x.shape[axis])
    (*outer, count), inner = offsets.shape, x.shape[axis + 1 :]
    segments = searched(
        offsets, xp.broadcast_to(xp.arange(x.shape[axis]), x.shape[: axis + 1]), "right"
    )
    each = "sum" if how == "mean" else how
    start = identity(_OPS[each], x.dtype) if initial is None else initial
    start = xp.full((*outer, count + 1, *inner), start, dtype=x.dtype)
    result = _reduced(start, coordinates(axis, segments), x, each, True)[at(x, axis, slice(1, -1))]
    if how != "mean":
        return result
    lengths = xp.diff(offsets).reshape(*outer, count - 1, *[1] * len(inner))
    return result / (lengths if initial is None else xp.maximum(lengths, 1))


RULES: dict[str, Rule] = {
    "scatter_reduce.two": _scatter_reduce,
    "scatter.reduce scatter.value_reduce": lambda x, axis, index, y, *, reduce: _scatter_reduce(
        x, axis, index, y, reduce, include_self=True
    ),
    "index_reduce": _index_reduce,
    "segment_reduce": _segment_reduce,
}
