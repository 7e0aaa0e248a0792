"""`sg.Buffer`: device memory that is managed by hand."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType, as_dtype, float32
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.frontend import dlpack
from snuggrad.runtime import buffer as runtime
from snuggrad.runtime.registry import get_device


class Buffer(dlpack.Lender):
    """A row of elements on a device. Unlike a tensor it is not lazy, and its views share it.

    Its contents are arbitrary at first. `sg.from_dlpack(buffer)` is a tensor on the same memory.
    """

    __slots__ = ()
    __dlpack__, __dlpack_device__ = dlpack.export, dlpack.device_of

    def __init__(self, size: int, dtype: DType = float32, device: str | None = None) -> None:
        self._memory = runtime.Buffer(get_device(device), _count(size, "size"), as_dtype(dtype))

    @property
    def size(self) -> int:
        return self._memory.size

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    @property
    def dtype(self) -> DType:
        return self._memory.dtype

    @property
    def device(self) -> str:
        return self._memory.device.name

    def copy_in(self, source: Buffer | NDArray[Any]) -> None:
        """Fill it from an array or a buffer of the same size and dtype, on any device.

        The source may be changed as soon as this returns.
        """
        dlpack.refuse_capture("A Buffer")
        if not isinstance(source, Buffer | np.ndarray):
            raise DTypeError(f"copy_in takes a Buffer or an array, not a {type(source).__name__}.")
        if as_dtype(source.dtype) is not self.dtype:
            raise DTypeError(f"A buffer of {self.dtype} cannot be filled with {source.dtype}.")
        if source.size != self.size:
            raise ShapeError(
                f"A buffer of {self.size} elements cannot be filled with {source.size}."
            )
        if isinstance(source, Buffer):
            values = source._memory
            self._memory.fill_from(values.copy() if values.overlaps(self._memory) else values)
        else:
            self._memory.write(source)

    def copy_out(self) -> NDArray[Any]:
        """A new array of its elements."""
        dlpack.refuse_capture("A Buffer")
        return self._memory.read()

    def to(self, device: str) -> Buffer:
        """This buffer if it is on `device` already, and otherwise a copy there."""
        dlpack.refuse_capture("A Buffer")
        chosen = get_device(device)
        return self if chosen is self._memory.device else _wrapped(self._memory.copy(chosen))

    def view(self, offset: int = 0, size: int | None = None, dtype: DType | None = None) -> Buffer:
        """`size` elements of `dtype` that start `offset` bytes in. By default, all the rest."""
        offset, dtype = _count(offset, "offset"), as_dtype(dtype or self.dtype)
        size = max(self.nbytes - offset, 0) // dtype.itemsize if size is None else size
        if (end := offset + _count(size, "size") * dtype.itemsize) > self.nbytes:
            raise ShapeError(f"Bytes {offset} to {end} are not in a buffer of {self.nbytes} bytes.")
        return _wrapped(self._memory.view(offset, int(size), dtype))

    def __repr__(self) -> str:
        return f"Buffer({self.size}, {self.dtype}, device={self.device!r})"


def _wrapped(memory: runtime.Buffer) -> Buffer:
    buffer = object.__new__(Buffer)
    buffer._memory = memory
    return buffer


def _count(value: Any, name: str) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < 0:
        raise InputError(f"A buffer's {name} must be a whole number, 0 or more, not {value!r}.")
    return operator.index(value)
