"""Windows: the same services, from kernel32 and the C runtime."""

from __future__ import annotations

import ctypes
import io
import mmap
import msvcrt
import os
import signal
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from io import FileIO
from multiprocessing import connection
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

KILL_SIGNAL = signal.SIGTERM  # which `os.kill` turns into TerminateProcess
HAS_JITLINK = False
current_core = None

_kernel32 = ctypes.WinDLL("kernel32")
_THIS_PROCESS = ctypes.c_void_p(-1)
# SYSTEM_LOGICAL_PROCESSOR_INFORMATION: the cores, the relationship, and a cache's level and size
_RELATION, _IS_CACHE = struct.Struct("QI4xB3xI8x"), 2
_positions: weakref.WeakKeyDictionary[FileIO, threading.Lock] = weakref.WeakKeyDictionary()


def allowed_cores() -> set[int]:
    """The mask is 0 for a process that spans several groups of 64 cores."""
    mask, whole = ctypes.c_uint64(), ctypes.c_uint64()
    _kernel32.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(mask), ctypes.byref(whole))
    return {n for n in range(64) if mask.value >> n & 1} or set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(allowed_cores())


def cache_bytes() -> tuple[int, int]:
    records, length = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
    is_known = _kernel32.GetLogicalProcessorInformation(records, ctypes.byref(length))
    relations = _RELATION.iter_unpack(records.raw[: length.value] if is_known else b"")
    caches = [(level, size, cores) for cores, kind, level, size in relations if kind == _IS_CACHE]
    shares = (size // cores.bit_count() for level, size, cores in caches if level == 2)
    return next(shares, 512 << 10), max((size for _, size, _ in caches), default=8 << 20)


def _memory_status() -> Sequence[int]:
    """MEMORYSTATUSEX, in words: its own size, the physical memory, and what is available of it."""
    status = (ctypes.c_uint64 * 8)(64)
    if not _kernel32.GlobalMemoryStatusEx(status):
        raise ctypes.WinError()
    return list(status)


def physical_memory() -> int:
    return _memory_status()[1]


usable_memory = physical_memory


def available_bytes() -> float:
    return _memory_status()[2]


def map_pages(nbytes: int) -> mmap.mmap:
    return mmap.mmap(-1, nbytes)


def release_library_pages(library: str) -> None:
    """A library's unchanged pages do not count in a process's private memory."""


def page_out(address: int, nbytes: int) -> None:
    """Nor do those of a mapped file."""


def nameless_file(folder: Path) -> FileIO:
    """In a folder that refuses it, `tempfile` would try two billion other names."""
    path = folder / f"snuggrad-{os.urandom(8).hex()}.tmp"
    return FileIO(path, "x+", opener=lambda name, flags: os.open(name, flags | os.O_TEMPORARY))


def move_at(file: FileIO, start: int, data: memoryview, is_write: bool) -> int:
    with _positions.setdefault(file, threading.Lock()):
        file.seek(start)
        return (file.write if is_write else file.readinto)(data)


def claim_space(file: FileIO, start: int, nbytes: int) -> None:
    """NTFS reserves the clusters of a file that is not sparse. `truncate` would also fill them."""
    with _positions.setdefault(file, threading.Lock()):
        file.seek(start + nbytes)
        handle = msvcrt.get_osfhandle(file.fileno())
        if not _kernel32.SetEndOfFile(ctypes.c_void_p(handle)):
            raise ctypes.WinError()


def start_process(
    command: Sequence[str], handles: Sequence[int], **options: Any
) -> subprocess.Popen[bytes]:
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    start = subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)})
    flags = subprocess.CREATE_NO_WINDOW
    return subprocess.Popen(command, startupinfo=start, creationflags=flags, **options)


def inherited_connection(handle: int) -> connection.PipeConnection[Any, Any]:
    return connection.PipeConnection(handle)


def prepare_streams() -> None:
    """Python gives a pipe or a file the ANSI code page, which lacks most characters."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and "PYTHONIOENCODING" not in os.environ:
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def c_symbols(names: Iterable[str]) -> dict[str, int]:
    """Several libraries export `sin` or `pow`, and only the Universal C Runtime's follow C99."""
    runtime = ctypes.cdll.ucrtbase
    found = {"sched_yield": _kernel32.SwitchToThread, "hypotf": runtime._hypotf}
    found |= {name: runtime[name] for name in names if hasattr(runtime, name)}
    return {name: ctypes.cast(x, ctypes.c_void_p).value or 0 for name, x in found.items()}


def opencl_function(name: str, extension: str) -> Any:
    return ctypes.CDLL("OpenCL.dll")[name]
