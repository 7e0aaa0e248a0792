"""Buffers whose bytes are off their device, and where new buffers go when offloading is on.

A buffer moves in place, by changing its class, so every tensor and program that holds it follows.
"""

from __future__ import annotations

import functools
import gc
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import OutOfMemoryError
from snuggrad.core.relocations import relocating
from snuggrad.core.settings import settings
from snuggrad.core.signals import uninterrupted
from snuggrad.core.tiers import Offload, Tier, is_worth_offloading, tiers_below, widest
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.buffer import Buffer, relayed
from snuggrad.runtime.capacity import usable_bytes
from snuggrad.runtime.device import Bytes, Device
from snuggrad.runtime.extents import Extent, Part, PinnedExtent, ScratchExtent
from snuggrad.runtime.registry import get_device

RESIDENT_SHARE = 0.5  # of a tier that new buffers may fill. The rest is left to programs.
ROWS_BYTES = 1 << 20  # gathered at a time, so that they are still in the cache when they are sent


class Offloaded(Buffer):
    """Reading, writing and copying work on its extent. Asking for its `block` brings it back."""

    __slots__ = ()
    extent: Extent

    def __init__(
        self, device: Device, size: int, dtype: DType, extent: Extent, offload: Offload
    ) -> None:
        self.device, self.size, self.dtype, self.faults = device, size, dtype, ()
        self.extent, self.offload, self.is_fixed = extent, offload, False

    @property
    def block(self) -> Block:  # type: ignore[override]
        with self.device.lock:
            bring_back(self)
            return self.block

    def write(self, array: NDArray[Any]) -> None:
        data = np.ascontiguousarray(array, self.dtype.numpy).reshape(self.size).view(np.uint8)
        self.extent.write(0, data)
        self.faults = ()

    def receive(self, produce: Callable[[Bytes], object]) -> None:
        for start, piece in relayed(self.nbytes):
            produce(piece)
            self.extent.write(start, piece)

    def read_bytes(self, start: int, data: Bytes) -> None:
        self.extent.read(start, data)

    def view(self, start: int, size: int, dtype: DType) -> Buffer:
        part = Part(self.extent, start, size * dtype.itemsize)
        view = Offloaded(self.device, size, dtype, part, self.offload)
        view.faults = self.faults
        return view

    def fetch_rows(self, rows: NDArray[np.int64], result: Buffer) -> None:
        """Fill `result` with those rows. One that is out of range gives the nearest."""
        width, device = result.nbytes // len(rows), result.device
        rows, count = rows.clip(0, self.nbytes // width - 1), -(-ROWS_BYTES // width)
        with device.lock:
            for first in range(0, len(rows), count):
                data = self.extent.read_rows(rows[first : first + count], width).reshape(-1)
                device.copy_in(result._part(first * width, len(data)), data)

    def overlaps(self, other: Buffer) -> bool:
        return other is self

    def copy(self, device: Device | None = None) -> Buffer:
        """A resident one."""
        with self.device.lock, (device := device or self.device).lock:
            return _filled(Buffer(device, self.size, self.dtype), self)


def tiers_of(device: Device, offload: Offload) -> list[Tier]:
    """Those that lie below this device, the fastest first."""
    return (
        [] if device.name in ("meta", "reference") else tiers_below(offload, device.name == "cpu")
    )


def offload_of(buffers: Iterable[Buffer], allowed: Offload = False) -> Offload:
    """What reads a buffer may offload as that one may, whatever the setting says."""
    for buffer in buffers:
        if buffer.offload:
            allowed = widest(allowed, buffer.offload)
    return allowed


def new_extent(device: Device, nbytes: int, offload: Offload, tier: Tier | None = None) -> Extent:
    """With no `tier`, it is on the host until that is crowded."""
    nbytes = max(nbytes, 1)  # an empty tensor still needs a place
    if tier is None:
        tier, *others = tiers_of(device, offload)
        tier = others[0] if others and is_crowded(get_device("cpu"), nbytes) else tier
    try:
        if tier is Tier.HOST:
            return PinnedExtent(device, nbytes)
        assert isinstance(offload, Path)
        return ScratchExtent(offload, nbytes)
    except OutOfMemoryError:
        if not spill_bytes(device, tier, offload):
            raise
    release_spills()
    return new_extent(device, nbytes, offload, tier)


# Where temporaries go that leave a device. Like the arenas, all its programs share these.
_spills: defaultdict[Device, dict[Tier | Offload, Extent]] = defaultdict(dict)


def _spill_place(tier: Tier, offload: Offload) -> Tier | Offload:
    """The host has one spill area, and each folder has its own."""
    return tier if tier is Tier.HOST else offload


def spill_area(device: Device, nbytes: int, offload: Offload, tier: Tier) -> Extent:
    """Needs the device's lock, for as long as it is used."""
    areas, place = _spills[device], _spill_place(tier, offload)
    if (area := areas.get(place)) is None or area.nbytes < nbytes:
        area = None
        areas.pop(place, None)
        area = areas[place] = new_extent(device, nbytes, offload, tier)
    return area


def spill_bytes(device: Device, tier: Tier, offload: Offload) -> int:
    area = _spills[device].get(_spill_place(tier, offload))
    return area.nbytes if area else 0


def release_spills() -> None:
    """Of every device, since they take the same host and disks. A running call keeps its own."""
    _spills.clear()


def is_crowded(device: Device, nbytes: int) -> bool:
    """Whether this many more bytes should go to a lower tier."""
    usable = usable_bytes(device, is_offloading=True)
    return device.allocator.stats().used_bytes + nbytes > RESIDENT_SHARE * usable


def collect_if_crowded(device: Device, nbytes: int) -> None:
    """Before a model loads. One that holds its own programs is in a cycle, and may be garbage."""
    if is_crowded(device, nbytes):
        gc.collect()


def may_offload(device: Device, nbytes: int, offload: Offload) -> bool:
    return bool(tiers_of(device, offload)) and is_worth_offloading(nbytes)


def new_buffer(device: Device, size: int, dtype: DType, offload: Offload = False) -> Buffer:
    """For a tensor. If offloading is on and the device is crowded, it starts in a lower tier."""
    if not (offload or settings().offload):
        return Buffer(device, size, dtype)
    nbytes, offload = size * dtype.itemsize, widest(offload, settings().offload)
    is_movable = may_offload(device, nbytes, offload)
    if not (is_movable and is_crowded(device, nbytes - device.arena_bytes)):
        try:
            buffer = Buffer(device, size, dtype)
            buffer.offload = offload
            return buffer
        except OutOfMemoryError:  # other programs have taken more than was known
            if not is_movable:
                raise
    return Offloaded(device, size, dtype, new_extent(device, nbytes, offload), offload)


def copy_of(source: Buffer, device: Device) -> Buffer:
    """A copy for a tensor, placed as `new_buffer` does it. Needs the lock of each device."""
    twin = new_buffer(device, source.size, source.dtype, source.offload)
    if not isinstance(source, Offloaded) and not isinstance(twin, Offloaded):
        twin.fill_from(source)
        return twin
    return _filled(twin, source)


def _filled(twin: Buffer, source: Buffer) -> Buffer:
    if source.device is not (device := twin.device):
        source.check()
    device.synchronize()  # the queue may have work left on the twin's memory
    twin.receive(source.reader())
    twin.faults = source.faults if source.device is device else ()
    return twin


def move_out(buffer: Buffer, tier: Tier | None, offload: Offload, is_written: bool = False) -> None:
    """Leave it in `tier` or in any, and writable if it `is_written`. Needs its device's lock."""
    device = buffer.device
    if isinstance(buffer, Offloaded):
        if tier not in (None, buffer.extent.tier) or (is_written and not buffer.extent.is_writable):
            extent = new_extent(device, buffer.nbytes, offload, tier)
            Offloaded(device, buffer.size, buffer.dtype, extent, offload).receive(buffer.reader())
            buffer.extent = extent
        return
    extent = new_extent(device, buffer.nbytes, offload, tier)
    device.synchronize()
    if buffer.nbytes:
        extent.store(0, device, Block(buffer.block.handle, buffer.nbytes))
    uninterrupted(_become_offloaded, buffer, extent, offload)


def _become_offloaded(buffer: Any, extent: Extent, offload: Offload) -> None:
    give_back, buffer.extent, buffer.offload = buffer.__del__, extent, offload
    del buffer.__del__, buffer.block
    buffer.__class__ = Offloaded
    relocating()
    give_back()


def bring_back(buffer: Buffer) -> None:
    """Make it resident, if it is not."""
    with buffer.device.lock:
        if isinstance(buffer, Offloaded):
            twin = Buffer(device := buffer.device, buffer.size, buffer.dtype)
            device.synchronize()
            if buffer.nbytes:
                buffer.extent.fetch(0, device, Block(twin.block.handle, buffer.nbytes))
            uninterrupted(functools.partial(_take_block, buffer, twin))


def _take_block(buffer: Any, twin: Any) -> None:
    buffer.__class__ = Buffer
    buffer.block, buffer.__del__ = twin.block, twin.__del__
    del twin.__del__, buffer.extent
    relocating()
