"""Lowers each operator, on every dtype, to operations that the hardware has."""

from __future__ import annotations

from snuggrad.core.dtypes import Kind, bool_, float32, uint32, uint64
from snuggrad.core.operators import Op
from snuggrad.core.threefry import encrypt
from snuggrad.loops import vector_math
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value

_ON_BOOL = {Op.ADD: Op.OR, Op.MAXIMUM: Op.OR, Op.MULTIPLY: Op.AND, Op.MINIMUM: Op.AND}


def compute(code: Builder, op: Op, *arguments: Value) -> Value:
    """Apply `op` as the graph defines it, for any operands."""
    x, y = arguments[0], arguments[-1]
    dtype = y.dtype
    if op is Op.COPY:
        return y
    if op is Op.WHERE:
        return code.apply(op, *arguments)
    if dtype.is_half:
        result = compute(code, op, *(code.convert(x, float32) for x in arguments))
        return code.convert(result, dtype) if result.dtype is float32 else result
    if dtype is bool_:
        return code.apply(_ON_BOOL.get(op, op), *arguments)
    is_inlined = op in code.target.capabilities.inlined_math
    if dtype is float32 and is_inlined and op in vector_math.FUNCTIONS:
        return vector_math.FUNCTIONS[op](code, *arguments)
    match op:
        case Op.MAXIMUM | Op.MINIMUM:
            wins = code.less(y, x) if op is Op.MAXIMUM else code.less(x, y)
            if dtype.is_float:
                wins = code.apply(Op.OR, wins, code.apply(Op.NOT_EQUAL, x, x))
            return code.select(wins, x, y)
        case Op.FLOOR_DIVIDE | Op.REMAINDER:
            divide = _divide_floats if dtype.is_float else _divide_integers
            return divide(code, x, y)[op is Op.REMAINDER]
        case Op.ABS if dtype.is_integer:
            return code.select(code.less(x, 0), code.apply(Op.NEGATIVE, x), x)
        case Op.POW if dtype.is_integer:
            return _integer_power(code, x, y)
        case Op.THREEFRY:
            return _random_bits(code, x, y)
        case Op.SHIFT_LEFT | Op.SHIFT_RIGHT:
            last = dtype.bits - 1
            fits = code.equal(code.apply(Op.AND, y, last), y)
            shifted = code.apply(op, x, code.select(fits, y, last))
            keeps_sign = op is Op.SHIFT_RIGHT and dtype.kind is Kind.SIGNED
            return shifted if keeps_sign else code.select(fits, shifted, 0)
    return code.apply(op, *arguments)


def _random_bits(code: Builder, key: Value, counter: Value) -> Value:
    words = (
        [code.convert(part, uint32) for part in (x, code.apply(Op.SHIFT_RIGHT, x, 32))]
        for x in (key, counter)
    )
    low, high = (code.convert(x, uint64) for x in encrypt(code.apply, *words))
    return code.apply(Op.OR, code.apply(Op.SHIFT_LEFT, high, 32), low)


def _rounded_wrongly(code: Builder, remainder: Value, divisor: Value) -> Value:
    """Where a division that truncates has rounded up."""
    signs_differ = code.apply(Op.XOR, code.less(remainder, 0), code.less(divisor, 0))
    return code.apply(Op.AND, signs_differ, code.apply(Op.NOT_EQUAL, remainder, 0))


def _divide_integers(code: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """Division by zero gives zero, as in NumPy. The hardware would trap, and also on MIN / -1."""
    by_zero = code.equal(y, 0)
    is_signed = y.dtype.kind is Kind.SIGNED
    traps = code.apply(Op.OR, by_zero, code.equal(y, -1)) if is_signed else by_zero
    divisor = code.select(traps, 1, y)
    quotient = code.apply(Op.DIVIDE, x, divisor)
    remainder = code.subtract(x, code.multiply(quotient, divisor))
    if is_signed:
        wrong = _rounded_wrongly(code, remainder, divisor)
        quotient = code.select(wrong, code.subtract(quotient, 1), quotient)
        quotient = code.select(traps, code.apply(Op.NEGATIVE, x), quotient)
        remainder = code.select(wrong, code.add(remainder, divisor), remainder)
    return code.select(by_zero, 0, quotient), remainder


def _divide_floats(code: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """Python's `divmod`: the remainder is exact, and the quotient is made to agree with it."""
    plain, remainder = code.apply(Op.DIVIDE, x, y), code.apply(Op.FMOD, x, y)
    wrong = _rounded_wrongly(code, remainder, y)
    quotient = code.apply(Op.RINT, code.apply(Op.DIVIDE, code.subtract(x, remainder), y))
    quotient = code.select(wrong, code.subtract(quotient, 1), quotient)
    quotient = code.select(code.equal(y, 0), plain, code.apply(Op.COPYSIGN, quotient, plain))
    remainder = code.select(wrong, code.add(remainder, y), remainder)
    return quotient, code.apply(Op.COPYSIGN, remainder, y)


def _integer_power(code: Builder, base: Value, exponent: Value) -> Value:
    dtype, lanes = base.dtype, max(base.lanes, exponent.lanes)
    result, square, bits = (code.register(x, dtype, lanes) for x in (1, base, exponent))
    with code.loop(dtype.bits):
        so_far, factor, left = code.read(result), code.read(square), code.read(bits)
        is_even = code.equal(code.apply(Op.AND, left, 1), 0)
        code.assign(result, code.select(is_even, so_far, code.multiply(so_far, factor)))
        code.assign(square, code.multiply(factor, factor))
        code.assign(bits, code.apply(Op.SHIFT_RIGHT, left, 1))
    is_unit = code.equal(compute(code, Op.ABS, base), 1)
    is_fraction = code.apply(Op.AND, code.less(exponent, 0), code.apply(Op.NOT, is_unit))
    return code.select(is_fraction, 0, code.read(result))
