"""List scheduling for a low memory peak.

Kernels that together free more memory than they allocate are scheduled as early as possible. That
is how a weight is updated as soon as its gradient is ready, and how one slice of a split chain is
finished before the next one starts.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping

from snuggrad.graph.node import Input
from snuggrad.planning.liveness import Liveness, needed_by

MAX_HOISTED = 24  # calls that may be moved earlier as one group
MAX_TRANSIENT_RATIO = 3  # a group may briefly allocate this many times the largest value it frees


def low_peak_order(liveness: Liveness, state: Mapping[int, int]) -> list[int]:
    """An order of the calls. `state` maps an output to the input slot that it overwrites."""
    return (
        _LowPeakScheduler(liveness, state).run()
        if liveness.sizes
        else list(range(len(liveness.reads)))
    )


class _LowPeakScheduler:
    def __init__(self, liveness: Liveness, state: Mapping[int, int]) -> None:
        self.liveness, calls = liveness, liveness.schedule.calls
        self.done: dict[int, None] = {}
        self.readers: list[set[int]] = [*map(set, liveness.readers)]  # not yet scheduled
        self.allocated = [sum(liveness.sizes[x] for x in writes) for writes in liveness.writes]
        input_readers = defaultdict(list)
        for number, call in enumerate(calls):
            for node in call.reads:
                if isinstance(node.op, Input):
                    input_readers[node.op.slot].append(number)
        self.waits_for = [
            [liveness.writer[node] for node in needed_by(call) if node in liveness.writer]
            for call in calls
        ]
        for earlier, later in itertools.pairwise(liveness.host_steps):
            self.waits_for[later].append(earlier)
        for output, slot in state.items():  # new state waits for the readers of the old
            if (writer := liveness.writer.get(liveness.schedule.outputs[output])) is not None:
                self.waits_for[writer] += input_readers[slot]

    def run(self) -> list[int]:
        liveness = self.liveness
        for number in range(len(liveness.reads)):
            # A call that reads no temporary can free none, so it waits until it is needed.
            if number in self.done or not (liveness.reads[number] or liveness.has_effect[number]):
                continue
            producers = {liveness.producers[value] for value in liveness.reads[number]}
            touched = self._emit([*sorted(x for x in producers if x not in self.done), number])
            # The smallest group first, so side branches finish before the main chain.
            while touched:
                touched |= self._emit(self._ready_host_step())
                touched = self._emit_smallest_group(touched)
        return list(self.done)

    def _emit_smallest_group(self, values: set[int]) -> set[int]:
        """Schedule a group that frees one of the values. Returns the values to look at next."""
        groups = {value: found for value in sorted(values) if (found := self._group_freeing(value))}
        for value in sorted(groups, key=lambda value: len(groups[value])):
            calls, transient = self._order_group(chosen := groups.pop(value))
            if transient <= MAX_TRANSIENT_RATIO * max(self._freed_by(chosen)):
                return {*groups, *self._emit(calls)}
        return set()

    def _emit(self, calls: list[int]) -> set[int]:
        """Schedule the calls, and return the temporaries that they read or write."""
        touched: set[int] = set()
        for call in calls:
            self.done[call] = None
            for value in self.liveness.reads[call]:
                self.readers[value].remove(call)
            touched.update(self.liveness.reads[call], self.liveness.writes[call])
        return touched

    def _ready_host_step(self) -> list[int]:
        """The next host step and its missing producers, if those allocate little.

        A host step frees nothing, but starting it early lets it overlap with kernels.
        """
        liveness, chosen = self.liveness, set[int]()
        step = next((x for x in liveness.host_steps if x not in self.done), None)
        if step is None or not liveness.reads[step] or not self._extend(chosen, {step}):
            return []
        own = sum(liveness.sizes[x] for x in liveness.reads[step])
        made = sum(liveness.sizes[x] for call in chosen - {step} for x in liveness.writes[call])
        return sorted(chosen) if made <= own else []

    def _group_freeing(self, value: int) -> set[int]:
        """A small group of calls that ends the live range of `value` and frees memory overall."""
        liveness, chosen = self.liveness, set[int]()
        while self.readers[value] and self._extend(chosen, self.readers[value]):
            made = {x for call in chosen for x in liveness.writes[call]}
            left = [x for x in sorted(made) if not self.readers[x] <= chosen]
            if sum(self._freed_by(chosen)) > sum(liveness.sizes[x] for x in left):
                return chosen
            value = max(left, key=liveness.sizes.__getitem__)
        return set()

    def _freed_by(self, chosen: set[int]) -> list[int]:
        """The sizes of the live values that a group is the last to read."""
        liveness = self.liveness
        read = {x for call in chosen for x in liveness.reads[call]}
        return [
            liveness.sizes[x]
            for x in read
            if liveness.producers[x] not in chosen and self.readers[x] <= chosen
        ]

    def _order_group(self, chosen: set[int]) -> tuple[list[int], int]:
        """Order a group, calls that free memory first. Also return its transient peak."""
        liveness, left, level, peak = self.liveness, dict.fromkeys(sorted(chosen)), 0, 0
        run: dict[int, None] = {}

        def freed(call: int) -> int:
            last = (x for x in liveness.reads[call] if self.readers[x] - run.keys() == {call})
            return sum(liveness.sizes[x] for x in last)

        while left:
            ready = (x for x in left if left.keys().isdisjoint(self.waits_for[x]))
            call = next((x for x in ready if freed(x) > self.allocated[x]), next(iter(left)))
            peak = max(peak, level + self.allocated[call])
            level += self.allocated[call] - freed(call)
            run[call] = left.pop(call)
        return list(run), peak

    def _extend(self, chosen: set[int], wanted: set[int]) -> bool:
        """Add `wanted` and their unscheduled dependencies. Return whether the group stays small."""
        if len(wanted) > MAX_HOISTED:
            return False
        pending = list(wanted)
        while pending and len(chosen) <= MAX_HOISTED:
            call = pending.pop()
            if call not in chosen and call not in self.done:
                chosen.add(call)
                pending += self.waits_for[call]
        return len(chosen) <= MAX_HOISTED
