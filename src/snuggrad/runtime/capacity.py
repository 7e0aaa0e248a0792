"""How much of a device's memory can really be had, beside its driver and other programs."""

from __future__ import annotations

import math

from snuggrad.core.system import available_bytes
from snuggrad.runtime.device import Device

HEADROOM = 256 << 20  # for code, graphs and what else a driver or Python takes later
GRAIN = 64 << 20  # so that plans recur
HOST_SHARE = 0.9  # of what the host has available
CARD_SHARE = 15 / 16  # of a card whose driver does not say what it has left
REFUSED_SHARE = 7 / 8  # of the total that such a driver has just refused


def usable_bytes(device: Device, is_offloading: bool = False) -> int:
    """The device's limit, or the most that its allocator can expect to hold, if that is less.

    Offloading fills whatever it is given, so for it even a guess is better than the whole memory.
    """
    stats, target = device.allocator.stats(), device.target
    held, most = stats.used_bytes + stats.cached_bytes, math.inf
    if (available := device.available_bytes()) is None:
        most = REFUSED_SHARE * device.allocator.refused_total
        if is_offloading and (target.is_cpu or target.is_cpu_driver):
            available = int(HOST_SHARE * min(available_bytes(), max(target.memory_bytes - held, 0)))
        elif is_offloading:
            most = min(most, CARD_SHARE * target.memory_bytes)
    if available is not None:
        most = min(most, max((held + available - HEADROOM) // GRAIN * GRAIN, held + available // 2))
    return int(min(stats.limit_bytes, most))


def unheld_bytes(device: Device) -> int:
    """What is left without emptying the cache."""
    stats = device.allocator.stats()
    return max(usable_bytes(device) - stats.used_bytes - stats.cached_bytes, 0)
