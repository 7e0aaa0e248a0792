"""Resize, one axis after another.

Positions and weights depend only on shapes. So they are constants, made with NumPy, unless a length
is dynamic. Then the same formulas make tensors, in float32.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import CaptureError, InputError
from snuggrad.core.index import exact_quotient, high, low, terms_of
from snuggrad.frontend.base.context import require
from snuggrad.frontend.base.sizes import as_axes, as_size, as_sizes
from snuggrad.onnx.limits import check_size
from snuggrad.onnx.table import UnsupportedError, require_among, rule

Floats = Any  # an array or a tensor

MAX_LENGTH = 1 << 24  # of an axis that is resized, since float32 counts no further
_TIE = 1e-6  # how near to halfway a position counts as halfway, as in ONNX Runtime

_ROUNDINGS: dict[str, Any] = {  # whether a position goes up, given its fractional part
    "round_prefer_floor": lambda part: part > 0.5 + _TIE,
    "round_prefer_ceil": lambda part: part >= 0.5 - _TIE,
    "floor": lambda part: part >= 1,
    "ceil": lambda part: part > 0,
}


def _library(x: Floats) -> Any:
    return sg if isinstance(x, Tensor) else np


def _sources(transformation: str, places: Floats, length: Any, scale: Any) -> Floats:
    """Where in the input each element of the result lies, in the precision of `places`."""
    xp, count = _library(places), places.shape[0]
    if xp is sg:
        length, count = (sg.full((), n, dtype=places.dtype) for n in (length, count))
    match transformation:
        case "half_pixel":
            return (places + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            offset = length / 2 * (1 - count / (length * scale))
            wide = places if xp is sg else places.astype(np.float64)
            return (offset + (wide + 0.5) / scale - 0.5).astype(places.dtype)
        case "pytorch_half_pixel":
            return xp.where(count > 1, (places + 0.5) / scale - 0.5, places)
        case "tf_half_pixel_for_nn":
            return (places + 0.5) / scale
        case "align_corners":
            return places * (length - 1) / xp.maximum(count - 1, 1).astype(places.dtype)
        case "asymmetric":
            return places / scale
    raise UnsupportedError(f"coordinate_transformation_mode={transformation!r} is not supported.")


def _taps(at: Floats, cubic: float | None, stretch: float) -> tuple[Floats, Floats]:
    """The neighbours of each position and their weights, which are linear without `cubic`."""
    xp, radius = _library(at), math.ceil((1 if cubic is None else 2) * stretch)
    places = xp.floor(at) + xp.arange(1 - radius, radius + 1, dtype=at.dtype)[:, None]
    d = xp.abs(at - places) / stretch
    if cubic is None:
        return places, xp.maximum(1 - d, 0)
    near, far = ((cubic + 2) * d - cubic - 3) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
    return places, xp.where(d <= 1, near, xp.where(d < 2, far, 0))


def _taken(x: Tensor, axis: int, places: Floats) -> Tensor:
    xp = _library(places)
    inside = xp.minimum(xp.maximum(places.astype(xp.int64), 0), x.shape[axis] - 1)
    return sg.take(x, sg.asarray(inside), axis=axis)


def _scaled(length: Any, scale: float) -> Any:
    """The product in float32, rounded down. For a dynamic length, a fraction must give the same."""
    if scale == 1:
        return length
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    ratio, size = Fraction(scale).limit_denominator(1 << 12), as_size(length)
    if high(size) <= MAX_LENGTH:
        unit = math.gcd(*(factor for _, factor in terms_of(size)))
        lengths = np.arange(-(-low(size) // unit) * unit, high(size) + 1, unit)
        counts = (lengths.astype(np.float32) * np.float32(scale)).astype(np.int64)
        if np.array_equal(counts, lengths * ratio.numerator // ratio.denominator):
            return length * ratio.numerator // ratio.denominator
    raise CaptureError(f"A scale of {scale} needs a fixed length in place of {length}.")


def _ratio(count: Any, length: Any) -> Any:
    if as_size(count) == as_size(length):
        return 1.0
    if isinstance(count, int) and isinstance(length, int):
        return count / length
    if isinstance(whole := exact_quotient(as_size(count), as_size(length)), int):
        return float(whole)
    return sg.full((), count, dtype=sg.float32) / length


def _targets(lengths: list[Any], scales: Any, sizes: Any, policy: str) -> list[tuple[Any, Any]]:
    """For each axis, its new length and its scale, which is a tensor if it is dynamic."""
    if bool(scales) == bool(sizes):
        raise InputError("It takes either scales or sizes.")
    if scales:
        if not all(0 < s <= MAX_LENGTH for s in scales):
            raise InputError(f"Its scales must be above 0 and at most 2**24, unlike {scales}.")
        return [(_scaled(n, s), s) for n, s in zip(lengths, scales, strict=True)]
    require_among("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if policy == "stretch":
        return [(new, _ratio(new, n)) for n, new in zip(lengths, sizes, strict=True)]
    ratios = [int(new) / int(n) for n, new in zip(lengths, sizes, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * int(n) + 0.5), scale) for n in lengths]


def _require_change(lengths: list[Any], targets: list[tuple[Any, Any]]) -> None:
    """With scales, a call in which no length changes is a copy, so it needs its own program."""
    changes = [
        as_size(count - n) * (1 if scale > 1 else -1)
        for n, (count, scale) in zip(lengths, targets, strict=True)
    ]
    require(sum(changes) - 1, lambda: CaptureError("It changes no length."))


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
    require_among("nearest_mode", nearest_mode, (*_ROUNDINGS, "simple"))
    _sources(coordinate_transformation_mode, np.zeros(1), 1, 1.0)  # refused even if unused
    axes, y = as_axes(axes, x.ndim), x.astype(x.dtype.computed_as)
    lengths = [x.shape[axis] for axis in axes]
    targets = _targets(lengths, scales, sizes, keep_aspect_ratio_policy)
    counts = {axis: count for axis, (count, _) in zip(axes, targets, strict=True)}
    if as_sizes(counts.values()) == as_sizes(lengths):
        return x  # whatever the scales are, as in ONNX Runtime
    check_size("Its result", shape := [counts.get(axis, n) for axis, n in enumerate(x.shape)])
    if any(isinstance(n, int) and n <= 0 for n in shape):
        return sg.zeros(shape, dtype=x.dtype)
    if scales:
        _require_change(lengths, targets)
    for axis, length, (count, scale) in zip(axes, lengths, targets, strict=True):
        if not isinstance(scale, Tensor) and scale == 1:
            continue
        for n in (length, count):
            require(
                MAX_LENGTH - as_size(n),
                lambda: InputError(f"It resizes {length} to {count}, but the limit is 2**24."),  # noqa: B023
            )
        if isinstance(length, int) and isinstance(count, int):
            # Nearest is in float32, as the scale is, so that 1 / 0.2 is 5 and not less.
            places = np.arange(count, dtype=np.float32 if mode == "nearest" else np.float64)
            at = _sources(coordinate_transformation_mode, places, length, places.dtype.type(scale))
            at = at.astype(np.float64)
        elif (mode, coordinate_transformation_mode) == ("nearest", "half_pixel_symmetric"):
            raise CaptureError("Its ties are decided in float64, so it needs fixed lengths.")
        else:
            steps = sg.arange(count).astype(sg.float32)
            at = _sources(coordinate_transformation_mode, steps, length, scale)
        if mode == "nearest":
            whole = _library(at).floor(at)
            rounding = nearest_mode
            if rounding == "simple":  # that of opset 10
                rounding = "ceil" if scale < 1 else "floor"
            y = _taken(y, axis, whole + _ROUNDINGS[rounding](at - whole))
            continue
        stretch = max(1 / float(scale), 1) if antialias else 1
        places, weights = _taps(at, cubic_coeff_a if mode == "cubic" else None, stretch)
        if exclude_outside:
            weights = weights * ((places >= 0) & (places < length))
        weights = (weights / weights.sum(0)).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        y = sg.sum(_taken(y, axis, places) * sg.asarray(weights, dtype=y.dtype), axis)
    return y.astype(x.dtype)
