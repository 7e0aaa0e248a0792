"""A schedule as numbers, on which the memory of another order is quick to estimate."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.fusion.custom import is_host_step
from snuggrad.fusion.fuse import Schedule
from snuggrad.fusion.kernel import Call
from snuggrad.graph.node import Node


@dataclass(slots=True)
class Span:
    """One stay of a temporary in memory."""

    value: int
    steps: list[int]  # the one that writes it, and then those that read it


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

    def play(self, order: Sequence[int]) -> tuple[list[list[Span]], list[int]]:
        """The spans of each temporary, and the bytes at each step. A read takes the last write."""
        spans: list[list[Span]] = [[] for _ in self.sizes]
        for step, call in enumerate(order):
            for value in self.reads[call]:
                spans[value][-1].steps.append(step)
            for value in self.writes[call]:
                spans[value].append(Span(value, [step]))
        changes = [0] * (len(order) + 1)
        overwritten: set[tuple[int, int]] = set()
        for value, size in enumerate(self.sizes):
            for span in spans[value]:
                last = span.steps[-1]
                heir = self._overwrites[order[last]].get(value)
                if heir is None or (last, heir) in overwritten:
                    last += 1
                else:
                    overwritten.add((last, heir))
                changes[span.steps[0]] += size
                changes[last] -= size
        return spans, list(itertools.accumulate(changes))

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
