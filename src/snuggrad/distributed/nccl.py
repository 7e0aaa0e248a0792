"""NCCL, the transport between CUDA devices. It has its own stream, to overlap with kernels."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

from cuda import pathfinder
from cuda.bindings import driver as cu

from snuggrad.core.errors import DeviceError
from snuggrad.distributed.channel import Channel, DistributedError
from snuggrad.distributed.transport import Exchange, Kind
from snuggrad.runtime.cuda.device import CudaDevice
from snuggrad.runtime.cuda.driver import checked
from snuggrad.runtime.cuda.memory import new_event
from snuggrad.runtime.device import Device

SUM, BYTE = 0, 1
TYPES = {"int32": 2, "uint32": 3, "int64": 4, "uint64": 5, "float32": 7, "float64": 8}


class _UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


_DATA = c_void_p, c_void_p, c_size_t, c_int  # sent, received, count, type
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetUniqueId": (c_void_p,),
    "ncclCommInitRank": (c_void_p, c_int, _UniqueId, c_int),
    "ncclAllReduce": (*_DATA, c_int, c_void_p, c_void_p),  # operation, communicator, stream
    "ncclReduceScatter": (*_DATA, c_int, c_void_p, c_void_p),
    "ncclAllGather": (*_DATA, c_void_p, c_void_p),
    "ncclBroadcast": (*_DATA, c_int, c_void_p, c_void_p),  # root, communicator, stream
}


def identity(device: Device) -> tuple[str | None, bytes]:
    """Identifies the GPU. NCCL refuses two ranks on the same one."""
    gpu = checked(cu.cuDeviceGet(int(device.name.partition(":")[2])))
    return os.environ.get("NCCL_HOSTID"), bytes(checked(cu.cuDeviceGetUuid(gpu)).bytes)


class Nccl:
    def __init__(self, channel: Channel, device: Device) -> None:
        assert isinstance(device, CudaDevice)
        self._channel, self._queue, self._library = channel, device.queue, _load()
        with self._queue:
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
            self._stream = checked(cu.cuStreamCreate(flags))
            self._ready, self._done = new_event(), new_event()  # one exchange is in flight at most
        self._communicator, name = c_void_p(), _UniqueId()
        if channel.rank == 0:
            self._call("ncclGetUniqueId", ctypes.byref(name))
        name = _UniqueId.from_buffer_copy(channel.share("NCCL's address", bytes(name))[0])
        arguments = ctypes.byref(self._communicator), channel.size, name, channel.rank
        channel.start("the start of NCCL", lambda: self._call("ncclCommInitRank", *arguments))()

    def start(self, what: str, exchanges: Sequence[Exchange]) -> Callable[[], None]:
        with self._queue as stream:
            checked(cu.cuEventRecord(self._ready, stream))
        wait = self._channel.start(f"{what}, by NCCL", lambda: self._enqueue(exchanges))

        def finish() -> None:
            wait()
            with self._queue:
                checked(cu.cuStreamWaitEvent(stream, self._done, 0))

        return finish

    def _enqueue(self, exchanges: Sequence[Exchange]) -> None:
        with self._queue:
            checked(cu.cuStreamWaitEvent(self._stream, self._ready, 0))
            for exchange in exchanges:
                self._exchange(exchange)
            checked(cu.cuEventRecord(self._done, self._stream))

    def _exchange(self, exchange: Exchange) -> None:
        sent, result = exchange.sent, exchange.result
        ends, line = (
            (sent.block.handle, result.block.handle),
            (self._communicator, int(self._stream)),
        )
        match exchange.kind:
            case Kind.ALL_REDUCE:
                self._call("ncclAllReduce", *ends, result.size, TYPES[sent.dtype.name], SUM, *line)
            case Kind.REDUCE_SCATTER:
                numbers = result.size, TYPES[sent.dtype.name]
                self._call("ncclReduceScatter", *ends, *numbers, SUM, *line)
            case Kind.ALL_GATHER:
                self._call("ncclAllGather", *ends, sent.nbytes, BYTE, *line)
            case Kind.BROADCAST:
                self._call("ncclBroadcast", *ends, sent.nbytes, BYTE, exchange.root, *line)

    def _call(self, name: str, *arguments: Any) -> None:
        with self._queue:
            status = getattr(self._library, name)(*arguments)
        if status:
            cause = self._library.ncclGetErrorString(status).decode()
            raise DistributedError(f"{name} failed: {cause}. NCCL_DEBUG=WARN shows more.")


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nccl").abs_path)
    except (pathfinder.DynamicLibNotFoundError, OSError):
        raise DeviceError("Ranks on CUDA devices need NCCL. Install the `nccl` extra.") from None
    for name, types in _SIGNATURES.items():
        getattr(library, name).argtypes = types
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library
