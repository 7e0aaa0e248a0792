"""Typed device buffers, whose memory returns to the allocator with their last reference."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType, uint8
from snuggrad.core.signals import uninterrupted
from snuggrad.core.tiers import Offload
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Bytes, Device
from snuggrad.runtime.faults import Fault, error_of
from snuggrad.runtime.host import HostDevice, host_bytes

RELAY_BYTES = 32 << 20  # between two drivers, the host holds this much at a time


class Buffer:
    # `extent` is for the time that it is offloaded. See `offloaded.py`.
    __slots__ = (
        "__del__",
        "__weakref__",
        "block",
        "device",
        "dtype",
        "extent",
        "faults",
        "is_fixed",
        "offload",
        "size",
    )

    def __init__(self, device: Device, size: int, dtype: DType, block: Block | None = None) -> None:
        self.device, self.size, self.dtype = device, size, dtype
        self.faults: tuple[Fault, ...] = ()  # of the runs that its values depend on
        self.is_fixed = False  # something holds its address, so it cannot be offloaded
        self.offload: Offload = False  # the tiers that it and what is computed from it may use
        self.block: Block = block or device.take(size * dtype.itemsize)
        # Python swallows a Ctrl-C raised inside a finaliser, so this one runs no Python code.
        self.__del__ = partial(methodcaller("give_back", self.block), device.allocator)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A block has one owner, so a buffer is copied only by its `copy` method.")

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def write(self, array: NDArray[Any]) -> None:
        data = np.ascontiguousarray(array, self.dtype.numpy).reshape(self.size).view(np.uint8)
        if self.size:
            with self.device.lock:
                self.device.copy_in(self.block, data)
        self.faults = ()

    def receive(self, produce: Callable[[Bytes], object]) -> None:
        """Have `produce` fill the bytes, piece by piece, and on the host in place.

        It takes no lock, so another thread may call it. The queue must have no work on this buffer.
        """
        if isinstance(self.device, HostDevice):
            produce(host_bytes(self.block.handle, self.nbytes))
            return
        for start, piece in relayed(self.nbytes):
            produce(piece)
            self.device.copy_aside(self._part(start, len(piece)), piece, is_upload=True)

    def _part(self, start: int, nbytes: int) -> Block:
        return Block(self.device.within(self.block.handle, start), nbytes)

    def read_bytes(self, start: int, data: Bytes) -> None:
        """Needs the device's lock."""
        self.device.copy_out(self._part(start, len(data)) if start else self.block, data)

    def reader(self) -> Callable[[Bytes], None]:
        """Fills each piece that it is given with the next bytes. Needs the device's lock."""
        start = 0

        def read(piece: Bytes) -> None:
            nonlocal start
            self.read_bytes(start, piece)
            start += len(piece)

        return read

    def read(self) -> NDArray[Any]:
        """A copy of the elements."""
        array = np.empty(self.size, self.dtype.numpy)
        with self.device.lock:
            if self.size:
                self.read_bytes(0, array.view(np.uint8))
            self.check()
        return array

    def is_faulty(self) -> bool:
        """Whether it was made from a bad index. To know that, it may wait for the device."""
        if self.faults:
            with self.device.lock:
                if self.device.faults.any_happened(self.faults):
                    return True
                self.faults = ()
        return False

    def check(self) -> None:
        """Its values are about to leave the device, or to become state."""
        if self.is_faulty():
            raise error_of(self.faults)

    def view(self, start: int, size: int, dtype: DType) -> Buffer:
        """Part of the same memory, from the byte `start` on."""
        handle = self.device.within(self.block.handle, start)
        return Borrowed(self.device, handle, size, dtype, self)

    def overlaps(self, other: Buffer) -> bool:
        if self.device is not other.device or hasattr(other, "extent"):
            return False
        (space, start), (theirs, at) = (self.device.locate(x.block.handle) for x in (self, other))
        return space is theirs and max(start, at) < min(start + self.nbytes, at + other.nbytes)

    def copy(self, device: Device | None = None) -> Buffer:
        twin = Buffer(device or self.device, self.size, self.dtype)
        twin.fill_from(self)
        return twin

    def fill_from(self, source: Buffer) -> None:
        """Copy from a buffer of the same size in bytes, on any device."""
        if source.device is not self.device:
            source.check()
        self.faults = source.faults
        first, second = sorted((self.device, source.device), key=id)  # a fixed lock order
        if self.size:
            with first.lock, second.lock:
                _transfer(self.device, self.block, source.device, source.block, self.nbytes)


class Borrowed(Buffer):
    """Memory that belongs to `owner`, which lives for as long as this does. It has no finaliser."""

    __slots__ = ("owner",)

    def __init__(self, device: Device, handle: Any, size: int, dtype: DType, owner: Any) -> None:
        self.device, self.size, self.dtype, self.owner = device, size, dtype, owner
        self.block, self.is_fixed = Block(handle, size * dtype.itemsize), True
        self.faults = owner.faults if isinstance(owner, Buffer) else ()
        self.offload = owner.offload if isinstance(owner, Buffer) else False


class Inputs(list[Buffer]):
    """A call's buffers. Past its arguments, they lie where they did in the last with this token."""

    def __init__(self, arguments: list[Buffer], others: list[Buffer], token: object) -> None:
        super().__init__(arguments)
        self.extend(others)
        self.arguments, self.token = len(arguments), token


class Parked:
    """Takes over a buffer's memory, whose contents the allocator keeps until it needs the room."""

    __slots__ = ("__del__", "_parts")

    def __init__(self, buffer: Buffer) -> None:
        """Nothing may use `buffer` afterwards."""
        self._parts = buffer.device, buffer.size, buffer.dtype, buffer.block
        uninterrupted(self._take_over, buffer)

    def _take_over(self, buffer: Buffer) -> None:
        allocator = buffer.device.allocator
        buffer.is_fixed = True
        allocator.park(buffer.block)
        del buffer.__del__
        self.__del__ = partial(allocator.abandon, buffer.block)

    def reclaimed(self) -> Buffer | None:
        """It may be called once."""
        return uninterrupted(self._reclaimed)

    def _reclaimed(self) -> Buffer | None:
        device, *_, block = self._parts
        del self.__del__
        return Buffer(*self._parts) if device.allocator.unpark(block) else None


class Loan:
    """Keeps memory that two libraries share alive until the queues of both are done with it."""

    def __init__(self, device: Device, memory: object) -> None:
        self.device, self.memory, self._process = device, memory, os.getpid()
        if isinstance(memory, Buffer):
            memory.is_fixed = True

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing() and os.getpid() == self._process:
            self.device.wait_for_all()


def _transfer(to: Device, destination: Block, of: Device, source: Block, nbytes: int) -> None:
    if to is of:
        to.copy(destination, source, nbytes)
    elif isinstance(of, HostDevice):
        to.copy_in(destination, host_bytes(source.handle, nbytes))
    elif isinstance(to, HostDevice):
        of.copy_out(source, host_bytes(destination.handle, nbytes))
    elif not to.copy_from_peer(destination, of, source, nbytes):
        for start, piece in relayed(nbytes):
            of.copy_out(Block(of.within(source.handle, start), len(piece)), piece)
            to.copy_in(Block(to.within(destination.handle, start), len(piece)), piece)


def copy_aside(destination: Buffer, source: Buffer) -> None:
    """Copy between devices without taking their locks. No queued work may use either buffer."""
    to, of, nbytes = destination.device, source.device, source.nbytes
    if not nbytes:
        return
    if isinstance(of, HostDevice):
        to.copy_aside(destination.block, host_bytes(source.block.handle, nbytes), is_upload=True)
    elif isinstance(to, HostDevice):
        of.copy_aside(source.block, host_bytes(destination.block.handle, nbytes), is_upload=False)
    elif not to.copy_from_peer(destination.block, of, source.block, nbytes):
        for start, piece in relayed(nbytes):
            of.copy_aside(source.view(start, len(piece), uint8).block, piece, is_upload=False)
            to.copy_aside(destination.view(start, len(piece), uint8).block, piece, is_upload=True)


def relayed(nbytes: int) -> Iterator[tuple[int, Bytes]]:
    relay = np.empty(min(nbytes, RELAY_BYTES), np.uint8)
    return ((start, relay[: nbytes - start]) for start in range(0, nbytes, RELAY_BYTES))
