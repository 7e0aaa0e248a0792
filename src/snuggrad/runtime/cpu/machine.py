"""What Linux says about the cores, caches and memory that this process may use.

`root` stands for `/`. On other systems its files are missing, which means that there is no limit.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """The cores of the affinity mask, or fewer under a cgroup's CPU quota."""
    has_mask = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1]
    for folder in _control_groups(root, "cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(math.ceil(quota / period))
    return min(counts)


def memory_limits(root: Path = ROOT) -> list[int]:
    folders = _control_groups(root, "memory")
    return [n for x in folders for n in _numbers(x, "memory.max", "memory.limit_in_bytes")]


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
