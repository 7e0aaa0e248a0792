"""Replays launches on an OpenCL queue, and replaces a kernel that the driver refuses."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from snuggrad.core.errors import DeviceError
from snuggrad.runtime.device import KernelRefused, Launch, Region, Replay
from snuggrad.runtime.opencl import native

if TYPE_CHECKING:
    from snuggrad.runtime.opencl.device import OpenClDevice

FLUSH_EVERY = 256  # launches; a driver need not start any of them before a flush
TOO_LARGE = {
    cl.status_code.INVALID_WORK_GROUP_SIZE,
    cl.status_code.INVALID_WORK_ITEM_SIZE,
    cl.status_code.OUT_OF_RESOURCES,
}


@functools.cache
def tick_seconds(platform: str) -> float:
    """Profiling events count nanoseconds, except Apple's, which count the ticks of its clock."""
    if platform != "Apple":
        return 1e-9
    ratio = (ctypes.c_uint32 * 2)()
    ctypes.CDLL(None).mach_timebase_info(ratio)
    return 1e-9 * float(ratio[0] / ratio[1])


class BoundKernels(Replay):
    """One kernel object for each launch, so that arguments are set only when they move."""

    def __init__(self, device: OpenClDevice, launches: Sequence[Launch]) -> None:
        self.device, self.launches, self._calls = device, [*launches], native.calls()
        self._regions = [[*launch.arguments] for launch in launches]
        self._kernels: list[Any] = [None] * len(launches)
        self._table = np.zeros((len(launches), native.ROW), np.int64)
        self._address, self._word = self._table.ctypes.data, ctypes.c_uint64()
        for number in range(len(launches)):
            self._bind(number)

    def run(self) -> None:
        self.repeat(1)

    def repeat(self, times: int) -> None:
        queue, count, done = self.device.queue, len(self.launches), ctypes.c_int64()
        while done.value < count * times:
            stop = min(done.value + FLUSH_EVERY, count * times)
            if code := self._calls.enqueue(queue.int_ptr, self._address, count, done, stop):
                self._after_refusal(done.value % count, code)
            queue.flush()

    def rebind(self, launch: int, argument: int, region: Region) -> None:
        before, self._regions[launch][argument] = self._regions[launch][argument], region
        if region.block is not before.block:
            self._set(launch, 2 * argument, region.block.handle.buffer.int_ptr)
        self._set(launch, 2 * argument + 1, region.block.handle.offset + region.offset)

    def time(self) -> float:
        self.device.synchronize()
        queue, events = self.device.timed_queue, list[Any]()
        while (number := len(events)) < len(self.launches):
            kernel, source = self._kernels[number], self.launches[number].source
            try:
                shape = source.global_size, source.local_size
                events.append(cl.enqueue_nd_range_kernel(queue, kernel, *shape))
            except cl.Error as error:
                self._after_refusal(number, error.code)
        queue.finish()
        ticks = sum(event.profile.end - event.profile.start for event in events)
        return float(ticks) * tick_seconds(self.device.device.platform.name)

    def _bind(self, number: int) -> None:
        source, loaded = self.launches[number].source, self.launches[number].loaded
        self.device.check_limits(source, loaded)
        kernel = self._kernels[number] = cl.Kernel(loaded.handle.program, source.name)
        grid, group, row = source.global_size, source.local_size, self._table[number]
        row[:3] = kernel.int_ptr, len(grid), group is not None
        row[3:][: len(grid)], row[6:][: len(grid)] = grid, group or 0
        for argument, region in enumerate(self._regions[number]):
            buffer, offset = region.block.handle
            self._set(number, 2 * argument, buffer.int_ptr)
            self._set(number, 2 * argument + 1, offset + region.offset)

    def _set(self, launch: int, index: int, value: int) -> None:
        """Handles and offsets both take eight bytes."""
        self._word.value, kernel = value, self._kernels[launch].int_ptr
        if code := self._calls.set_argument(kernel, index, 8, ctypes.byref(self._word)):
            raise DeviceError(self._failure(launch, code))

    def _after_refusal(self, number: int, code: int) -> None:
        """A refused launch has done nothing, so a smaller kernel can take its place in mid-run."""
        launch, failure = self.launches[number], self._failure(number, code)
        if code not in TOO_LARGE:
            raise DeviceError(failure)
        if not launch.smaller:
            raise KernelRefused(failure)
        source, loaded = launch.smaller(launch.source, KernelRefused(failure))
        self.launches[number] = dataclasses.replace(launch, source=source, loaded=loaded)
        self._bind(number)

    def _failure(self, number: int, code: int) -> str:
        name, cause = self.launches[number].source.name, cl.status_code.to_string(code, "error %d")
        return f"{self.device.name} could not launch {name}: {cause}."
