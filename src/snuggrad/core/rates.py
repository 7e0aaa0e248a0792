"""How fast a machine computes and moves bytes, from which the planner predicts times."""

from __future__ import annotations

from dataclasses import dataclass

from snuggrad.core.target import Target


@dataclass(frozen=True)
class Rates:
    """Sustained rates, in bytes or operations a second."""

    launch_seconds: float
    memory: float  # the device's own, reads and writes together
    float32: float  # in matrix products
    half: float  # the same in 16-bit floats
    upload: float  # from pinned host memory
    download: float
    duplex: float  # each way, while both are in use
    host: float  # the bytes that an elementwise kernel on the host's cores reads and writes
    disk_read: float = 2e9
    disk_write: float = 1e9


def nominal_rates(target: Target) -> Rates:
    """For a device that has not been measured."""
    if target.is_cpu or target.is_cpu_driver:
        operations = 2.5e9 * target.vector_bytes * target.cores
        return Rates(2e-6, 25e9, operations, operations, 10e9, 10e9, 10e9, 25e9)
    return Rates(2e-6, 2.8e12, 45e12, 700e12, 45e9, 49e9, 34e9, 75e9)
