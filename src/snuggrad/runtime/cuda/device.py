"""The `cuda` devices."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from snuggrad.core.errors import CompileError, DeviceError
from snuggrad.core.settings import settings
from snuggrad.core.target import Target
from snuggrad.generators.source import Source
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.cuda import compiler
from snuggrad.runtime.cuda.driver import checked, destroy_with
from snuggrad.runtime.cuda.memory import DriverHeap, Staging, new_event, paged_heap, pinned
from snuggrad.runtime.cuda.replay import GraphReplay, Queue
from snuggrad.runtime.device import Bytes, Device, DriverDevice, Launch, Loaded, Replay
from snuggrad.runtime.faults import FAULT_WORDS
from snuggrad.runtime.pages import PagedHeap

INLINE_BYTES = 1 << 16  # the driver puts an upload this small into the stream itself


def _attribute(name: str, index: int) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(attribute, checked(cu.cuDeviceGet(index)))))


def _capability(index: int) -> int:
    major, minor = (_attribute(f"COMPUTE_CAPABILITY_{part}", index) for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


@functools.cache
def find() -> list[bool]:
    try:
        checked(cu.cuInit(0))
    except Exception:  # the bindings raise errors of their own when the driver's library is missing
        raise DeviceError("cuda has no device. It needs an NVIDIA GPU and its driver.") from None
    try:
        major, supported = compiler.version()[0], compiler.architectures()
    except Exception:
        raise DeviceError("cuda cannot find NVRTC. Install the `cuda` extra.") from None
    if checked(cu.cuDriverGetVersion()) // 1000 < major:
        raise DeviceError(f"cuda needs a driver for CUDA {major}. Update it, or use opencl.")
    if (capability := _capability(0)) not in supported:
        raise DeviceError(
            f"NVRTC {major} cannot compile for this GPU (sm_{capability}). Use opencl."
        )
    return [True] * int(checked(cu.cuDeviceGetCount()))


def open_device(index: int) -> Device:
    return CudaDevice(index)


def _describe(index: int) -> Target:
    device = checked(cu.cuDeviceGet(index))
    memory = checked(cu.cuDeviceTotalMem(device))
    return Target(
        language="cuda",
        name=checked(cu.cuDeviceGetName(128, device)).partition(b"\0")[0].decode(),
        architecture=f"sm_{_capability(index)}",
        cores=_attribute("MULTIPROCESSOR_COUNT", index),
        memory_bytes=memory,
        max_buffer_bytes=memory,
        cache_bytes=_attribute("L2_CACHE_SIZE", index),
        local_bytes=_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", index),
        max_threads=_attribute("MAX_THREADS_PER_BLOCK", index),
        subgroup=32,
        alignment=256,
        has_bfloat16=_capability(index) >= 80,
    )


class CudaDevice(DriverDevice):
    def __init__(self, index: int) -> None:
        self.queue, target = Queue(index), _describe(index)
        identity = f"NVRTC {compiler.version()} {target.architecture} {compiler.OPTIONS}"
        super().__init__(f"cuda:{index}", target, identity)
        self.dlpack = 2, index
        self._heap: DriverHeap | PagedHeap = DriverHeap()
        if _attribute("VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED", index):
            with contextlib.suppress(MemoryError):
                self._heap = paged_heap(index, target.memory_bytes)
        self._handed_over, self._aside = new_event(), threading.local()

    @property
    def target(self) -> Target:
        return self._with_tf32 if settings().tf32 else self._target

    @functools.cached_property
    def _with_tf32(self) -> Target:
        return dataclasses.replace(self._target, allows_tf32=True)

    @functools.cached_property
    def _staging(self) -> Staging:
        return Staging()

    @functools.cached_property
    def fault_words(self) -> Block:
        """They lie in host memory that kernels can write, so that reading them takes no copy."""
        self.queue.enter()
        block = Block(int(checked(cu.cuMemHostAlloc(4 * FAULT_WORDS, 0))), 4 * FAULT_WORDS)
        ctypes.memset(block.handle, 0, block.nbytes)
        return block

    def read_fault_words(self) -> list[int]:
        self.synchronize()
        return list((ctypes.c_int32 * FAULT_WORDS).from_address(self.fault_words.handle))

    def clear_fault_words(self) -> None:
        ctypes.memset(self.fault_words.handle, 0, self.fault_words.nbytes)

    def allocate(self, nbytes: int) -> int:
        self.queue.enter()
        return self._heap.allocate(nbytes)

    def free(self, handle: int) -> None:
        self.synchronize()
        self._heap.free(handle)

    def stranded_bytes(self) -> int:
        return self._heap.stranded_bytes

    def copy_in(self, block: Block, data: Bytes) -> None:
        stream = self.queue.enter()
        if len(data) > INLINE_BYTES:
            self._staging.upload(block.handle, data, stream)
        else:
            # The driver reads ordinary memory before it returns, and a fresh copy is never pinned.
            staged = data.copy()
            checked(cu.cuMemcpyHtoDAsync(block.handle, staged.ctypes.data, len(data), stream))

    def copy_out(self, block: Block, data: Bytes) -> None:
        checked(cu.cuMemcpyDtoHAsync(data.ctypes.data, block.handle, len(data), self.queue.enter()))
        self.synchronize()

    def copy(self, destination: Block, source: Block, nbytes: int) -> None:
        checked(cu.cuMemcpyDtoDAsync(destination.handle, source.handle, nbytes, self.queue.enter()))

    def copy_from_peer(self, destination: Block, peer: Device, source: Block, nbytes: int) -> bool:
        if not isinstance(peer, CudaDevice):
            return False
        peer.synchronize()
        ends = destination.handle, self.queue.context, source.handle, peer.queue.context
        checked(cu.cuMemcpyPeerAsync(*ends, nbytes, self.queue.enter()))
        self.synchronize()  # the peer may reuse its block as soon as this returns
        return True

    def mark(self) -> Callable[[], object]:
        stream, event = self.queue.enter(), new_event()

        def wait() -> None:
            self.queue.enter()
            checked(cu.cuEventSynchronize(event))

        destroy_with(wait, cu.cuEventDestroy, event, self.queue.context)
        checked(cu.cuEventRecord(event, stream))
        return wait

    def copy_aside(self, block: Block, data: Bytes, is_upload: bool) -> None:
        """Each thread has a stream of its own."""
        self.queue.enter()
        if (stream := getattr(self._aside, "stream", None)) is None:
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
            stream = self._aside.stream = checked(cu.cuStreamCreate(flags))
        if is_upload:
            checked(cu.cuMemcpyHtoDAsync(block.handle, data.ctypes.data, len(data), stream))
        else:
            checked(cu.cuMemcpyDtoHAsync(data.ctypes.data, block.handle, len(data), stream))
        checked(cu.cuStreamSynchronize(stream))

    def allocate_pinned(self, nbytes: int) -> Bytes:
        self.queue.enter()
        return pinned(nbytes, self.queue.context)

    def stream(self) -> int:
        return int(self.queue.stream)

    def hand_over(self, stream: int | None) -> None:
        if stream != -1:  # -1 means that the consumer needs no synchronisation
            checked(cu.cuEventRecord(self._handed_over, self.queue.enter()))
            theirs = cu.CUstream(stream or 1)  # 1 is the legacy default stream
            checked(cu.cuStreamWaitEvent(theirs, self._handed_over, 0))

    def wait_for_all(self) -> None:
        cu.cuCtxPushCurrent(self.queue.context)  # this may run in the middle of another library
        cu.cuCtxSynchronize()
        cu.cuCtxPopCurrent()

    def compile(self, source: Source) -> Loaded:
        return self.load(source, compiler.compile_cuda(source.text, self.target.architecture))

    def load(self, source: Source, binary: bytes) -> Loaded:
        self.queue.enter()
        try:
            module = checked(cu.cuModuleLoadData(binary))
        except DeviceError as error:
            raise CompileError(
                f"{self.name} refused the binary of {source.name}: {error}"
            ) from None
        function = Loaded(
            checked(cu.cuModuleGetFunction(module, source.name.encode())), lambda: binary
        )
        destroy_with(function, self._unload, module, self.queue.context)
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cu.cuFuncSetAttribute(function.handle, limit, source.local_bytes))
        return function

    def assembly(self, source: Source) -> str:
        ptx = compiler.compile_cuda(source.text, self.target.architecture, "PTX")
        return ptx.rstrip(b"\0").decode()

    def _unload(self, module: Any) -> None:
        cu.cuStreamSynchronize(self.queue.stream)
        cu.cuModuleUnload(module)

    def record(self, launches: Sequence[Launch]) -> Replay:
        return GraphReplay(self.queue, launches)

    def synchronize(self) -> None:
        checked(cu.cuStreamSynchronize(self.queue.enter()))
