"""The buffer assignment problem: buffers with a size and a live range, and bounds on a packing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Lifetime:
    """A buffer that is live from step `lower` until just before step `upper`."""

    lower: int
    upper: int
    size: int


def lower_bound(buffers: Sequence[Lifetime]) -> int:
    """The most bytes that are live at once. No packing is smaller."""
    changes = sorted(
        [*((b.lower, b.size) for b in buffers), *((b.upper, -b.size) for b in buffers)]
    )
    return max(itertools.accumulate(change for _, change in changes), default=0)


def height(buffers: Sequence[Lifetime], offsets: Sequence[int]) -> int:
    return max((offset + b.size for b, offset in zip(buffers, offsets, strict=True)), default=0)


def renumbered(buffers: Sequence[Lifetime]) -> list[Lifetime]:
    """Compress time to the fewest steps that keep the same live ranges overlapping."""
    births, deaths = {b.lower for b in buffers}, {b.upper for b in buffers}
    steps, step, has_birth = {}, 0, False
    for time in sorted(births | deaths):
        if has_birth and time in deaths:
            step, has_birth = step + 1, False
        steps[time] = step
        has_birth |= time in births
    return [Lifetime(steps[b.lower], steps[b.upper], b.size) for b in buffers]
