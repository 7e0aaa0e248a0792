"""CUDA device memory through virtual memory management, and pinned host memory."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from snuggrad.core.background import in_background
from snuggrad.core.system import usable_cores
from snuggrad.runtime.cuda.driver import checked, destroy_with
from snuggrad.runtime.device import Bytes
from snuggrad.runtime.host import mapped
from snuggrad.runtime.pages import PagedHeap

ADDRESSES_PER_BYTE = 8  # address space is free, and this much avoids fragmentation
SLOTS, SLOT_BYTES = 8, 2 << 20
TOUCHED_BYTES = 8 << 20  # by one thread, at least


class DriverHeap:
    """For a device that cannot map pages."""

    stranded_bytes = 0  # as far as anyone can tell

    def allocate(self, nbytes: int) -> int:
        return int(checked(cu.cuMemAlloc(nbytes)))

    def free(self, address: int) -> None:
        checked(cu.cuMemFree(address))


def paged_heap(index: int, memory_bytes: int) -> PagedHeap:
    """Raises MemoryError if the process may not have that many addresses."""
    kind, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
    kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    kind.location.id = access.location.id = index
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE

    def back(run: range) -> None:
        pages = checked(cu.cuMemCreate(len(run), kind, 0))
        try:
            checked(cu.cuMemMap(run.start, len(run), 0, pages, 0))
        finally:
            cu.cuMemRelease(pages)  # the mapping keeps them
        try:
            checked(cu.cuMemSetAccess(run.start, len(run), [access], 1))
        except BaseException:
            unback(run)
            raise

    def unback(run: range) -> None:
        checked(cu.cuMemUnmap(run.start, len(run)))

    least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    page = int(checked(cu.cuMemGetAllocationGranularity(kind, least)))
    size = ADDRESSES_PER_BYTE * memory_bytes // page * page
    start = int(checked(cu.cuMemAddressReserve(size, 0, 0, 0)))
    return PagedHeap(range(start, start + size), page, back, unback)


class Staging:
    """A ring of pinned host memory. An upload waits only if the whole ring is still in flight."""

    def __init__(self) -> None:
        self._start = int(checked(cu.cuMemHostAlloc(SLOTS * SLOT_BYTES, 0)))
        self._emptied = [new_event() for _ in range(SLOTS)]
        self._turn = 0

    def upload(self, address: int, data: Bytes, stream: Any) -> None:
        for offset in range(0, len(data), SLOT_BYTES):
            self._turn = (self._turn + 1) % SLOTS
            slot, nbytes = (
                self._start + self._turn * SLOT_BYTES,
                min(len(data) - offset, SLOT_BYTES),
            )
            checked(cu.cuEventSynchronize(self._emptied[self._turn]))
            ctypes.memmove(slot, data.ctypes.data + offset, nbytes)
            checked(cu.cuMemcpyHtoDAsync(address + offset, slot, nbytes, stream))
            checked(cu.cuEventRecord(self._emptied[self._turn], stream))


def pinned(nbytes: int, context: Any) -> Bytes:
    """Registering huge pages that all cores have touched is far faster than `cuMemHostAlloc`."""
    memory = np.frombuffer(pages := mapped(nbytes), np.uint8)
    parts = np.array_split(memory, min(-(-nbytes // TOUCHED_BYTES), usable_cores()))
    with contextlib.suppress(AttributeError):  # or a fork would copy them all
        pages.madvise(mmap.MADV_DONTFORK)
    for touched in [in_background(partial(x[:: mmap.PAGESIZE].fill, 0)) for x in parts]:
        touched.result()
    checked(cu.cuMemHostRegister(address := memory.ctypes.data, nbytes, 0))
    # The finaliser holds the pages, so that they are unmapped only after this.
    destroy_with(memory, lambda _: cu.cuMemHostUnregister(address), pages, context)
    return memory


def new_event(is_blocking: bool = False) -> Any:
    """A thread that waits for a blocking one sleeps. It wakes later, but leaves its core free."""
    flags = cu.CUevent_flags
    blocking = flags.CU_EVENT_BLOCKING_SYNC.value if is_blocking else 0
    return checked(cu.cuEventCreate(flags.CU_EVENT_DISABLE_TIMING.value | blocking))
