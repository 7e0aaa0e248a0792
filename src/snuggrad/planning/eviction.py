"""Runs an order of calls within a cap on memory, by evicting values and recomputing them on demand.

This is Dynamic Tensor Rematerialization (Kirisame et al., 2021), done ahead of time, where every
value's next use is known. One pass takes time that is about linear in the number of calls.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from snuggrad.graph.node import Input
from snuggrad.planning.in_place import TINY_BYTES
from snuggrad.planning.liveness import Liveness

NEVER = 1 << 40  # as a step
MAX_GROWTH = 3  # an order may grow to this many times its original number of calls
MAX_REPEATED = 96  # calls that evicting one value may add
SMALL = 8  # a dead value this many times smaller than the evicted one is kept, not recomputed
NEGLIGIBLE = 2000  # a value this many times smaller than the cap is not worth evicting
# The share of their cost that counts for adjoining calls that will be repeated anyway. It spreads
# the values that are kept evenly along a chain, like checkpoints.
SHARED = 0.2
STALE = 1.1  # a value is evicted if its price is within this factor of the next one's last price


class Lookahead:
    """What the passes over one order share."""

    def __init__(
        self,
        liveness: Liveness,
        order: Sequence[int],
        times: Sequence[float],
        state: Mapping[int, int],
    ) -> None:
        self.liveness, self.order, self.times = liveness, order, times
        self.first_steps = {call: step for step, call in reversed(list(enumerate(order)))}
        # The deepest first, so that no other is pinned while its long chain is recomputed.
        depths: list[int] = []
        for producer in liveness.producers:
            depths.append(1 + max((depths[x] for x in liveness.reads[producer]), default=0))
        self.operands = [sorted(x, key=depths.__getitem__, reverse=True) for x in liveness.reads]
        self.deadlines = self._deadlines(state)
        # For each step, the values that it touches, each with the step that next reads it.
        self.next_reads: list[list[tuple[int, int]]] = []
        upcoming = [NEVER] * len(liveness.sizes)
        for step, call in reversed(list(enumerate(order))):
            reads, writes = liveness.reads[call], liveness.writes[call]
            self.next_reads.append([(x, upcoming[x]) for x in (*reads, *writes)])
            for value in writes:
                upcoming[value] = NEVER
            for value in reads:
                upcoming[value] = step
        self.next_reads.reverse()
        self.last_reads = {x: step for step, call in enumerate(order) for x in liveness.reads[call]}

    def _deadlines(self, state: Mapping[int, int]) -> list[int]:
        """For each call, the last step before which it can run again, or -1.

        That is where one of its operands is overwritten. But `order_calls` copies a tiny operand or
        delays the write, so there is no deadline where the delay would keep little memory live.
        """
        liveness, calls = self.liveness, self.liveness.schedule.calls
        outputs, sizes = liveness.schedule.outputs, liveness.sizes
        of_slot = {slot: liveness.writer.get(outputs[output]) for output, slot in state.items()}
        of_base = {call.base: number for number, call in enumerate(calls) if call.base}
        deadlines = []
        for number, call in enumerate(calls):
            deadline = NEVER if liveness.can_repeat(number) else -1
            size = sum(sizes[x] for x in liveness.writes[number])
            for node in call.reads:
                if node in liveness.numbers or node.nbytes <= TINY_BYTES:
                    continue
                if node in of_base:
                    deadline = min(deadline, self.first_steps[of_base[node]])
                elif isinstance(node.op, Input) and (own := of_slot.get(node.op.slot)) is not None:
                    held = max(node.nbytes, sum(sizes[x] for x in liveness.reads[own]))
                    if held * SMALL > size or own == number:
                        deadline = min(deadline, self.first_steps[own])
            deadlines.append(deadline)
        return deadlines


def order_within(lookahead: Lookahead, cap: float) -> list[int] | None:
    """The order with repeats added, so that about `cap` bytes are live. None if none was found."""
    return _Pass(lookahead, cap).run()


class _Pass:
    """A call is pending if it must run again, and is then due at some step of the given order.

    Each value that a pending call reads is either resident or written by a pending call.
    """

    def __init__(self, lookahead: Lookahead, cap: float) -> None:
        self.lookahead, self.liveness, self.cap = lookahead, lookahead.liveness, cap
        count = len(self.liveness.sizes)
        self.now = self.level = 0
        self.done: list[int] = []
        self.resident: set[int] = set()
        self.pins: Counter[int] = Counter()
        self.next_read = [NEVER] * count
        self.due: dict[int, int] = {}
        self.wanted_by: list[set[int]] = [set() for _ in range(count)]  # pending readers
        self.segments: dict[int, _Segment] = {}  # of each pending call
        self.prices = [math.inf] * count  # entries of the queue with another price are outdated
        self.queue: list[tuple[float, int]] = []

    def run(self) -> list[int] | None:
        lookahead = self.lookahead
        for self.now, call in enumerate(lookahead.order):
            if not self._restore(call):
                return None
            for value, step in lookahead.next_reads[self.now]:
                self.next_read[value] = step
            if not self._execute(call):
                return None
        return self.done

    def _restore(self, reader: int) -> bool:
        """Make what a call reads resident, depth first. Operands are pinned as they are reached."""
        liveness, lookahead = self.liveness, self.lookahead
        if self.resident.issuperset(liveness.reads[reader]):
            self.pins.update(liveness.reads[reader])
            return True
        most = (MAX_GROWTH - 1) * len(lookahead.order) + 32 + self.now
        path = [(reader, [*lookahead.operands[reader]])]
        while len(self.done) <= most:
            operands = path[-1][1]
            # The missing ones come first, so that the others can still be evicted meanwhile.
            missing = next((x for x in operands if x not in self.resident), None)
            if missing is None:
                self.pins.update(operands)
                if len(path) == 1:
                    return True
                if not self._execute(path.pop()[0]):
                    return False
                self.pins[path[-1][1].pop(0)] += 1
            else:
                operands.insert(0, operands.pop(operands.index(missing)))
                self._hasten(producer := liveness.producers[missing], self.now)
                path.append((producer, [*lookahead.operands[producer]]))
        return False

    def _needed_at(self, value: int) -> int:
        step = self.next_read[value]
        for call in self.wanted_by[value]:
            step = min(step, self.due[call])
        return step

    def _execute(self, call: int) -> bool:
        liveness, sizes = self.liveness, self.liveness.sizes
        reads, writes = liveness.reads[call], liveness.writes[call]
        if self.due.pop(call, None) is not None:
            self.segments.pop(call).root.time -= self.lookahead.times[call]
            for value in reads:
                self.wanted_by[value].remove(call)
        self._hold([x for x in writes if x not in self.resident])
        in_place = {written for x, written in liveness.overwrites[call].items() if self._is_dead(x)}
        while self.level - sum(sizes[x] for x in in_place) > self.cap:
            if not self._evict_cheapest(writes):
                return False
        self.done.append(call)
        self.pins.subtract(reads)
        self._release([x for x in (*reads, *writes) if self._is_dead(x)])
        self._offer((*reads, *writes))
        return True

    def _is_dead(self, value: int) -> bool:
        return self.next_read[value] == NEVER and not self.wanted_by[value]

    def _release(self, values: Sequence[int]) -> None:
        self.resident.difference_update(values)
        self.level -= sum(map(self.liveness.sizes.__getitem__, values))

    def _hold(self, values: Sequence[int]) -> None:
        self.resident.update(values)
        self.level += sum(map(self.liveness.sizes.__getitem__, values))

    def _offer(self, values: Iterable[int]) -> None:
        """Queue values for eviction, at first at their producer's cost alone."""
        for value in values:
            size = self.liveness.sizes[value]
            if value in self.resident and size * NEGLIGIBLE >= self.cap:
                producer = self.liveness.producers[value]
                time = self.lookahead.times[producer] * (SHARED if producer in self.due else 1)
                self._enqueue(value, self._price(time, size, self._needed_at(value)))

    def _enqueue(self, value: int, price: float) -> None:
        self.prices[value] = price
        heapq.heappush(self.queue, (price, value))

    def _price(self, time: float, gain: int, needed_at: int) -> float:
        """A longer absence lowers more peaks."""
        return time / gain / math.sqrt(max(needed_at - self.now, 1))

    def _evict_cheapest(self, written: Sequence[int]) -> bool:
        """A value that cannot go now leaves the queue until it is next used."""
        while self.queue:
            price, value = heapq.heappop(self.queue)
            if price != self.prices[value] or value not in self.resident:
                continue
            if self.pins[value] or value in written:
                continue
            step = self._needed_at(value)
            if not (found := self._recomputation(value, step)):
                continue
            calls, revived, time, gain = found
            price = self._price(time, gain, step)
            if self.queue and price > STALE * self.queue[0][0]:
                self._enqueue(value, price)
            else:
                self._evict(value, step, calls, revived)
                return True
        return False

    def _recomputation(
        self, value: int, step: int
    ) -> tuple[list[int], list[int], float, int] | None:
        """What it takes to have `value` again at `step`.

        That is the calls that become pending, the dead values that are kept after all, the time to
        charge for it, and the bytes that are gained.
        """
        liveness, lookahead, due = self.liveness, self.lookahead, self.due
        sizes, producers, deadlines = liveness.sizes, liveness.producers, lookahead.deadlines
        first, gain = producers[value], sizes[value]
        if deadlines[first] < step and first not in due:
            return None
        adjoining = {self.segments[x].root for x in (first, *self.wanted_by[value]) if x in due}
        calls, revived, seen = [] if first in due else [first], [], {value}
        time = 0.0
        for call in calls:  # grows as it goes
            time += lookahead.times[call]
            for source in liveness.reads[call]:
                if source in seen:
                    continue
                seen.add(source)
                producer, is_small = producers[source], sizes[source] * SMALL <= sizes[value]
                if source in self.resident:
                    if not is_small and self._is_dying(source, step):  # it would take the place
                        time += lookahead.times[producer]
                elif producer in due:
                    adjoining.add(self.segments[producer].root)
                elif (is_small or deadlines[producer] < step) and source not in liveness.bases:
                    revived.append(source)
                    gain -= sizes[source]
                elif deadlines[producer] < step or len(calls) == MAX_REPEATED:
                    return None
                elif producer not in calls:
                    calls.append(producer)
        time += SHARED * sum(segment.time for segment in adjoining)
        return (calls, revived, time, gain) if gain > 0 else None

    def _is_dying(self, value: int, step: int) -> bool:
        return (
            not self.wanted_by[value] and self.lookahead.last_reads[value] < (self.now + step) / 2
        )

    def _evict(self, value: int, step: int, calls: list[int], revived: list[int]) -> None:
        liveness, segments = self.liveness, self.segments
        self._release([value])
        for call in calls:
            self.due[call], segments[call] = NEVER, _Segment(self.lookahead.times[call])
        for call in calls:
            for source in liveness.reads[call]:
                self.wanted_by[source].add(call)
                if source not in self.resident and source not in revived:
                    segments[call].join(segments[liveness.producers[source]])
        producer = liveness.producers[value]
        for call in self.wanted_by[value]:
            segments[call].join(segments[producer])
        self._hold(revived)
        self._hasten(producer, step)
        self._offer(x for call in calls for x in liveness.writes[call])  # they have become cheap

    def _hasten(self, call: int, step: int) -> None:
        """Make a pending call due by `step`, and so the pending ones that it needs."""
        liveness, calls = self.liveness, [call]
        while calls:
            if self.due[call := calls.pop()] > step:
                self.due[call] = step
                missing = (x for x in liveness.reads[call] if x not in self.resident)
                calls += map(liveness.producers.__getitem__, missing)


class _Segment:
    """A union-find set of pending calls that are connected, with their total time."""

    def __init__(self, time: float) -> None:
        self.time, self._parent = time, self

    @property
    def root(self) -> _Segment:
        segment = self
        while segment._parent is not segment:
            segment._parent = segment = segment._parent._parent
        return segment

    def join(self, other: _Segment) -> None:
        if (ours := self.root) is not (theirs := other.root):
            ours._parent, theirs.time = theirs, theirs.time + ours.time
