"""Chooses which values stay on the device between their uses.

All start out offloaded. Then each gap between two uses is filled if there is room, first those that
save the most transfers for the memory and time that they take.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snuggrad.planning.offload.uses import Use, Value

GOLDEN = (5**0.5 - 1) / 2  # its multiples spread equal candidates evenly over the program
RESIDENT = 0  # in place of a use's number: the gap from one call of the program to the next


@dataclass(frozen=True)
class Residency:
    resident: set[Value]  # inputs and outputs that never leave
    kept: set[tuple[Value, int]]  # a value, and the number of a use until which it stays
    levels: NDArray[np.int64]  # the bytes on the device at each step, without transfers in flight

    def stays(self, value: Value) -> Iterator[list[Use]]:
        """The uses of a value that is not resident, in a list for each time on the device."""
        starts = [n for n in range(len(value.uses)) if (value, n) not in self.kept]
        return (value.uses[a:b] for a, b in itertools.pairwise([*starts, len(value.uses)]))


class Gaps:
    """The gaps of one order of calls, ranked once for any capacity."""

    def __init__(self, values: Sequence[Value], clock: Sequence[float], rate: float) -> None:
        """`clock` has the time at which each step starts. `rate` is that of transfers."""
        changes = np.zeros(len(clock) + 1, np.int64)
        self._forced: set[tuple[Value, int]] = set()
        ranked: list[tuple[bool, float, float, int, Value, int]] = []
        for count, value in enumerate(values):
            before, is_changed = None, False
            for number, use in enumerate(value.uses):
                start = use.step
                if before and not use.must_leave:
                    if use.must_stay or use.step == before.step + 1:
                        start = before.step + 1
                        self._forced.add((value, number))
                    elif use.read:
                        seconds = max(clock[use.step] - clock[before.step + 1], 1e-9)
                        transfers = 1 + bool(before.written)
                        is_long = seconds * rate > transfers * value.nbytes
                        rank = is_long, seconds / transfers, 0.0, len(ranked)
                        ranked.append((*rank, value, number))
                changes[start] += value.nbytes
                changes[use.step + 1] -= value.nbytes
                before, is_changed = use, is_changed or bool(use.written)
            if value.may_reside:
                is_fetched = bool(value.uses and value.uses[0].read)
                price = clock[-1] / max(is_fetched + is_changed, 1e-3)
                ranked.append((True, price, count * GOLDEN % 1, len(ranked), value, RESIDENT))
        self._least = changes.cumsum()[: len(clock)]
        self._ranked = [(is_long, value, n) for is_long, _, _, _, value, n in sorted(ranked)]

    @property
    def least_bytes(self) -> int:
        return int(self._least.max())

    def filled(self, capacity: float, reserve: float) -> Residency:
        """Leave `reserve` bytes for transfers in flight, but for gaps too short to hide one."""
        levels, kept, resident = self._least.copy(), set(self._forced), set[Value]()
        for is_long, value, number in self._ranked:
            if value in resident:
                continue
            uses, ceiling = value.uses, capacity - is_long * reserve - value.nbytes
            if number == RESIDENT:
                edges = [-1, *(use.step for use in uses), len(levels)]
                open_gaps = (n for n in range(len(uses) + 1) if (value, n) not in kept)
                gaps = [levels[edges[n] + 1 : edges[n + 1]] for n in open_gaps]
            else:
                gaps = [levels[uses[number - 1].step + 1 : uses[number].step]]
            if all(not len(gap) or gap.max() <= ceiling for gap in gaps):
                for gap in gaps:
                    gap += value.nbytes
                if number == RESIDENT:
                    resident.add(value)
                else:
                    kept.add((value, number))
        return Residency(resident, kept, levels)
