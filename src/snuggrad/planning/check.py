"""Verifies a memory plan by simulating it, independently of the planner's own analysis."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection

from snuggrad.core.errors import VerificationError
from snuggrad.fusion.kernel import Call, OnHost
from snuggrad.graph.node import Input, Node, Parameter
from snuggrad.planning.plan import Home, MemoryPlan, Place


def check_plan(plan: MemoryPlan, state_slots: Collection[int]) -> None:
    """Check that values are intact when read and at the end, and that only state inputs change."""
    memory = _Memory(plan)
    for node in plan.places:
        if isinstance(node.op, Input):
            memory.write(node)
    for step, call in enumerate(plan.calls):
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
    _require(all(memory.holds(x) for x in plan.outputs if x.nbytes), "an output is lost")
    _check_host_steps(plan)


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


def _overlap(plan: MemoryPlan, one: Node, other: Node) -> bool:
    ours, theirs = plan.places[one], plan.places[other]
    if ours.home is theirs.home is Home.ARENA and ours.arena == theirs.arena:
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
    """Which values are intact, as sorted byte ranges in each buffer."""

    def __init__(self, plan: MemoryPlan) -> None:
        self.plan = plan
        self.ranges: defaultdict[Place, list[tuple[int, int, Node]]] = defaultdict(list)
        self.intact: set[Node] = set()

    def holds(self, node: Node) -> bool:
        return node in self.intact

    def write(self, node: Node) -> None:
        place = self.plan.places[node]
        start = place.at if place.home is Home.ARENA else 0
        ranges, end = self.ranges[place._replace(at=place.at - start)], start + node.nbytes
        first = bisect.bisect_right(ranges, start, key=lambda entry: entry[1])
        last = bisect.bisect_left(ranges, end, key=lambda entry: entry[0])
        self.intact.difference_update(entry[2] for entry in ranges[first:last])
        ranges[first:last] = [(start, end, node)]
        self.intact.add(node)
