"""Dtypes: the element types, their promotion rules, and the bit patterns of their values."""

from __future__ import annotations

import enum
import functools
import math
import struct
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from snuggrad.core.errors import DTypeError

Number = bool | int | float


class Kind(enum.Enum):
    BOOL = "bool"
    SIGNED = "signed integer"
    UNSIGNED = "unsigned integer"
    FLOAT = "real floating"


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one object for each, so `is` compares them."""

    name: str
    kind: Kind
    itemsize: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is bfloat16:
            import ml_dtypes  # slow to import, so only those who use bfloat16 wait for it

            return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))
        return np.dtype(self.name)

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @functools.cached_property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @functools.cached_property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @functools.cached_property
    def is_half(self) -> bool:
        return self.is_float and self.itemsize == 2

    @property
    def computed_as(self) -> DType:
        """The dtype for arithmetic and accumulation. 16-bit floats are only a storage format."""
        return float32 if self.is_half else self

    @functools.cached_property
    def lowest(self) -> Number:
        if self.is_integer:
            return int(np.iinfo(self.numpy).min)
        return -math.inf if self.is_float else False

    @functools.cached_property
    def highest(self) -> Number:
        if self.is_integer:
            return int(np.iinfo(self.numpy).max)
        return math.inf if self.is_float else True

    @functools.cached_property
    def digits(self) -> int:
        """The bits of a float's significand, including the implicit one."""
        return {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}[self.name]

    @functools.cached_property
    def max_exponent(self) -> int:
        """The exponent of a float's largest finite values."""
        return (1 << self.bits - self.digits - 1) - 1

    @functools.cached_property
    def _overflows_at(self) -> int:
        return (2 << self.max_exponent) - (1 << self.max_exponent - self.digits)

    def holds(self, value: Number) -> bool:
        """Whether `value` is in range, so that it would neither wrap nor become an infinity."""
        if self.is_float:
            return not self._overflows_at <= abs(value) < math.inf
        return self is bool_ or self.lowest <= value <= self.highest

    def encode(self, value: Number) -> int:
        """The bits of `value` in this type. Unlike floats, bits tell -0.0 from 0.0, and NaN too."""
        if self is bfloat16:  # the high half of a float32, so that `numpy` need not be imported
            wide = float32.encode(value)
            if math.isnan(value):
                return wide >> 16 & 0x8000 | 0x7FC0
            return (wide + 0x7FFF + (wide >> 16 & 1)) >> 16  # to the nearest, and ties to even
        if self is float32 and type(value) is float and abs(value) <= 1e38:  # NumPy is slower
            return int.from_bytes(struct.pack("<f", value), "little")
        with np.errstate(over="ignore"):
            return int(np.array(value, self.numpy).view(f"u{self.itemsize}"))

    def decode(self, bits: int) -> Number:
        if self is bfloat16:
            return float32.decode(bits << 16)
        value = np.array(bits, f"u{self.itemsize}").view(self.numpy)
        return float(value) if self.is_float else int(value) if self.is_integer else bool(value)


bool_ = DType("bool", Kind.BOOL, 1)
int8 = DType("int8", Kind.SIGNED, 1)
int16 = DType("int16", Kind.SIGNED, 2)
int32 = DType("int32", Kind.SIGNED, 4)
int64 = DType("int64", Kind.SIGNED, 8)
uint8 = DType("uint8", Kind.UNSIGNED, 1)
uint16 = DType("uint16", Kind.UNSIGNED, 2)
uint32 = DType("uint32", Kind.UNSIGNED, 4)
uint64 = DType("uint64", Kind.UNSIGNED, 8)
bfloat16 = DType("bfloat16", Kind.FLOAT, 2)
float16 = DType("float16", Kind.FLOAT, 2)
float32 = DType("float32", Kind.FLOAT, 4)
float64 = DType("float64", Kind.FLOAT, 8)

SIGNED = {1: int8, 2: int16, 4: int32, 8: int64}
UNSIGNED = {1: uint8, 2: uint16, 4: uint32, 8: uint64}
ALL = (bool_, *SIGNED.values(), *UNSIGNED.values(), float16, bfloat16, float32, float64)
_BY_NAME = {dtype.name: dtype for dtype in ALL}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL if dtype is not bfloat16}


def as_dtype(dtype: Any) -> DType:
    """The `DType` for a name, a NumPy dtype or a `DType`."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, np.dtype) and dtype in _BY_NUMPY:
        return _BY_NUMPY[dtype]
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    if not isinstance(name, str) or name not in _BY_NAME:
        raise DTypeError(f"{name!r} is not a supported dtype. Use one of: {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]


def promote(a: DType, b: DType) -> DType:
    """The array API standard's promotion, and PyTorch's where the standard is silent."""
    if a is b or b is bool_:
        return a
    if a is bool_:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_half and b.is_half:
        return float32
    if a.kind is b.kind:
        return a if a.itemsize > b.itemsize else b
    signed, unsigned = (a, b) if a.kind is Kind.SIGNED else (b, a)
    if unsigned is uint64:
        raise DTypeError(f"No integer type holds both {a} and {b}. Convert one with astype.")
    return SIGNED[max(signed.itemsize, 2 * unsigned.itemsize)]


def promote_with_number(dtype: DType, number: Number) -> DType:
    """A Python number takes the tensor's dtype, unless it is of a higher kind."""
    if dtype.is_float or isinstance(number, bool):
        return dtype
    if isinstance(number, float):
        return float32
    return int64 if dtype is bool_ else dtype
