"""A device's OpenCL images: those that all programs share, and copies of constant tensors.

A copy is kept for as long as its tensor lives and is not written, or until memory runs short.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from snuggrad.core.image import Image
from snuggrad.runtime.allocator import Block

if TYPE_CHECKING:
    from snuggrad.runtime.buffer import Buffer
    from snuggrad.runtime.device import Device

IDLE_BYTES = 64 << 20  # kept for other programs when one needs a new image


class Original(NamedTuple):
    """What an image is a copy of."""

    buffers: tuple[weakref.ref[Buffer], ...]  # several, where one kernel copies small tensors
    blocks: tuple[Block, ...]
    maker: Hashable  # the kernel that makes the copy, in its own order of the elements


@dataclass(eq=False)
class _Held:
    image: Image
    original: Original | None = None
    last_use: int = 0

    @property
    def is_copy(self) -> bool:
        return self.original is not None and all(x() for x in self.original.buffers)


class ImagePool:
    """An image is reused only for its own shape and format. Callers hold the device's lock."""

    def __init__(self, device: Device) -> None:
        self._device, self._clock = device, 0
        self.held: dict[Block, _Held] = {}
        self._copies: dict[Original, Block] = {}

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in [*self.held])

    def take(self, wanted: Sequence[tuple[Image, Original | None]]) -> list[Block]:
        """For each, the copy of its original if there is one, else an image that holds no copy."""
        spare: dict[Image, list[Block]] = {}
        for block, held in reversed(self.held.items()):
            if not held.is_copy:
                spare.setdefault(held.image, []).append(block)
        copies, found = dict(self._copies), list[Block | None]()
        for image, original in wanted:
            copy = copies.pop(original, None) if original else None
            found.append(copy or (spare[image].pop() if spare.get(image) else None))
        if not all(found):
            self._evict([block for blocks in spare.values() for block in blocks])
        taken = [block or self._new(image) for block, (image, _) in zip(found, wanted, strict=True)]
        self._clock += 1
        for block in taken:
            self.held[block].last_use = self._clock
        return taken

    def holds(self, block: Block, original: Original) -> bool:
        return self.held[block].original == original

    def filled(self, block: Block, original: Original) -> None:
        self._forget(block)
        if twin := self._copies.get(original):
            self._forget(twin)
        self.held[block].original, self._copies[original] = original, block

    def overwritten(self, block: Block, nbytes: int) -> None:
        """Called for every write to the device's memory. It needs no lock."""
        if not self._copies:
            return
        space, start = self._device.locate(block.handle)

        def overlaps(other: Block) -> bool:
            theirs, at = self._device.locate(other.handle)
            return theirs is space and start - other.nbytes < at < start + nbytes

        for original, copy in self._copies.copy().items():
            if copy is block or any(map(overlaps, original.blocks)):
                self._forget(copy)

    def release(self) -> None:
        for block in [*self.held]:
            self._discard(block)

    def _new(self, image: Image) -> Block:
        device = self._device
        allocate = functools.partial(device.allocate_image, image)
        block = device.allocator.take_exact(image.nbytes(device.target), allocate)
        self.held[block] = _Held(image)
        return block

    def _evict(self, idle: list[Block]) -> None:
        idle.sort(key=lambda block: -self.held[block].last_use)
        while sum(block.nbytes for block in idle) > IDLE_BYTES:
            self._discard(idle.pop())

    def _discard(self, block: Block) -> None:
        self._forget(block)
        del self.held[block]
        self._device.allocator.discard(block)

    def _forget(self, block: Block) -> None:
        if (held := self.held.get(block)) and (original := held.original):
            held.original = None
            self._copies.pop(original, None)
