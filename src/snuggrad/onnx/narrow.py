"""ONNX's 2-bit and 4-bit integers and its floats of 8 bits or fewer, which tensors do not have.

A constant of such a type stays packed, and is unpacked by the kernel that reads it. Any other value
is held in a wider dtype, in which all its numbers are exact.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.dtypes import SIGNED, DType
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.graph import build


@dataclass(frozen=True)
class NarrowInteger:
    bits: int
    holder: DType

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.holder is sg.int8 else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    def converted(self, x: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
        """An integer keeps its low bits. A float out of range gives 0, as in ONNX's reference."""
        if x.dtype.is_float:
            x = sg.where((x > self.lowest - 1) & (x < self.highest + 1), x, 0)
        low_bits = (x.astype(sg.int32) - self.lowest) & (1 << self.bits) - 1
        return (low_bits + self.lowest).astype(self.holder)

    def decoded(self, packed: Tensor) -> Tensor:
        return unpacked(packed, self.bits, self.holder)


@dataclass(frozen=True)
class NarrowFloat:
    code: int
    bits: int
    mantissa: int  # bits after the point
    least_normal: float
    highest: float
    overflow: float  # what a larger number becomes, if it does not saturate
    has_negative_zero: bool = True
    holder: DType = sg.float32

    def converted(self, x: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
        x = x.astype(sg.float64 if x.dtype is sg.float64 else sg.float32)
        if not self.mantissa:
            return self._power_of_two(x, saturate, round_mode).astype(self.holder)
        size = sg.minimum(sg.abs(x), 2 * self.highest)
        step = sg.maximum(_binade(size), self.least_normal) * 2.0**-self.mantissa
        size = sg.round(size / step) * step
        size = sg.where(size > self.highest, self.highest if saturate else self.overflow, size)
        y = sg.where(sg.isnan(x), math.nan if self.bits == 8 else 0, sg.copysign(size, x))
        return (y if self.has_negative_zero else sg.where(y == 0, 0, y)).astype(self.holder)

    def _power_of_two(self, x: Tensor, saturate: int, round_mode: str) -> Tensor:
        x = sg.abs(x)
        below = sg.maximum(_binade(x), self.least_normal)
        is_above = {"up": x > below, "nearest": x >= 1.5 * below, "down": x < 0}[round_mode]
        y = sg.where(is_above, 2 * below, below)
        if not saturate:
            y = sg.where((x < self.least_normal) | (y > self.highest), math.nan, y)
        return sg.where(sg.isnan(x), math.nan, sg.minimum(y, self.highest))

    def decoded(self, packed: Tensor) -> Tensor:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self.code)
        table = np.arange(1 << self.bits, dtype=np.uint8).view(dtype).astype(np.float32)
        return sg.take(sg.asarray(table), unpacked(packed, self.bits), axis=0)


Narrow = NarrowInteger | NarrowFloat

_FLOATS: dict[str, tuple[Any, ...]] = {
    "FLOAT8E4M3FN": (8, 3, 2.0**-6, 448.0, math.nan),
    "FLOAT8E4M3FNUZ": (8, 3, 2.0**-7, 240.0, math.nan, False),
    "FLOAT8E5M2": (8, 2, 2.0**-14, 57344.0, math.inf),
    "FLOAT8E5M2FNUZ": (8, 2, 2.0**-15, 57344.0, math.nan, False),
    "FLOAT8E8M0": (8, 0, 2.0**-127, 2.0**127, math.nan),
    "FLOAT4E2M1": (4, 1, 1.0, 6.0, 6.0),
}
_CODES = dict(onnx.TensorProto.DataType.items())  # an older onnx lacks some
NARROW: dict[int, Narrow] = {
    _CODES[name]: NarrowFloat(_CODES[name], *facts)
    for name, facts in _FLOATS.items()
    if name in _CODES
} | {
    _CODES[name]: NarrowInteger(bits, holder)
    for sign, holder in (("", sg.int8), ("U", sg.uint8))
    for bits in (2, 4)
    if (name := f"{sign}INT{bits}") in _CODES
}


def reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    return wrap(build.bitcast(node_of(x), dtype))


def _binade(x: Tensor) -> Tensor:
    """The largest power of two that is at most `x`, or zero if `x` is subnormal."""
    bits = reinterpreted(x, SIGNED[x.dtype.itemsize])
    return reinterpreted(bits & -(1 << x.dtype.digits - 1), x.dtype)


def unpacked(packed: Tensor, bits: int, dtype: DType = sg.uint8) -> Tensor:
    """The codes in each byte along the last axis, the low bits first, signed if `dtype` is int8.

    It takes few operations, so that fusion repeats them in a product, and stores no result.
    """
    if bits == 8:
        return packed.astype(dtype)
    words, starts = packed.astype(sg.int32)[..., None], np.arange(0, 8, bits, dtype=np.int32)
    if dtype is sg.int8:
        codes = words << sg.asarray(32 - bits - starts) >> 32 - bits
    else:
        codes = words >> sg.asarray(starts) & (1 << bits) - 1
    return codes.astype(dtype).reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)
