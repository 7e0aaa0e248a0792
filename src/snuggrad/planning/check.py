"""Verifies a memory plan by simulating it, independently of the planner's own analysis."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Collection

from snuggrad.core.errors import VerificationError
from snuggrad.core.index import high
from snuggrad.core.shapes import most_bytes
from snuggrad.core.tiers import Tier
from snuggrad.fusion.kernel import Call, OnHost
from snuggrad.graph.node import Input, Node, Parameter
from snuggrad.planning.offload.rows import fetches_rows
from snuggrad.planning.plan import Home, MemoryPlan, Place, Swap
from snuggrad.planning.routine import Routine, routine_of
from snuggrad.planning.timeline import events

_AREAS = Home.ARENA, Home.SPILL  # where a place is an offset
_Span = tuple[Place, int, int]  # a buffer, and a range of its bytes


def check_plan(plan: MemoryPlan, state_slots: Collection[int]) -> None:
    """Check that values are intact when read and at the end, and that only state inputs change."""
    memory = _Memory(plan)
    for node, place in plan.places.items():
        if isinstance(node.op, Input) and place.home is Home.INPUT:
            memory.write(node)
    swaps = _Swaps(plan, memory, state_slots)
    for step, call in enumerate(plan.calls):
        swaps.advance(step)
        swaps.check_call(step, call)
        needed = [x for x in (*call.reads, call.base) if x and not isinstance(x.op, Parameter)]
        _require(all(map(memory.holds, needed)), f"call {step} reads a value that is not there")
        for node in call.writes:
            home, at, arena = plan.places[node]
            _require(home is not Home.INPUT or at in state_slots, f"call {step} changes an input")
            _require(home is not Home.ARENA or at + node.nbytes <= plan.arenas[arena], "too small")
            _require(
                not call.base or plan.places[call.base] == plan.places[node], "an update moves"
            )
            memory.write(node)
        shared = _shared_reads(call, plan)
        kept = [x for x in (*needed, *call.writes) if x is not call.base and x not in shared]
        _require(all(map(memory.holds, kept)), f"call {step} overwrites its own operand")
        _require(call.base not in call.reads or call.base in shared, f"call {step} reads its base")
    swaps.advance(len(plan.calls))
    _require(not swaps.pending, "a transfer lies beyond the last call")
    _check_host_updates(plan, memory, state_slots)
    _require(all(memory.holds(x) for x in plan.outputs if x.nbytes), "an output is lost")
    _check_host_steps(plan)
    for routine in set(filter(None, map(routine_of, plan.calls))):
        _check_routine(routine)


def _check_routine(routine: Routine) -> None:
    """Its parts change only its outputs, and fit in its arenas, which the outer plan has placed."""
    count = len(routine.outputs) - routine.arenas
    arenas = [high(shape[0]) for shape, _ in routine.outputs[count:]]
    for part, _ in routine.parts():
        check_plan(part, range(count))
        _require(len(part.arenas) <= len(arenas), "a body has an arena too many")
        _require(all(map(operator.le, part.arenas, arenas)), "a body's arena is too small")
        for node, (home, at, _) in part.places.items():
            _require(home in (Home.INPUT, Home.ARENA, Home.PARAMETER), "a body leaves its memory")
            if home is Home.INPUT and at < count:
                _require(node.nbytes == most_bytes(*routine.outputs[at]), "a carry changes size")
    for operand, output in routine.donations:
        readers = [
            x for x, _ in routine.parts() if (Home.INPUT, count + operand, 0) in x.places.values()
        ]
        _require(readers == [routine.entries[output]], "a loop overwrites what it still reads")


def _check_host_steps(plan: MemoryPlan) -> None:
    """Between a start and its wait, no call reads the result or writes to any of its memory."""
    in_flight: Call | None = None
    for step, call in enumerate(plan.calls):
        if isinstance(anchor := call.kernel.anchor, OnHost):
            _require(anchor.is_wait == bool(in_flight), f"host step {step} is out of turn")
            in_flight = None if anchor.is_wait else call
        elif in_flight:
            _require(
                in_flight.writes[0] not in call.reads, f"call {step} reads what has yet to come"
            )
            pairs = itertools.product(call.writes, (*in_flight.reads, *in_flight.writes))
            _require(
                not any(_overlap(plan, *x) for x in pairs), f"call {step} disturbs a host step"
            )
    _require(not in_flight, "a host step is never waited for")


def _check_host_updates(plan: MemoryPlan, memory: _Memory, state_slots: Collection[int]) -> None:
    """Each may run at any time from its start to the end, so all that it reads must last."""
    last_start: dict[Node, int] = {x.value: x.start for x in plan.swaps if not x.is_fetch}
    last_wait: dict[Place, int] = {}
    for swap in sorted(plan.swaps, key=lambda swap: swap.wait):
        last_wait[plan.places[swap.value]] = swap.wait
    for call, start in plan.host_updates:
        places = [plan.places[x] for x in (*call.reads, *call.writes)]
        tiers = {x.arena if x.home is Home.SPILL else plan.offloaded.get(x) for x in places}
        _require(tiers == {Tier.HOST}, "a host update has an operand that is not on the host")
        _require(all(map(memory.holds, call.reads)), "a host update reads what is not there")
        _require(all(last_start.get(x, 0) <= start for x in call.reads), "a host update is early")
        _shared_reads(call, plan)
    for call, start in plan.host_updates:
        for node in call.writes:
            _require(plan.places[node].at in state_slots, "a host update changes an input")
            _require(last_wait.get(plan.places[node], 0) <= start, "a host update races")
            memory.write(node)


def _overlap(plan: MemoryPlan, one: Node, other: Node) -> bool:
    ours, theirs = plan.places[one], plan.places[other]
    if ours.home is theirs.home and ours.home in _AREAS and ours.arena == theirs.arena:
        return -one.nbytes < ours.at - theirs.at < other.nbytes
    return ours == theirs


def _shared_reads(call: Call, plan: MemoryPlan) -> list[Node]:
    operands, stores = (*call.reads, *call.writes), {s.operand: s for s in call.kernel.stores}
    for stored, loaded in call.kernel.in_place:
        _require(plan.places[operands[stored]] == plan.places[operands[loaded]], "a buffer is two")
        _require(call.kernel.can_overwrite(loaded, stores[stored]), "a kernel is not in place")
    return [operands[loaded] for _, loaded in call.kernel.in_place]


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise VerificationError(f"The memory plan is unsound: {complaint}.")


class _Memory:
    """Which bytes of which values are intact, as sorted ranges in each buffer."""

    def __init__(self, plan: MemoryPlan) -> None:
        self.plan = plan
        self.ranges: defaultdict[Place, list[tuple[int, int, Node]]] = defaultdict(list)
        self.intact: dict[Node, int] = {}  # how many bytes

    def holds(self, node: Node) -> bool:
        return self.intact.get(node) == node.nbytes

    def holds_part(self, node: Node, offset: int, nbytes: int) -> bool:
        buffer, start, end = self.span(node, offset, nbytes)
        own = (entry for entry in self.ranges[buffer][self._under(buffer, start, end)])
        return nbytes == sum(min(b, end) - max(a, start) for a, b, x in own if x is node)

    def write(self, node: Node, offset: int = 0, nbytes: int | None = None) -> None:
        buffer, start, end = self.span(node, offset, nbytes)
        ranges, under = self.ranges[buffer], self._under(buffer, start, end)
        new = [(start, end, node)]
        for a, b, old in ranges[under]:
            self.intact[old] -= min(b, end) - max(a, start)
            new = [(a, start, old)] * (a < start) + new + [(end, b, old)] * (end < b)
        ranges[under] = new
        self.intact[node] = self.intact.get(node, 0) + end - start

    def span(self, node: Node, offset: int = 0, nbytes: int | None = None) -> _Span:
        place = self.plan.places[node]
        at = place.at if place.home in _AREAS else 0
        start = at + offset
        return place._replace(at=place.at - at), start, start + (nbytes or node.nbytes)

    def _under(self, buffer: Place, start: int, end: int) -> slice:
        first = bisect.bisect_right(self.ranges[buffer], start, key=lambda entry: entry[1])
        return slice(
            first, bisect.bisect_left(self.ranges[buffer], end, key=lambda entry: entry[0])
        )


class _Swaps:
    """A transfer may happen at any moment from its start to its wait, in any order with others."""

    def __init__(self, plan: MemoryPlan, memory: _Memory, state_slots: Collection[int]) -> None:
        self.plan, self.memory, self.state_slots = plan, memory, state_slots
        self.pending = deque(events(plan.swaps))
        self.in_flight: dict[Swap, tuple[_Span, _Span]] = {}  # with its source and destination

    def advance(self, step: int) -> None:
        while self.pending and self.pending[0][0] == step:
            _, is_wait, swap = self.pending.popleft()
            (self._finish if is_wait else self._start)(swap)

    def check_call(self, step: int, call: Call) -> None:
        if not (self.plan.swaps or self.plan.offloaded):
            return
        reads = [*call.reads[fetches_rows(call) :], *([call.base] if call.base else [])]
        is_away = any(map(self._is_offloaded, (*reads, *call.writes)))
        _require(not is_away, f"call {step} uses a value that is off the device")
        if self.in_flight:
            spans = ([*map(self.memory.span, x)] for x in ((*reads, *call.reads), call.writes))
            _require(not self._races(*spans), f"call {step} races with a transfer")

    def _start(self, swap: Swap) -> None:
        memory, (home, at, tier) = self.memory, self.plan.places[swap.value]
        ends = memory.span(swap.value, swap.offset, swap.nbytes), memory.span(swap.copy)
        source, destination = ends if swap.is_fetch else ends[::-1]
        _require(self._is_offloaded(swap.value), "a transfer's value is not off the device")
        _require(ends[1][0].home is Home.ARENA, "a transfer's copy is not in an arena")
        _require(ends[1][2] <= self.plan.arenas[ends[1][0].arena], "too small")
        size = self.plan.spill_bytes[Tier(tier)] if home is Home.SPILL else swap.value.nbytes
        _require(ends[0][2] <= size, "a transfer reaches past the end of its value")
        if swap.is_fetch:
            _require(memory.holds_part(swap.value, swap.offset, swap.nbytes), "a fetch is stale")
        else:
            _require(memory.holds(swap.copy), "a store reads a value that is not there")
            _require(home is not Home.INPUT or at in self.state_slots, "a store changes an input")
        _require(not self._races([source], [destination]), "two transfers race")
        self.in_flight[swap] = source, destination

    def _finish(self, swap: Swap) -> None:
        _require(self.in_flight.pop(swap, None) is not None, "a wait comes before its start")
        if swap.is_fetch:
            self.memory.write(swap.copy)
        else:
            self.memory.write(swap.value, swap.offset, swap.nbytes)

    def _is_offloaded(self, node: Node) -> bool:
        place = self.plan.places[node]
        return place.home is Home.SPILL or place in self.plan.offloaded

    def _races(self, reads: list[_Span], writes: list[_Span]) -> bool:
        return any(
            ours[1] < theirs[2] and theirs[1] < ours[2] and ours[0] == theirs[0]
            for source, destination in self.in_flight.values()
            for theirs, own in ((source, writes), (destination, reads + writes))
            for ours in own
        )
