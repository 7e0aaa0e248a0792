"""Liveness analysis on NumPy arrays, to estimate quickly the peak memory of any order of calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snuggrad.fusion.custom import is_host_step
from snuggrad.fusion.fuse import Schedule
from snuggrad.fusion.kernel import Call, is_deterministic
from snuggrad.graph.node import Node


class Uses(NamedTuple):
    """Each write and read of a temporary in an order of calls, sorted by value and then by step.

    A live range is a write and the reads that follow it. A recomputed value has several.
    """

    values: NDArray[np.int64]
    steps: NDArray[np.int64]
    is_write: NDArray[np.bool_]
    is_last: NDArray[np.bool_]  # whether it ends its live range


class Liveness:
    """A schedule's def-use graph, with calls and temporaries numbered.

    Inputs and outputs are not temporaries, since they take no room in the arena.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, calls = schedule, schedule.calls
        self.writer = {node: number for number, call in enumerate(calls) for node in call.writes}
        self.persistent = set(schedule.outputs)
        for call in reversed(calls):
            if call.base and call.writes[0] in self.persistent:
                self.persistent.add(call.base)
        self.nodes = [node for node in self.writer if node not in self.persistent]
        self.numbers = {node: number for number, node in enumerate(self.nodes)}
        self.sizes = [node.nbytes for node in self.nodes]
        self.producers = [self.writer[node] for node in self.nodes]
        self.reads = [self._temporaries(needed_by(call)) for call in calls]
        self.writes = [self._temporaries(call.writes) for call in calls]
        self.readers: list[list[int]] = [[] for _ in self.nodes]
        for number, reads in enumerate(self.reads):
            for value in reads:
                self.readers[value].append(number)
        self.bases = set(self._temporaries([call.base for call in calls if call.base]))
        self.host_steps = [number for number, call in enumerate(calls) if is_host_step(call)]
        # These run even if no temporary that they write is read.
        self.has_effect = [
            is_host_step(x) or not self.persistent.isdisjoint(x.writes) for x in calls
        ]
        self.overwrites = list(map(self._may_overwrite, calls))
        uses = [
            [*((x, overwriters.get(x, -1), False) for x in reads), *((x, -1, True) for x in writes)]
            for reads, writes, overwriters in zip(
                self.reads, self.writes, self.overwrites, strict=True
            )
        ]
        self._uses = np.array([use for each in uses for use in each], np.int64).reshape(-1, 3).T
        self._counts = np.array([*map(len, uses)], np.int64)
        self._ends, self._sizes = self._counts.cumsum(), np.array(self.sizes, np.float64)

    def simulate(self, order: ArrayLike) -> tuple[Uses, NDArray[np.int64]]:
        """The uses of the temporaries and the live bytes at each step."""
        calls = np.asarray(order, np.int64)
        counts = self._counts[calls]
        steps = np.arange(len(calls)).repeat(counts)
        rows = (self._ends[calls] - counts.cumsum())[steps] + np.arange(len(steps))
        by_value = np.sort(self._uses[0][rows] << 32 | np.arange(len(rows))) & 0xFFFFFFFF
        (values, overwriters, kinds), steps = self._uses.take(rows[by_value], 1), steps[by_value]
        is_write = kinds.astype(np.bool_)
        is_last = np.roll(is_write, -1)
        ends, overwriters, sizes = (
            steps[is_last] + 1,
            overwriters[is_last],
            self._sizes[values[is_last]],
        )
        # A write aliases the first dying operand that allows it.
        (aliasable,) = (overwriters >= 0).nonzero()
        ends[
            aliasable[
                np.unique(ends[aliasable] << 32 | overwriters[aliasable], return_index=True)[1]
            ]
        ] -= 1
        born, dead = (np.bincount(x, sizes, len(calls) + 1) for x in (steps[is_write], ends))
        return Uses(values, steps, is_write, is_last), (born - dead).cumsum().astype(np.int64)

    def peak(self, order: ArrayLike) -> int:
        return int(self.simulate(order)[1].max())

    def min_peak(self) -> int:
        """A lower bound on any schedule's peak: the most memory that a single call needs."""
        needs = (
            sum(self.sizes[value] for value in (*reads, *writes) if value not in overwrites)
            for reads, writes, overwrites in zip(
                self.reads, self.writes, self.overwrites, strict=True
            )
        )
        return max(needs, default=0)

    def can_repeat(self, number: int) -> bool:
        """A user's kernel may not be deterministic, and an update needs a base of its own."""
        call = self.schedule.calls[number]
        if not is_deterministic(call):
            return False
        base = self.numbers.get(call.base) if call.base else None
        return not call.base or (base is not None and self.readers[base] == [number])

    def _temporaries(self, nodes: Sequence[Node]) -> list[int]:
        return [self.numbers[node] for node in dict.fromkeys(nodes) if node in self.numbers]

    def _may_overwrite(self, call: Call) -> dict[int, int]:
        """Map each temporary that the call reads to a result that could overwrite it in place."""
        pairs = [(call.base, call.writes[0])] if call.base else []
        pairs += [
            (read, written)
            for written, store in zip(call.writes, call.kernel.stores, strict=True)
            for loaded, read in enumerate(call.reads)
            if read in self.numbers and call.kernel.can_overwrite(loaded, store)
        ]
        numbers = self.numbers
        return {numbers[a]: numbers[b] for a, b in pairs if a in numbers and b in numbers}


def needed_by(call: Call) -> tuple[Node, ...]:
    return (*call.reads, call.base) if call.base else call.reads
