"""Times the copies that offloading makes: over a device's bus, and to and from a folder's disk."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from snuggrad.core.system import nameless_file
from snuggrad.runtime.device import Device
from snuggrad.search.sampling import MIB, least_seconds, scratch, wall_seconds

COPIES = 4  # in a sample, so that starting its threads counts for little
PIECE_BYTES = 4 * MIB


def measure_bus(device: Device, nbytes: int) -> dict[str, float]:
    """With half of `nbytes` for each direction, on the device and pinned. Raises MemoryError."""
    half = nbytes // 2 // MIB * MIB
    source, destination = (device.allocate_pinned(half) for _ in range(2))
    source.fill(1)  # or its pages might all be the system's one page of zeros
    with scratch(device, half) as to, scratch(device, half) as of, ThreadPoolExecutor(2) as pool:
        device.synchronize()

        def copy(is_upload: bool) -> None:
            for _ in range(COPIES):
                device.copy_aside(*((to, source) if is_upload else (of, destination)), is_upload)

        def timer(*directions: bool) -> Callable[[], float]:
            return lambda: wall_seconds(lambda: list(pool.map(copy, directions)))

        timers = {"upload": timer(True), "download": timer(False), "duplex": timer(True, False)}
        seconds = least_seconds(timers, 0.1)
    return {name: COPIES * half / x for name, x in seconds.items()}


def measure_disk(folder: Path, nbytes: int) -> dict[str, float]:
    """The rates of the page cache, and of the disk behind it. Raises OSError."""
    piece = np.random.default_rng(0).integers(0, 256, PIECE_BYTES, np.uint8).data  # incompressible
    count = nbytes // PIECE_BYTES
    with nameless_file(folder) as file:

        def each(move: Callable[[memoryview], object]) -> float:
            file.seek(0)
            return wall_seconds(lambda: [move(piece) for _ in range(count)])

        def uncached() -> float:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return each(file.readinto)

        timers = {
            "cached_write": lambda: each(file.write),
            "disk_write": lambda: wall_seconds(lambda: os.fsync(file)),
            "cached_read": lambda: each(file.readinto),
        }
        if hasattr(os, "posix_fadvise"):  # without it, a read cannot be sent to the disk
            timers["disk_read"] = uncached
        seconds = least_seconds(timers, 0.15)
    seconds["disk_write"] += seconds["cached_write"]
    return {name: count * PIECE_BYTES / x for name, x in seconds.items()}
