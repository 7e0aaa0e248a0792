"""The `opencl` devices: every device of every platform, GPUs first."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from snuggrad.core.errors import CompileError, DeviceError
from snuggrad.core.image import Image
from snuggrad.core.settings import settings
from snuggrad.core.target import Target
from snuggrad.generators.source import Source
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Bytes, Device, DriverDevice, Launch, Loaded, Region, Replay
from snuggrad.runtime.host import allocate_host

STAGED_BYTES = 16 << 20  # uploads are copied on the host and need not wait, up to this much
STAGED_UPLOADS = 64
NO_MEMORY = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
}

# Drivers write build logs even on success, and pyopencl turns each into a warning.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


class Memory(NamedTuple):
    """Sub-buffers can neither nest nor overlap, so a handle is a whole buffer and an offset."""

    buffer: Any
    offset: int


def _is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU)


def _listed(query: Any) -> list[Any]:
    """OpenCL reports an empty list of platforms or devices as an error."""
    try:
        return list(query())
    except cl.Error:
        return []


@functools.cache
def _all_devices() -> list[Any]:
    # A driver that is registered twice is listed twice, with the same handles for its devices.
    platforms = _listed(cl.get_platforms)
    devices = list({d.int_ptr: d for p in platforms for d in _listed(p.get_devices)}.values())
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


@functools.cache
def tick_seconds(platform: str) -> float:
    """Profiling events count nanoseconds, except Apple's, which count the ticks of its clock."""
    if platform != "Apple":
        return 1e-9
    ratio = (ctypes.c_uint32 * 2)()
    ctypes.CDLL(None).mach_timebase_info(ratio)
    return 1e-9 * float(ratio[0] / ratio[1])


def _describe(device: Any) -> Target:
    target = Target(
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
        image_width=device.image2d_max_width if device.image_support else 0,
        image_height=device.image2d_max_height if device.image_support else 0,
        has_float64="cl_khr_fp64" in device.extensions,
    )
    if not device.type & cl.device_type.CPU:
        return target
    # What a CPU's driver says of its vectors is not what it compiles for. AVX2 and NEON have these.
    return dataclasses.replace(
        target, vector_bytes=32, vector_registers=16, core_cache_bytes=1 << 19
    )


@functools.cache
def _with_images(target: Target, channel_bytes: int, pitch: int) -> Target:
    return dataclasses.replace(target, image_channel_bytes=channel_bytes, image_pitch=pitch)


class OpenClDevice(DriverDevice):
    def __init__(self, name: str, device: Any) -> None:
        if "PoCL 5." in device.platform.version:
            warnings.warn(
                f"{name} runs on PoCL 5, which miscompiles some convolutions and so gives wrong "
                "results. Use the `cpu` device, a newer PoCL, or the one in the `pocl` extra.",
                stacklevel=2,
            )
        self.device, self.context = device, cl.Context([device])
        self.queue = cl.CommandQueue(self.context)
        is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if is_exact else []
        self._uploads: deque[tuple[Any, int]] = deque()  # events keep the staged copies alive
        self._staged_bytes = 0
        identity = [device.platform.version, device.name, device.version, device.driver_version]
        super().__init__(name, _describe(device), " ".join(identity + self.options))

    @property
    def max_group(self) -> int:
        return int(self.device.max_work_group_size)

    @functools.cached_property
    def timed_queue(self) -> Any:
        return cl.CommandQueue(
            self.context, properties=cl.command_queue_properties.PROFILING_ENABLE
        )

    @property
    def target(self) -> Target:
        if not (images := settings().images):
            return self._target
        if not self._target.image_width:
            raise DeviceError(f"{self.name} has no images. Switch the setting `images` off.")
        return _with_images(self._target, 2 if images == "half" else 4, self._pitch)

    @functools.cached_property
    def _pitch(self) -> int:
        """The row pitch that the driver gives an image one texel wide."""
        probe = self._new_image(Image(1, 2, 2))
        return max(int(probe.get_image_info(cl.image_info.ROW_PITCH)), 1)

    def allocate(self, nbytes: int) -> Memory:
        with self._allocating():
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
            # Some drivers allocate lazily, at first use, which is too late to report a failure.
            cl.enqueue_fill_buffer(self.queue, buffer, np.uint8(0), 0, 1)
        return Memory(buffer, 0)

    def allocate_image(self, image: Image, nbytes: int) -> Memory:
        with self._allocating():
            memory = self._new_image(image)
            cl.enqueue_fill_image(self.queue, memory, np.zeros(4, np.float32), (0, 0, 0), (1, 1, 1))
        return Memory(memory, 0)

    def _new_image(self, image: Image) -> Any:
        channel = cl.channel_type.HALF_FLOAT if image.channel_bytes == 2 else cl.channel_type.FLOAT
        layout, shape = cl.ImageFormat(cl.channel_order.RGBA, channel), (image.width, image.height)
        return cl.create_image(self.context, cl.mem_flags.READ_WRITE, layout, shape=shape)

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            if error.code in NO_MEMORY:
                raise MemoryError from error
            raise DeviceError(f"{self.name} could not allocate: {error}") from None

    def free(self, handle: Memory) -> None:
        self.queue.finish()  # or the driver would keep the memory, while it is counted as free
        handle.buffer.release()

    def within(self, handle: Memory, offset: int) -> Memory:
        return Memory(handle.buffer, handle.offset + offset)

    def locate(self, handle: Memory) -> Memory:
        return handle

    def copy_in(self, block: Block, data: Bytes) -> None:
        buffer, offset = block.handle
        if len(data) > STAGED_BYTES:
            cl.enqueue_copy(self.queue, buffer, data, dst_offset=offset)
            return
        while self._staged_bytes + len(data) > STAGED_BYTES or len(self._uploads) >= STAGED_UPLOADS:
            event, nbytes = self._uploads.popleft()
            self._staged_bytes -= nbytes
            event.wait()
        event = cl.enqueue_copy(
            self.queue, buffer, data.copy(), dst_offset=offset, is_blocking=False
        )
        self._uploads.append((event, len(data)))
        self._staged_bytes += len(data)

    def copy_out(self, block: Block, data: Bytes) -> None:
        cl.enqueue_copy(self.queue, data, block.handle.buffer, src_offset=block.handle.offset)

    def copy(self, destination: Block, source: Block, nbytes: int) -> None:
        to, of = destination.handle, source.handle
        offsets = {"dst_offset": to.offset, "src_offset": of.offset}
        cl.enqueue_copy(self.queue, to.buffer, of.buffer, byte_count=nbytes, **offsets)

    def mark(self) -> Callable[[], object]:
        event = cl.enqueue_marker(self.queue)
        self.queue.flush()
        return lambda: event.wait()

    def copy_aside(self, block: Block, data: Bytes, is_upload: bool) -> None:
        """Uses the main queue, since two queues writing to one buffer is undefined in OpenCL."""
        if is_upload:
            cl.enqueue_copy(self.queue, block.handle.buffer, data, dst_offset=block.handle.offset)
        else:
            self.copy_out(block, data)

    def allocate_pinned(self, nbytes: int) -> Bytes:
        """Drivers pin a buffer that they allocate on the host. The array keeps it mapped."""
        if not _is_gpu(self.device) or nbytes > self._target.max_buffer_bytes:
            return allocate_host(nbytes)
        with self._allocating():
            buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            memory: Bytes = cl.enqueue_map_buffer(self.queue, buffer, access, 0, nbytes, "u1")[0]
        return memory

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

    def assembly(self, source: Source) -> str:
        if "NVIDIA" in self.device.platform.name:  # whose binaries are PTX
            return self.compile(source).binary().rstrip(b"\0").decode()
        return super().assembly(source)

    def record(self, launches: Sequence[Launch]) -> Replay:
        return _BoundKernels(self, launches)

    def synchronize(self) -> None:
        self.queue.finish()


def _group_of(source: Source) -> tuple[int, ...] | None:
    """The work-group size. None lets the driver choose, for one thread with no local memory."""
    if source.threads == 1 and not source.local_bytes and not source.axes:
        return None
    return tuple(threads for _, threads in source.grid)


class _BoundKernels(Replay):
    """One kernel object for each launch, so that arguments are set only when they move."""

    def __init__(self, device: OpenClDevice, launches: Sequence[Launch]) -> None:
        self.device = device
        self.launches = [
            (
                cl.Kernel(x.loaded.handle, x.source.name),
                tuple(groups * threads for groups, threads in x.source.grid),
                _group_of(x.source),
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
        kernel, (buffer, offset) = self.launches[launch][0], region.block.handle
        kernel.set_arg(2 * argument, buffer)
        kernel.set_arg(2 * argument + 1, np.uint64(offset + region.offset))

    def time(self) -> float:
        self.device.synchronize()
        events = self._enqueue(self.device.timed_queue)
        self.device.timed_queue.finish()
        ticks = sum(event.profile.end - event.profile.start for event in events)
        return float(ticks) * tick_seconds(self.device.device.platform.name)

    def _enqueue(self, queue: Any) -> list[Any]:
        try:
            return [cl.enqueue_nd_range_kernel(queue, *launch) for launch in self.launches]
        except cl.Error as error:
            raise DeviceError(f"{self.device.name} could not launch a kernel: {error}") from None
