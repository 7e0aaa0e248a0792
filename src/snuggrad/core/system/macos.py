"""macOS: the cores, caches and memory that `sysctl` reports."""

from __future__ import annotations

import ctypes
import errno
import math
import os
from io import FileIO

from snuggrad.core.system.posix import physical_memory

current_core = None
usable_memory = physical_memory


def _sysctl(name: str) -> int:
    """0 if this Mac does not have it."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    places = ctypes.byref(value), ctypes.byref(size)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), *places, None, ctypes.c_size_t(0))
    return 0 if failed else value.value


def allowed_cores() -> set[int]:
    return set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The performance cores, since a launch would wait for its tasks on the efficiency cores."""
    return _sysctl("hw.perflevel0.logicalcpu") or len(allowed_cores())


def cache_bytes() -> tuple[int, int]:
    shared = _sysctl("hw.perflevel0.l2cachesize") or _sysctl("hw.l2cachesize") or 512 << 10
    return shared // (_sysctl("hw.perflevel0.cpusperl2") or 1), _sysctl("hw.l3cachesize") or shared


def available_bytes() -> float:
    percent = _sysctl("kern.memorystatus_level")
    return physical_memory() * percent // 100 if percent else math.inf


def claim_space(file: FileIO, start: int, nbytes: int) -> None:
    """APFS finds new blocks at each write, so space can be checked and not reserved."""
    disk, written = os.fstatvfs(file.fileno()), 512 * os.fstat(file.fileno()).st_blocks
    if start + nbytes - written > disk.f_bavail * disk.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    file.truncate(start + nbytes)


def release_library_pages(library: str) -> None:
    """A library's unchanged pages do not count in a process's footprint."""


def page_out(address: int, nbytes: int) -> None:
    """Nor do those of a mapped file."""
