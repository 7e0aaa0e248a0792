"""Devices in host memory (the base class of `cpu`, and `reference`), and the `meta` device."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from snuggrad.core.errors import DeviceError
from snuggrad.core.system import map_pages, physical_memory
from snuggrad.core.target import Target
from snuggrad.generators.source import Source
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Bytes, Device, Launch, Loaded, Replay
from snuggrad.runtime.pages import PagedHeap

MAPPED_FROM = 1 << 18  # malloc would not return larger blocks to the system when freed
SHARING = range(MAPPED_FROM // 2, 16 << 20)  # sizes whose ends would often miss a huge page
SHARED_MAPPING = 512 << 20


def mapped(nbytes: int) -> mmap.mmap:
    try:
        pages = map_pages(nbytes)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    with contextlib.suppress(AttributeError, OSError):  # huge pages are Linux's, and optional
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def allocate_host(nbytes: int) -> Bytes:
    """Memory that starts on a cache line."""
    if nbytes < MAPPED_FROM:
        data = np.empty(nbytes + 63, np.uint8)
    else:
        data = np.frombuffer(mapped(nbytes), np.uint8)
    skipped = -data.ctypes.data % 64
    return data[skipped : skipped + nbytes]


def host_bytes(address: int, nbytes: int, owner: object = None) -> Bytes:
    """An array on memory that belongs to something else. It keeps `owner` alive."""
    layout = {"version": 3, "data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner))


class _SharedMappings:
    """Packs mid-sized blocks into shared mappings, so that they share huge pages."""

    def __init__(self) -> None:
        self._heaps: list[PagedHeap] = []

    def allocate(self, nbytes: int) -> tuple[int, PagedHeap]:
        for heap in self._heaps:
            with contextlib.suppress(MemoryError):
                return heap.allocate(nbytes), heap
        pages = mapped(SHARED_MAPPING)
        start = np.frombuffer(pages, np.uint8).ctypes.data

        def give_up(run: range) -> None:
            pages.madvise(mmap.MADV_DONTNEED, run.start - start, len(run))

        addresses = range(start, start + len(pages))
        self._heaps.append(heap := PagedHeap(addresses, mmap.PAGESIZE, lambda run: None, give_up))
        return heap.allocate(nbytes), heap


class HostDevice(Device):
    """Handles are addresses."""

    dlpack = (1, 0)

    def __init__(self, name: str, target: Target, compiler: str) -> None:
        super().__init__(name, target, compiler)
        self._allocations: dict[int, Bytes | PagedHeap] = {}
        self._shared = _SharedMappings()

    def allocate(self, nbytes: int) -> int:
        owner: Bytes | PagedHeap
        if nbytes in SHARING and hasattr(mmap, "MADV_HUGEPAGE"):
            address, owner = self._shared.allocate(nbytes)
        else:
            address = (owner := allocate_host(nbytes)).ctypes.data
        self._allocations[address] = owner
        return address

    def free(self, handle: int) -> None:
        if isinstance(owner := self._allocations.pop(handle), PagedHeap):
            owner.free(handle)

    def copy_in(self, block: Block, data: Bytes) -> None:
        ctypes.memmove(block.handle, data.ctypes.data, len(data))

    def copy_out(self, block: Block, data: Bytes) -> None:
        ctypes.memmove(data.ctypes.data, block.handle, len(data))

    def copy(self, destination: Block, source: Block, nbytes: int) -> None:
        ctypes.memmove(destination.handle, source.handle, nbytes)

    def synchronize(self) -> None:
        """Nothing to wait for: every call finishes before it returns."""


class _WithoutKernels(Device):
    def compile(self, source: Source) -> Loaded:
        raise DeviceError(f"{self.name} runs no kernels.")

    def load(self, source: Source, binary: bytes) -> Loaded:
        raise DeviceError(f"{self.name} runs no kernels.")

    def record(self, launches: Sequence[Launch]) -> Replay:
        raise DeviceError(f"{self.name} runs no kernels.")


class ReferenceDevice(HostDevice, _WithoutKernels):
    """Holds data for graphs that NumPy evaluates."""

    def __init__(self) -> None:
        memory = physical_memory()
        super().__init__("reference", Target("llvm", "NumPy", "", 1, memory, memory, 0, 0), "")


class MetaDevice(_WithoutKernels):
    """Its tensors have shapes and no data, so a model of any size can be built and planned."""

    def __init__(self, target: Target | None = None) -> None:
        """With a `target`, it stands for a device that is not present."""
        endless = 1 << 62
        super().__init__(
            "meta", target or Target("llvm", "meta", "", 1, endless, endless, 0, 0), ""
        )
        self.allocator.limit = endless  # whatever SNUGGRAD_MEMORY_LIMIT says

    def allocate(self, nbytes: int) -> int:
        return 0

    def free(self, handle: int) -> None: ...

    def copy_in(self, block: Block, data: Bytes) -> None: ...

    def copy_out(self, block: Block, data: Bytes) -> None:
        raise DeviceError("A tensor on meta has a shape and no data.")

    def copy(self, destination: Block, source: Block, nbytes: int) -> None: ...

    def synchronize(self) -> None: ...
