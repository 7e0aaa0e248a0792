"""Pooling, on one spatial axis after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.core.index import Size, high
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.autograd import custom_gradient
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph import build
from snuggrad.nn.functional.convolution import Sizes, per_axis, require_room
from snuggrad.nn.functional.precision import widened

_NOWHERE = 2**62  # the position of padding


@dataclass(frozen=True)
class _Window:
    axis: int
    size: int
    step: int
    margin: int
    dilation: int
    count: Size

    def over(self, x: Tensor, fill: float, margin: int | None = None) -> Tensor:
        """The axis becomes (count, size). What lies outside `x` is `fill`."""
        node, before = node_of(x), self.margin if margin is None else margin
        length = node.shape[self.axis] + before
        needed = (self.count - 1) * self.step + (self.size - 1) * self.dilation + 1
        after = max(missing, 0) if isinstance(missing := needed - length, int) else before
        padded = build.pad(node, self.axis, before, after, fill)
        return wrap(build.windows(padded, self.axis, self.size, self.step, self.dilation))


def _spatial_axes(input: Tensor, rank: int) -> range:
    if input.ndim not in (rank + 1, rank + 2):
        raise ShapeError(f"Pooling over {rank} axes cannot take the shape {input.shape}.")
    return range(input.ndim - rank, input.ndim)


def _windows(
    input: Tensor,
    rank: int,
    sizes: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[_Window]:
    """The last axis comes first, so that among ties the first in row-major order wins."""
    windows = []
    for axis, size, step, margin, apart in zip(
        _spatial_axes(input, rank),
        per_axis(sizes, rank, "kernel_size"),
        per_axis(sizes if stride is None else stride, rank, "stride"),
        per_axis(padding, rank, "padding", least=0),
        per_axis(dilation, rank, "dilation"),
        strict=True,
    ):
        if 2 * margin > size:
            raise InputError(f"padding is {margin}, but may be at most half of the window {size}.")
        length = int(input.shape[axis]) if ceil_mode else node_of(input).shape[axis]
        count = build.window_count(length + 2 * margin + (step - 1) * ceil_mode, size, step, apart)
        if ceil_mode and high((count - 1) * step - length) >= margin:
            count -= 1  # none may start in the padding
        require_room(count, input)
        windows.append(_Window(axis, size, step, margin, apart, count))
    return windows[::-1]


def along(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    return vector.reshape(*vector.shape, *[1] * (like.ndim - axis - vector.ndim))


def _first_gets_all(g: Tensor, result: Tensor, x: Tensor, axis: int) -> Tensor:
    places = along(xp.arange(x.shape[axis], dtype=xp.int32, device=x.device), axis, x)
    is_best = (x == xp.expand_dims(result, axis)) | xp.isnan(x)
    first = xp.where(is_best, places, x.shape[axis]).min(axis, keepdims=True)
    return xp.where(places == first, xp.expand_dims(g, axis), 0)


@custom_gradient(_first_gets_all)
def _largest(x: Tensor, axis: int) -> Tensor:
    return x.max(axis)


Cells = tuple[int, Callable[[Tensor, float], Tensor]]  # an axis, and its windows for some padding


def largest_in(input: Tensor, steps: Sequence[Cells], return_indices: bool) -> Any:
    """The largest of each window and, if that is asked for, its flat position in its image."""
    x, keys = input, _keys(input, len(steps)) if return_indices else None
    for axis, cells_of in steps:
        cells = cells_of(x, x.dtype.lowest)
        x = _largest(cells, axis + 1)
        if keys is not None:
            is_best = (cells == xp.expand_dims(x, axis + 1)) | xp.isnan(cells)
            keys = xp.where(is_best, cells_of(keys, _NOWHERE), _NOWHERE).min(axis + 1)
    return x if keys is None else (x, xp.where(keys < 0, -1 - keys, keys))


def _keys(x: Tensor, rank: int) -> Tensor:
    """The least key wins. As in PyTorch, that is the last NaN, or else the first of the largest."""
    space = x.shape[-rank:]
    places = xp.arange(math.prod(space), device=x.device).reshape(space)
    return xp.where(x != x, -1 - places, places)


def _max_pool(rank: int) -> Callable[..., Any]:
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        windows = _windows(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return largest_in(input, [(x.axis, x.over) for x in windows], return_indices)

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        if divisor_override == 0:
            raise InputError("divisor_override must not be zero.")
        x = widened(input)
        for window in _windows(input, rank, kernel_size, stride, padding, 1, ceil_mode):
            axis, counted = window.axis, window.margin if count_include_pad else 0
            count: Any = window.size
            if divisor_override:
                count = divisor_override if axis == x.ndim - 1 else 1
            elif ceil_mode or counted != window.margin:
                shape = (*[1] * axis, x.shape[axis] + 2 * counted)
                ones = xp.ones(shape, dtype=x.dtype, device=x.device)
                count = along(window.over(ones, 0, window.margin - counted).sum(axis + 1), 0, x)
            x = window.over(x, 0).sum(axis + 1) / count
        return x.astype(input.dtype)

    return avg_pool


def table(values: NDArray[Any], like: Tensor) -> Tensor:
    """Positions and weights depend only on the shapes, so they are constants of the program."""
    dtype = like.dtype if values.dtype.kind == "f" else None
    return xp.asarray(values, dtype=dtype, device=like.device)


def _adaptive_cells(axis: int, count: int, x: Tensor, fill: float) -> Tensor:
    """The axis becomes (count, size). The shorter cells end with `fill`."""
    if count == 1 or x.shape[axis] % count == 0:
        require_room(node_of(x).shape[axis], x)
        return x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
    starts, ends = _adaptive_bounds(int(x.shape[axis]), count)
    places = starts + np.arange((ends - starts).max())
    cells = xp.take(x, table(np.minimum(places, ends - 1), x), axis=axis)
    padding = xp.full((), fill, dtype=x.dtype, device=x.device)
    return xp.where(along(table(places < ends, x), axis, cells), cells, padding)


def _adaptive_bounds(length: int, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    edges = np.arange(count + 1)[:, None] * length
    return edges[:-1] // count, -(-edges[1:] // count)


def averaged(x: Tensor, axis: int, count: int) -> Tensor:
    cells = _adaptive_cells(axis, count, x, 0)
    if count == 1 or x.shape[axis] % count == 0:
        return cells.mean(axis + 1)
    starts, ends = _adaptive_bounds(int(x.shape[axis]), count)
    return cells.sum(axis + 1) / along(table((ends - starts)[:, 0] * 1.0, x), axis, x)


def _adaptive_counts(input: Tensor, rank: int, output_size: Sizes) -> list[tuple[int, int]]:
    counts = per_axis(output_size, rank, "output_size")
    return [*zip(_spatial_axes(input, rank), counts, strict=True)][::-1]


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    def adaptive_pool(input: Tensor, output_size: Sizes) -> Tensor:
        x = widened(input)
        for axis, count in _adaptive_counts(input, rank, output_size):
            x = averaged(x, axis, count)
        return x.astype(input.dtype)

    return adaptive_pool


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    def adaptive_pool(input: Tensor, output_size: Sizes, return_indices: bool = False) -> Any:
        steps: list[Cells] = [
            (axis, functools.partial(_adaptive_cells, axis, count))
            for axis, count in _adaptive_counts(input, rank, output_size)
        ]
        return largest_in(input, steps, return_indices)

    return adaptive_pool


_RANKS = 1, 2, 3
max_pool1d, max_pool2d, max_pool3d = map(_max_pool, _RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, _RANKS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, _RANKS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, _RANKS)
