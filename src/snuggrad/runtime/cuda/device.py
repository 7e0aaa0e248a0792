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
from snuggrad.core.system import available_bytes
from snuggrad.core.target import Target
from snuggrad.generators.source import Source
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.cuda import compiler
from snuggrad.runtime.cuda.driver import bindings_major, checked, destroy_with, driver_version
from snuggrad.runtime.cuda.memory import DriverHeap, Staging, new_event, paged_heap, pinned
from snuggrad.runtime.cuda.replay import GraphReplay, Queue
from snuggrad.runtime.device import Bytes, Device, DriverDevice, Launch, Loaded, NoDevice, Replay
from snuggrad.runtime.faults import FAULT_WORDS
from snuggrad.runtime.pages import PagedHeap

INLINE_BYTES = 1 << 16  # the driver puts an upload this small into the stream itself
OLDEST = 75  # NVRTC 12 goes further back, but the kernels are not written for those cards


def _attribute(name: str, index: int) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(attribute, checked(cu.cuDeviceGet(index)))))


def _capability(index: int) -> int:
    major, minor = (_attribute(f"COMPUTE_CAPABILITY_{part}", index) for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


@functools.cache
def find() -> list[bool]:
    absence = NoDevice("cuda has no device. It needs an NVIDIA GPU and its driver.")
    try:
        (status,) = cu.cuInit(0)
    except Exception:  # the bindings raise errors of their own when the driver's library is missing
        raise absence from None
    if status in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        raise absence
    if status:
        raise DeviceError(f"cuda cannot start: its driver reported {status.name}.")
    if (version := driver_version())[0] < bindings_major():
        remedy = (
            "install the `cuda12` extra in place of `cuda`" if version[0] == 12 else "use opencl"
        )
        raise DeviceError(
            f"cuda needs a driver for CUDA {bindings_major()}, but this one is for "
            f"{version[0]}.{version[1]}. Update it, or {remedy}."
        )
    try:
        compiler.version()
    except Exception:
        extra = "cuda12" if bindings_major() == 12 else "cuda"
        raise DeviceError(f"cuda cannot find NVRTC. Install the `{extra}` extra.") from None
    return [True] * int(checked(cu.cuDeviceGetCount()))


def identify(index: int) -> str:
    name, capability, nvrtc = _name(index), _capability(index), compiler.version()
    if capability < OLDEST or capability not in compiler.architectures():
        raise DeviceError(
            f"cuda:{index} ({name}) cannot be used: it is sm_{capability}, and with NVRTC "
            f"{nvrtc[0]}.{nvrtc[1]}, cuda serves sm_{OLDEST} to sm_{max(compiler.architectures())}."
        )
    return f"{name} sm_{capability}, CUDA {driver_version()}, NVRTC {nvrtc}"


def open_device(index: int) -> Device:
    return CudaDevice(index)


def _name(index: int) -> str:
    name: bytes = checked(cu.cuDeviceGetName(128, checked(cu.cuDeviceGet(index))))
    return name.partition(b"\0")[0].decode()


def _describe(index: int) -> Target:
    device = checked(cu.cuDeviceGet(index))
    memory = checked(cu.cuDeviceTotalMem(device))
    return Target(
        language="cuda",
        name=_name(index),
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
        self.dlpack, self._is_integrated = (2, index), _attribute("INTEGRATED", index)
        self._heap: DriverHeap | PagedHeap = DriverHeap()
        if _attribute("VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED", index):
            with self.queue, contextlib.suppress(MemoryError):
                self._heap = paged_heap(index, target.memory_bytes)
        with self.queue:
            self._handed_over, self._aside = new_event(), threading.local()
        self._group_sizes = tuple(_attribute(f"MAX_BLOCK_DIM_{axis}", index) for axis in "XYZ")

    @property
    def max_group_sizes(self) -> tuple[int, ...]:
        return self._group_sizes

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
        with self.queue:
            block = Block(int(checked(cu.cuMemHostAlloc(4 * FAULT_WORDS, 0))), 4 * FAULT_WORDS)
        ctypes.memset(block.handle, 0, block.nbytes)
        return block

    def read_fault_words(self) -> list[int]:
        self.synchronize()
        return list((ctypes.c_int32 * FAULT_WORDS).from_address(self.fault_words.handle))

    def clear_fault_words(self) -> None:
        ctypes.memset(self.fault_words.handle, 0, self.fault_words.nbytes)

    def allocate(self, nbytes: int) -> int:
        with self.queue:
            return self._heap.allocate(nbytes)

    def free(self, handle: int) -> None:
        self.synchronize()
        with self.queue:
            self._heap.free(handle)

    def available_bytes(self) -> int | None:
        if self._is_integrated:  # its driver would count the host's page cache as taken
            return int(min(available_bytes(), self._target.memory_bytes))
        with self.queue:
            return int(checked(cu.cuMemGetInfo()))

    def stranded_bytes(self) -> int:
        return self._heap.stranded_bytes

    def copy_in(self, block: Block, data: Bytes) -> None:
        with self.queue as stream:
            if len(data) > INLINE_BYTES:
                self._staging.upload(block.handle, data, stream)
            else:
                # The driver reads ordinary memory before it returns, and a copy is never pinned.
                staged = data.copy()
                checked(cu.cuMemcpyHtoDAsync(block.handle, staged.ctypes.data, len(data), stream))

    def copy_out(self, block: Block, data: Bytes) -> None:
        with self.queue as stream:
            checked(cu.cuMemcpyDtoHAsync(data.ctypes.data, block.handle, len(data), stream))
        self.synchronize()

    def copy(self, destination: Block, source: Block, nbytes: int) -> None:
        with self.queue as stream:
            checked(cu.cuMemcpyDtoDAsync(destination.handle, source.handle, nbytes, stream))

    def copy_from_peer(self, destination: Block, peer: Device, source: Block, nbytes: int) -> bool:
        if not isinstance(peer, CudaDevice):
            return False
        peer.synchronize()
        ends = destination.handle, self.queue.context, source.handle, peer.queue.context
        with self.queue as stream:
            checked(cu.cuMemcpyPeerAsync(*ends, nbytes, stream))
        self.synchronize()  # the peer may reuse its block as soon as this returns
        return True

    def mark(self) -> Callable[[], object]:
        def wait() -> None:
            with self.queue:
                checked(cu.cuEventSynchronize(event))

        with self.queue as stream:
            event = new_event(is_blocking=True)
            destroy_with(wait, cu.cuEventDestroy, event, self.queue.context)
            checked(cu.cuEventRecord(event, stream))
        return wait

    def copy_aside(self, block: Block, data: Bytes, is_upload: bool) -> None:
        """Each thread has a stream of its own. Spinning would slow the updates on the host."""
        with self.queue:
            if (stream := getattr(self._aside, "stream", None)) is None:
                flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
                self._aside.done = new_event(is_blocking=True)
                stream = self._aside.stream = checked(cu.cuStreamCreate(flags))
            if is_upload:
                checked(cu.cuMemcpyHtoDAsync(block.handle, data.ctypes.data, len(data), stream))
            else:
                checked(cu.cuMemcpyDtoHAsync(data.ctypes.data, block.handle, len(data), stream))
            checked(cu.cuEventRecord(self._aside.done, stream))
            checked(cu.cuEventSynchronize(self._aside.done))

    def allocate_pinned(self, nbytes: int) -> Bytes:
        with self.queue:
            return pinned(nbytes, self.queue.context)

    def stream(self) -> int:
        return int(self.queue.stream)

    def hand_over(self, stream: int | None) -> None:
        if stream != -1:  # -1 means that the consumer needs no synchronisation
            theirs = cu.CUstream(stream or 1)  # 1 is the legacy default stream
            with self.queue as ours:
                checked(cu.cuEventRecord(self._handed_over, ours))
                checked(cu.cuStreamWaitEvent(theirs, self._handed_over, 0))

    def wait_for_all(self) -> None:
        cu.cuCtxPushCurrent(self.queue.context)  # this may run in the middle of another library
        cu.cuCtxSynchronize()
        cu.cuCtxPopCurrent()

    def compile(self, source: Source) -> Loaded:
        return self.load(source, compiler.compile_cuda(source.text, self.target.architecture))

    def load(self, source: Source, binary: bytes) -> Loaded:
        with self.queue:
            return self._load(source, binary)

    def _load(self, source: Source, binary: bytes) -> Loaded:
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
        with self.queue as stream:
            checked(cu.cuStreamSynchronize(stream))
