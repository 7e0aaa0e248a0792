"""The tiers of memory below a device, to which values are offloaded."""

from __future__ import annotations

import enum
import os
from pathlib import Path

Offload = bool | Path  # True allows the host's memory, and a folder also its disk
OffloadArgument = bool | str | os.PathLike[str] | None  # as users give it; None is the setting

# A smaller value stays on its device, since a transfer has a fixed cost.
MIN_OFFLOADED_BYTES = 1 << 14


class Tier(enum.IntEnum):
    HOST = 0
    DISK = 1


def tiers_below(offload: Offload, is_host: bool) -> list[Tier]:
    """Those that a device may use, the fastest first. `is_host` if its memory is the host's."""
    return [Tier.HOST] * bool(offload and not is_host) + [Tier.DISK] * isinstance(offload, Path)


def widest(*allowed: Offload) -> Offload:
    """The first folder, since a folder also allows all that True does."""
    return next((x for x in allowed if isinstance(x, Path)), any(allowed))


def is_worth_offloading(nbytes: int) -> bool:
    return nbytes >= MIN_OFFLOADED_BYTES
