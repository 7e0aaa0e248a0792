"""Operators that read or write at the positions in a tensor."""

from __future__ import annotations

from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import ShapeError
from snuggrad.core.operators import Op
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.base.sizes import as_axis
from snuggrad.graph import build
from snuggrad.onnx.table import require_among, rule

_REDUCTIONS = {"add": Op.ADD, "mul": Op.MULTIPLY, "max": Op.MAXIMUM, "min": Op.MINIMUM}

rule("Gather")(lambda x, indices, axis=0: sg.take(x, indices, axis=axis))


def _places(indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Each element's own position, but for `axis`, where it is the element."""
    grid = [
        sg.arange(size).reshape(size, *[1] * (indices.ndim - n - 1))
        for n, size in enumerate(indices.shape)
    ]
    grid[as_axis(axis, indices.ndim)] = indices
    return tuple(grid)


@rule("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x[_places(indices, axis)]


@rule("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [places[..., 0] for places in _places(indices, -1)[:batch_dims]]
    return x[(*batches, *sg.unstack(indices, axis=-1))]


def _scattered(x: Tensor, places: tuple[Tensor, ...], updates: Tensor, reduction: str) -> Tensor:
    require_among("reduction", reduction, ("none", "mean", *_REDUCTIONS))
    if reduction == "none":
        x = x.copy()
        x[places] = updates
        return x
    if reduction == "mean":  # of an element and its updates
        wide = sg.float64 if x.dtype is sg.float64 else sg.float32 if x.dtype.is_float else sg.int64
        total = _scattered(x.astype(wide), places, updates.astype(wide), "add")
        count = _scattered(sg.ones_like(total), places, sg.ones_like(updates, dtype=wide), "add")
        return (total / count if wide.is_float else total // count).astype(x.dtype)
    flat = sg.arange(x.size).reshape(x.shape)[places]
    wide = sg.int32 if x.dtype is sg.bool else x.dtype.computed_as
    base, values = (node_of(a.astype(wide).reshape(-1)) for a in (x, updates))
    if flat.shape != updates.shape:
        raise ShapeError(f"The updates must have the shape {flat.shape}, not {updates.shape}.")
    combined = build.scatter(_REDUCTIONS[reduction], base, [node_of(flat.reshape(-1))], values)
    return wrap(combined).reshape(x.shape).astype(x.dtype)


@rule("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scattered(x, _places(indices, axis), updates, reduction)


@rule("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, sg.unstack(indices, axis=-1), updates, reduction)


@rule("TensorScatter")
def update_cache(
    cache: Tensor,
    new: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    require_among("mode", mode, ("linear", "circular"))
    cache, new = sg.moveaxis(cache, axis, 1), sg.moveaxis(new, axis, 1)
    places = sg.arange(new.shape[1]) + (0 if starts is None else starts[:, None])
    places = places % cache.shape[1] if mode == "circular" else places
    rows = sg.arange(cache.shape[0])[:, None]
    return sg.moveaxis(_scattered(cache, (rows, places), new, "none"), 1, axis)


@rule("OneHot", host="depth")
def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    depth = int(depth[0] if isinstance(depth, list) else depth)
    indices = indices.astype(sg.int64)
    is_hot = sg.where(indices < 0, indices + depth, indices)[..., None] == sg.arange(depth)
    return sg.moveaxis(sg.where(is_hot, values[1], values[0]), -1, axis)


@rule("ReverseSequence")
def reverse(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    x = sg.moveaxis(x, (batch_axis, time_axis), (0, 1))
    times, ends = sg.arange(x.shape[1]), lengths[:, None]
    x = x[sg.arange(x.shape[0])[:, None], sg.where(times < ends, ends - 1 - times, times)]
    return sg.moveaxis(x, (0, 1), (batch_axis, time_axis))


@rule("TopK", host="k")
def top(x: Tensor, k: list[int], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return sg.topk(x, k[0], axis, largest=bool(largest))
