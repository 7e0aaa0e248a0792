"""Scratch data in an OpenCL image, which the bench reads and writes as it does a buffer's."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType
from snuggrad.core.image import Image
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device


class ImageBuffer(Buffer):
    """It is read and written only as a whole."""

    __slots__ = ("image",)

    def __init__(self, device: Device, image: Image, dtype: DType) -> None:
        self.device, self.size, self.dtype, self.image = device, image.size, dtype, image
        self.faults, self.is_fixed = (), True
        nbytes = image.nbytes(device.target)
        self.__del__ = partial(device.allocator.reserve(nbytes))  # pyopencl frees the image itself
        self.block = Block(device.allocate_image(image, nbytes), nbytes)

    def write(self, array: NDArray[Any]) -> None:
        self.device.copy_image(self.block, array.astype(self.image.dtype.numpy), is_upload=True)

    def read(self) -> NDArray[Any]:
        data = np.empty(self.size, self.image.dtype.numpy)
        self.device.copy_image(self.block, data, is_upload=False)
        return data.astype(self.dtype.numpy)

    def copy(self, device: Device | None = None) -> Buffer:
        twin = ImageBuffer(self.device, self.image, self.dtype)
        twin.write(self.read())
        return twin
