"""Vectorised float32 math (exp, log, tanh, ...), since a CPU's C library is scalar.

Coefficients are minimax fits or Taylor series, lowest power first. docs/arrays.md has the errors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from snuggrad.core.dtypes import float32, float64, int32, int64
from snuggrad.core.operators import Op
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value

# ln 2 in two parts. The first has so few bits that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
_EXP = (0.49999994, 0.1666652, 0.041668393, 0.008368781, 0.0013814467)
# The same, closely enough to be used without the leading 1
_EXPM1 = (0.5, 0.16666666, 0.041666493, 0.008333545, 0.0013932327, 0.00019762487)
# (sin(r) / r - 1) / r**2 and (cos(r) - 1) / r**2 in r**2, for |r| <= 0.8
_SIN = (-0.16666654, 0.008332098, -0.00019506023)
_COS = (-0.5, 0.04166664, -0.001388713, 2.441208e-05)
_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)  # their sum
_LARGEST_ANGLE = 2.0**18  # beyond it, those three parts are too few
# In float64: log2((1 + s) / (1 - s)) / s in s**2, and 2**r
_LOG2 = tuple(2 / math.log(2) / (2 * k + 1) for k in range(7))
_EXP2 = tuple(math.log(2) ** k / math.factorial(k) for k in range(9))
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
    result = code.literal(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = code.multiply_add(result, x, coefficient)
    return result


def _at_most(code: Builder, x: Value, limit: float) -> Value:
    return code.select(code.less(limit, x), limit, x)  # NaN passes


def _between(code: Builder, x: Value, least: float, most: float) -> Value:
    return _at_most(code, code.select(code.less(x, least), least, x), most)


def _nearest_integer(code: Builder, x: Value, factor: float) -> tuple[Value, Value]:
    """The integer nearest to `x * factor`, as a float and as an int32."""
    rounded = code.multiply_add(x, factor, _ROUNDER)
    whole = code.subtract(code.reinterpret(rounded, int32), float32.encode(_ROUNDER))
    return code.subtract(rounded, _ROUNDER), whole


def _expm1_parts(code: Builder, x: Value, coefficients: Sequence[float]) -> tuple[Value, Value]:
    """`t` and the integer `n` for which exp(x) = (1 + t) * 2**n."""
    n, exponent = _nearest_integer(code, x, math.log2(math.e))
    r = code.multiply_add(n, -_LN2_LOW, code.multiply_add(n, -_LN2_HIGH, x))
    return code.multiply_add(code.multiply(r, r), _polynomial(code, r, coefficients), r), exponent


def _exp_parts(code: Builder, x: Value) -> tuple[Value, Value]:
    """`m` and the integer `n` for which exp(x) = m * 2**n."""
    tail, exponent = _expm1_parts(code, x, _EXP)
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


def _expm1(code: Builder, x: Value) -> Value:
    tail, n = _expm1_parts(code, _between(code, x, -18.0, 89.0), _EXPM1)
    half = _scaled(code, code.literal(1, float32), code.subtract(n, 1))  # 2**n may overflow
    result = code.multiply(code.multiply_add(half, tail, code.subtract(half, 0.5)), 2)
    return code.apply(Op.COPYSIGN, code.select(code.equal(n, 0), tail, result), x)


def _log_parts(code: Builder, x: Value) -> tuple[Value, Value]:
    """`m` and the whole number `n` for which x = (1 + m) * 2**n, with 1 + m near 1."""
    is_tiny = code.less(x, 2.0**-126)
    bits = code.reinterpret(code.select(is_tiny, code.multiply(x, 2.0**23), x), int32)
    n = code.apply(Op.SHIFT_RIGHT, code.subtract(bits, float32.encode(math.sqrt(0.5))), 23)
    m = code.reinterpret(code.subtract(bits, code.apply(Op.SHIFT_LEFT, n, 23)), float32)
    return code.subtract(m, 1), code.convert(code.select(is_tiny, code.subtract(n, 23), n), float32)


def _with_ends_of_log(code: Builder, x: Value, result: Value) -> Value:
    result = code.select(code.less(x, math.inf), result, code.convert(x, result.dtype))
    result = code.select(code.less(x, 0), math.nan, result)
    return code.select(code.equal(x, 0), -math.inf, result)


def _log(code: Builder, x: Value, excess: Value | None = None) -> Value:
    """`excess` is added before the last rounding."""
    m, n = _log_parts(code, x)
    small = code.multiply(n, _LN2_LOW) if excess is None else code.multiply_add(n, _LN2_LOW, excess)
    small = code.multiply_add(code.multiply(m, m), _polynomial(code, m, _LOG), small)
    return _with_ends_of_log(code, x, code.multiply_add(n, _LN2_HIGH, code.add(small, m)))


def _log1p(code: Builder, x: Value) -> Value:
    total = code.add(x, 1)
    lost = code.subtract(x, code.subtract(total, 1))  # in rounding that sum
    return code.apply(Op.COPYSIGN, _log(code, total, code.apply(Op.DIVIDE, lost, total)), x)


def _wide_log2(code: Builder, x: Value) -> Value:
    """In float64, good to about 39 bits."""
    m, n = (code.convert(part, float64) for part in _log_parts(code, x))
    s = code.apply(Op.DIVIDE, m, code.add(m, 2))
    result = code.multiply_add(s, _polynomial(code, code.multiply(s, s), _LOG2), n)
    return _with_ends_of_log(code, x, result)


def _log_in_base(base: int, code: Builder, x: Value) -> Value:
    return code.convert(code.multiply(_wide_log2(code, x), 1 / math.log2(base)), float32)


def _pow(code: Builder, x: Value, y: Value) -> Value:
    """2 ** (y * log2|x|). The product magnifies the logarithm's error, so it is made in float64."""
    size = code.apply(Op.ABS, x)
    power = code.multiply(_wide_log2(code, size), code.convert(y, float64))
    is_one = code.apply(Op.OR, code.equal(y, 0), code.equal(size, 1))  # even beside inf and NaN
    power = _between(code, code.select(is_one, 0, power), -200.0, 200.0)
    rounded = code.add(power, 1.5 * 2**52)
    rest = code.subtract(power, code.subtract(rounded, 1.5 * 2**52))
    scale = code.apply(Op.SHIFT_LEFT, code.add(code.reinterpret(rounded, int64), 1023), 52)
    result = code.multiply(_polynomial(code, rest, _EXP2), code.reinterpret(scale, float64))
    result = code.convert(result, float32)
    is_whole, is_even = (code.equal(code.apply(Op.RINT, z), z) for z in (y, code.multiply(y, 0.5)))
    signed = code.select(is_even, result, code.apply(Op.COPYSIGN, result, x))
    is_complex = code.apply(Op.AND, code.less(x, 0), code.less(size, math.inf))
    return code.select(is_whole, signed, code.select(is_complex, math.nan, result))


def _circular(op: Op, code: Builder, x: Value) -> Value:
    """Sine, cosine or tangent. The rare vector with a huge angle in it also asks the C library."""
    size = code.apply(Op.ABS, x)
    n, quarters = _nearest_integer(code, size, 2 / math.pi)
    r = _reduced_angle(code, size, n)
    square = code.multiply(r, r)
    sine = code.multiply_add(code.multiply(r, square), _polynomial(code, square, _SIN), r)
    cosine = code.multiply_add(square, _polynomial(code, square, _COS), 1)

    def sine_after(quadrant: Value) -> Value:
        value = code.select(code.equal(code.apply(Op.AND, quadrant, 1), 0), sine, cosine)
        return _times_sign(code, value, code.apply(Op.SHIFT_LEFT, quadrant, 30))

    if op is Op.COS:
        result = sine_after(code.add(quarters, 1))
    else:
        result = _times_sign(code, sine_after(quarters), code.reinterpret(x, int32))
    if op is Op.TAN:
        result = code.apply(Op.DIVIDE, result, sine_after(code.add(quarters, 1)))
    is_huge, final = code.less(_LARGEST_ANGLE, size), code.register(result, float32, x.lanes)
    with code.when_true(_any_lane(code, is_huge)):
        code.assign(final, code.select(is_huge, code.apply(op, x), result))
    return code.read(final)


def _reduced_angle(code: Builder, angle: Value, quarters: Value) -> Value:
    """`angle - quarters * pi / 2`. The products must be exact: by FMA, or else in float64."""
    dtype = float32 if code.target.has_fma else float64
    rest, quarters = code.convert(angle, dtype), code.convert(quarters, dtype)
    for part in _HALF_PI:
        rest = code.multiply_add(quarters, -part, rest)
    return code.convert(rest, float32)


def _times_sign(code: Builder, x: Value, bits: Value) -> Value:
    """`x`, negated where the top one of `bits` is set."""
    sign = code.apply(Op.AND, bits, int32.lowest)
    return code.reinterpret(code.apply(Op.XOR, code.reinterpret(x, int32), sign), float32)


def _any_lane(code: Builder, mask: Value) -> Value:
    while mask.lanes > 1:
        half = (mask.lanes + 1) // 2
        sides = (code.shuffle([mask], range(at, at + half)) for at in (0, mask.lanes - half))
        mask = code.apply(Op.OR, *sides)
    return mask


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


FUNCTIONS: dict[Op, Callable[..., Value]] = {
    Op.EXP: _exp,
    Op.EXPM1: _expm1,
    Op.LOG: _log,
    Op.LOG1P: _log1p,
    Op.LOG2: functools.partial(_log_in_base, 2),
    Op.LOG10: functools.partial(_log_in_base, 10),
    Op.POW: _pow,
    Op.TANH: _tanh,
    Op.ERF: _erf,
    **{op: functools.partial(_circular, op) for op in (Op.SIN, Op.COS, Op.TAN)},
}
