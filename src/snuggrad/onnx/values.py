"""What a name in a graph stands for: a tensor, or a small array that is known on the host.

Shapes are such arrays. One that holds a size that changes from call to call has the dtype `object`
and stands for int64; `SYMBOLIC` is the arithmetic that keeps it on the host.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core.dtypes import as_dtype
from snuggrad.core.errors import CaptureError
from snuggrad.frontend.base.context import active


@dataclass(frozen=True, eq=False)
class Unread:
    """An array that takes no memory until it is indexed: by a run of its first axis, or `...`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[slice], NDArray[Any]]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, rows: slice | EllipsisType) -> NDArray[Any]:
        return self.read(rows if isinstance(rows, slice) else slice(None))


Value = sg.Tensor | NDArray[Any]
Constant = Unread | NDArray[Any]  # of any size, while a model is loaded

MAX_ON_HOST = 64  # elements: enough for any shape, and too few to be worth a kernel


class ValuesNeeded(CaptureError):
    """A shape or a branch depends on the values of a tensor, which `jit` cannot look at."""


def require_values() -> None:
    if active.capture:
        raise ValuesNeeded(
            "It needs the values of a tensor to know a shape or a branch, so this model cannot be "
            "planned, given a memory budget, or called under jit."
        )


def stored(array: NDArray[Any]) -> Value:
    return array if array.size <= MAX_ON_HOST else sg.asarray(array)


def of_sizes(sizes: Any) -> NDArray[Any]:
    array = np.array(sizes, object)
    if all(isinstance(x, bool | np.bool) for x in array.flat) and array.size:
        return array.astype(bool)
    return (
        array.astype(np.int64)
        if all(isinstance(x, int | np.integer) for x in array.flat)
        else array
    )


def as_tensor(value: Value) -> sg.Tensor:
    if isinstance(value, sg.Tensor):
        return value
    if value.dtype == object:
        return sg.stack([sg.full((), n, dtype=sg.int64) for n in value.flat]).reshape(value.shape)
    if value.size == 1:  # a literal in the kernel, so that `x ** 2` is a product
        return sg.full(value.shape, value.item(), dtype=as_dtype(value.dtype))
    return sg.asarray(value)


def as_python(value: Value) -> Any:
    if isinstance(value, sg.Tensor):
        require_values()
    return value.tolist()


def _divided(a: Any, b: Any) -> Any:
    """ONNX rounds toward zero, which is Python's way only for these signs."""
    return a // b if np.all(a >= 0) and np.all(b > 0) else NotImplemented


def _sliced(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    if x.ndim != 1 or (steps is not None and steps[0] < 0):
        return NotImplemented
    return x[starts[0] : ends[0] : None if steps is None else steps[0]]


SYMBOLIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divided,
    "Mod": lambda a, b, fmod=0: NotImplemented if fmod else a % b,
    "Neg": np.negative,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Max": lambda *xs: np.maximum.reduce(np.broadcast_arrays(*xs)),
    "Min": lambda *xs: np.minimum.reduce(np.broadcast_arrays(*xs)),
    "Where": np.where,
    "Cast": lambda x, to, **_: x if to == onnx.TensorProto.INT64 else NotImplemented,
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Gather": lambda x, indices, axis=0: np.take(x, indices.astype(np.int64), axis),
    "Reshape": lambda x, shape, **_: NotImplemented if 0 in shape else x.reshape(tuple(shape)),
    "Slice": _sliced,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes) or None),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}
