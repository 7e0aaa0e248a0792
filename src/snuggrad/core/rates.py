"""How fast a machine computes and moves bytes, from which the planner predicts times."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from snuggrad.core.cards import nearest_card
from snuggrad.core.dtypes import float16
from snuggrad.core.target import Target

# The shares of a card's stated peaks that were measured on an H100, each with one large kernel or
# copy. Other cards are taken to reach the same.
MEMORY_SHARE, FLOAT32_SHARE, HALF_SHARE = 0.86, 0.68, 0.77
UPLOAD_SHARE, DOWNLOAD_SHARE, DUPLEX_SHARE = 0.71, 0.78, 0.54
MMA_PER_CYCLE = 1650  # the operations that `WarpMatmul` can feed to the tensor cores of an SM


@dataclass(frozen=True)
class Rates:
    """Sustained rates, in bytes or operations a second."""

    launch_seconds: float  # of a short kernel that waits for the one before it
    memory: float  # the device's own, reads and writes together
    float32: float  # in matrix products
    half: float  # the same in 16-bit floats
    upload: float  # from pinned host memory
    download: float
    duplex: float  # each way, while both are in use
    host: float  # the bytes that an elementwise kernel on the host's cores reads and writes
    disk_read: float = 2e9
    disk_write: float = 1e9
    cached_read: float = 6e9  # of a file that the host has room to keep in its page cache
    cached_write: float = 3e9
    read: float | None = None  # of the device's memory, where reads alone are slower than `memory`
    mma: float | None = None  # of the 16-bit products that `wgmma` cannot take, where it exists
    target: Target | None = None  # which decides the kernels; None is a GPU like any other


@functools.lru_cache(maxsize=64)
def nominal_rates(target: Target) -> Rates:
    """For a device that has not been measured. An unknown GPU is scaled from the nearest card."""
    if target.is_cpu or target.is_cpu_driver:
        operations = 1.8e9 * target.vector_bytes * target.cores
        memory = min(16e9 * target.cores, 75e9)
        launch, copy = 1e-6 if target.is_cpu else 10e-6, 10e9
        arithmetic = operations, operations
        return Rates(
            launch, memory, *arithmetic, copy, copy, copy, memory, read=0.6 * memory, target=target
        )
    card = nearest_card(target)
    scale, bus = target.cores / card.cores, 1e9 * card.bus_gb_per_second
    float32 = FLOAT32_SHARE * 1e12 * card.float32_tflops * scale
    half = HALF_SHARE * 1e12 * card.half_tflops * scale
    mma = min(half, MMA_PER_CYCLE * 1e9 * card.gigahertz * target.cores)
    return Rates(
        launch_seconds=2.5e-6 if target.language == "cuda" else 7e-6,
        memory=MEMORY_SHARE * 1e9 * card.memory_gb_per_second * scale,
        float32=max(float32, mma / 2) if target.uses_tf32 else float32,
        half=half if target.has_wgmma else mma if target.has_mma_for(float16) else float32,
        upload=UPLOAD_SHARE * bus,
        download=DOWNLOAD_SHARE * bus,
        duplex=DUPLEX_SHARE * bus,
        host=75e9 if card.half_tflops > 300 else 35e9,  # a server's memory, or a desktop's
        mma=mma if target.has_wgmma else None,
        target=target,
    )
