"""Interpolation, on one spatial axis after another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.errors import InputError, ShapeError
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.tensor import Tensor
from snuggrad.nn.functional.convolution import Sizes, per_axis
from snuggrad.nn.functional.pooling import along, averaged, table
from snuggrad.nn.functional.precision import widened

_SMOOTH_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_SMOOTH_RANKS)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    antialias: bool = False,
) -> Tensor:
    """Resize the axes after (batch, channels), to a `size` or by a `scale_factor`."""
    rank = input.ndim - 2
    if mode not in _MODES:
        raise InputError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}.")
    if rank < 1 or rank != _SMOOTH_RANKS.get(mode, rank) or 0 in input.shape[2:]:
        raise ShapeError(f"The mode {mode!r} cannot take the shape {input.shape}.")
    if align_corners is not None and mode not in _SMOOTH_RANKS:
        raise InputError(f"align_corners has no meaning in the mode {mode!r}.")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise InputError(f"antialias needs the mode 'bilinear' or 'bicubic', not {mode!r}.")
    counts, steps = zip(*_resizing(input.shape[2:], size, scale_factor), strict=True)
    return resized(input, counts, steps, mode, align_corners, antialias)


def resized(
    input: Tensor,
    counts: Sequence[int],
    steps: Sequence[float | None],
    mode: str,
    align_corners: bool | None,
    antialias: bool,
) -> Tensor:
    """Without a step, the new elements of an axis span it exactly."""
    x = input if mode.startswith("nearest") else widened(input)
    exact_ratios = _exact_ratios(mode, counts)
    for axis, (count, given) in enumerate(zip(counts, steps, strict=True), 2):
        step = given or int(x.shape[axis]) / count
        if (ratio := count / int(x.shape[axis])) in exact_ratios:
            step = 1 / ratio
        if mode == "area":
            x = averaged(x, axis, count)
        elif antialias:
            x = _filtered(x, axis, count, step, mode == "bicubic", bool(align_corners))
        elif mode in _SMOOTH_RANKS:
            x = _blended(x, axis, count, step, mode == "bicubic", bool(align_corners))
        else:
            x = _nearest(x, axis, count, step, 0.5 if mode == "nearest-exact" else 0.0)
    return x.astype(input.dtype)


def _resizing(
    space: tuple[int, ...], size: Sizes | None, factor: float | Sequence[float] | None
) -> list[tuple[int, float | None]]:
    """For each axis, the new length, and how far apart its elements lie in the input."""
    if size is not None and factor is None:
        return [(count, None) for count in per_axis(size, len(space), "size")]
    if size is not None or factor is None:
        raise InputError("interpolate takes either a size or a scale_factor.")
    factors = factor if isinstance(factor, Sequence) else [factor] * len(space)
    counts = tuple(math.floor(int(old) * f) for old, f in zip(space, factors, strict=False))
    if len(factors) != len(space) or min(counts) < 1:
        raise InputError(f"The sizes {space} cannot be scaled by {factor}.")
    return [(count, 1 / f) for count, f in zip(counts, factors, strict=True)]


def _exact_ratios(mode: str, counts: Sequence[int]) -> tuple[int, ...]:
    """The ratios of a new length to the old at which PyTorch's CPU kernels ignore the factor."""
    if mode == "nearest" and len(counts) == 2 and sum(counts) <= 128:  # its kernel for small images
        return 1, 2
    return (1,) if mode.endswith("linear") else ()


def _nearest(x: Tensor, axis: int, count: int, step: float, offset: float) -> Tensor:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if count % length == 0 and step == length / count:  # a view, whose gradient is a plain sum
        copies = (*before, length, count // length, *after)
        return xp.broadcast_to(xp.expand_dims(x, axis + 1), copies).reshape(*before, count, *after)
    places = (np.arange(count, dtype=np.float32) + offset) * np.float32(step)  # as PyTorch rounds
    return xp.take(x, table(np.minimum(places.astype(np.int64), length - 1), x), axis=axis)


def cubic_weight(d: Any, is_near: bool) -> Any:
    """Keys' kernel with a = -0.75, for distances up to 1 if `is_near`, or else from 1 to 2."""
    return (1.25 * d - 2.25) * d * d + 1 if is_near else ((3.75 - 0.75 * d) * d - 6) * d + 3


def _blended(x: Tensor, axis: int, count: int, step: float, is_cubic: bool, aligns: bool) -> Tensor:
    last = x.shape[axis] - 1
    if count == last + 1 and step == 1:
        return x
    at = np.linspace(0, last, count) if aligns else (np.arange(count) + 0.5) * step - 0.5
    places = np.floor(at) + np.array([-1, 0, 1, 2] if is_cubic else [0, 1])[:, None]
    d = np.abs(at - places)
    cubic = np.where(d <= 1, cubic_weight(d, is_near=True), cubic_weight(d, is_near=False))
    return _weighted_taps(x, axis, places, cubic if is_cubic else 1 - d)


def _filtered(
    x: Tensor, axis: int, count: int, step: float, is_cubic: bool, aligns: bool
) -> Tensor:
    """As in Pillow, the filter widens with the step, and only its part within the image counts."""
    length = int(x.shape[axis])
    if count == length:
        return x
    if aligns:
        step = (length - 1) / (count - 1) if count > 1 else 0
    centres, width = (np.arange(count) + 0.5) * step, max(step, 1)
    radius = width * (2 if is_cubic else 1)
    places = np.floor(centres - radius + 0.5) + np.arange(math.ceil(2 * radius) + 1)[:, None]
    d = np.abs(places + 0.5 - centres) / width
    cubic = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
    weights = cubic * (d < 2) if is_cubic else np.maximum(1 - d, 0)
    weights *= (places >= 0) & (places < length)
    return _weighted_taps(x, axis, places, weights / weights.sum(0))


def _weighted_taps(x: Tensor, axis: int, places: NDArray[Any], weights: NDArray[Any]) -> Tensor:
    """Both tables are (taps, new length)."""
    terms = [
        xp.take(x, table(np.clip(tap, 0, x.shape[axis] - 1).astype(np.int64), x), axis=axis)
        * along(table(weight, x), axis, x)
        for tap, weight in zip(places, weights, strict=True)
    ]
    return sum(terms[1:], terms[0])
