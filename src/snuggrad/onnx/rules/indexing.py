"""Operators that read or write at the positions in a tensor."""

from __future__ import annotations

from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.frontend.base.sizes import as_axis
from snuggrad.onnx.table import require_among, rule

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
    require_among("reduction", reduction, ("none", "add"))
    if reduction == "add":
        flat = sg.arange(x.size).reshape(x.shape)[places].reshape(-1)
        return sg.index_add(x.reshape(-1), 0, flat, updates.reshape(-1)).reshape(x.shape)
    x = x.copy()
    x[places] = updates
    return x


@rule("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scattered(x, _places(indices, axis), updates, reduction)


@rule("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, sg.unstack(indices, axis=-1), updates, reduction)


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
