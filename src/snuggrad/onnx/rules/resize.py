"""Resize, one axis after another. Positions and weights depend only on shapes, so are constants."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import InputError
from snuggrad.frontend.base.sizes import as_axes
from snuggrad.onnx.limits import check_size
from snuggrad.onnx.table import UnsupportedError, require_among, rule

Floats = NDArray[Any]

MAX_LENGTH = 1 << 24  # of an axis that is resized, since float32 counts no further
_TIE = 1e-6  # how near to halfway a position counts as halfway, as in ONNX Runtime

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(transformation: str, length: int, count: int, scale: Any) -> Any:
    """Where in the input each element of the result lies, in the precision of `scale`."""
    places = np.arange(count, dtype=scale.dtype)
    match transformation:
        case "half_pixel":
            return (places + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            offset = length / 2 * (1 - count / (length * scale))
            return (offset + (places.astype(np.float64) + 0.5) / scale - 0.5).astype(scale.dtype)
        case "pytorch_half_pixel":
            return (places + 0.5) / scale - 0.5 if count > 1 else places
        case "tf_half_pixel_for_nn":
            return (places + 0.5) / scale
        case "align_corners":
            return places * (length - 1) / (count - 1) if count > 1 else places
        case "asymmetric":
            return places / scale
    raise UnsupportedError(f"coordinate_transformation_mode={transformation!r} is not supported.")


def _taps(at: Floats, cubic: float | None, stretch: float) -> tuple[Floats, Floats]:
    """The neighbours of each position and their weights, which are linear without `cubic`."""
    radius = math.ceil((1 if cubic is None else 2) * stretch)
    places = np.floor(at) + np.arange(1 - radius, radius + 1)[:, None]
    d = np.abs(at - places) / stretch
    if cubic is None:
        return places, np.maximum(1 - d, 0)
    near, far = ((cubic + 2) * d - cubic - 3) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
    return places, np.where(d <= 1, near, np.where(d < 2, far, 0))


def _taken(x: Tensor, axis: int, places: Floats) -> Tensor:
    inside = np.clip(places, 0, x.shape[axis] - 1).astype(np.int64)
    return sg.take(x, sg.asarray(inside), axis=axis)


def _targets(lengths: list[Any], scales: Any, sizes: Any, policy: str) -> list[tuple[int, float]]:
    """For each axis, its new length and its scale. One that stays may be dynamic."""
    if bool(scales) == bool(sizes):
        raise InputError("It takes either scales or sizes.")
    if scales:
        if not all(0 < s <= MAX_LENGTH for s in scales):
            raise InputError(f"Its scales must be above 0 and at most 2**24, unlike {scales}.")
        pairs = zip(lengths, scales, strict=True)
        return [(n if s == 1 else int(np.float32(int(n)) * np.float32(s)), s) for n, s in pairs]
    ratios = [1.0 if new == n else int(new) / int(n) for n, new in zip(lengths, sizes, strict=True)]
    require_among("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * int(n) + 0.5), scale) for n in lengths]


@rule("Resize", host="scales sizes")
def resize(
    x: Tensor,
    roi: Tensor | None = None,  # this and `extrapolation_value` are for a mode that is refused
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    require_among("mode", mode, ("nearest", "linear", "cubic") if x.dtype.is_float else ["nearest"])
    require_among("nearest_mode", nearest_mode, _ROUNDINGS)
    _sources(coordinate_transformation_mode, 1, 1, np.float32(1))  # refused even if unused
    axes, y = as_axes(axes, x.ndim), x.astype(x.dtype.computed_as)
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    counts = {axis: count for axis, (count, _) in zip(axes, targets, strict=True)}
    if all(count == x.shape[axis] for axis, count in counts.items()):
        return x  # whatever the scales are, as in ONNX Runtime
    check_size("Its result", shape := [counts.get(axis, n) for axis, n in enumerate(x.shape)])
    if any(isinstance(n, int) and n <= 0 for n in shape):
        return sg.zeros(shape, dtype=x.dtype)
    for axis, (count, scale) in zip(axes, targets, strict=True):
        if scale == 1:
            continue
        if max(length := int(x.shape[axis]), count) > MAX_LENGTH:
            raise InputError(f"It resizes {length:,} to {count:,}, but the limit is 2**24.")
        if mode == "nearest":  # in float32, as the scale is, so that 1 / 0.2 is 5 and not less
            at = _sources(coordinate_transformation_mode, length, count, np.float32(scale))
            y = _taken(y, axis, _ROUNDINGS[nearest_mode](at.astype(np.float64)))
            continue
        at = _sources(coordinate_transformation_mode, length, count, np.float64(scale))
        stretch = max(1 / scale, 1) if antialias else 1
        places, weights = _taps(at, cubic_coeff_a if mode == "cubic" else None, stretch)
        if exclude_outside:
            weights = weights * ((places >= 0) & (places < length))
        weights = (weights / weights.sum(0)).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        y = sg.sum(_taken(y, axis, places) * sg.asarray(weights, dtype=y.dtype), axis)
    return y.astype(x.dtype)
