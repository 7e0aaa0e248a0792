"""Orders calls for a low peak: those that together free more than they take are run at once.

That is how a weight is updated as soon as its gradient is ready, and how one slice of a split
chain is finished before the next one starts.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping

from snuggrad.graph.node import Input
from snuggrad.planning.liveness import Flow, needed_by

MAX_HASTENED = 24  # calls that are moved together
MAX_TRANSIENT_RATIO = 3  # times the value that they free, that they may take on the way


def low_peak_order(flow: Flow, state: Mapping[int, int]) -> list[int]:
    """`state` names, for some outputs, the input that each overwrites."""
    return _LowPeakScheduler(flow, state).run() if flow.sizes else list(range(len(flow.reads)))


class _LowPeakScheduler:
    def __init__(self, flow: Flow, state: Mapping[int, int]) -> None:
        self.flow, calls = flow, flow.schedule.calls
        self.done: dict[int, None] = {}
        self.readers: list[set[int]] = [set() for _ in flow.sizes]  # that have yet to run
        self.taken = [sum(flow.sizes[x] for x in writes) for writes in flow.writes]
        input_readers = defaultdict(list)
        for number, call in enumerate(calls):
            for value in flow.reads[number]:
                self.readers[value].add(number)
            for node in call.reads:
                if isinstance(node.op, Input):
                    input_readers[node.op.slot].append(number)
        self.waits_for = [
            [flow.writer[node] for node in needed_by(call) if node in flow.writer] for call in calls
        ]
        for earlier, later in itertools.pairwise(flow.host_steps):
            self.waits_for[later].append(earlier)
        for output, slot in state.items():  # new state waits for the readers of the old
            if (writer := flow.writer.get(flow.schedule.outputs[output])) is not None:
                self.waits_for[writer] += input_readers[slot]

    def run(self) -> list[int]:
        flow = self.flow
        for number in range(len(flow.reads)):
            # A call that reads no temporary can free none, so it waits until it is needed.
            if number in self.done or not (flow.reads[number] or flow.has_effect[number]):
                continue
            makers = {flow.makers[value] for value in flow.reads[number]}
            touched = self._do([*sorted(x for x in makers if x not in self.done), number])
            while touched:  # the shortest first, so that no loose end waits behind the main chain
                touched |= self._do(self._due_step())
                groups = {
                    value: calls for value in sorted(touched) if (calls := self._freeing(value))
                }
                touched = {*groups, *self._do(min(groups.values(), key=len, default=[]))}
        return list(self.done)

    def _do(self, calls: list[int]) -> set[int]:
        """Gives the temporaries that they touch."""
        touched: set[int] = set()
        for call in calls:
            self.done[call] = None
            for value in self.flow.reads[call]:
                self.readers[value].remove(call)
            touched.update(self.flow.reads[call], self.flow.writes[call])
        return touched

    def _due_step(self) -> list[int]:
        """The next host step, if little is missing for it. It frees nothing, but should overlap."""
        flow, chosen = self.flow, set[int]()
        step = next((x for x in flow.host_steps if x not in self.done), None)
        if step is None or not flow.reads[step] or not self._extend(chosen, {step}):
            return []
        own = sum(flow.sizes[x] for x in flow.reads[step])
        made = sum(flow.sizes[x] for call in chosen - {step} for x in flow.writes[call])
        return sorted(chosen) if made <= own else []

    def _freeing(self, value: int) -> list[int]:
        """A few calls that end the life of `value` and leave less in memory, if there are such."""
        flow, chosen = self.flow, set[int]()
        most_swell = MAX_TRANSIENT_RATIO * flow.sizes[value]
        while self.readers[value] and self._extend(chosen, self.readers[value]):
            made = {x for call in chosen for x in flow.writes[call]}
            read = {x for call in chosen for x in flow.reads[call]}
            left = [x for x in sorted(made) if not self.readers[x] <= chosen]
            freed = sum(flow.sizes[x] for x in read - made if self.readers[x] <= chosen)
            if freed > sum(flow.sizes[x] for x in left):
                calls, swell = self._in_turn(chosen)
                return calls if swell <= most_swell else []
            value = max(left, key=flow.sizes.__getitem__)
        return []

    def _in_turn(self, chosen: set[int]) -> tuple[list[int], int]:
        """Their order, with any that frees more than it takes first, and the most that it adds."""
        flow, left, level, most = self.flow, dict.fromkeys(sorted(chosen)), 0, 0
        run: dict[int, None] = {}

        def freed(call: int) -> int:
            last = (x for x in flow.reads[call] if self.readers[x] - run.keys() == {call})
            return sum(flow.sizes[x] for x in last)

        while left:
            ready = (x for x in left if left.keys().isdisjoint(self.waits_for[x]))
            call = next((x for x in ready if freed(x) > self.taken[x]), next(iter(left)))
            most = max(most, level + self.taken[call])
            level += self.taken[call] - freed(call)
            run[call] = left.pop(call)
        return list(run), most

    def _extend(self, chosen: set[int], wanted: set[int]) -> bool:
        """Add `wanted` and all that they wait for, unless that is too many."""
        if len(wanted) > MAX_HASTENED:
            return False
        pending = list(wanted)
        while pending and len(chosen) <= MAX_HASTENED:
            call = pending.pop()
            if call not in chosen and call not in self.done:
                chosen.add(call)
                pending += self.waits_for[call]
        return len(chosen) <= MAX_HASTENED
