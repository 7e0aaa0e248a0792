"""Moves tensors that may be offloaded out of the way of a program that does not use them."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable

from snuggrad.core.errors import OutOfMemoryError
from snuggrad.core.tiers import Offload, widest
from snuggrad.runtime.buffer import Borrowed, Buffer
from snuggrad.runtime.device import Device
from snuggrad.runtime.offloaded import may_offload, move_out

# Only what a program has read or written is here, so no thread is still filling it.
_movable: defaultdict[Device, weakref.WeakValueDictionary[int, Buffer]]
_movable = defaultdict(weakref.WeakValueDictionary)


def allow_offloading(buffers: Iterable[Buffer], offload: Offload) -> None:
    """For them, and for what is computed from them."""
    for buffer in buffers:
        buffer.offload = widest(buffer.offload, offload)
        if may_offload(buffer.device, buffer.nbytes, buffer.offload):
            _movable[buffer.device][id(buffer)] = buffer


def idle_buffers(device: Device, busy: Iterable[Buffer]) -> list[Buffer]:
    """The resident ones that may leave, other than `busy` and those that these are views of."""
    kept = set(map(_whole, busy))
    alive = (x() for x in _movable[device].valuerefs())
    return [x for x in alive if type(x) is Buffer and not x.is_fixed and x not in kept]


def evict_idle(device: Device, busy: Iterable[Buffer]) -> bool:
    """Says if any left. Those for which no lower tier has room stay."""
    has_moved = False
    with device.lock:
        for buffer in idle_buffers(device, busy):
            try:
                move_out(buffer, None, buffer.offload)
            except OutOfMemoryError:
                break
            has_moved = True
    return has_moved


def _whole(buffer: Buffer) -> Buffer:
    while isinstance(buffer, Borrowed) and isinstance(buffer.owner, Buffer):
        buffer = buffer.owner
    return buffer
