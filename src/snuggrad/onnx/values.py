"""What a name in a graph stands for: a tensor, or a small array that is known on the host.

Shapes are such arrays. `symbolic.py` has those that hold a size that changes from call to call.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.errors import CaptureError, ShapeError
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.sizes import shown
from snuggrad.onnx.symbolic import Ratio, stands_for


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


@dataclass(frozen=True)
class Port:
    """An input or output. A size is a number, a name, or None where the file does not say."""

    shape: tuple[int | str | None, ...] | None
    dtype: DType
    is_sequence: bool = False  # a list of tensors, each of that shape and dtype
    is_optional: bool = False  # it may be None


Value = sg.Tensor | NDArray[Any]
Constant = Unread | NDArray[Any]  # of any size, while a model is loaded

MAX_ON_HOST = 64  # elements: enough for any shape, and too few to be worth a kernel


@dataclass(frozen=True)
class Counted:
    """What a rule gives if the size of its results depends on values.

    `finish` takes the count, which may be dynamic, and `saved`. It gives the results, or another
    `Counted`. It may run in a later program, so it must hold no tensor itself.
    """

    count: sg.Tensor
    most: int
    saved: tuple[sg.Tensor, ...]
    finish: Callable[..., Any]
    what: str = ""  # ends the name of a count that is not the size of the results
    least: int = 0


class ValuesNeeded(CaptureError):
    """A shape or a branch depends on the values of a tensor, which `jit` cannot look at."""

    of: Counted | sg.Tensor | None = None
    node: object = None  # whose rule gave the `Counted`


def require_values(of: Counted | sg.Tensor | None = None, node: object = None) -> None:
    if active.capture:
        error = ValuesNeeded(
            "It needs the values of a tensor to know a shape or a branch, so this model cannot be "
            "called inside a function under jit."
        )
        error.of, error.node = of, node
        raise error


def stored(array: NDArray[Any]) -> Value:
    return array if array.size <= MAX_ON_HOST else sg.asarray(array)


def as_tensor(value: Value) -> sg.Tensor:
    if isinstance(value, sg.Tensor):
        return value
    if not isinstance(value, np.ndarray | np.generic):
        raise ShapeError("It takes a tensor, not a sequence or an empty optional.")
    if value.dtype == object:
        dtype = as_dtype(stands_for(value))
        return sg.stack([_scalar(x, dtype) for x in value.flat]).reshape(value.shape)
    if value.size == 1:  # a literal in the kernel, so that `x ** 2` is a product
        return sg.full(value.shape, value.item(), dtype=as_dtype(value.dtype))
    return sg.asarray(value)


def _scalar(x: Any, dtype: DType) -> sg.Tensor:
    if isinstance(x, Ratio):
        return sg.full((), shown(x.numerator), dtype=dtype) / x.denominator
    return sg.full((), x, dtype=dtype)


def as_python(value: Value) -> Any:
    if isinstance(value, sg.Tensor):
        require_values(value)
    return value.tolist()
