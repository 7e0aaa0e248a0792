"""How much memory a device has left for a call, and the retries when it turns out to be less."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from snuggrad.core.errors import OutOfMemoryError
from snuggrad.core.signals import uninterrupted
from snuggrad.runtime.capacity import usable_bytes
from snuggrad.runtime.device import Device

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
# A new plan may fall short too: a small tensor that it offloads leaves only a hole in its slab.
RETRIES = 4


def taken_bytes(device: Device, was_refused: bool = False) -> int:
    """What tensors hold. The arenas count as free, since all programs share them.

    After a refusal it empties the cache, and adds what is stranded between live blocks.
    """
    stranded = device.allocator.unusable_bytes() if was_refused else 0
    return device.allocator.stats().used_bytes - device.arena_bytes + stranded


def free_bytes(device: Device, was_refused: bool = False, is_offloading: bool = False) -> int:
    taken = taken_bytes(device, was_refused)
    return usable_bytes(device, is_offloading) - taken


def with_retries(run: Callable[[*Ts], T], plan_again: Callable[[*Ts], bool], *arguments: *Ts) -> T:
    """A call takes all its memory before its first launch, so nothing has run if it is refused.

    Less is free then than when it was planned. `plan_again` says if it has found a plan for that.
    """
    for _ in range(RETRIES):
        try:
            return uninterrupted(run, *arguments, allows_ctrl_c=True)
        except OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # which hold the outputs that it had taken
            if not plan_again(*arguments):
                raise
    return uninterrupted(run, *arguments, allows_ctrl_c=True)
