"""float32 exp, log, tanh and erf as vector code, for CPUs, whose C library works a lane at a time.

The coefficients are minimax fits, lowest power first. Each function is within 2 ulps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from snuggrad.core.dtypes import float32, int32
from snuggrad.core.operators import Op
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value

# ln 2 in two parts. The first has so few bits that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
_EXP = (0.49999994, 0.1666652, 0.041668393, 0.008368781, 0.0013814467)
# (log(1 + m) - m) / m**2 for 1 + m between sqrt(1/2) and sqrt(2)
_LOG = (
    *(-0.49999988, 0.33333325, -0.25001583, 0.20001976, -0.16609077),
    *(0.1418178, -0.13242976, 0.12904692, -0.0762211),
)
# (tanh(x) / x - 1) / x**2 in x**2, for |x| <= 0.625
_TANH = (-0.33333284, 0.13331491, -0.053743497, 0.020650586, -0.0057170447)
# erf(x) / x - 1 in x**2, for |x| <= 1
_ERF = (0.12837917, -0.37612626, 0.112836, -0.026854444, 0.0051895357, -0.0008020842, 7.889123e-05)
# log(erfc(1 + t)) for t from 0 to 3
_LOG_ERFC = (
    *(-1.8496056, -2.6389668, -0.8431183, -0.041500688),
    *(0.009890893, -0.0018261635, 0.00018557407),
)


def _polynomial(code: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    result = code.literal(coefficients[-1], float32, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = code.multiply_add(result, x, coefficient)
    return result


def _at_most(code: Builder, x: Value, limit: float) -> Value:
    return code.select(code.less(limit, x), limit, x)  # NaN passes


def _exp_parts(code: Builder, x: Value) -> tuple[Value, Value]:
    """`m` and the integer `n` for which exp(x) = m * 2**n."""
    rounded = code.multiply_add(x, math.log2(math.e), _ROUNDER)
    n = code.subtract(rounded, _ROUNDER)
    r = code.multiply_add(n, -_LN2_LOW, code.multiply_add(n, -_LN2_HIGH, x))
    tail = code.multiply_add(code.multiply(r, r), _polynomial(code, r, _EXP), r)
    exponent = code.subtract(code.reinterpret(rounded, int32), float32.encode(_ROUNDER))
    return code.add(tail, 1), exponent


def _scaled(code: Builder, x: Value, exponent: Value) -> Value:
    power = code.apply(Op.SHIFT_LEFT, code.add(exponent, 127), 23)
    return code.multiply(x, code.reinterpret(power, float32))


def _exp(code: Builder, x: Value) -> Value:
    # Masked scores are -inf, and arithmetic that underflows is very slow, so they take no part.
    vanishes = code.less(x, -104.0)
    mantissa, n = _exp_parts(code, code.select(vanishes, 0, _at_most(code, x, 89.0)))
    half = code.apply(Op.SHIFT_RIGHT, n, 1)  # 2**n itself may not be a normal number
    result = _scaled(code, _scaled(code, mantissa, half), code.subtract(n, half))
    return code.select(vanishes, 0, result)


def _log(code: Builder, x: Value) -> Value:
    is_tiny = code.less(x, 2.0**-126)
    bits = code.reinterpret(code.select(is_tiny, code.multiply(x, 2.0**23), x), int32)
    n = code.apply(Op.SHIFT_RIGHT, code.subtract(bits, float32.encode(math.sqrt(0.5))), 23)
    m = code.reinterpret(code.subtract(bits, code.apply(Op.SHIFT_LEFT, n, 23)), float32)
    m = code.subtract(m, 1)
    n = code.convert(code.select(is_tiny, code.subtract(n, 23), n), float32)
    small = code.multiply_add(
        code.multiply(m, m), _polynomial(code, m, _LOG), code.multiply(n, _LN2_LOW)
    )
    result = code.multiply_add(n, _LN2_HIGH, code.add(small, m))
    result = code.select(code.less(x, math.inf), result, x)
    result = code.select(code.less(x, 0), math.nan, result)
    return code.select(code.equal(x, 0), -math.inf, result)


def _tanh(code: Builder, x: Value) -> Value:
    size = _at_most(code, code.apply(Op.ABS, x), 10.0)
    square = code.multiply(size, size)
    near = code.multiply_add(code.multiply(size, square), _polynomial(code, square, _TANH), size)
    grown = _scaled(code, *_exp_parts(code, code.add(size, size)))
    far = code.subtract(1, code.apply(Op.DIVIDE, 2, code.add(grown, 1)))
    return code.apply(Op.COPYSIGN, code.select(code.less(size, 0.625), near, far), x)


def _erf(code: Builder, x: Value) -> Value:
    size = _at_most(code, code.apply(Op.ABS, x), 4.0)
    near = code.multiply_add(size, _polynomial(code, code.multiply(size, size), _ERF), size)
    log_rest = _polynomial(code, code.subtract(size, 1), _LOG_ERFC)
    far = code.subtract(1, _scaled(code, *_exp_parts(code, log_rest)))
    return code.apply(Op.COPYSIGN, code.select(code.less(size, 1), near, far), x)


FUNCTIONS: dict[Op, Callable[[Builder, Value], Value]] = {
    Op.EXP: _exp,
    Op.LOG: _log,
    Op.TANH: _tanh,
    Op.ERF: _erf,
}
