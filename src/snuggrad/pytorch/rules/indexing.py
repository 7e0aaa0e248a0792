"""Operators that read or write at the positions in a tensor.

Only `x[index]`, `take` and `index_fill` count a negative index from the end. For the others it is
out of range.
"""

from __future__ import annotations

import math
from typing import Any

from snuggrad.core.operators import Op
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.ops.gather_scatter import combined
from snuggrad.frontend.ops.indexing import from_start
from snuggrad.pytorch.rules.common import (
    F,
    Rule,
    as_vector,
    at,
    differentiable,
    scaled,
    unsigned,
    written,
    xp,
)


def _key(indices: Any) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x for x in indices)


def _put_gradient(g: Any, _: Any, x: Any, values: Any, *key: Any) -> Any:
    return written(g, key, 0), g[key], *(None for part in key if not isinstance(part, slice))


@differentiable(_put_gradient)
def _put_each(x: Any, values: Any, *key: Any) -> Any:
    """Of the values that are written to one place, PyTorch gives each the gradient."""
    return written(x, key, values)


def _put(x: Any, key: tuple[Any, ...], values: Any) -> Any:
    has_mask = any(getattr(part, "dtype", None) is xp.bool for part in key)
    if has_mask or not x.dtype.is_float:
        return written(x, key, values)
    shape = x.detach()[key].shape
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :])
    return _put_each(x, xp.broadcast_to(values.astype(x.dtype), shape), *key)


def _index_put(x: Any, indices: Any, values: Any, accumulate: bool) -> Any:
    if not accumulate:
        return _put(x, _key(indices), values)
    if all(index is not None and index.dtype is not xp.bool for index in indices):
        rows = [
            wrap(from_start(node_of(i), size))
            for i, size in zip(indices, node_of(x).shape, strict=False)
        ]
        return combined(Op.ADD, x, rows, values)
    places = xp.arange(x.size).reshape(x.shape)[_key(indices)]
    return combined(Op.ADD, x.reshape(-1), [places], values).reshape(x.shape)


def coordinates(axis: int, index: Any) -> tuple[Any, ...]:
    return tuple(
        unsigned(index)
        if n == axis % index.ndim
        else xp.arange(size).reshape(size, *[1] * (index.ndim - n - 1))
        for n, size in enumerate(index.shape)
    )


def cropped(x: Any, like: Any) -> Any:
    return as_vector(x)[tuple(slice(size) for size in like.shape)]


def _is_empty(index: Any) -> bool:
    return isinstance(index.size, int) and not index.size


def _gather(x: Any, axis: int, index: Any) -> Any:
    if _is_empty(index):
        return x.reshape(-1)[:0].reshape(index.shape)
    return as_vector(x)[coordinates(axis, as_vector(index))].reshape(index.shape)


def writing(function: Rule) -> Rule:
    """PyTorch takes a tensor without axes for a vector, and an empty index of any shape."""

    def rule(x: Any, axis: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
        if _is_empty(index):
            return x.copy()
        source = scaled(source, alpha)
        return function(as_vector(x), axis, as_vector(index), source).reshape(x.shape)

    return rule


def _index_fill(x: Any, axis: int, index: Any, value: Any) -> Any:
    is_filled = written(xp.zeros(x.shape[axis], dtype=xp.bool), index, True)
    value = value if hasattr(value, "dtype") else xp.asarray(value, dtype=x.dtype)
    after = x.ndim - axis % x.ndim - 1
    return xp.where(is_filled.reshape(-1, *[1] * after), value.astype(x.dtype), x)


def _max_unpool(x: Any, index: Any, sizes: Any, _stride: Any = None, _padding: Any = None) -> Any:
    outer = x.shape[: -len(sizes)]
    zeros = xp.zeros((*outer, math.prod(sizes)), dtype=x.dtype)
    key = coordinates(-1, index.reshape(*outer, -1))
    return _put(zeros, key, x.reshape(*outer, -1)).reshape(*outer, *sizes)


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    """The true places take the elements of `source` in turn. Too few are a bad index."""
    x, mask = xp.broadcast_arrays(x, mask)
    turns = xp.cumulative_sum(mask.reshape(-1)).reshape(mask.shape)
    return xp.where(mask, xp.pad(source.reshape(-1), (1, 0))[xp.where(mask, turns, 0)], x)


def _put_flat(x: Any, index: Any, values: Any, accumulate: bool) -> Any:
    flat = _index_put(x.reshape(-1), [index.reshape(-1)], values.reshape(-1), accumulate)
    return flat.reshape(x.shape)


def _diagonal_scatter(x: Any, values: Any, offset: int, first: int, second: int) -> Any:
    places = xp.arange(values.shape[-1])
    key = ..., places + max(-offset, 0), places + max(offset, 0)
    matrices = xp.moveaxis(x, (first, second), (-2, -1))
    return xp.moveaxis(written(matrices, key, values), (-2, -1), (first, second))


def _narrow(x: Any, axis: int, start: Any, length: Any) -> Any:
    start = xp.where(start < 0, start + x.shape[axis], start)
    return xp.take(x, unsigned(start + xp.arange(length)), axis)


def _max_pool_gradient(
    g: Any, x: Any, _size: Any, _step: Any, _pad: Any, _apart: Any, _ceil: bool, index: Any
) -> Any:
    *outer, height, width = x.shape
    rows = *outer, math.prod(g.shape[-2:])
    zeros = xp.zeros((*outer, height * width), dtype=g.dtype)
    return xp.scatter_add(zeros, -1, unsigned(index.reshape(rows)), g.reshape(rows)).reshape(
        x.shape
    )


RULES: dict[str, Rule] = {
    "index.Tensor": lambda x, indices: x[_key(indices)],
    "index_put": _index_put,
    "take": lambda x, index: x.reshape(-1)[index],
    "index_select": lambda x, axis, index: (
        xp.take(x, unsigned(index.reshape(-1)), axis)
        if x.ndim
        else x[None][unsigned(index.reshape(()))]
    ),
    "gather": _gather,
    "scatter.value": writing(lambda x, axis, index, y: written(x, coordinates(axis, index), y)),
    "scatter.src": writing(
        lambda x, axis, index, y: _put(x, coordinates(axis, index), cropped(y, index))
    ),
    "scatter_add": writing(
        lambda x, axis, index, y: xp.scatter_add(x, axis, unsigned(index), cropped(y, index))
    ),
    "index_add": writing(lambda x, axis, index, y: xp.index_add(x, axis, unsigned(index), y)),
    "index_copy": writing(lambda x, axis, index, y: _put(x, at(x, axis, unsigned(index)), y)),
    "index_fill.int_Scalar index_fill.int_Tensor": writing(_index_fill),
    "max_unpool2d max_unpool3d": _max_unpool,
    "one_hot": lambda x, classes: F.one_hot(x, classes),
    "masked_scatter": _masked_scatter,
    "put": _put_flat,
    "diagonal_scatter": _diagonal_scatter,
    "narrow.Tensor snuggrad.narrow": _narrow,
    "max_pool2d_with_indices_backward": _max_pool_gradient,
}
