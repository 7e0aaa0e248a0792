"""Turns CUDA driver status codes into errors, and ties driver objects to Python lifetimes."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from snuggrad.core.errors import DeviceError


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned after its status, if any."""
    if result[0]:
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("The CUDA driver is out of memory.")
        raise DeviceError(f"The CUDA driver reported {result[0].name}.")
    return result[1] if len(result) > 1 else None


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    major, rest = divmod(int(checked(cu.cuDriverGetVersion())), 1000)
    return major, rest // 10


def bindings_major() -> int:
    """The bindings load the NVRTC of their own major version."""
    return int(cu.CUDA_VERSION) // 1000


def destroy_with(owner: object, destroy: Callable[[Any], Any], handle: Any, context: Any) -> None:
    """Destroy `handle` when `owner` is collected, on whichever thread that happens."""
    process = os.getpid()

    def finish() -> None:
        if os.getpid() == process:
            cu.cuCtxPushCurrent(context)
            destroy(handle)
            cu.cuCtxPopCurrent()

    weakref.finalize(owner, finish).atexit = False
