"""Functions on each element. Operands broadcast, and promote to one dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from snuggrad.core.dtypes import DType, bool_
from snuggrad.core.errors import DTypeError
from snuggrad.core.operators import Op
from snuggrad.frontend.handle import Handle, wrap
from snuggrad.frontend.operands import Operand, promoted, tensor_node
from snuggrad.graph import build
from snuggrad.graph.node import Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor

Unary = Callable[[Handle], "Tensor"]
Binary = Callable[[Operand, Operand], "Tensor"]

_ACCEPTS: dict[str, Callable[[DType], bool]] = {
    "any": lambda dtype: True,
    "floats": lambda dtype: True,  # others are converted
    "numbers": lambda dtype: dtype is not bool_,
    "integers": lambda dtype: dtype.is_integer,
    "integers or booleans": lambda dtype: not dtype.is_float,
    "booleans": lambda dtype: dtype is bool_,
}


def _operands(name: str, takes: str, *values: Operand) -> list[Node]:
    nodes = promoted(values, to_float=takes == "floats")
    if not _ACCEPTS[takes](nodes[0].dtype):
        raise DTypeError(f"{name} takes {takes}, not {nodes[0].dtype}. Convert with astype.")
    return nodes


def _unary(name: str, op: Op, takes: str = "floats") -> Unary:
    def function(x: Handle, /) -> Tensor:
        return wrap(build.elementwise(op, *_operands(name, takes, x)))

    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str, op: Op, takes: str = "any", is_swapped: bool = False) -> Binary:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        a, b = _operands(name, takes, x1, x2)
        return wrap(build.elementwise(op, b, a) if is_swapped else build.elementwise(op, a, b))

    function.__name__ = function.__qualname__ = name
    return function


def _rounding(name: str, op: Op) -> Unary:
    def function(x: Handle, /) -> Tensor:
        (node,) = _operands(name, "numbers", x)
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
    base, exponent = _operands("pow", "numbers", x1, x2)
    if isinstance(x2, int | float) and x2 in (2, 3):  # far cheaper as products
        wide = build.cast(base, base.dtype.computed_as)
        result = build.elementwise(Op.MULTIPLY, wide, wide)
        result = result if x2 == 2 else build.elementwise(Op.MULTIPLY, result, wide)
        return wrap(build.cast(result, base.dtype))
    return wrap(build.elementwise(Op.POW, base, exponent))


def square(x: Handle, /) -> Tensor:
    return pow(x, 2)


def isnan(x: Handle, /) -> Tensor:
    return not_equal(x, x)


def where(condition: Handle, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where `condition` is true, and `x2` elsewhere."""
    mask = build.cast(tensor_node(condition), bool_)
    return wrap(build.elementwise(Op.WHERE, mask, *promoted([x1, x2], device=mask.device)))


def clip(x: Handle, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    result = wrap(tensor_node(x)) if min is None else maximum(x, min)
    return result if max is None else minimum(result, max)
