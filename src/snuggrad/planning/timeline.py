"""Predicts a program's time, by playing its kernels and transfers against each other."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from snuggrad.core.rates import Rates
from snuggrad.core.target import Target
from snuggrad.core.tiers import Tier
from snuggrad.fusion.kernel import Call, Kernel
from snuggrad.planning.cost import seconds_of

TRANSFER_SECONDS = 30e-6  # for handing one to its thread


class Timed(Protocol):
    @property
    def is_fetch(self) -> bool: ...
    @property
    def start(self) -> int: ...
    @property
    def wait(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def tier(self) -> Tier | None: ...


T = TypeVar("T", bound=Timed)


def events(transfers: Iterable[T]) -> Iterator[tuple[int, bool, T]]:
    """Each start and wait in the order of execution, as its step, whether it is a wait, and whose.

    At one step the stores come first, since a fetch may need their memory or their bytes.
    """
    keyed = [
        ((step, x.is_fetch, is_wait, x.wait), x)
        for x in transfers
        for is_wait, step in ((False, x.start), (True, x.wait))
    ]
    keyed.sort(key=lambda pair: pair[0])
    return ((step, is_wait, x) for (step, _, is_wait, _), x in keyed)


@dataclass(frozen=True)
class Timing:
    seconds: float
    kernels: float  # the time for which each of the three is busy
    fetches: float
    stores: float


def clock_of(calls: Iterable[Call], rates: Rates) -> list[float]:
    """When each call would start, and the last one end, if none waited for a transfer."""
    known: dict[Kernel, float] = {}
    times = (known.get(x.kernel) or known.setdefault(x.kernel, seconds_of(x, rates)) for x in calls)
    return [0.0, *itertools.accumulate(times)]


def predicted(
    clock: Sequence[float], transfers: Iterable[Timed], rates: Rates, target: Target
) -> Timing:
    """Transfers in one direction follow one another. Those in both share the bus."""
    delay, free, busy = 0.0, [0.0, 0.0], [0.0, 0.0]  # the lists are indexed by `is_fetch`
    ends: dict[int, float] = {}
    for step, is_wait, x in events(transfers):
        now = clock[step] + delay
        if is_wait:
            delay += max(ends.pop(id(x)) - now, 0)
            continue
        start = max(now, free[x.is_fetch])
        alone, shared = _rates(x, rates, target)
        overlapped = min(max(free[not x.is_fetch] - start, 0) * shared, x.nbytes)
        seconds = TRANSFER_SECONDS + overlapped / shared + (x.nbytes - overlapped) / alone
        busy[x.is_fetch] += seconds
        ends[id(x)] = free[x.is_fetch] = start + seconds
        if not target.capabilities.overlaps_transfers and x.tier is not Tier.DISK:
            delay += start + seconds - now
    return Timing(clock[-1] + delay, clock[-1], fetches=busy[True], stores=busy[False])


def _rates(transfer: Timed, rates: Rates, target: Target) -> tuple[float, float]:
    """Alone, and beside a transfer in the other direction."""
    alone = rates.upload if transfer.is_fetch else rates.download
    if transfer.tier is not Tier.DISK:
        return alone, min(alone, rates.duplex)
    disk = rates.disk_read if transfer.is_fetch else rates.disk_write
    return (disk if target.is_cpu else min(alone, disk),) * 2
