"""The `opencl` devices: every device of every platform, GPUs first."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from snuggrad.core.errors import DeviceError
from snuggrad.core.image import Image
from snuggrad.core.settings import settings
from snuggrad.core.target import Target
from snuggrad.generators.source import Source
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Bytes, Device, DriverDevice, Launch, Loaded, Replay
from snuggrad.runtime.host import allocate_host
from snuggrad.runtime.opencl.compiler import Compiler
from snuggrad.runtime.opencl.discovery import all_devices, describe, is_gpu, obstacle
from snuggrad.runtime.opencl.host_buffers import host_buffer
from snuggrad.runtime.opencl.replay import BoundKernels

STAGED_BYTES = 16 << 20  # uploads are copied on the host and need not wait, up to this much
STAGED_UPLOADS = 64
NO_MEMORY = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
}


class Memory(NamedTuple):
    """Sub-buffers can neither nest nor overlap, so a handle is a whole buffer and an offset."""

    buffer: Any
    offset: int


def find() -> list[bool]:
    return [is_gpu(device) for device in all_devices()]


def identify(index: int) -> str:
    device = all_devices()[index]
    if reason := obstacle(device):
        raise DeviceError(f"opencl:{index} ({device.name.strip()}) cannot be used: {reason}.")
    return " ".join([device.platform.version, device.name, device.version, device.driver_version])


def open_device(index: int) -> Device:
    try:
        return OpenClDevice(f"opencl:{index}", all_devices()[index], identify(index))
    except cl.Error as error:
        raise DeviceError(f"opencl:{index} could not be opened: {error}.") from None


@functools.cache
def _with_images(target: Target, channel_bytes: int, pitch: int) -> Target:
    return dataclasses.replace(target, image_channel_bytes=channel_bytes, image_pitch=pitch)


class OpenClDevice(DriverDevice):
    def __init__(self, name: str, device: Any, identity: str) -> None:
        if "PoCL 5." in device.platform.version:
            warnings.warn(
                f"{name} runs on PoCL 5, which miscompiles some convolutions and so gives wrong "
                "results. Use the `cpu` device, a newer PoCL, or the one in the `pocl` extra.",
                stacklevel=2,
            )
        self.device, self.context = device, cl.Context([device])
        self.queue = cl.CommandQueue(self.context)
        self._compiler = Compiler(name, self.context, device)
        self._uploads: deque[tuple[Any, int]] = deque()  # events keep the staged copies alive
        self._staged_bytes = 0
        super().__init__(name, describe(device), " ".join([identity, *self._compiler.options]))

    @property
    def max_group(self) -> int:
        return int(self.device.max_work_group_size)

    @property
    def max_group_sizes(self) -> tuple[int, ...]:
        return tuple(self.device.max_work_item_sizes)

    @property
    def has_exact_half(self) -> bool:
        return self._compiler.has_exact_half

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

    def copy_image(self, block: Block, data: NDArray[Any], is_upload: bool) -> None:
        image = block.handle.buffer
        ends = (image, data) if is_upload else (data, image)
        cl.enqueue_copy(self.queue, *ends, origin=(0, 0), region=image.shape)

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
                raise MemoryError("Its driver is out of memory.") from error
            raise DeviceError(f"{self.name} could not allocate: {error}") from None

    def free(self, handle: Memory) -> None:
        self.queue.finish()  # or the driver would keep the memory, while it is counted as free
        handle.buffer.release()

    def within(self, handle: Memory, offset: int) -> Memory:
        return Memory(handle.buffer, handle.offset + offset)

    def locate(self, handle: Memory) -> Memory:
        return handle

    def copy_in(self, block: Block, data: Bytes) -> None:
        self.images.overwritten(block, len(data))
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
        self.images.overwritten(destination, nbytes)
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
            self.images.overwritten(block, len(data))
            cl.enqueue_copy(self.queue, block.handle.buffer, data, dst_offset=block.handle.offset)
        else:
            self.copy_out(block, data)

    def allocate_pinned(self, nbytes: int) -> Bytes:
        """Drivers pin a buffer that they allocate on the host. The array keeps it mapped."""
        if not is_gpu(self.device) or nbytes > self._target.max_buffer_bytes:
            return allocate_host(nbytes)
        with self._allocating():
            buffer = host_buffer(self.context, self.device, nbytes)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            memory: Bytes = cl.enqueue_map_buffer(self.queue, buffer, access, 0, nbytes, "u1")[0]
        return memory

    def compile(self, source: Source) -> Loaded:
        return self._compiler.compile(source)

    def load(self, source: Source, binary: bytes) -> Loaded:
        return self._compiler.load(source, binary)

    def check_limits(self, source: Source, loaded: Loaded) -> None:
        self._compiler.check_limits(source, loaded.handle)

    def assembly(self, source: Source) -> str:
        if "NVIDIA" in self.device.platform.name:  # whose binaries are PTX
            return self.compile(source).binary().rstrip(b"\0").decode()
        return super().assembly(source)

    def record(self, launches: Sequence[Launch]) -> Replay:
        return BoundKernels(self, launches)

    def synchronize(self) -> None:
        self.queue.finish()
