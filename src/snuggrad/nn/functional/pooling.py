"""Pooling and interpolation. Both work on one spatial axis after another."""

from __future__ import annotations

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
from snuggrad.frontend.handle import node_of, wrap
from snuggrad.frontend.tensor import Tensor
from snuggrad.graph import build
from snuggrad.nn.functional.convolution import Sizes, per_axis, require_room
from snuggrad.nn.functional.precision import widened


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
        if (
            ceil_mode and high((count - 1) * step - length) >= margin
        ):  # none may start in the padding
            count -= 1
        require_room(count, input)
        windows.append(_Window(axis, size, step, margin, apart, count))
    return windows[::-1]


def _along(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    return vector.reshape(*vector.shape, *[1] * (like.ndim - axis - vector.ndim))


def _first_gets_all(g: Tensor, result: Tensor, x: Tensor, axis: int) -> Tensor:
    places = _along(xp.arange(x.shape[axis], dtype=xp.int32, device=x.device), axis, x)
    is_best = (x == xp.expand_dims(result, axis)) | xp.isnan(x)
    first = xp.where(is_best, places, x.shape[axis]).min(axis, keepdims=True)
    return xp.where(places == first, xp.expand_dims(g, axis), 0)


@custom_gradient(_first_gets_all)
def _largest(x: Tensor, axis: int) -> Tensor:
    return x.max(axis)


def _max_pool(rank: int) -> Callable[..., Tensor]:
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        for window in _windows(input, rank, kernel_size, stride, padding, dilation, ceil_mode):
            input = _largest(window.over(input, input.dtype.lowest), window.axis + 1)
        return input

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        x = widened(input)
        for window in _windows(input, rank, kernel_size, stride, padding, 1, ceil_mode):
            axis, counted = window.axis, window.margin if count_include_pad else 0
            count: Any = window.size
            if ceil_mode or counted != window.margin:
                shape = (*[1] * axis, x.shape[axis] + 2 * counted)
                ones = xp.ones(shape, dtype=x.dtype, device=x.device)
                count = _along(window.over(ones, 0, window.margin - counted).sum(axis + 1), 0, x)
            x = window.over(x, 0).sum(axis + 1) / count
        return x.astype(input.dtype)

    return avg_pool


def _table(values: NDArray[Any], like: Tensor) -> Tensor:
    """Positions and weights depend only on the shapes, so they are constants of the program."""
    dtype = like.dtype if values.dtype.kind == "f" else None
    return xp.asarray(values, dtype=dtype, device=like.device)


def _adapted(x: Tensor, axis: int, count: int, takes_largest: bool) -> Tensor:
    if count == 1 or x.shape[axis] % count == 0:
        require_room(node_of(x).shape[axis], x)
        cells = x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
        return _largest(cells, axis + 1) if takes_largest else cells.mean(axis + 1)
    edges = np.arange(count + 1)[:, None] * int(x.shape[axis])
    starts, ends = edges[:-1] // count, -(-edges[1:] // count)
    places = starts + np.arange((ends - starts).max())
    cells = xp.take(x, _table(np.minimum(places, ends - 1), x), axis=axis)
    if takes_largest:
        return _largest(cells, axis + 1)
    total = xp.where(_along(_table(places < ends, x), axis, cells), cells, 0).sum(axis + 1)
    return total / _along(_table((ends - starts)[:, 0] * 1.0, x), axis, x)


def _adaptive_pool(rank: int, takes_largest: bool) -> Callable[..., Tensor]:
    def adaptive_pool(input: Tensor, output_size: Sizes) -> Tensor:
        x, counts = widened(input), per_axis(output_size, rank, "output_size")
        for axis, count in [*zip(_spatial_axes(input, rank), counts, strict=True)][::-1]:
            x = _adapted(x, axis, count, takes_largest)
        return x.astype(input.dtype)

    return adaptive_pool


max_pool1d, max_pool2d = map(_max_pool, (1, 2))
avg_pool1d, avg_pool2d = map(_avg_pool, (1, 2))
adaptive_avg_pool1d, adaptive_avg_pool2d = (_adaptive_pool(rank, False) for rank in (1, 2))
adaptive_max_pool1d, adaptive_max_pool2d = (_adaptive_pool(rank, True) for rank in (1, 2))

_SMOOTH_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_SMOOTH_RANKS)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resize the axes after (batch, channels), to a `size` or by a `scale_factor`."""
    rank = input.ndim - 2
    if mode not in _MODES:
        raise InputError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}.")
    if rank < 1 or rank != _SMOOTH_RANKS.get(mode, rank) or 0 in input.shape[2:]:
        raise ShapeError(f"The mode {mode!r} cannot take the shape {input.shape}.")
    if align_corners is not None and mode not in _SMOOTH_RANKS:
        raise InputError(f"align_corners has no meaning in the mode {mode!r}.")
    x = input if mode.startswith("nearest") else widened(input)
    for axis, (count, step) in enumerate(_resizing(input.shape[2:], size, scale_factor), 2):
        if mode == "area":
            x = _adapted(x, axis, count, takes_largest=False)
        elif mode in _SMOOTH_RANKS:
            x = _blended(x, axis, count, step, mode == "bicubic", bool(align_corners))
        else:
            x = _nearest(x, axis, count, step, 0.5 * (mode == "nearest-exact"))
    return x.astype(input.dtype)


def _resizing(
    space: tuple[int, ...], size: Sizes | None, factor: float | Sequence[float] | None
) -> list[tuple[int, float]]:
    """For each axis, the new length, and how far apart its elements lie in the input."""
    if size is not None and factor is None:
        counts = per_axis(size, len(space), "size")
        return [(count, int(old) / count) for old, count in zip(space, counts, strict=True)]
    if size is not None or factor is None:
        raise InputError("interpolate takes either a size or a scale_factor.")
    factors = factor if isinstance(factor, Sequence) else [factor] * len(space)
    counts = tuple(math.floor(int(old) * f) for old, f in zip(space, factors, strict=False))
    if len(factors) != len(space) or min(counts) < 1:
        raise InputError(f"The sizes {space} cannot be scaled by {factor}.")
    return [(count, 1 / f) for count, f in zip(counts, factors, strict=True)]


def _nearest(x: Tensor, axis: int, count: int, step: float, offset: float) -> Tensor:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if count % length == 0 and step == length / count:  # a view, whose gradient is a plain sum
        copies = (*before, length, count // length, *after)
        return xp.broadcast_to(xp.expand_dims(x, axis + 1), copies).reshape(*before, count, *after)
    places = (np.arange(count, dtype=np.float32) + offset) * np.float32(step)  # as PyTorch rounds
    return xp.take(x, _table(np.minimum(places.astype(np.int64), length - 1), x), axis=axis)


def _blended(x: Tensor, axis: int, count: int, step: float, is_cubic: bool, aligns: bool) -> Tensor:
    last = x.shape[axis] - 1
    at = np.linspace(0, last, count) if aligns else (np.arange(count) + 0.5) * step - 0.5
    places = np.floor(at) + np.array([-1, 0, 1, 2] if is_cubic else [0, 1])[:, None]
    d = np.abs(at - places)
    cubic = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3)
    terms = [
        xp.take(x, _table(np.clip(tap, 0, last).astype(np.int64), x), axis=axis)
        * _along(_table(weights, x), axis, x)
        for tap, weights in zip(places, cubic if is_cubic else 1 - d, strict=True)
    ]
    return sum(terms[1:], terms[0])
