"""The rates of a device that is present: measured once, and kept in the disk cache."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import platform
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from snuggrad.core.activity import report_progress
from snuggrad.core.errors import CompileError
from snuggrad.core.rates import Rates, nominal_rates
from snuggrad.core.settings import config, settings
from snuggrad.runtime.capacity import unheld_bytes
from snuggrad.runtime.device import Device
from snuggrad.runtime.disk_cache import RATES
from snuggrad.runtime.registry import get_device
from snuggrad.search.sampling import MIB
from snuggrad.search.transfer_probes import measure_bus, measure_disk

VERSION = 2  # of the probes, and of the cost model by which their times are read
LEAST_BYTES = 4 * MIB
MOST_BYTES = 128 * MIB  # on a CPU. A GPU's cache can be nearly as large, so it gets twice that
DISK_BYTES = 32 * MIB
BUS_BYTES = 256 * MIB  # so that a copy takes far longer than waking its thread

Measured = dict[str, float]  # fields of `Rates`
_known: dict[str, Measured] = {}  # a process keeps its rates, so that its plans repeat


def rates_of(device: Device, folder: Path | None = None, room: float = math.inf) -> Rates:
    """The disk's rates are those of `folder`. What cannot be measured is nominal.

    Measuring takes at most half of `room`, and of what the device's limit leaves free.
    """
    with config(images=False):
        nominal = nominal_rates(device.target)
        if settings().deterministic or device.name in ("meta", "reference"):
            return nominal
        found = _of_kernels(device, room) | _of_bus(device, room)
        if device.target.is_cpu or device.target.is_cpu_driver:
            found["host"] = found.get("memory", nominal.host)
        else:
            found |= _of_host()
    if nominal.mma and "half" in found:
        found["mma"] = nominal.mma * found["half"] / nominal.half
    if folder is not None:
        found |= _of_disk(Path(folder))
    return replace(nominal, **found)  # type: ignore[arg-type]


def _of_kernels(device: Device, room: float) -> Measured:
    def measure(nbytes: int) -> Measured:
        from snuggrad.search.probes import measure_kernels

        with device.lock:
            device.synchronize()
            guess = nominal_rates(target)
            if target.language == "opencl" and not is_cpu:
                # It may be a thousand times slower than a card, so a small product comes first.
                rate = measure_kernels(device, guess, LEAST_BYTES, ["float32"])["float32"]
                guess = replace(guess, float32=rate, half=rate)
            found = measure_kernels(device, guess, nbytes)
        if nbytes < 2 * target.cache_bytes and not is_cpu:  # a data sheet is better than the cache
            del found["memory"], found["read"]
        return found

    target = device.target
    is_cpu = target.is_cpu or target.is_cpu_driver
    wanted = min(max(4 * target.cache_bytes, 32 * MIB), MOST_BYTES) if is_cpu else 2 * MOST_BYTES
    return _remembered(f"kernels {_identity(device)}", measure, _affordable(device, wanted, room))


def _of_bus(device: Device, room: float) -> Measured:
    def measure(nbytes: int) -> Measured:
        with device.lock:
            return measure_bus(device, nbytes)

    has_bus = not (device.target.is_cpu or device.target.is_cpu_driver)
    nbytes = _affordable(device, BUS_BYTES if has_bus else DISK_BYTES, room)
    nbytes = _affordable(get_device("cpu"), nbytes)  # the pinned side takes as much again
    return _remembered(f"bus {_identity(device)}", measure, nbytes)


def _of_host() -> Measured:
    def measure(nbytes: int) -> Measured:
        from snuggrad.search.probes import measure_kernels

        with host.lock:
            found = measure_kernels(host, nominal_rates(host.target), nbytes, ["memory"])
        return {"host": found["memory"]}

    host = get_device("cpu")
    wanted = min(max(4 * host.target.cache_bytes, 32 * MIB), 8 * MOST_BYTES)
    return _remembered(f"host {_identity(host)}", measure, _affordable(host, wanted))


def _of_disk(folder: Path) -> Measured:
    folder = Path(os.path.realpath(folder))
    folder = next(x for x in (folder, *folder.parents) if os.path.exists(x))
    mount = next(x for x in (folder, *folder.parents) if os.path.ismount(x) or x == x.parent)
    key = f"disk {mount} {folder.stat().st_dev}"
    return _remembered(key, functools.partial(measure_disk, folder), DISK_BYTES)


def _identity(device: Device) -> str:
    return f"{device.name} {device.compiler} {device.target}"


def _affordable(device: Device, wanted: int, room: float = math.inf) -> int:
    free = min(unheld_bytes(device), room)
    return int(min(wanted, free / 2, device.target.max_buffer_bytes)) // MIB * MIB


def _is_busy() -> bool:
    """Whether other work takes over a quarter of the cores."""
    return hasattr(os, "getloadavg") and os.getloadavg()[0] > 1 + (os.cpu_count() or 1) / 4


def _remembered(key: str, measure: Callable[[int], Measured], nbytes: int) -> Measured:
    """A later process measures again if it can do better.

    That is with twice the memory, to get past the caches, or on a machine that is no longer busy.
    """
    if key in _known:
        return _known[key]
    stored_key = f"{VERSION} {platform.node()} {key}"  # machines may share a home folder
    taken, was_busy, found = json.loads(RATES.get(stored_key) or "[0, false, {}]")
    is_busy = _is_busy()
    if nbytes >= max(taken if was_busy and not is_busy else 2 * taken, LEAST_BYTES):
        report_progress("Measuring", 0, 1)
        with contextlib.suppress(MemoryError, OSError, CompileError):
            found = {name: float(f"{x:.3g}") for name, x in measure(nbytes).items()}
            RATES.put(stored_key, json.dumps([nbytes, is_busy, found]).encode())
        report_progress("Measuring", 1, 1)
    return _known.setdefault(key, found)
