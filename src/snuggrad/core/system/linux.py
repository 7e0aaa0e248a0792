"""Linux: the cores, caches and memory that this process may use.

`root` stands for `/`. A file that is missing there means that there is no limit.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import re
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path

from snuggrad.core.system.posix import physical_memory

ROOT = Path("/")
_MADV_PAGEOUT = 21
# A mapping that cannot be written, and of which no page was changed when the library was loaded.
_UNCHANGED = r"^(\w+)-(\w+) r-.p .*/{}.*\n(?:[A-Z]\w+:.*\n)*?Anonymous: +0 kB"

# The core that the calling thread is on. It is None on systems that spread threads well unaided.
current_core: Callable[[], int] | None = ctypes.PyDLL(None).sched_getcpu


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0)


def usable_cores(root: Path = ROOT) -> int:
    """The cores of the affinity mask, or fewer under a cgroup's CPU quota."""
    counts = [len(allowed_cores())]
    for folder in _control_groups(root, "cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(math.ceil(quota / period))
    return min(counts)


def usable_memory(root: Path = ROOT) -> int:
    """The machine's, or less under a cgroup's limit."""
    folders = _control_groups(root, "memory")
    limits = [n for x in folders for n in _numbers(x, "memory.max", "memory.limit_in_bytes")]
    return min([physical_memory(), *limits])


def available_bytes(root: Path = ROOT) -> float:
    """What all processes together can still take without swapping."""
    file = root / "proc/meminfo"
    found = file.exists() and re.search(r"MemAvailable: *(\d+) kB", file.read_text())
    return 1024 * int(found[1]) if found else math.inf


def cache_bytes(root: Path = ROOT) -> tuple[int, int]:
    """One thread's share of the L2 cache, and the size of the last-level cache."""
    own, last = 512 << 10, 0
    for file in (root / "sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        size = 1024 * int(file.read_text().rstrip("K\n"))
        last = max(last, size)
        if _numbers(file.parent, "level") == [2]:
            sharers = (file.parent / "shared_cpu_map").read_text().replace(",", "")
            own = size // max(int(sharers, 16).bit_count(), 1)
    return own, last or 8 << 20


def claim_space(file: FileIO, start: int, nbytes: int) -> None:
    """Lengthen a file, so that writes to the new part cannot find the disk full."""
    os.posix_fallocate(file.fileno(), start, nbytes)


def release_library_pages(library: str) -> None:
    """Drop a shared library's code, and free heap, from the resident set (RSS).

    The code stays in the page cache, so what runs again costs a few minor faults.
    """
    for start, end in _unchanged_ranges(library):
        _advise(start, end, mmap.MADV_DONTNEED)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps what was freed below the top of its heap


def page_out(address: int, nbytes: int) -> None:
    """Drop a part of a mapped file from the resident set. It changes no value."""
    _advise(address - address % mmap.PAGESIZE, address + nbytes, _MADV_PAGEOUT)


def _advise(start: int, end: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


@functools.cache
def _unchanged_ranges(library: str) -> list[tuple[int, int]]:
    try:
        mappings = Path("/proc/self/smaps").read_text(errors="replace")
    except OSError:
        return []
    found = re.findall(_UNCHANGED.format(re.escape(library)), mappings, re.MULTILINE)
    return [(int(start, 16), int(end, 16)) for start, end in found]


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The process's cgroup (v1 or v2) and its ancestors, each of which may set a limit."""
    listing, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (mount / controllers / x for x in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in those files that can be read. No limit is written as `max` or as -1."""
    files = [folder / name for name in names if os.access(folder / name, os.R_OK)]
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]
