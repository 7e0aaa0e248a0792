"""Extents: ranges of bytes off a device, in pinned host memory or in a file."""

from __future__ import annotations

import abc
import contextlib
import mmap
import os
import shutil
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.errors import DeviceError, InputError, OutOfMemoryError
from snuggrad.core.forks import fork_safe_lock
from snuggrad.core.signals import uninterrupted
from snuggrad.core.system import available_bytes, claim_space, move_at, nameless_file
from snuggrad.core.tiers import Offload, Tier
from snuggrad.core.tlsf import Tlsf
from snuggrad.core.units import format_bytes
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Bytes, Device
from snuggrad.runtime.host import HostDevice, host_bytes
from snuggrad.runtime.registry import get_device

RELAY_BYTES = 8 << 20  # between a file and a driver, each transfer holds this much at a time
HOST_MARGIN = 256 << 20  # what pinning leaves of the machine's memory


class Extent(abc.ABC):
    """Any thread may use it. Its space is released with its last reference."""

    tier: Tier
    nbytes: int
    is_writable = True

    @abc.abstractmethod
    def read(self, start: int, data: Bytes) -> None: ...

    @abc.abstractmethod
    def write(self, start: int, data: Bytes) -> None: ...

    def read_rows(self, rows: NDArray[np.int64], width: int) -> Bytes:
        """Those runs of `width` bytes, as a matrix."""
        distinct, places = np.unique(rows, return_inverse=True)
        found = np.empty((len(distinct), width), np.uint8)
        for row, data in zip(distinct.tolist(), found, strict=True):
            self.read(row * width, data)
        return found[places]

    def fetch(self, start: int, device: Device, block: Block) -> None:
        """Fill `block`, which no queued work may use. It takes no lock."""
        if isinstance(device, HostDevice):
            self.read(start, host_bytes(block.handle, block.nbytes))
            return
        for offset, part, relay in _relayed(device, block):
            self.read(start + offset, relay)
            device.copy_aside(part, relay, is_upload=True)

    def store(self, start: int, device: Device, block: Block) -> None:
        """The reverse of `fetch`. The work that writes `block` must have finished."""
        if isinstance(device, HostDevice):
            self.write(start, host_bytes(block.handle, block.nbytes))
            return
        for offset, part, relay in _relayed(device, block):
            device.copy_aside(part, relay, is_upload=False)
            self.write(start + offset, relay)


class Part(Extent):
    def __init__(self, whole: Extent, start: int, nbytes: int) -> None:
        self._whole, self._start, self.nbytes = whole, start, nbytes
        self.tier, self.is_writable = whole.tier, whole.is_writable

    def read(self, start: int, data: Bytes) -> None:
        self._whole.read(self._start + start, data)

    def write(self, start: int, data: Bytes) -> None:
        self._whole.write(self._start + start, data)

    def fetch(self, start: int, device: Device, block: Block) -> None:
        self._whole.fetch(self._start + start, device, block)


_idle_relays: defaultdict[Device, list[Bytes]] = defaultdict(list)


def reserve_relays(device: Device, count: int) -> None:
    """Pin what `count` transfers at once between files and the device need, while none runs."""
    while not isinstance(device, HostDevice) and len(_idle_relays[device]) < count:
        _idle_relays[device].append(_pinned(device, RELAY_BYTES))


def _relayed(device: Device, block: Block) -> Iterator[tuple[int, Block, Bytes]]:
    try:
        relay = _idle_relays[device].pop()
    except IndexError:
        relay = _pinned(device, RELAY_BYTES)
    for offset in range(0, block.nbytes, RELAY_BYTES):
        piece = relay[: block.nbytes - offset]
        yield offset, Block(device.within(block.handle, offset), len(piece)), piece
    _idle_relays[device].append(relay)


def _pinned(device: Device, nbytes: int) -> Bytes:
    try:
        if nbytes > (available := available_bytes()) - HOST_MARGIN:  # Linux would kill a process
            raise MemoryError(f"The machine has only {format_bytes(int(available))} available.")
        return device.allocate_pinned(nbytes)
    except (MemoryError, DeviceError) as error:
        raise OutOfMemoryError(
            f"The host cannot pin {format_bytes(nbytes)} for {device.name}: {error} Give "
            '`offload` a folder, and the host a smaller budget, as in `memory={"cpu": "16GB"}`.'
        ) from None


class PinnedExtent(Extent):
    """It counts as memory of the `cpu` device."""

    __slots__ = ("__del__",)  # a finaliser that runs no Python code, as in `Buffer`
    tier = Tier.HOST

    def __init__(self, device: Device, nbytes: int) -> None:
        self.nbytes = nbytes
        self.__del__: Any = get_device("cpu").allocator.reserve(nbytes)
        self._memory = _pinned(device, nbytes)

    @property
    def address(self) -> int:
        return self._memory.ctypes.data

    def read(self, start: int, data: Bytes) -> None:
        data[:] = self._memory[start : start + len(data)]

    def write(self, start: int, data: Bytes) -> None:
        self._memory[start : start + len(data)] = data

    def read_rows(self, rows: NDArray[np.int64], width: int) -> Bytes:
        return self._memory.reshape(-1, width)[rows]

    def fetch(self, start: int, device: Device, block: Block) -> None:
        device.copy_aside(block, self._memory[start : start + block.nbytes], is_upload=True)

    def store(self, start: int, device: Device, block: Block) -> None:
        device.copy_aside(block, self._memory[start : start + block.nbytes], is_upload=False)


class _File(abc.ABC):
    """An open file, read and written at offsets, so that threads can share it."""

    def __init__(self, file: FileIO, name: str) -> None:
        self.file, self.name = file, name
        weakref.finalize(self, file.close).atexit = False  # an exit handler may save a model

    @abc.abstractmethod
    def require_intact(self) -> None: ...

    def move(self, start: int, data: Bytes, is_write: bool) -> None:
        self.require_intact()
        rest = data.data
        try:
            while rest:
                count = move_at(self.file, start, rest, is_write)
                if not count:
                    raise OSError(0, "it ends too soon")
                rest, start = rest[count:], start + count
        except OSError as error:
            action = "written" if is_write else "read"
            raise DeviceError(f"{self.name} cannot be {action}: {error.strerror}.") from None


class SourceFile(_File):
    """A user's file of weights, which is only read. It stays open, so its name may go."""

    def __init__(self, path: Path) -> None:
        super().__init__(FileIO(path), str(path))
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def require_intact(self) -> None:
        if self._current_stamp() != self._stamp:
            raise DeviceError(
                f"{self.name} has changed while weights are read from it. Load the model again."
            )


class _Scratch(_File):
    """A file with no name, so the system removes it however the process ends."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = nameless_file(folder)
        except OSError as error:
            raise InputError(f"Cannot offload to {folder}: {error.strerror}.") from None
        super().__init__(file, f"The scratch file in {folder}")
        self.folder, self.process = folder, os.getpid()
        self.freed: deque[int] = deque()  # which finalisers append to, without a lock
        self._space, self._sizes, self._end = Tlsf(), dict[int, int](), 0

    def require_intact(self) -> None:
        if os.getpid() != self.process:
            raise DeviceError(
                "A tensor on disk cannot be used after a fork. Start processes with 'spawn'."
            )

    def spare_bytes(self) -> int:
        while self.freed:
            self._space.free(start := self.freed.popleft())
            del self._sizes[start]
        return self._end - sum(self._sizes.values())

    def take(self, nbytes: int) -> int:
        nbytes += -nbytes % mmap.PAGESIZE
        self.spare_bytes()
        if (start := self._space.allocate(nbytes)) is None:
            self._grow(max(nbytes - self._space.free_below(self._end), mmap.PAGESIZE))
            return self.take(nbytes)
        self._sizes[start] = nbytes
        return start

    def _grow(self, nbytes: int) -> None:
        """The space is claimed now, so that a full disk is found before a step starts."""
        try:
            claim_space(self.file, self._end, nbytes)
        except OSError as error:
            with contextlib.suppress(OSError):
                self.file.truncate(self._end)
            raise OutOfMemoryError(
                f"The disk of {self.folder} cannot give {format_bytes(nbytes)}: {error.strerror}."
            ) from None
        self._space.add(self._end, nbytes)
        self._end += nbytes


_scratches: weakref.WeakValueDictionary[tuple[Path, int], _Scratch] = weakref.WeakValueDictionary()
_lock = fork_safe_lock()


def _scratch_in(folder: Path) -> _Scratch:
    key = folder, os.getpid()
    return _scratches.get(key) or _scratches.setdefault(key, _Scratch(folder))


def free_disk_bytes(folder: Offload) -> int:
    assert isinstance(folder, Path)
    with _lock:
        spare = uninterrupted(_scratch_in(folder).spare_bytes)
    # The folder looks empty, so it may have been removed while its nameless file is in use.
    return spare + shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free


class FileExtent(Extent):
    tier = Tier.DISK
    is_writable = False

    def __init__(self, file: _File, start: int, nbytes: int) -> None:
        self._file, self._start, self.nbytes = file, start, nbytes

    def read(self, start: int, data: Bytes) -> None:
        self._file.move(self._start + start, data, is_write=False)

    def write(self, start: int, data: Bytes) -> None:
        self._file.move(self._start + start, data, is_write=True)


class ScratchExtent(FileExtent):
    __slots__ = ("__del__",)
    is_writable = True

    def __init__(self, folder: Path, nbytes: int) -> None:
        with _lock:
            uninterrupted(self._claim, _scratch_in(folder), nbytes)

    def _claim(self, scratch: _Scratch, nbytes: int) -> None:
        super().__init__(scratch, scratch.take(nbytes), nbytes)
        self.__del__: Any = partial(scratch.freed.append, self._start)
