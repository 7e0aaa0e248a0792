"""Arithmetic on the host for small arrays, such as shapes, that hold dynamic sizes.

Such an array has the dtype `object`, and `stands_for` gives its dtype in the model. Exporters also
compute sizes in floats, so an element of a float array may be a `Ratio`. Whatever would not be
exact here is left to the device.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray

from snuggrad.core.errors import CaptureError
from snuggrad.core.index import Size, high, low, minimum
from snuggrad.frontend.base.sizes import Dynamic, as_size, shown

_EXACT_BELOW = {"int32": 1 << 31, "int64": 1 << 63, "float32": 1 << 24, "float64": 1 << 53}


@dataclass(frozen=True, eq=False)
class Ratio:
    """A float that is a dynamic size over a power of two."""

    numerator: Size
    denominator: int = 1

    def as_integer_ratio(self) -> tuple[Any, int]:
        return self.numerator, self.denominator

    def __add__(self, other: Any) -> Ratio:
        top, bottom = other.as_integer_ratio()
        common = max(bottom, self.denominator)
        return Ratio(
            self.numerator * (common // self.denominator) + top * (common // bottom), common
        )

    def __mul__(self, other: Any) -> Ratio:
        top, bottom = other.as_integer_ratio()
        return Ratio(self.numerator * top, self.denominator * bottom)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Any:
        is_exact = isinstance(other, float) and abs(math.frexp(other)[0]) == 0.5
        return self * (1 / other) if is_exact else NotImplemented

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return self * -1 + other

    def __floor__(self) -> Ratio:
        return Ratio(self.numerator // self.denominator)

    def __ceil__(self) -> Ratio:
        return Ratio(-(-self.numerator // self.denominator))

    def __eq__(self, other: object) -> bool:
        self.__float__()
        return False

    def __float__(self) -> float:
        raise CaptureError(f"It needs a fixed number in place of {self.numerator}.")


def is_symbolic(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def stands_for(array: NDArray[Any]) -> np.dtype[Any]:
    return array.dtype.metadata["of"] if array.dtype.metadata else array.dtype


def of_sizes(sizes: Any, dtype: DTypeLike = np.int64) -> NDArray[Any]:
    """An ordinary array, unless some element is dynamic."""
    array, dtype = np.array(sizes, object), np.dtype(dtype)
    if all(isinstance(x, bool | np.bool) for x in array.flat) and array.size:
        return array.astype(bool)
    flat = [_element(x, dtype) for x in array.flat]
    is_fixed = not any(isinstance(x, Dynamic | Ratio) for x in flat)
    kind = dtype if is_fixed else np.dtype(object, metadata={"of": dtype})
    return np.array(flat, kind).reshape(array.shape)


def _element(x: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(x, Ratio) and isinstance(x.numerator, int):
        x = x.numerator / x.denominator
    if not isinstance(x, Dynamic | Ratio):
        return np.array(x).astype(dtype).item()
    size, denominator = (x.size, 1) if isinstance(x, Dynamic) else x.as_integer_ratio()
    if max(high(size), -low(size)) >= _EXACT_BELOW.get(dtype.name, 0):
        raise CaptureError(f"{size} may not be exact in {dtype}.")
    if dtype.kind == "f":
        return Ratio(size, denominator)
    return shown(size) if denominator == 1 else _divided(shown(size), denominator)


def sizes_in(array: NDArray[Any]) -> list[Size]:
    """The expressions of its dynamic elements."""
    dynamic = (x for x in array.flat if isinstance(x, Dynamic | Ratio))
    return [x.size if isinstance(x, Dynamic) else x.numerator for x in dynamic]


def with_sizes(array: NDArray[Any], change: Callable[[Size], Size]) -> NDArray[Any]:
    def changed(x: Any) -> Any:
        if isinstance(x, Ratio):
            return Ratio(change(x.numerator), x.denominator)
        return shown(change(x.size)) if isinstance(x, Dynamic) else x

    return of_sizes([changed(x) for x in array.flat], stands_for(array)).reshape(array.shape)


def least(a: Any, b: Any) -> Any:
    """The smaller of two integers, dynamic or not."""
    return shown(minimum(as_size(a), as_size(b)))


def greatest(a: Any, b: Any) -> Any:
    return -least(-a, -b)


def _divided(a: Any, b: Any) -> Any:
    """ONNX rounds integers toward zero, which is Python's way only for these signs."""
    if isinstance(a, float | Ratio):
        return a / b
    if not (a >= 0 and b > 0):
        raise CaptureError("It divides a negative number.")
    return a // b


def _each(function: Callable[..., Any], count: int = 2) -> Any:
    return np.frompyfunc(function, count, 1)


def _reduction(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def reduce(x: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if x.ndim != 1 or noop_with_empty_axes:
            return NotImplemented
        total = functools.reduce(combine, x)
        return [total] if keepdims else total

    return reduce


def _sliced(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    parts = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = n if axes is None else axes[n], 1 if steps is None else steps[n]
        parts[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(parts)]


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _each(_divided),
    "Mod": lambda a, b, fmod=0: NotImplemented if fmod else a % b,
    "Neg": lambda x: x * -1,
    "Floor": _each(math.floor, 1),
    "Ceil": _each(math.ceil, 1),
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Max": lambda *xs: functools.reduce(_each(greatest), xs),
    "Min": lambda *xs: functools.reduce(_each(least), xs),
    "ReduceMax": _reduction(greatest),
    "ReduceMin": _reduction(least),
    "ReduceProd": _reduction(lambda a, b: a * b),
    "Where": np.where,
    "Cast": lambda x, **_: x,
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Gather": lambda x, indices, axis=0: np.take(x, indices.astype(np.int64), axis),
    "Reshape": lambda x, shape, **_: NotImplemented if 0 in shape else x.reshape(tuple(shape)),
    "Slice": _sliced,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes) or None),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}


def computed(op: str, values: Sequence[Any], attributes: Mapping[str, Any]) -> NDArray[Any] | None:
    """The result of an operator, or None if it is for the device to compute."""
    if op not in _OPERATORS:
        return None
    dtype = stands_for(values[op == "Where"])
    if op == "Cast":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(attributes["to"])
    # The bounds may not settle a comparison, and a `Ratio` lacks what would round.
    with contextlib.suppress(CaptureError, TypeError, ValueError, ArithmeticError):
        if (result := _OPERATORS[op](*values, **attributes)) is not NotImplemented:
            return of_sizes(result, dtype)
    return None
