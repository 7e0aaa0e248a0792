"""Questions about dtypes and devices, as the array API standard asks them."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from snuggrad.core import dtypes
from snuggrad.core.dtypes import DType, Kind, as_dtype, promote, promote_with_number
from snuggrad.core.errors import DeviceError, DTypeError, InputError
from snuggrad.frontend.base.handle import Handle
from snuggrad.frontend.base.operands import as_number
from snuggrad.frontend.base.sizes import Dynamic
from snuggrad.runtime.registry import EXTRAS, device_names, get_device

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

KindLike = DType | str | tuple[DType | str, ...]

_KINDS: dict[str, set[Kind]] = {
    **{kind.value: {kind} for kind in Kind},
    "integral": {Kind.SIGNED, Kind.UNSIGNED},
    "complex floating": set(),
    "numeric": set(Kind) - {Kind.BOOL},
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: DType | Handle) -> DType:
    return value.dtype if isinstance(value, Handle) else as_dtype(value)


def finfo(type: DType | Handle, /) -> FloatInfo:
    dtype = _dtype_of(type)
    if not dtype.is_float:
        raise DTypeError(f"finfo describes floats, not {dtype}. For integers, use iinfo.")
    eps = 2.0 ** (1 - dtype.digits)
    most = (2 - eps) * 2.0**dtype.max_exponent
    return FloatInfo(dtype.bits, eps, most, -most, 2.0 ** (1 - dtype.max_exponent), dtype)


def iinfo(type: DType | Handle, /) -> IntegerInfo:
    dtype = _dtype_of(type)
    if not dtype.is_integer:
        raise DTypeError(f"iinfo describes integers, not {dtype}. For floats, use finfo.")
    return IntegerInfo(dtype.bits, int(dtype.highest), int(dtype.lowest), dtype)


def isdtype(dtype: DType, kind: KindLike) -> bool:
    """Whether `dtype` is of this kind, such as "integral", or of any in a tuple."""
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, one) for one in kind]  # a list, so that each is checked
    if not isinstance(kind, str):
        return as_dtype(dtype) is as_dtype(kind)
    if kind not in _KINDS:
        raise InputError(f"There is no kind {kind!r}. There are: {', '.join(_KINDS)}.")
    return as_dtype(dtype).kind in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that an operation on these tensors, dtypes and Python numbers would give."""
    typed = [_dtype_of(x) for x in arrays_and_dtypes if as_number(x) is None]
    if not typed:
        raise InputError("result_type needs at least one tensor or dtype.")
    numbers = [n for x in arrays_and_dtypes if (n := as_number(x)) is not None]
    numbers = [0 if isinstance(number, Dynamic) else number for number in numbers]
    return functools.reduce(promote_with_number, numbers, functools.reduce(promote, typed))


def can_cast(from_: DType | Handle, to: DType, /) -> bool:
    """Whether promotion leads from one dtype to the other, among floats or among integers."""
    source, to = _dtype_of(from_), as_dtype(to)
    if source.kind is to.kind:
        return promote(source, to) is to
    return (source.kind, to.kind) == (Kind.UNSIGNED, Kind.SIGNED) and to.bits > source.bits


class Info:
    """What `__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        """The first two hold outside `jit`. Values are read through NumPy, which sets the last."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        return get_device().name

    def devices(self) -> list[str]:
        names = ["cpu", "reference"]
        for kind in EXTRAS:
            with contextlib.suppress(DeviceError):
                names += device_names(kind)
        return names

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        get_device(device)  # which checks it
        return {"real floating": dtypes.float32, "integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(
        self, *, device: str | None = None, kind: KindLike | None = None
    ) -> dict[str, DType]:
        """Only those that the standard names, so not the 16-bit floats."""
        has_float64 = get_device(device).target.has_float64
        return {
            dtype.name: dtype
            for dtype in dtypes.ALL
            if not dtype.is_half and (has_float64 or dtype is not dtypes.float64)
            if kind is None or isdtype(dtype, kind)
        }


def __array_namespace_info__() -> Info:
    return Info()
