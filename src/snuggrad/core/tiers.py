"""The tiers of memory below a device, to which values are offloaded."""

from __future__ import annotations

import enum
from pathlib import Path

Offload = bool | Path  # True allows the host's memory, and a folder also its disk

# A smaller value stays on its device, since a transfer has a fixed cost.
MIN_OFFLOADED_BYTES = 1 << 14


class Tier(enum.IntEnum):
    HOST = 0
    DISK = 1
