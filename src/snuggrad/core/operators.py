"""The elementwise operators, which all three IRs share."""

from __future__ import annotations

import enum

from snuggrad.core.dtypes import DType, Number, bool_


class Op(enum.StrEnum):
    """Operands share one dtype, apart from the condition of `WHERE`."""

    COPY = enum.auto()
    NEGATIVE = enum.auto()
    ABS = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()  # on integers only in the loop IR, where it truncates
    FLOOR_DIVIDE = enum.auto()
    REMAINDER = enum.auto()  # has the sign of the divisor
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    FMA = enum.auto()  # only in the loop IR
    WHERE = enum.auto()

    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()

    NOT = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SHIFT_LEFT = enum.auto()
    SHIFT_RIGHT = enum.auto()
    THREEFRY = enum.auto()  # random bits from a key and a counter, all uint64

    # From here on, each is the C function of the same name.
    SQRT = enum.auto()
    EXP = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    LOG1P = enum.auto()
    LOG2 = enum.auto()
    LOG10 = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    TAN = enum.auto()
    ASIN = enum.auto()
    ACOS = enum.auto()
    ATAN = enum.auto()
    SINH = enum.auto()
    COSH = enum.auto()
    TANH = enum.auto()
    ASINH = enum.auto()
    ACOSH = enum.auto()
    ATANH = enum.auto()
    ERF = enum.auto()
    FLOOR = enum.auto()
    CEIL = enum.auto()
    TRUNC = enum.auto()
    RINT = enum.auto()
    POW = enum.auto()
    ATAN2 = enum.auto()
    HYPOT = enum.auto()
    COPYSIGN = enum.auto()
    FMOD = enum.auto()


COMPARISONS = frozenset({Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL})
C_FUNCTIONS = frozenset(list(Op)[list(Op).index(Op.SQRT) :])


def result_dtype(op: Op, operand: DType) -> DType:
    """The dtype that `op` gives when its last operand has the dtype `operand`."""
    return bool_ if op in COMPARISONS else operand


def identity(op: Op, dtype: DType) -> Number:
    """The value that a reduction with `op` starts from."""
    return {Op.ADD: 0, Op.MULTIPLY: 1, Op.MAXIMUM: dtype.lowest, Op.MINIMUM: dtype.highest}[op]
