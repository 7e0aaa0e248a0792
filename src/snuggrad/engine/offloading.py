"""Tells the planner what a program may offload, and how much room each tier has."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from snuggrad.core.rates import Rates
from snuggrad.core.system import available_bytes
from snuggrad.core.tiers import Offload, Tier
from snuggrad.engine.room import free_bytes
from snuggrad.graph.node import Node
from snuggrad.planning.offload.request import Offloading
from snuggrad.planning.plan import Home, Place
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device
from snuggrad.runtime.extents import free_disk_bytes
from snuggrad.runtime.offloaded import Offloaded, is_crowded, may_offload, spill_bytes, tiers_of
from snuggrad.runtime.registry import get_device

USABLE = 0.9  # of what a tier has left, since the rest of the machine needs some too
CACHED = 0.5  # of the host's memory, which files may be taken to have


def rates_for(
    device: Device, offload: Offload, budget: int | None = None, nbytes: int = 0
) -> Rates:
    """For a program on `nbytes` of tensors. If the page cache can hold them, disk is as fast."""
    from snuggrad.search.rates import rates_of  # which measures them once

    folder = offload if isinstance(offload, Path) else None
    rates = rates_of(device, folder, math.inf if budget is None else budget)
    if not folder or nbytes > CACHED * get_device("cpu").target.memory_bytes:
        return rates
    return replace(rates, disk_read=rates.cached_read, disk_write=rates.cached_write)


def tier_rooms(
    device: Device, offload: Offload, own: Iterable[Buffer] = (), written: Container[Buffer] = ()
) -> dict[Tier, int]:
    """What each tier has left for a program, with what its `own` buffers take there now.

    One that lies in a checkpoint stays there, unless it is `written`.
    """
    away = [x for x in own if isinstance(x, Offloaded)]
    extents = [x.extent for x in away if x.extent.is_writable or x not in written]
    rooms = {}
    for tier in tiers_of(device, offload):
        if tier is Tier.HOST:
            free = min(free_bytes(get_device("cpu")), available_bytes())
        else:
            free = free_disk_bytes(offload)
        room = int(USABLE * (free + spill_bytes(device, tier, offload)))
        room += sum(x.nbytes for x in extents if x.tier is tier)
        rooms[tier] = room >> (shift := max(room.bit_length() - 5, 0)) << shift  # so plans recur
    return rooms


def off_device(
    inputs: Sequence[Buffer], outputs: Sequence[Node], device: Device, offload: Offload
) -> tuple[Place, ...]:
    """Outside `jit`, inputs stay where they are, and outputs leave once the device is crowded."""
    away = [Place(Home.INPUT, n) for n, x in enumerate(inputs) if isinstance(x, Offloaded)]
    taken = -device.arena_bytes
    for slot, node in enumerate(outputs):
        if may_offload(device, node.nbytes, offload) and is_crowded(device, taken + node.nbytes):
            away.append(Place(Home.OUTPUT, slot))
        else:
            taken += node.nbytes
    return tuple(away)


def in_place(device: Device, offload: Offload, away: tuple[Place, ...]) -> Offloading:
    """For a program that moves only its temporaries, and finds the places in `away` offloaded."""
    return Offloading(rates_for(device, offload), tier_rooms(device, offload), {}, away)
