"""What the planner may offload, and where to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from snuggrad.core.rates import Rates
from snuggrad.core.tiers import Tier
from snuggrad.planning.plan import Place


@dataclass(frozen=True)
class Offloading:
    """With it, a plan's room is for its arenas and for those of `movable` that it keeps resident.

    Temporaries may always move. Inputs and outputs that are not named here stay on the device.
    """

    rates: Rates
    rooms: Mapping[Tier, int]  # the tiers that may be used, the fastest first, with their bytes
    movable: Mapping[Place, int]  # inputs and outputs that the planner places, with their bytes
    away: tuple[Place, ...] = ()  # those that are off the device, in tiers that the caller chose
