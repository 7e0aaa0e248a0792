"""2-D RGBA images (textures) as storage, which some GPUs read much faster than buffers."""

from __future__ import annotations

from dataclasses import dataclass

from snuggrad.core.dtypes import DType, float16, float32
from snuggrad.core.target import Target

CHANNELS = 4
IN_IMAGES = float32, float16  # the formats that every device with images has


@dataclass(frozen=True)
class Image:
    """Holds floats in row-major order, four to a texel."""

    width: int
    height: int
    channel_bytes: int  # with 2, elements are rounded to float16

    @property
    def size(self) -> int:
        return self.width * CHANNELS * self.height

    @property
    def dtype(self) -> DType:
        return float16 if self.channel_bytes == 2 else float32

    def nbytes(self, target: Target) -> int:
        row = self.width * CHANNELS * self.channel_bytes
        return (row + -row % target.image_pitch) * self.height


def image_for(size: int, columns: int, target: Target, dtype: DType = float32) -> Image | None:
    """An image with one row for each row of the matrix, unless it exceeds the target's limits."""
    width = -(-columns // CHANNELS)
    channel_bytes = min(target.image_channel_bytes, dtype.itemsize)
    image = Image(width, -(-size // (width * CHANNELS)), channel_bytes)
    is_too_large = image.width > target.image_width or image.height > target.image_height
    is_too_large |= size >= 2**31  # kernels find a texel with 32-bit arithmetic
    return None if is_too_large or image.nbytes(target) > target.max_buffer_bytes else image
