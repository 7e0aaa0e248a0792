"""The `opencl` devices: every device of every platform, GPUs first."""

from __future__ import annotations

import functools
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from snuggrad.core.errors import CompileError, DeviceError
from snuggrad.core.target import Target
from snuggrad.generators.families import Source
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Bytes, Device, DriverDevice, Launch, Loaded, Region, Replay

STAGED_UP_TO = 1 << 16  # smaller uploads are copied on the host, so that they need not wait

# Drivers remark on kernels that build well, and pyopencl makes a warning of each remark.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


def _is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU)


@functools.cache
def _all_devices() -> list[Any]:
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        devices = []
    if not devices:
        raise DeviceError(
            "opencl has no device. Install your GPU's OpenCL driver, "
            "or the `pocl` extra for the CPU."
        )
    return sorted(devices, key=lambda device: not _is_gpu(device))


def find() -> list[bool]:
    return [_is_gpu(device) for device in _all_devices()]


def open_device(index: int) -> Device:
    return OpenClDevice(f"opencl:{index}", _all_devices()[index])


def _describe(device: Any) -> Target:
    return Target(
        language="opencl",
        name=device.name.strip(),
        architecture=device.version.strip(),
        cores=device.max_compute_units,
        memory_bytes=device.global_mem_size,
        max_buffer_bytes=device.max_mem_alloc_size,
        cache_bytes=device.global_mem_cache_size,
        local_bytes=min(device.local_mem_size, 64 << 10) - 64,  # drivers keep a few bytes
        # A driver may allow a kernel fewer threads than the device has, but rarely under 256.
        max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0], 256),
        max_operands=min(device.max_parameter_size // 16, 48),
        alignment=max(device.mem_base_addr_align // 8, 64),
        has_float64="cl_khr_fp64" in device.extensions,
    )


class OpenClDevice(DriverDevice):
    def __init__(self, name: str, device: Any) -> None:
        self.device, self.context = device, cl.Context([device])
        self.queue = cl.CommandQueue(self.context)
        self.options = ["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(
            device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        )
        self._uploads: deque[Any] = deque()  # their events keep the staged copies alive
        identity = [device.platform.version, device.name, device.version, device.driver_version]
        super().__init__(name, _describe(device), " ".join(identity + self.options))

    @functools.cached_property
    def timed_queue(self) -> Any:
        return cl.CommandQueue(
            self.context, properties=cl.command_queue_properties.PROFILING_ENABLE
        )

    def allocate(self, nbytes: int) -> Any:
        try:
            memory = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
            # Some drivers take memory only at its first use, which is too late to refuse.
            cl.enqueue_fill_buffer(self.queue, memory, np.uint8(0), 0, 1)
        except cl.Error as error:
            raise MemoryError from error
        return memory

    def free(self, handle: Any) -> None:
        self.queue.finish()
        handle.release()

    def copy_in(self, block: Block, data: Bytes) -> None:
        if len(data) > STAGED_UP_TO:
            cl.enqueue_copy(self.queue, block.handle, data)
            return
        self._uploads.append(
            cl.enqueue_copy(self.queue, block.handle, data.copy(), is_blocking=False)
        )
        if len(self._uploads) > 64:
            self._uploads.popleft().wait()

    def copy_out(self, block: Block, data: Bytes) -> None:
        cl.enqueue_copy(self.queue, data, block.handle)

    def copy(self, destination: Block, source: Block, nbytes: int) -> None:
        cl.enqueue_copy(self.queue, destination.handle, source.handle, byte_count=nbytes)

    def compile(self, source: Source) -> Loaded:
        try:
            program = cl.Program(self.context, source.text).build(self.options, cache_dir=False)
        except cl.Error as error:
            raise CompileError(f"{self.name} refused a kernel: {error}\n{source.text}") from None
        return Loaded(program, lambda: bytes(program.binaries[0]))

    def load(self, source: Source, binary: bytes) -> Loaded:
        try:
            program = cl.Program(self.context, [self.device], [binary]).build(self.options)
        except cl.Error as error:
            raise CompileError(f"{self.name} refused a binary of {source.name}: {error}") from None
        return Loaded(program, lambda: binary)

    def record(self, launches: Sequence[Launch]) -> Replay:
        return _BoundKernels(self, launches)

    def synchronize(self) -> None:
        self.queue.finish()


class _BoundKernels(Replay):
    """One kernel object for each launch, so that arguments are set only when they move."""

    def __init__(self, device: OpenClDevice, launches: Sequence[Launch]) -> None:
        self.device = device
        self.launches = [
            (
                cl.Kernel(x.loaded.handle, x.source.name),
                (x.source.groups * x.source.threads,),
                (x.source.threads,),
            )
            for x in launches
        ]
        for number, launch in enumerate(launches):
            for argument, region in enumerate(launch.arguments):
                self.rebind(number, argument, region)

    def run(self) -> None:
        self._enqueue(self.device.queue)
        self.device.queue.flush()

    def rebind(self, launch: int, argument: int, region: Region) -> None:
        kernel = self.launches[launch][0]
        kernel.set_arg(2 * argument, region.block.handle)
        kernel.set_arg(2 * argument + 1, np.uint64(region.offset))

    def time(self) -> float:
        self.device.synchronize()
        events = self._enqueue(self.device.timed_queue)
        self.device.timed_queue.finish()
        return 1e-9 * float(sum(event.profile.end - event.profile.start for event in events))

    def _enqueue(self, queue: Any) -> list[Any]:
        try:
            return [cl.enqueue_nd_range_kernel(queue, *launch) for launch in self.launches]
        except cl.Error as error:
            raise DeviceError(f"{self.device.name} could not launch a kernel: {error}") from None
