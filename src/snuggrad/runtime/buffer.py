"""Typed memory on a device, which goes back to the allocator when its last user lets go."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import IndexingError
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Device

BAD_INDEX = "An index tensor held a value that is out of range for the axis that it indexed."


class Buffer:
    __slots__ = ("block", "device", "dtype", "is_faulty", "size")

    def __init__(self, device: Device, size: int, dtype: DType) -> None:
        self.device, self.size, self.dtype, self.is_faulty = device, size, dtype, False
        self.block: Block = device.take(size * dtype.itemsize)

    def __del__(self) -> None:
        if hasattr(self, "block"):  # not if the allocation failed
            self.device.allocator.give_back(self.block)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def write(self, array: NDArray[Any]) -> None:
        data = np.ascontiguousarray(array, self.dtype.numpy).reshape(self.size).view(np.uint8)
        if self.size:
            with self.device.lock:
                self.device.copy_in(self.block, data)

    def read(self) -> NDArray[Any]:
        """A copy of the elements. This is where a kernel's bad index comes to light."""
        array = np.empty(self.size, self.dtype.numpy)
        with self.device.lock:
            if self.size:
                self.device.copy_out(self.block, array.view(np.uint8))
            self.is_faulty |= self.device.has_faulted()
        if self.is_faulty:
            raise IndexingError(BAD_INDEX)
        return array

    def copy(self) -> Buffer:
        twin = Buffer(self.device, self.size, self.dtype)
        twin.is_faulty = self.is_faulty
        if self.size:
            with self.device.lock:
                self.device.copy(twin.block, self.block, self.nbytes)
        return twin
