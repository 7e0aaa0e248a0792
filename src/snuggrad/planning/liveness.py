"""A schedule as numbers, on which the memory of another order is quick to estimate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snuggrad.fusion.custom import is_host_step
from snuggrad.fusion.fuse import Schedule
from snuggrad.fusion.kernel import Call
from snuggrad.graph.node import Node


class Uses(NamedTuple):
    """Each write and read of a temporary in an order of calls, by value and then by step.

    A stay of a value in memory is a write and the reads that follow it.
    """

    values: NDArray[np.int64]
    steps: NDArray[np.int64]
    is_write: NDArray[np.bool_]
    is_last: NDArray[np.bool_]  # of its stay


class Flow:
    """Calls and temporaries are numbered. What the caller sees takes no room in the arena."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, calls = schedule, schedule.calls
        self.writer = {node: number for number, call in enumerate(calls) for node in call.writes}
        self.lasting = set(schedule.outputs)
        for call in reversed(calls):
            if call.base and call.writes[0] in self.lasting:
                self.lasting.add(call.base)
        self.nodes = [node for node in self.writer if node not in self.lasting]
        self.numbers = {node: number for number, node in enumerate(self.nodes)}
        self.sizes = [node.nbytes for node in self.nodes]
        self.makers = [self.writer[node] for node in self.nodes]
        self.reads = [self._temporaries(needed_by(call)) for call in calls]
        self.writes = [self._temporaries(call.writes) for call in calls]
        self.host_steps = [number for number, call in enumerate(calls) if is_host_step(call)]
        # These run even if no temporary that they write is read.
        self.has_effect = [is_host_step(x) or not self.lasting.isdisjoint(x.writes) for x in calls]
        self._overwrites = list(map(self._may_overwrite, calls))
        uses = [
            [*((x, heirs.get(x, -1), False) for x in reads), *((x, -1, True) for x in writes)]
            for reads, writes, heirs in zip(self.reads, self.writes, self._overwrites, strict=True)
        ]
        self._uses = np.array([use for each in uses for use in each], np.int64).reshape(-1, 3).T
        self._counts = np.array([*map(len, uses)], np.int64)
        self._ends, self._sizes = self._counts.cumsum(), np.array(self.sizes, np.float64)

    def play(self, order: ArrayLike) -> tuple[Uses, NDArray[np.int64]]:
        """The uses of the temporaries, and the bytes at each step. A search does little else."""
        calls = np.asarray(order, np.int64)
        counts = self._counts[calls]
        steps = np.arange(len(calls)).repeat(counts)
        rows = (self._ends[calls] - counts.cumsum())[steps] + np.arange(len(steps))
        by_value = np.sort(self._uses[0][rows] << 32 | np.arange(len(rows))) & 0xFFFFFFFF
        (values, heirs, kinds), steps = self._uses.take(rows[by_value], 1), steps[by_value]
        is_write = kinds.astype(np.bool_)
        is_last = np.roll(is_write, -1)
        ends, heirs, sizes = steps[is_last] + 1, heirs[is_last], self._sizes[values[is_last]]
        (offered,) = (heirs >= 0).nonzero()  # a write takes over the first that offers itself
        ends[offered[np.unique(ends[offered] << 32 | heirs[offered], return_index=True)[1]]] -= 1
        born, dead = (np.bincount(x, sizes, len(calls) + 1) for x in (steps[is_write], ends))
        return Uses(values, steps, is_write, is_last), (born - dead).cumsum().astype(np.int64)

    def least_peak(self) -> int:
        """What the most demanding call needs, whatever is done around it."""
        needs = (
            sum(self.sizes[value] for value in (*reads, *writes) if value not in overwrites)
            for reads, writes, overwrites in zip(
                self.reads, self.writes, self._overwrites, strict=True
            )
        )
        return max(needs, default=0)

    def _temporaries(self, nodes: Sequence[Node]) -> list[int]:
        return [self.numbers[node] for node in dict.fromkeys(nodes) if node in self.numbers]

    def _may_overwrite(self, call: Call) -> dict[int, int]:
        """For temporaries that the call reads, one that it could write over them."""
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
