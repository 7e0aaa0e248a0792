"""Real functions of integers, truncated to integers, on a device without float64.

float32 holds only 24 bits of an integer, so the exact part is done in integers.
"""

from __future__ import annotations

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.runtime.registry import get_device

Axes = tuple[int, ...]
ROOTS_BELOW = 3e9  # whose squares fit an int64


def has_float64(x: Tensor) -> bool:
    return get_device(x.device).target.has_float64


def mean(x: Tensor, axes: Axes) -> Tensor:
    """Quotients and remainders are summed apart, so that no sum overflows."""
    x = x.astype(sg.uint64 if x.dtype is sg.uint64 else sg.int64)
    count = sg.maximum(sg.sum(sg.ones_like(x), axes, keepdims=True), 1)
    rest = sg.sum(x % count, axes, keepdims=True)
    floor = sg.sum(x // count, axes, keepdims=True) + rest // count
    return sg.where((floor < 0) & (rest % count != 0), floor + 1, floor)


def _root(square: Tensor, estimate: Tensor) -> Tensor:
    """One step of Newton's method from a float32 estimate is at most one too high."""
    root = sg.maximum(estimate.astype(sg.int64), 1)
    root = (root + square // root) // 2
    root = sg.where(root * root > square, root - 1, root)
    return sg.where(estimate < ROOTS_BELOW, root, estimate.astype(sg.int64))


def norm(x: Tensor, axes: Axes) -> Tensor:
    square, rough = (sg.sum(x.astype(t) ** 2, axes, keepdims=True) for t in (sg.int64, sg.float32))
    return _root(square, sg.sqrt(rough))


def log_sum_exp(x: Tensor, top: Tensor, axes: Axes) -> Tensor:
    """`top` is the maximum."""
    below = -(top.astype(sg.uint64) - x.astype(sg.uint64)).astype(sg.float32)
    excess = sg.log(sg.sum(sg.exp(below), axes, keepdims=True))
    whole = top.astype(sg.int64) + excess.astype(sg.int64)
    return sg.where((whole < 0) & (excess > 0), whole + 1, whole)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """Whole powers and square roots are exact. The others are as good as float32."""
    wide, exponent = base.astype(sg.int64), exponent.astype(sg.float32)
    rough = base.astype(sg.float32) ** exponent
    nearest = sg.round(rough)  # a driver's `pow` may fall just short of a whole result
    result = sg.where(sg.abs(rough - nearest) <= 2.0**-22 * sg.abs(nearest), nearest, rough)
    is_whole = (exponent == sg.floor(exponent)) & (exponent >= 0) & (exponent < 64)
    exact = wide ** sg.where(is_whole, exponent, 0).astype(sg.int64)
    is_root = (exponent == 0.5) & (base >= 0)
    return sg.where(is_whole, exact, sg.where(is_root, _root(wide, rough), result.astype(sg.int64)))
