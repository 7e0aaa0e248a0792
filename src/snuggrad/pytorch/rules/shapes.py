"""Operators on sizes, and those that make tensors or move their elements about."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.base.sizes import as_size
from snuggrad.graph import build
from snuggrad.pytorch.rules.common import (
    F,
    Rule,
    at,
    is_bool,
    is_size,
    unsigned,
    written,
    xp,
)

_UNSIGNED = {x.itemsize: x for x in (xp.uint8, xp.uint16, xp.uint32, xp.uint64)}
_NO_END = 2**62  # a slice that is open at its end stops beyond this
_ON_SIZES = "add sub mul floordiv mod neg truediv pow eq ne lt le gt ge and_ or_ getitem"


def _full(shape: Any, value: Any, *, dtype: Any) -> Any:
    if isinstance(value, float) and dtype.is_float and abs(value) > xp.finfo(dtype).max:
        value *= math.inf
    return xp.full(shape, value, dtype=dtype)


def _number(value: Any, like: Any) -> Any:
    return value if like.dtype.is_float else bool(value) if is_bool(like) else int(value)


def _span(start: Any, end: Any, step: int) -> slice:
    return slice(start, None if isinstance(end, int) and end > _NO_END else end, step)


def _expand(x: Any, shape: Any) -> Any:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    sizes = [a if isinstance(b, int) and b == -1 else b for a, b in zip(own, shape, strict=True)]
    return xp.broadcast_to(x, sizes)


def _squeeze(x: Any, axes: Any) -> Any:
    return xp.squeeze(x, tuple(n for n in axes if x.ndim and is_size(x.shape[n], 1)))


def _split(x: Any, sizes: Any, axis: int) -> list[Any]:
    return [x[at(x, axis, slice(sum(sizes[:n]), sum(sizes[: n + 1])))] for n in range(len(sizes))]


def _concat(tensors: Any, axis: int) -> Any:
    """An empty vector joins tensors of any shape."""
    return xp.concat([x for x in tensors if x.ndim > 1 or not is_size(x.size, 0)] or tensors, axis)


def _unfold(x: Any, axis: int, size: int, step: int) -> Any:
    if not x.ndim:
        return x[None][:size]
    axis %= x.ndim
    return xp.moveaxis(wrap(build.windows(node_of(x), axis, as_size(size), step)), axis + 1, -1)


def _narrow(x: Any, axis: int, start: Any, length: Any) -> Any:
    return x[at(x, axis, slice(start, None))][at(x, axis, slice(length))]


def _reinterpreted(x: Any, dtype: Any) -> Any:
    """The same bytes, with the lowest first, as another dtype."""
    own, wanted = x.dtype.itemsize, dtype.itemsize
    bits = _bitcast(x.detach(), _UNSIGNED[own])
    if own > wanted:
        shifts = xp.arange(0, 8 * own, 8 * wanted, dtype=bits.dtype)
        bits = (bits[..., None] >> shifts).reshape(*x.shape[:-1], x.shape[-1] * own // wanted)
    elif own < wanted:
        shifts = xp.arange(0, 8 * wanted, 8 * own, dtype=_UNSIGNED[wanted])
        parts = bits.reshape(*x.shape[:-1], x.shape[-1] * own // wanted, wanted // own)
        bits = xp.sum(parts.astype(shifts.dtype) << shifts, -1)
    return _bitcast(bits.astype(_UNSIGNED[wanted]), dtype)


def _bitcast(x: Any, dtype: Any) -> Any:
    return (
        x.astype(dtype) if xp.bool in (x.dtype, dtype) else wrap(build.bitcast(node_of(x), dtype))
    )


def _strided(x: Any, order: Any, shape: Any, strides: Any, offset: Any) -> Any:
    """`order` lists the axes of `x` as they lie in memory."""
    memory, places = xp.permute_dims(x, order), xp.full((), offset)
    for size, stride in zip(shape, strides, strict=True):
        places = places[..., None] + xp.arange(size) * stride
    return memory.reshape(-1)[unsigned(places)]


def _resize(x: Any, shape: Any) -> Any:
    size = math.prod(shape)
    return xp.pad(x.reshape(-1), (0, size))[:size].reshape(shape)


def _triangle(indices: Rule) -> Rule:
    return lambda rows, columns, k, *, dtype: xp.asarray(np.stack(indices(rows, k, columns)))


RULES: dict[str, Rule] = {
    # Sizes
    **{f"python.{name}": getattr(operator, name) for name in _ON_SIZES.split()},
    "python.sym_max": max,
    "python.sym_min": min,
    "sym_size.int": lambda x, axis: x.shape[axis],
    "sym_numel": lambda x: x.size,
    # Creation
    "full": _full,
    "full_like": lambda x, value, *, dtype: _full(x.shape, value, dtype=dtype),
    "scalar_tensor": lambda value, *, dtype: _full((), value, dtype=dtype),
    "empty.memory_format": lambda shape, *, dtype: xp.empty(shape, dtype=dtype),
    "empty_permuted empty_strided": lambda shape, _, *, dtype: xp.empty(shape, dtype=dtype),
    "arange.start_step": lambda a, b, step, *, dtype: xp.arange(a, b, step, dtype=dtype),
    # Shapes and indices
    "view _unsafe_view": lambda x, shape: xp.reshape(x, shape),
    "permute": lambda x, axes: xp.permute_dims(x, axes),
    "expand": _expand,
    "unsqueeze": lambda x, axis: xp.expand_dims(x, axis),
    "squeeze.dims": _squeeze,
    "flip": lambda x, axes: xp.flip(x, axes),
    "repeat": lambda x, times: xp.tile(x, times),
    "cat": _concat,
    "split_with_sizes": _split,
    "tril": lambda x, k: xp.tril(x, k),
    "triu": lambda x, k: xp.triu(x, k),
    "constant_pad_nd": lambda x, pad, value: F.pad(x, pad, value=_number(value, x)),
    "select.int": lambda x, axis, n: x[at(x, axis, n)],
    "slice.Tensor": lambda x, axis, a, b, step: x[at(x, axis, _span(a, b, step))],
    "select_scatter": lambda x, y, axis, n: written(x, at(x, axis, n), y),
    "slice_scatter": lambda x, y, axis, a, b, step: written(x, at(x, axis, _span(a, b, step)), y),
    "unfold unfold_copy": _unfold,
    "narrow_copy": _narrow,
    "view_copy": lambda x, shape: xp.reshape(x, shape),
    "permute_copy": lambda x, axes: xp.permute_dims(x, axes),
    "unbind_copy.int": lambda x, axis: xp.unstack(x, axis),
    "view.dtype view_copy.dtype": _reinterpreted,
    "snuggrad.strided": _strided,
    "new_empty_strided": lambda _like, shape, _strides, *, dtype: xp.empty(shape, dtype=dtype),
    "resize": _resize,
    "tril_indices": _triangle(np.tril_indices),
    "triu_indices": _triangle(np.triu_indices),
}
