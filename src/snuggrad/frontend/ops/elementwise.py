"""Functions on each element. Operands broadcast, and promote to one dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from snuggrad.core.dtypes import ALL, SIGNED, DType, Number, bool_, float32, float64, int64, uint64
from snuggrad.core.errors import DTypeError
from snuggrad.core.operators import COMPARISONS, Op
from snuggrad.frontend.base.handle import Handle, node_of, wrap
from snuggrad.frontend.base.operands import (
    Operand,
    apply,
    converted,
    filled,
    promoted,
    tensor_node,
    unconverted,
)
from snuggrad.frontend.base.sizes import Dynamic
from snuggrad.graph import build
from snuggrad.graph.node import Node
from snuggrad.graph.patterns.products import recognised

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor

Unary = Callable[[Handle], "Tensor"]
Binary = Callable[[Operand, Operand], "Tensor"]

_ACCEPTS: dict[str, set[DType]] = {
    "any": set(ALL),
    "floats": {dtype for dtype in ALL if dtype.is_float},  # others are converted
    "numbers": set(ALL) - {bool_},
    "integers": {dtype for dtype in ALL if dtype.is_integer},
    "integers or booleans": {dtype for dtype in ALL if not dtype.is_float},
    "booleans": {bool_},
}


def _checked(name: str, takes: str, *values: Operand) -> tuple[list[Any], DType]:
    operands, dtype = unconverted(values, to_float=takes == "floats")
    if dtype not in _ACCEPTS[takes]:
        raise DTypeError(f"{name} takes {takes}, not {dtype}. Convert with astype.")
    return operands, dtype


def _operand(name: str, takes: str, x: Handle) -> Node:
    node = tensor_node(x)
    return node if node.dtype in _ACCEPTS[takes] else converted(*_checked(name, takes, x))[0]


def _unary(name: str, op: Op, takes: str = "floats") -> Unary:
    def function(x: Handle, /) -> Tensor:
        return wrap(build.elementwise(op, _operand(name, takes, x)))

    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str, op: Op, takes: str = "any", is_swapped: bool = False) -> Binary:
    accepted = _ACCEPTS[takes]
    with_any_number = accepted & {float32, float64}
    ends_patterns = op in (Op.MULTIPLY, Op.DIVIDE)

    def function(x1: Operand, x2: Operand, /) -> Tensor:
        if is_swapped:
            x1, x2 = x2, x1
        result = None
        # Most operations need no promotion, and building them is the cost of un-jitted code.
        if isinstance(x1, Handle):
            a = node_of(x1)
            if isinstance(x2, Handle):
                b = node_of(x2)
                if a.dtype is b.dtype and a.device == b.device and a.dtype in accepted:
                    result = build.elementwise(op, a, b)
            elif (type(x2) is float or type(x2) is int) and a.dtype in with_any_number:
                result = build.elementwise(op, a, filled(x2, a.shape, a.dtype, a.device))
        elif (type(x1) is float or type(x1) is int) and isinstance(x2, Handle):
            b = node_of(x2)
            if b.dtype in with_any_number:
                result = build.elementwise(op, filled(x1, b.shape, b.dtype, b.device), b)
        if result is None:
            result = _combined(op, *_checked(name, takes, x1, x2))
        return wrap(recognised(result) if ends_patterns else result)

    function.__name__ = function.__qualname__ = name
    return function


def _combined(op: Op, operands: list[Any], dtype: DType) -> Node:
    """A number keeps its value where the tensor's dtype would spoil it, if the result can too.

    So `x * 1e-8` and `x / 100_000` in float16 are rounded once, and `x == -1` in uint8 is false.
    """
    numbers = [x for x in operands if not isinstance(x, Node)]
    if op in COMPARISONS:
        if not all(_compares_in(dtype, number) for number in numbers):
            dtype = dtype.computed_as if dtype.is_float or dtype is uint64 else int64
        return build.elementwise(op, *converted(operands, dtype))
    wide = dtype.computed_as if numbers else dtype
    return build.cast(build.elementwise(op, *converted(operands, wide)), dtype)


def _compares_in(dtype: DType, number: Number | Dynamic) -> bool:
    """A float is rounded as the elements were, so that `x == 0.1` can be true, but not to zero."""
    if isinstance(number, float):
        least = 2.0 ** (2 - dtype.max_exponent - dtype.digits)
        return dtype.holds(number) and not 0 < math.fabs(number) < least
    return not isinstance(number, Dynamic) and not dtype.is_half and dtype.holds(number)


def _rounding(name: str, op: Op) -> Unary:
    def function(x: Handle, /) -> Tensor:
        node = _operand(name, "numbers", x)
        return wrap(build.elementwise(op, node) if node.dtype.is_float else node)

    function.__name__ = function.__qualname__ = name
    return function


abs = _unary("abs", Op.ABS, "numbers")
negative = _unary("negative", Op.NEGATIVE, "numbers")
sqrt = _unary("sqrt", Op.SQRT)
exp = _unary("exp", Op.EXP)
expm1 = _unary("expm1", Op.EXPM1)
log = _unary("log", Op.LOG)
log1p = _unary("log1p", Op.LOG1P)
log2 = _unary("log2", Op.LOG2)
log10 = _unary("log10", Op.LOG10)
sin = _unary("sin", Op.SIN)
cos = _unary("cos", Op.COS)
tan = _unary("tan", Op.TAN)
asin = _unary("asin", Op.ASIN)
acos = _unary("acos", Op.ACOS)
atan = _unary("atan", Op.ATAN)
sinh = _unary("sinh", Op.SINH)
cosh = _unary("cosh", Op.COSH)
tanh = _unary("tanh", Op.TANH)
asinh = _unary("asinh", Op.ASINH)
acosh = _unary("acosh", Op.ACOSH)
atanh = _unary("atanh", Op.ATANH)
erf = _unary("erf", Op.ERF)
floor = _rounding("floor", Op.FLOOR)
ceil = _rounding("ceil", Op.CEIL)
trunc = _rounding("trunc", Op.TRUNC)
round = _rounding("round", Op.RINT)
logical_not = _unary("logical_not", Op.NOT, "booleans")
bitwise_invert = _unary("bitwise_invert", Op.NOT, "integers or booleans")

add = _binary("add", Op.ADD)
subtract = _binary("subtract", Op.SUBTRACT, "numbers")
multiply = _binary("multiply", Op.MULTIPLY)
divide = _binary("divide", Op.DIVIDE, "floats")
floor_divide = _binary("floor_divide", Op.FLOOR_DIVIDE, "numbers")
remainder = _binary("remainder", Op.REMAINDER, "numbers")
maximum = _binary("maximum", Op.MAXIMUM)
minimum = _binary("minimum", Op.MINIMUM)
atan2 = _binary("atan2", Op.ATAN2, "floats")
hypot = _binary("hypot", Op.HYPOT, "floats")
copysign = _binary("copysign", Op.COPYSIGN, "floats")
equal = _binary("equal", Op.EQUAL)
not_equal = _binary("not_equal", Op.NOT_EQUAL)
less = _binary("less", Op.LESS)
less_equal = _binary("less_equal", Op.LESS_EQUAL)
greater = _binary("greater", Op.LESS, is_swapped=True)
greater_equal = _binary("greater_equal", Op.LESS_EQUAL, is_swapped=True)
logical_and = _binary("logical_and", Op.AND, "booleans")
logical_or = _binary("logical_or", Op.OR, "booleans")
logical_xor = _binary("logical_xor", Op.XOR, "booleans")
bitwise_and = _binary("bitwise_and", Op.AND, "integers or booleans")
bitwise_or = _binary("bitwise_or", Op.OR, "integers or booleans")
bitwise_xor = _binary("bitwise_xor", Op.XOR, "integers or booleans")
bitwise_left_shift = _binary("bitwise_left_shift", Op.SHIFT_LEFT, "integers")
bitwise_right_shift = _binary("bitwise_right_shift", Op.SHIFT_RIGHT, "integers")


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    operands, dtype = _checked("pow", "numbers", x1, x2)
    base, exponent = operands
    if isinstance(exponent, int | float) and exponent in (2, 3):  # far cheaper as products
        wide = build.cast(base, dtype.computed_as)
        result = apply(Op.MULTIPLY, wide, wide)
        return wrap(
            build.cast(result if exponent == 2 else apply(Op.MULTIPLY, result, wide), dtype)
        )
    return wrap(_combined(Op.POW, operands, dtype))


def square(x: Handle, /) -> Tensor:
    return pow(wrap(_operand("square", "numbers", x)), 2)


def reciprocal(x: Handle, /) -> Tensor:
    return wrap(apply(Op.DIVIDE, 1, _operand("reciprocal", "floats", x)))


def positive(x: Handle, /) -> Tensor:
    return wrap(_operand("positive", "numbers", x))


def real(x: Handle, /) -> Tensor:
    return wrap(_operand("real", "numbers", x))


def imag(x: Handle, /) -> Tensor:
    """Zeros, since every dtype is real."""
    return wrap(build.filled_like(_operand("imag", "numbers", x), 0))


def conj(x: Handle, /) -> Tensor:
    return wrap(_operand("conj", "numbers", x))


def isnan(x: Handle, /) -> Tensor:
    node = tensor_node(x)
    return wrap(apply(Op.NOT_EQUAL, node, node))


def isinf(x: Handle, /) -> Tensor:
    return wrap(apply(Op.EQUAL, apply(Op.ABS, _operand("isinf", "floats", x)), math.inf))


def isfinite(x: Handle, /) -> Tensor:
    return wrap(apply(Op.LESS, apply(Op.ABS, _operand("isfinite", "floats", x)), math.inf))


def _as_bits(x: Node) -> Node:
    return build.bitcast(x, SIGNED[x.dtype.itemsize])


def signbit(x: Handle, /) -> Tensor:
    return wrap(apply(Op.LESS, _as_bits(_operand("signbit", "floats", x)), 0))


def sign(x: Handle, /) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    node = _operand("sign", "numbers", x)
    if node.dtype.is_float:
        unit = apply(Op.WHERE, apply(Op.EQUAL, node, 0), 0, apply(Op.COPYSIGN, 1, node))
        return wrap(apply(Op.WHERE, apply(Op.EQUAL, node, node), unit, math.nan))
    return wrap(apply(Op.MAXIMUM, apply(Op.MINIMUM, node, 1), max(node.dtype.lowest, -1)))


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`."""
    a, b = converted(*_checked("nextafter", "floats", x1, x2))
    # Among floats of one sign, the bits count up with the magnitude.
    bits, sign_of_b = _as_bits(a), apply(Op.AND, _as_bits(b), SIGNED[b.dtype.itemsize].lowest)
    grows = apply(Op.EQUAL, apply(Op.LESS, a, b), apply(Op.LESS, 0, a))
    bits = apply(Op.WHERE, grows, apply(Op.ADD, bits, 1), apply(Op.SUBTRACT, bits, 1))
    bits = apply(Op.WHERE, apply(Op.EQUAL, a, 0), apply(Op.OR, sign_of_b, 1), bits)
    bits = apply(Op.WHERE, apply(Op.EQUAL, a, b), _as_bits(b), bits)
    is_ordered = apply(Op.AND, apply(Op.EQUAL, a, a), apply(Op.EQUAL, b, b))
    return wrap(apply(Op.WHERE, is_ordered, build.bitcast(bits, a.dtype), math.nan))


def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    operands, dtype = _checked("logaddexp", "floats", x1, x2)
    a, b = converted(operands, dtype.computed_as)
    is_ordered = apply(Op.LESS, a, b)
    larger, smaller = apply(Op.WHERE, is_ordered, b, a), apply(Op.WHERE, is_ordered, a, b)
    is_infinite = apply(Op.EQUAL, apply(Op.ABS, larger), math.inf)
    is_undefined = apply(Op.AND, is_infinite, apply(Op.EQUAL, a, b))  # inf - inf
    gap = apply(Op.WHERE, is_undefined, 0, apply(Op.SUBTRACT, smaller, larger))
    return wrap(build.cast(apply(Op.ADD, larger, apply(Op.LOG1P, apply(Op.EXP, gap))), dtype))


def where(condition: Handle, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where `condition` is true, and `x2` elsewhere."""
    mask = build.cast(tensor_node(condition), bool_)
    return wrap(build.elementwise(Op.WHERE, mask, *promoted([x1, x2], device=mask.device)))


def clip(x: Handle, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """An element that equals a bound counts as within it, so it gets the whole gradient."""
    result = original = tensor_node(x)
    for bound, is_upper in ((min, False), (max, True)):
        if bound is None:
            continue
        operands, dtype = unconverted([wrap(result), bound])
        given = operands[1]
        if isinstance(given, int | float) and not dtype.holds(given) and (given > 0) == is_upper:
            continue  # no value of the dtype is that far out
        result, limit = converted(operands, dtype)
        is_beyond = apply(Op.LESS, limit, result) if is_upper else apply(Op.LESS, result, limit)
        is_beyond = apply(Op.OR, is_beyond, apply(Op.NOT_EQUAL, limit, limit))
        result = apply(Op.WHERE, is_beyond, limit, result)
    return wrap(build.cast(result, original.dtype) if original.dtype.is_float else result)
