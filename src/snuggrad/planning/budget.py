"""Finds a fast plan whose temporaries fit: by order, by recomputing and by splitting.

The whole graph and each split of it is one way. A way offers ever smaller and slower orders, and
the way whose latest order is fastest goes on, so the first plan that fits is about the fastest.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from snuggrad.core.index import high
from snuggrad.core.target import Target
from snuggrad.fusion.fuse import Schedule, fuse
from snuggrad.fusion.prepare import prepare
from snuggrad.graph.node import Node
from snuggrad.planning.cost import time_of
from snuggrad.planning.liveness import Flow
from snuggrad.planning.plan import MemoryPlan, plan_memory
from snuggrad.planning.recompute import lower_peaks, unrolled
from snuggrad.planning.schedule import low_peak_order
from snuggrad.planning.split import split


@dataclass(frozen=True)
class Splitting:
    fraction: int  # values are cut that have more than this fraction of the largest one's elements
    most_slices: int
    slowdown: float  # it is tried once all other ways are slower than this, as fusing takes long
    is_deep: bool = False


# This can at best halve the arena, so it is tried only where that would do.
HALVING = Splitting(3, 2, 1.1, is_deep=True)
SPLITTINGS = (Splitting(2, 8, 1.1), Splitting(8, 16, 1.3))


def fit_to_budget(
    outputs: Sequence[Node], state: Mapping[int, int], target: Target, room: float = math.inf
) -> MemoryPlan:
    """A plan whose arenas fit in `room` bytes, or else the smallest that was found.

    Asked again for the size of that one, it finds a plan.
    """
    flow = Flow(fuse(outputs, target))
    plan = _in_order(flow, state, target)
    if _demand(plan, target) <= (False, room):
        return plan
    ways = [_Candidate(flow, 1, state, target, room)]
    splittings = [HALVING] * (2 * room > plan.arena_bytes) + [*SPLITTINGS]
    # With several cores, long sums would be in a few slabs already, which would cap the slices.
    prepared = functools.cache(lambda: prepare(outputs, replace(target, cores=1)))
    least, plain_time = plan, ways[0].time
    while ways or splittings:
        # A way that cannot fit goes last: it can only show how much would be needed.
        way = min(ways, key=lambda way: (way.floor > room, way.time), default=None)
        time = way.time if way and way.floor <= room else math.inf
        if splittings and time >= splittings[0].slowdown * plain_time:
            if parts := _split(prepared(), flow, how := splittings.pop(0), target):
                ways.append(_Candidate(*parts, state, target, room))
                ways[-1].is_always_tried = how is not HALVING
        elif way and way.floor > max(room, least.arena_bytes):
            ways.remove(way)
        elif way and (found := way.advance()):
            if _demand(found, target) <= (False, room):
                return found
            if way.is_exhausted:  # only these plans are made whatever the room
                if way.is_always_tried:
                    least = min(least, found, key=lambda plan: _demand(plan, target))
                ways.remove(way)
    return least


def _demand(plan: MemoryPlan, target: Target) -> tuple[bool, int]:
    return max(plan.arenas, default=0) > target.max_buffer_bytes, plan.arena_bytes


def _in_order(flow: Flow, state: Mapping[int, int], target: Target) -> MemoryPlan:
    """Never worse than the order that fusion gave."""
    order, given = low_peak_order(flow, state), list(range(len(flow.reads)))
    if order != given and flow.play(order)[1].max() <= flow.play(given)[1].max():
        return plan_memory(unrolled(flow, order), state, target)
    return plan_memory(flow.schedule, state, target)


def _split(
    outputs: Sequence[Node], flow: Flow, how: Splitting, target: Target
) -> tuple[Flow, int] | None:
    largest = max((high(node.size) for node in flow.nodes), default=0)
    parts = largest and split(outputs, largest // how.fraction + 1, how.most_slices, how.is_deep)
    if not parts:
        return None
    fused = fuse([*parts.outputs, *parts.stored], target)
    return Flow(Schedule(fused.calls, fused.outputs[: len(parts.outputs)])), parts.slices


class _Candidate:
    def __init__(
        self, flow: Flow, slices: int, state: Mapping[int, int], target: Target, room: float
    ) -> None:
        self._flow, self._slices, self._state, self._target = flow, slices, state, target
        self._times = [time_of(call, target) for call in flow.schedule.calls]
        self._orders = lower_peaks(flow, low_peak_order(flow, state), self._times)
        self._order, self._estimate = next(self._orders)
        self._room = self._goal = room
        is_possible = max(flow.sizes, default=0) <= target.max_buffer_bytes
        self.floor = flow.least_peak() if is_possible else math.inf
        self.time, self.is_exhausted = sum(self._times), False
        self.is_always_tried = True

    def advance(self) -> MemoryPlan | None:
        """Packing takes long, so only an order that seems to fit is packed, and the last one."""
        if self._estimate <= self._goal:
            plan = self._planned()
            self._goal = self._estimate - max(plan.arena_bytes - self._room, 1)
            return plan
        if following := next(self._orders, None):
            self._order, self._estimate = following
            self.time = sum(map(self._times.__getitem__, self._order))
            return None
        self.is_exhausted = True
        return self._planned()

    def _planned(self) -> MemoryPlan:
        plan = plan_memory(unrolled(self._flow, self._order), self._state, self._target)
        return replace(plan, repeats=len(self._order) - len(self._times), slices=self._slices)
