"""Gives buffers offsets in one arena, so that no two that are live together overlap."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Lifetime:
    """A buffer that is live from step `lower` until just before step `upper`."""

    lower: int
    upper: int
    size: int


def lower_bound(buffers: Sequence[Lifetime]) -> int:
    """The most that is live at once. No packing is smaller."""
    changes = sorted(
        [*((b.lower, b.size) for b in buffers), *((b.upper, -b.size) for b in buffers)]
    )
    return max(itertools.accumulate(change for _, change in changes), default=0)


def height(buffers: Sequence[Lifetime], offsets: Sequence[int]) -> int:
    return max((offset + b.size for b, offset in zip(buffers, offsets, strict=True)), default=0)


_ORDERS: tuple[Callable[[Lifetime], tuple[int, int]], ...] = (
    lambda b: (-b.size, b.lower),
    lambda b: (b.lower - b.upper, -b.size),
    lambda b: (b.lower, -b.size),
)


def pack(buffers: Sequence[Lifetime]) -> list[int]:
    """The best of a few greedy orders. Offsets are sums of sizes, so they share their alignment."""
    bound, attempts = lower_bound(buffers), []
    for key in _ORDERS:
        attempts.append(
            _first_fit(buffers, sorted(range(len(buffers)), key=lambda n: key(buffers[n])))
        )
        if height(buffers, attempts[-1]) == bound:
            break
    return min(attempts, key=lambda offsets: height(buffers, offsets))


def _first_fit(buffers: Sequence[Lifetime], order: Sequence[int]) -> list[int]:
    lowers, uppers, starts, ends = np.zeros((4, len(buffers)), np.int64)
    offsets = [0] * len(buffers)
    for placed, number in enumerate(order):
        buffer = buffers[number]
        clashing = np.flatnonzero(
            (lowers[:placed] < buffer.upper) & (uppers[:placed] > buffer.lower)
        )
        clashing = clashing[np.argsort(starts[clashing], kind="stable")]
        floors = np.maximum.accumulate(np.append(0, ends[clashing]))
        has_room = np.append(starts[clashing] - floors[:-1] >= buffer.size, True)
        offsets[number] = offset = int(floors[has_room.argmax()])
        lowers[placed], uppers[placed] = buffer.lower, buffer.upper
        starts[placed], ends[placed] = offset, offset + buffer.size
    return offsets
