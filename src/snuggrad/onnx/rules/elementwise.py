"""Operators on each element."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import DTypeError
from snuggrad.nn import functional as F
from snuggrad.onnx.narrow import NARROW, reinterpreted
from snuggrad.onnx.rules import integer_math
from snuggrad.onnx.table import UnsupportedError, dtype_of, require_among, rule

_PLAIN: dict[str, Callable[..., Tensor]] = {
    "Abs": sg.abs, "Acos": sg.acos, "Acosh": sg.acosh, "Add": sg.add, "And": sg.logical_and,
    "Asin": sg.asin, "Asinh": sg.asinh, "Atan": sg.atan, "Atanh": sg.atanh,
    "BitwiseAnd": sg.bitwise_and, "BitwiseNot": sg.bitwise_invert, "BitwiseOr": sg.bitwise_or,
    "BitwiseXor": sg.bitwise_xor, "Ceil": sg.ceil, "Cos": sg.cos, "Cosh": sg.cosh,
    "Equal": sg.equal, "Exp": sg.exp, "Expm1": sg.expm1, "Floor": sg.floor, "Greater": sg.greater,
    "GreaterOrEqual": sg.greater_equal, "HardSwish": F.hardswish, "IsNaN": sg.isnan,
    "Less": sg.less, "LessOrEqual": sg.less_equal, "Log": sg.log, "Log1p": sg.log1p,
    "Mish": F.mish, "Mul": sg.multiply, "Neg": sg.negative, "Not": sg.logical_not,
    "Or": sg.logical_or, "Reciprocal": sg.reciprocal, "Relu": F.relu, "Round": sg.round,
    "Sigmoid": F.sigmoid, "Sign": sg.sign, "Sin": sg.sin, "Sinh": sg.sinh, "Softplus": F.softplus,
    "Sqrt": sg.sqrt, "Sub": sg.subtract, "Tan": sg.tan, "Tanh": sg.tanh, "Where": sg.where,
    "Xor": sg.logical_xor,
}  # fmt: skip
for _name, _function in _PLAIN.items():
    rule(_name)(_function)

rule("Erf")(lambda x: sg.erf(x).astype(x.dtype))
rule("Max")(lambda *xs: functools.reduce(sg.maximum, xs))
rule("Min")(lambda *xs: functools.reduce(sg.minimum, xs))
rule("Sum")(lambda *xs: functools.reduce(sg.add, xs))
rule("Mean")(lambda *xs: functools.reduce(sg.add, xs) / len(xs))
rule("Softsign")(lambda x: x / (1 + sg.abs(x)))
rule("PRelu")(lambda x, slope: sg.where(x < 0, x * slope, x))
rule("Elu")(lambda x, alpha=1.0: F.elu(x, alpha))
rule("Celu")(lambda x, alpha=1.0: sg.where(x > 0, x, alpha * sg.expm1(x / alpha)))
rule("Selu")(lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * F.elu(x, alpha))
rule("Gelu")(lambda x, approximate="none": F.gelu(x, approximate))
rule("HardSigmoid")(lambda x, alpha=0.2, beta=0.5: sg.clip(alpha * x + beta, 0, 1))
rule("ThresholdedRelu")(lambda x, alpha=1.0: sg.where(x > alpha, x, 0))


@rule("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return sg.where(x < 0, x * alpha, x)


@rule("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    require_among("round_mode", round_mode, ("up", "down", "nearest"))
    return NARROW[to].converted(x, saturate, round_mode) if to in NARROW else x.astype(dtype_of(to))


@rule("CastLike", attributes="saturate round_mode")
def cast_like(x: Tensor, y: Tensor, *, to: int = 0, **rounding: Any) -> Tensor:
    """It is given `to` if the type of `y` is a narrow one."""
    return cast(x, to=to, **rounding) if to else x.astype(y.dtype)


@rule("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    if (dtype := dtype_of(to)).itemsize != x.dtype.itemsize:
        raise DTypeError(f"{x.dtype} and {dtype} differ in width.")
    return x.astype(dtype) if sg.bool in (x.dtype, dtype) else reinterpreted(x, dtype)


def _truncated_remainder(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_float:
        return sg.copysign(sg.abs(a) % sg.abs(b), a)
    rest = a % b
    return sg.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


@rule("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.dtype.is_float else (a - _truncated_remainder(a, b)) // b


@rule("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return _truncated_remainder(a, b) if fmod else a % b


@rule("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if not base.dtype.is_float:
        if exponent.dtype.is_float and not integer_math.has_float64(base):
            return integer_math.power(base, exponent).astype(base.dtype)
        wide = sg.float64 if exponent.dtype.is_float else sg.int64
        return (base.astype(wide) ** exponent.astype(wide)).astype(base.dtype)
    return (base.astype(base.dtype.computed_as) ** exponent).astype(base.dtype)


@rule("BitShift")
def shift(x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    require_among("direction", direction, ("LEFT", "RIGHT"))
    return x << by if direction == "LEFT" else x >> by


@rule("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else sg.maximum(x, low)
    return x if high is None else sg.minimum(x, high)


@rule("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return sg.isinf(x) & (((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive)))


@rule("Dropout", host="ratio training_mode")
def dropout(
    x: Tensor, ratio: float | None = None, training_mode: bool | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode and ratio != 0:
        raise UnsupportedError("training_mode is not supported.")
    return x, sg.ones(x.shape, dtype=sg.bool)
