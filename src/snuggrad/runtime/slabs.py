"""A slab suballocator for small blocks, so that the driver sees few allocations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snuggrad.core.tlsf import Tlsf

LARGEST_CARVED = 32 << 10
SMALLEST_SLAB, LARGEST_SLAB = 128 << 10, 2 << 20
STRIDE = 2 * LARGEST_SLAB  # slabs lie this far apart in one space, so their holes never merge


@dataclass(eq=False, slots=True)
class Block:
    handle: Any  # the device's handle to the block's first byte
    nbytes: int
    position: int | None = None  # in the space of the slabs, if it was carved from one


def slab_bytes(held: int) -> int:
    """Slabs grow with the device's memory use, so that a slab's unused end stays negligible."""
    return min(max(1 << held.bit_length() >> 9, SMALLEST_SLAB), LARGEST_SLAB)


class Slabs:
    def __init__(self, within: Callable[[Any, int], Any]) -> None:
        self._within, self._space = within, Tlsf()
        self._slabs: dict[int, Block] = {}
        self._added = 0

    def add(self, slab: Block) -> None:
        self._added += 1
        self._slabs[self._added] = slab
        self._space.add(self._added * STRIDE, slab.nbytes)

    def carve(self, nbytes: int) -> Block | None:
        if (position := self._space.allocate(nbytes)) is None:
            return None
        number, offset = divmod(position, STRIDE)
        return Block(self._within(self._slabs[number].handle, offset), nbytes, position)

    def merge(self, block: Block) -> Block | None:
        """Free a carved block. If that empties its slab, remove the slab and return it."""
        assert block.position is not None
        hole, number = self._space.free(block.position), block.position // STRIDE
        if len(hole) < self._slabs[number].nbytes:
            return None
        self._space.remove(hole.start)
        return self._slabs.pop(number)
