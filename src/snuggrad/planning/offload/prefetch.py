"""Times the transfers: each fetch starts as early, and each store is awaited as late, as fits."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.tiers import Tier, is_worth_offloading
from snuggrad.planning.offload.residency import Residency
from snuggrad.planning.offload.uses import Use, Value


@dataclass(eq=False, slots=True)
class Move:
    """A transfer that is being planned. `Swap` says what `start` and `wait` mean."""

    value: Value
    is_fetch: bool
    start: int
    wait: int
    tier: Tier = Tier.HOST

    @property
    def nbytes(self) -> int:
        return self.value.nbytes


@dataclass(frozen=True, slots=True)
class Stay:
    """One time that a value spends in an arena."""

    value: Value
    uses: list[Use]
    fetch: Move | None
    store: Move | None

    @property
    def lower(self) -> int:
        return self.fetch.start if self.fetch else self.uses[0].step

    @property
    def upper(self) -> int:
        return max(self.store.wait if self.store else 0, self.uses[-1].step + 1)


def timed_stays(
    values: Sequence[Value], residency: Residency, capacity: float, window: float
) -> list[Stay]:
    """About `window` bytes are in flight each way, if `capacity` allows."""
    stays = [x for v in values if v not in residency.resident for x in _stays(v, residency)]
    levels, follows = residency.levels.copy(), _dependencies(stays)
    deadlines: dict[Move, int] = {}
    for later, stores in follows.items():
        for store in stores:  # a store and the fetch after it share the time between them
            due = (store.start + later.start) // 2 if later.is_fetch else later.start - 1
            deadlines[store] = min(due, deadlines.get(store, due))
    stores = sorted((x.store for x in stays if x.store), key=lambda x: x.start)
    _delay_waits(stores, deadlines, levels, capacity, window)
    fetches = sorted((x.fetch for x in stays if x.fetch), key=lambda x: x.wait)
    _start_early(fetches, follows, levels, capacity, window)
    return stays


def _stays(value: Value, residency: Residency) -> list[Stay]:
    """With transfers that are awaited as soon as they start."""
    spans, stays = list(residency.stays(value)), []
    for uses, following in itertools.zip_longest(spans, spans[1:]):
        first, end = uses[0].step, uses[-1].step + 1
        is_needed = bool(following[0].read or following[0].must_leave) if following else value.home
        fetch = Move(value, True, first, first) if uses[0].read else None
        writes = [use.step for use in uses if use.written]
        is_stored = writes and (is_needed or value.is_sent)
        if writes and value.sent_by is not None:
            # The host may need it long before the device is done with it. An optimizer's many
            # scalars go with their updates, since all at once they would hold up the first fetches.
            end = writes[-1] + 1 if is_worth_offloading(value.nbytes) else value.sent_by
        stays.append(Stay(value, uses, fetch, Move(value, False, end, end) if is_stored else None))
    return stays


def _dependencies(stays: Sequence[Stay]) -> dict[Move, list[Move]]:
    """For each transfer, the earlier stores to the same bytes."""
    by_home: defaultdict[object, list[Move]] = defaultdict(list)
    for stay in stays:
        by_home[stay.value.home or stay.value] += filter(None, (stay.fetch, stay.store))
    follows = {}
    for moves in by_home.values():
        stores: list[Move] = []
        for move in sorted(moves, key=lambda x: (x.start, x.is_fetch)):
            follows[move] = [x for x in stores if _overlap(x.value, move.value)]
            stores += [] if move.is_fetch else [move]
    return follows


def _overlap(one: Value, other: Value) -> bool:
    if not (one.window and other.window):
        return True
    return -one.window[1] < one.window[0] - other.window[0] < other.window[1]


def _delay_waits(
    stores: Sequence[Move],
    deadlines: dict[Move, int],
    levels: NDArray[np.int64],
    capacity: float,
    window: float,
) -> None:
    totals, end = [0, *itertools.accumulate(x.nbytes for x in stores)], len(levels) - 1
    for number, store in enumerate(stores):
        beyond = max(bisect.bisect(totals, totals[number] + window) - 1, number + 1)
        latest = min(
            stores[beyond].start if beyond < len(stores) else end, deadlines.get(store, end)
        )
        (full,) = (levels[store.start : latest] > capacity - store.nbytes).nonzero()
        store.wait = store.start + int(full[0]) if len(full) else max(latest, store.start)
        levels[store.start : store.wait] += store.nbytes


def _start_early(
    fetches: Sequence[Move],
    follows: dict[Move, list[Move]],
    levels: NDArray[np.int64],
    capacity: float,
    window: float,
) -> None:
    """Fetches start in the order of need, so that none delays one that is more urgent."""
    totals, floor = [0, *itertools.accumulate(x.nbytes for x in fetches)], 0
    for number, fetch in enumerate(fetches):
        behind = min(bisect.bisect_left(totals, totals[number + 1] - window), number) - 1
        floor = max(floor, fetches[behind].wait if behind >= 0 else 0)
        (full,) = (levels[floor : fetch.wait] > capacity - fetch.nbytes).nonzero()
        floor += int(full[-1]) + 1 if len(full) else 0
        fetch.start = max([floor, *(store.wait for store in follows[fetch])])
        levels[fetch.start : fetch.wait] += fetch.nbytes
