"""The gamma function, the tails of the error function and Bessel functions, from arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial, chebyshev

from snuggrad.pytorch.rules.common import Rule, differentiable, widely, xp

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_ROOT_PI = math.sqrt(math.pi)


def _horner(coefficients: Any, x: Any) -> Any:
    return functools.reduce(lambda total, c: total * x + float(c), coefficients[::-1], 0.0)


@functools.cache
def _fitted(function: Callable[[float], float], degree: int) -> Any:
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(function), degree))


def _approximated(function: Callable[[float], float], t: Any) -> Any:
    """A smooth function on [-1, 1], by the polynomial through its values at Chebyshev's points."""
    return _horner(_fitted(function, 26 if t.dtype is xp.float64 else 13), t)


# The gamma function: recurrence up to where the asymptotic series hold, and reflection below zero.


def _steps(x: Any, order: int = 0) -> int:
    return order + (12 if x.dtype is xp.float64 else 3)


def _angle(x: Any) -> Any:
    return (x - xp.round(x)) * math.pi


@differentiable(lambda g, _, x: g * _polygamma(x, 0))
def _lgamma(x: Any) -> Any:
    y, product = abs(x), xp.ones_like(x)
    for _ in range(steps := _steps(x)):
        y, product = xp.where(y < steps, y + 1, y), xp.where(y < steps, product * y, product)
    series = _horner([b / (k * (k - 1)) for k, b in _BERNOULLI.items()], 1 / (y * y)) / y
    value = (y - 0.5) * (xp.log(y) - 1) + (math.log(math.tau) - 1) / 2 + series - xp.log(product)
    value = xp.where((x == 1) | (x == 2), 0, value)
    reflected = math.log(math.pi) - xp.log(-x) - xp.log(abs(xp.sin(_angle(x)))) - value
    return xp.where(xp.isinf(x), math.inf, xp.where(x < 0, reflected, value))


@differentiable(lambda g, _, x, n: g * _polygamma(x, n + 1))
def _polygamma(x: Any, n: int) -> Any:
    y, sign, factorial = xp.where(x < 0, 1 - x, x), (-1) ** (n + 1), float(math.factorial(n))
    near = sum((1 / (y + k) ** (n + 1) for k in range(1, _steps(x, n))), 1 / y ** (n + 1))
    y = y + _steps(x, n)
    terms = [b * math.factorial(k + n - 1) / math.factorial(k) for k, b in _BERNOULLI.items()]
    series = (factorial / 2 + _horner(terms, 1 / (y * y)) / y) / y
    far = (series + factorial / n) / y**n if n else series - xp.log(y)
    value = sign * (factorial * near + far)
    slope = Polynomial([0, math.pi])  # the derivatives of pi * cot(pi * x), in that cotangent
    for _ in range(n):
        slope = slope.deriv() * Polynomial([-math.pi, 0, -math.pi])
    cosine = xp.sin((0.5 - abs(x - xp.round(x))) * math.pi)  # which is exact at its zeros
    reflected = -sign * value - _horner(slope.coef, cosine / xp.sin(_angle(x)))
    reflected = xp.where(x == xp.floor(x), sign * math.inf if n else math.nan, reflected)
    return xp.where(x < 0, reflected, value)


# The error function


def _flattened_erfcx(t: float) -> float:
    """`(1 + 2x) * erfcx(x)`, which varies little, where `t` is `(x - 3) / (x + 3)`."""
    if (x := 3 * (1 + t) / (1 - t)) < 3:
        return (1 + 2 * x) * math.exp(x * x) * math.erfc(x)
    fraction = functools.reduce(lambda rest, k: x + k / 2 / rest, range(100, 0, -1), x)
    return (1 + 2 * x) / (fraction * _ROOT_PI)


def _tail(x: Any) -> Any:
    """`erfcx` for `x >= 0`."""
    return _approximated(_flattened_erfcx, 1 - 6 / (x + 3)) / (1 + 2 * x)


@differentiable(lambda g, result, x: 2 * g * (x * result - 1 / _ROOT_PI))
def _erfcx(x: Any) -> Any:
    return xp.where(x < 0, 2 * xp.exp(x * x) - _tail(abs(x)), _tail(abs(x)))


@differentiable(lambda g, _, x: g * xp.exp(-x * x) * (-2 / _ROOT_PI))
def _erfc(x: Any) -> Any:
    tail = xp.exp(-x * x) * _tail(abs(x))
    return xp.where(abs(x) < 0.5, 1 - xp.erf(x), xp.where(x < 0, 2 - tail, tail))


@differentiable(lambda g, _, x: g * math.sqrt(2 / math.pi) / _erfcx(x * -math.sqrt(0.5)))
def _log_ndtr(x: Any) -> Any:
    z = x * math.sqrt(0.5)
    return xp.where(x < -1, xp.log(_tail(abs(z)) / 2) - z * z, xp.log1p(_erfc(z) / -2))


def _inverse_erf(x: Any, rest: Any) -> Any:
    """Newton's method from Winitzki's estimate. `rest` is `1 - abs(x)`, without its rounding."""
    size = abs(x)
    logarithm = xp.where(size < 0.5, xp.log1p(-size), xp.log(rest))
    spread = -(logarithm + xp.log1p(size)) / 0.147
    middle = (2 / math.pi - spread * 0.147**2 / 2) / 0.147
    z = xp.sqrt(xp.maximum(xp.sqrt(middle * middle + spread) - middle, 0))
    for _ in range(4 if x.dtype is xp.float64 else 2):
        central = (size - xp.erf(z)) * xp.exp(z * z)
        outer = (xp.log(_tail(z)) - z * z - logarithm) * _tail(z)
        z = z + xp.where(size < 0.5, central, outer) * (_ROOT_PI / 2)
    return xp.copysign(xp.where(rest == 0, math.inf, z), x)


@differentiable(lambda g, result, _: g * xp.exp(result * result) * (_ROOT_PI / 2))
def _erfinv(x: Any) -> Any:
    return _inverse_erf(x, 1 - abs(x))


@differentiable(lambda g, result, _: g * xp.exp(result * result / 2) * math.sqrt(math.tau))
def _ndtri(p: Any) -> Any:
    return _inverse_erf(2 * p - 1, 2 * xp.minimum(p, 1 - p)) * math.sqrt(2)


# Modified Bessel functions of the first kind, times `exp(-abs(x))`


def _bessel_integral(order: int, x: float) -> float:
    angles = (np.arange(4096) + 0.5) * (math.pi / 4096)
    weights = np.exp(-2 * x * np.sin(angles / 2) ** 2) * np.sin(angles) ** (2 * order)
    return float(weights.mean())  # of the function, divided by `x ** order`


@functools.cache
def _bessel_pieces(order: int) -> list[Callable[[float], float]]:
    """Functions of [-1, 1] for `x` up to 2, up to 8, and beyond."""
    return [
        lambda t: _bessel_integral(order, t + 1),
        lambda t: _bessel_integral(order, 3 * t + 5),
        lambda t: _bessel_integral(order, x := 16 / (t + 1)) * x ** (order + 0.5),
    ]


def _scaled_bessel(x: Any, order: int) -> Any:
    size = abs(x)
    places = size - 1, (size - 5) / 3, 16 / size - 1
    near, middle, far = map(_approximated, _bessel_pieces(order), places)
    value = xp.where(size <= 2, near, middle) * (size if order else 1)
    value = xp.where(size <= 8, value, far / xp.sqrt(size))
    return xp.copysign(value, x) if order else value


@differentiable(lambda g, result, x: g * (_i1e(x) - xp.sign(x) * result))
def _i0e(x: Any) -> Any:
    return _scaled_bessel(x, 0)


def _i1e_gradient(g: Any, result: Any, x: Any) -> Any:
    return g * xp.where(x == 0, 0.5, _i0e(x) - result * (xp.sign(x) + 1 / x))


@differentiable(_i1e_gradient)
def _i1e(x: Any) -> Any:
    return _scaled_bessel(x, 1)


def _of_floats(function: Rule) -> Rule:
    return lambda x: function(widely(x))


RULES: dict[str, Rule] = {
    "lgamma": _of_floats(_lgamma),
    "digamma": lambda x: _polygamma(widely(x), 0),
    "polygamma": lambda n, x: _polygamma(widely(x), n),
    "erfc": _of_floats(_erfc),
    "erfinv": _of_floats(_erfinv),
    "special_erfcx": _of_floats(_erfcx),
    "special_log_ndtr": _of_floats(_log_ndtr),
    "special_ndtri": _of_floats(_ndtri),
    "i0 special_modified_bessel_i0": _of_floats(lambda x: _i0e(x) * xp.exp(abs(x))),
    "special_i1 special_modified_bessel_i1": _of_floats(lambda x: _i1e(x) * xp.exp(abs(x))),
    "special_i0e": _of_floats(_i0e),
    "special_i1e": _of_floats(_i1e),
}
