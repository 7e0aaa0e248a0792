"""Operators on each element."""

from __future__ import annotations

import math
import operator
from typing import Any

from snuggrad.core.operators import Op
from snuggrad.frontend.base.handle import wrap
from snuggrad.frontend.base.operands import promoted
from snuggrad.frontend.control_flow import while_loop
from snuggrad.graph import build
from snuggrad.pytorch.rules.common import (
    Rule,
    binary,
    differentiable,
    is_bool,
    power,
    scaled,
    unary,
    widely,
    xp,
)

_UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor isinf isnan log
log10 log1p log2 reciprocal round signbit sin sinh sqrt tan tanh trunc"""


def _add(a: Any, b: Any, *, alpha: Any) -> Any:
    return a | b if is_bool(a, b) and alpha else a + scaled(b, alpha)


def _no_gradient(g: Any, _: Any, *operands: Any) -> Any:
    return [xp.zeros_like(x) for x in operands if hasattr(x, "dtype")]


@differentiable(_no_gradient)
def _truncated_quotient(a: Any, b: Any) -> Any:
    return xp.trunc(a / b)


def _divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode != "trunc":
        return a // b if rounding_mode else a / b
    if (quotient := a // b).dtype.is_float:
        return _truncated_quotient(a, b)
    return xp.where((quotient < 0) & (a % b != 0), quotient + 1, quotient)


def _fmod(a: Any, b: Any) -> Any:
    operands = promoted([a, b])
    if operands[0].dtype.is_float:
        return wrap(build.elementwise(Op.FMOD, *operands))
    rest = abs(a) % abs(b)
    return xp.where(a < 0, -rest, rest)


def _round(x: Any, *, decimals: int) -> Any:
    if not x.dtype.is_float:
        return x.copy()
    x, scale = widely(x), 10.0 ** abs(decimals)
    return xp.round(x / scale) * scale if decimals < 0 else xp.round(x * scale) / scale


def _ignoring_nan(is_better: Rule) -> Rule:
    return lambda a, b: xp.where(is_better(a, b) | (b != b), a, b)


@differentiable(lambda g, _, a, b: (xp.where(a != b, g, 0), None))
def _next(a: Any, b: Any) -> Any:
    return xp.nextafter(a, b)


def _ldexp(x: Any, exponent: Any) -> Any:
    """In two steps, since the power alone may be out of range."""
    exponent = exponent.astype(xp.result_type(widely(x), widely(exponent)))
    half = xp.trunc(xp.clip(exponent.detach(), -4096, 4096) / 2)
    return widely(x) * 2.0**half * 2.0 ** (exponent - half)


def _frexp(x: Any) -> Any:
    is_plain = xp.isfinite(x) & (x != 0)
    size = xp.where(is_plain, abs(widely(x.detach())), 0.5)
    exponent = xp.floor(xp.log2(size))  # which rounding may put off by one
    rest = _ldexp(size, -exponent)
    exponent = exponent + (rest >= 1) + (rest >= 2)
    return _ldexp(x, -exponent), exponent


def _gcd(a: Any, b: Any) -> Any:
    """Euclid's algorithm, until every element is done."""
    pair = tuple(abs(x) for x in xp.broadcast_arrays(a, b))

    def step(pair: Any) -> Any:
        a, b = pair
        return xp.where(b == 0, a, b), xp.where(b == 0, b, a % b)

    return while_loop(lambda pair: xp.any(pair[1] != 0), step, pair)[0]


def _lcm(a: Any, b: Any) -> Any:
    return abs(a // xp.maximum(_gcd(a, b), 1) * b)


def _shifts(name: str, short: str) -> str:
    return f"{name}.Tensor {name}.Tensor_Scalar {name}.Scalar_Tensor {short}.Tensor {short}.Scalar"


RULES: dict[str, Rule] = {
    **{name: unary(getattr(xp, name)) for name in _UNARY.split()},
    **{
        f"{name}.Tensor {name}.Scalar": binary(getattr(operator, name))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    "sign": lambda x: x.copy() if is_bool(x) else xp.where(x == x, xp.sign(x), 0),
    "neg": unary(xp.negative),
    "rsqrt": lambda x: 1 / xp.sqrt(x),
    "bitwise_not": unary(xp.bitwise_invert),
    "logical_not": lambda x: ~x.astype(xp.bool),
    "logical_and": lambda a, b: a.astype(xp.bool) & b.astype(xp.bool),
    "logical_or": lambda a, b: a.astype(xp.bool) | b.astype(xp.bool),
    "logical_xor": lambda a, b: a.astype(xp.bool) ^ b.astype(xp.bool),
    "bitwise_and.Tensor bitwise_and.Scalar": binary(operator.and_),
    "bitwise_or.Tensor bitwise_or.Scalar": binary(operator.or_),
    "bitwise_xor.Tensor bitwise_xor.Scalar": binary(operator.xor),
    "add.Tensor": _add,
    "add.Scalar": lambda a, b, alpha: _add(a, b, alpha=alpha),
    "sub.Tensor": lambda a, b, *, alpha: a - scaled(b, alpha),
    "sub.Scalar": lambda a, b, alpha: a - scaled(b, alpha),
    "mul.Tensor mul.Scalar": lambda a, b: a & b if is_bool(a, b) else a * b,
    "div.Tensor div.Scalar": binary(operator.truediv),
    "div.Tensor_mode div.Scalar_mode": _divide,
    "remainder.Tensor remainder.Scalar": binary(operator.mod),
    "fmod.Tensor fmod.Scalar": _fmod,
    "pow.Tensor_Scalar": power,
    "pow.Tensor_Tensor pow.Scalar": binary(operator.pow),
    "atan2": binary(xp.atan2),
    "maximum": binary(xp.maximum),
    "minimum": binary(xp.minimum),
    "where.self": lambda condition, a, b: xp.where(condition, a, b),
    "prims.convert_element_type": lambda x, dtype: x.astype(dtype),
    "_to_copy": lambda x, *, dtype: x.astype(dtype),
    # Where a `detach` stops a gradient, gradients.py has put one of the two operators below.
    "clone alias detach lift_fresh_copy": lambda x: x.copy(),
    "copy": lambda x, source: xp.broadcast_to(source, x.shape).astype(x.dtype),
    "snuggrad.stop_gradient": lambda x: x.detach(),
    "snuggrad.overwritten": differentiable(lambda g, *_: (g, None))(lambda old, new: new.copy()),
    "round.decimals": _round,
    "exp2": lambda x: 2.0 ** widely(x),
    "angle": lambda x: xp.where(
        x != x, widely(x).detach(), xp.where(x < 0, xp.full_like(widely(x), math.pi), 0)
    ),
    "fmax": _ignoring_nan(operator.ge),
    "fmin": _ignoring_nan(operator.le),
    "hypot": binary(xp.hypot),
    "copysign.Tensor copysign.Scalar": binary(xp.copysign),
    "nextafter": lambda a, b: _next(*xp.broadcast_arrays(a, b)),
    "ldexp.Tensor": _ldexp,
    "frexp.Tensor": _frexp,
    "gcd": _gcd,
    "lcm": _lcm,
    _shifts("bitwise_left_shift", "__lshift__"): binary(operator.lshift),
    _shifts("bitwise_right_shift", "__rshift__"): binary(operator.rshift),
}
