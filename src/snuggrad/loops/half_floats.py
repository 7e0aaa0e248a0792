"""Converts 16-bit floats to and from float32 with integers, where no instruction does it.

Rounding is to nearest, with ties to even.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from snuggrad.core.dtypes import bfloat16, float16, float32, int32, uint16, uint32
from snuggrad.core.operators import Op
from snuggrad.loops.ir import Value

if TYPE_CHECKING:
    from snuggrad.loops.builder import Builder

_DROPPED = 13  # the bits of float32's mantissa that float16 lacks
_REBIAS = (127 - 15) << 23  # the difference of their exponents' biases
_SMALLEST_NORMAL = 2.0**-14
_INFINITY, _NAN, _SIGN = 0x7C00, 0x7E00, 0x8000  # of float16


def from_bfloat16(code: Builder, value: Value) -> Value:
    bits = code.convert(code.reinterpret(value, uint16), uint32)
    return code.reinterpret(code.apply(Op.SHIFT_LEFT, bits, 16), float32)


def to_bfloat16(code: Builder, value: Value) -> Value:
    """A NaN could carry into an infinity, so it is replaced."""
    rounded = _without_low_bits(code, code.reinterpret(value, uint32), 16)
    rounded = code.select(code.equal(value, value), rounded, 0x7FC0)
    return code.reinterpret(code.convert(rounded, uint16), bfloat16)


def from_float16(code: Builder, value: Value) -> Value:
    bits = code.convert(code.reinterpret(value, uint16), int32)
    size = code.apply(Op.AND, bits, _SIGN - 1)
    normal = code.add(code.apply(Op.SHIFT_LEFT, size, _DROPPED), _REBIAS)
    subnormal = code.reinterpret(code.multiply(code.convert(size, float32), 2.0**-24), int32)
    wide = code.select(code.less(size, float16.encode(_SMALLEST_NORMAL)), subnormal, normal)
    wide = code.select(code.less(size, _INFINITY), wide, code.add(normal, _REBIAS))
    sign = code.apply(Op.SHIFT_LEFT, code.apply(Op.AND, bits, _SIGN), 16)
    return code.reinterpret(code.apply(Op.OR, wide, sign), float32)


def to_float16(code: Builder, value: Value) -> Value:
    size = code.apply(Op.ABS, value)
    normal = _without_low_bits(
        code, code.subtract(code.reinterpret(size, int32), _REBIAS), _DROPPED
    )
    # The last bit of a float32 near 0.5 is the smallest subnormal, so this addition rounds.
    subnormal = code.subtract(code.reinterpret(code.add(size, 0.5), int32), float32.encode(0.5))
    bits = code.select(code.less(size, _SMALLEST_NORMAL), subnormal, normal)
    bits = code.select(code.less(size, 2.0**16), bits, _INFINITY)
    bits = code.select(code.equal(size, size), bits, _NAN)
    sign = code.apply(Op.AND, code.apply(Op.SHIFT_RIGHT, code.reinterpret(value, int32), 16), _SIGN)
    return code.reinterpret(code.convert(code.apply(Op.OR, bits, sign), uint16), float16)


def _without_low_bits(code: Builder, bits: Value, count: int) -> Value:
    is_odd = code.apply(Op.AND, code.apply(Op.SHIFT_RIGHT, bits, count), 1)
    raised = code.add(code.add(bits, (1 << count - 1) - 1), is_odd)
    return code.apply(Op.SHIFT_RIGHT, raised, count)
