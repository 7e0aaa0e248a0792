"""Elementwise operators whose decomposition has another gradient at a pole, a bound or a tie."""

from __future__ import annotations

import math
from typing import Any

from snuggrad.pytorch.rules.common import Rule, binary, differentiable, widely, xp


def _broadcast(function: Rule) -> Rule:
    """Numbers become tensors, so that each operand has a gradient of the result's shape."""

    def rule(*operands: Any) -> Any:
        like = next(x for x in operands if hasattr(x, "dtype"))
        dtype = like.dtype.computed_as if like.dtype.is_float else xp.float32
        tensors = (
            x.astype(dtype) if hasattr(x, "dtype") else xp.full((), x, dtype=dtype)
            for x in operands
        )
        return function(*xp.broadcast_arrays(*tensors))

    return rule


def _times_logarithm(logarithm: Rule, offset: int) -> Rule:
    def value(x: Any, y: Any) -> Any:
        return xp.where((x == 0) & ~xp.isnan(y), 0, x * logarithm(y))

    def gradient(g: Any, _: Any, x: Any, y: Any) -> Any:
        return xp.where((x == 0) & (y <= -offset), 0, value(g, y)), g * x / (y + offset)

    return binary(_broadcast(differentiable(gradient)(value)))


@differentiable(lambda g, _, x: -g * (1 + xp.log(x)))
def _entropy(x: Any) -> Any:
    return xp.where(x == 0, 0, xp.where(x < 0, -math.inf, -x * xp.log(x)))


def _logit_gradient(g: Any, _: Any, x: Any, eps: float | None) -> Any:
    if eps is None or eps < 0:
        return xp.where((x < 0) | (x > 1), math.nan, g / (x * (1 - x)))
    return xp.where((x < eps) | (x > 1 - eps), 0, g / (x * (1 - x)))


@differentiable(_logit_gradient)
def _logit(x: Any, eps: float | None) -> Any:
    if eps is not None and eps >= 0:
        x = xp.where(x < eps, eps, xp.where(x > 1 - eps, 1 - eps, x))
    return xp.log(x / (1 - x))


def _sinc(x: Any) -> Any:
    is_zero = x * x == 0
    angle = xp.where(is_zero, 1, x) * math.pi
    return xp.where(is_zero, 1, xp.sin(angle) / angle)


def _clamp(x: Any, low: Any, high: Any) -> Any:
    """A NaN gets no gradient, nor does a lower bound that reaches the upper one."""
    if not x.dtype.is_float:
        return xp.clip(x, low, high)
    if hasattr(low, "dtype") and hasattr(high, "dtype"):
        gets_none = (low == high) & (x < low)
        low = xp.where(gets_none, low.detach(), low)
    low, high = (
        xp.where(xp.isnan(end), end.detach(), end) if hasattr(end, "dtype") else end
        for end in (low, high)
    )
    return xp.clip(xp.where(xp.isnan(x), x.detach(), x), low, high)


def _celu(x: Any, alpha: float) -> Any:
    x = widely(x)
    return xp.where(x > 0, x, alpha * xp.expm1(xp.where(x > 0, 0, x) / alpha))


def _prelu(x: Any, weight: Any) -> Any:
    return xp.where(x > 0, x, weight * xp.where(x > 0, 0, x))


RULES: dict[str, Rule] = {
    "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other": _times_logarithm(xp.log, 0),
    "special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar": (
        _times_logarithm(xp.log1p, 1)
    ),
    "special_entr": lambda x: _entropy(widely(x)),
    "logit": lambda x, eps: _logit(widely(x), eps),
    "sinc": lambda x: _sinc(widely(x)),
    "clamp clamp.Tensor": _clamp,
    "celu": _celu,
    "_prelu_kernel": _prelu,
}
