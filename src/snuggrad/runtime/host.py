"""Devices whose memory is the host's: the base of `cpu`, and the `reference` device."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snuggrad.core.target import Target
from snuggrad.generators.families import Source
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Bytes, Device, Launch, Loaded, Replay

MAPPED_FROM = 1 << 18  # the C allocator would keep larger blocks from the system after a free


@dataclass(slots=True)
class HostMemory:
    data: Bytes
    address: int


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def allocate_host(nbytes: int) -> HostMemory:
    """Memory that starts on a cache line."""
    if nbytes < MAPPED_FROM:
        data = np.empty(nbytes + 63, np.uint8)
    else:
        try:
            pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError from error
        with contextlib.suppress(AttributeError, OSError):  # huge pages are Linux's, and optional
            pages.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(pages, np.uint8)
    address = data.ctypes.data
    skipped = -address % 64
    return HostMemory(data[skipped : skipped + nbytes], address + skipped)


class HostDevice(Device):
    def allocate(self, nbytes: int) -> HostMemory:
        return allocate_host(nbytes)

    def free(self, handle: HostMemory) -> None:
        del handle.data

    def copy_in(self, block: Block, data: Bytes) -> None:
        block.handle.data[: len(data)] = data

    def copy_out(self, block: Block, data: Bytes) -> None:
        data[:] = block.handle.data[: len(data)]

    def copy(self, destination: Block, source: Block, nbytes: int) -> None:
        self.copy_in(destination, source.handle.data[:nbytes])

    def synchronize(self) -> None:
        """Nothing to wait for: every call finishes before it returns."""


class ReferenceDevice(HostDevice):
    """Holds data for graphs that NumPy evaluates, so it has no kernels."""

    def __init__(self) -> None:
        memory = physical_memory()
        super().__init__("reference", Target("llvm", "NumPy", "", 1, memory, memory, 0, 0), "")

    def compile(self, source: Source) -> Loaded:
        raise NotImplementedError

    def load(self, source: Source, binary: bytes) -> Loaded:
        raise NotImplementedError

    def record(self, launches: Sequence[Launch]) -> Replay:
        raise NotImplementedError
