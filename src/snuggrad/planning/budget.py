"""Finds a fast plan within a memory budget, by scheduling, rematerialisation and splitting.

Each candidate, the whole graph or a split of it, yields schedules that trade time for memory.
Always advance the one that is fastest so far, so the first plan that fits is about the fastest.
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
from snuggrad.planning.liveness import Liveness
from snuggrad.planning.plan import MemoryPlan, plan_memory
from snuggrad.planning.recompute import lower_peaks, unrolled
from snuggrad.planning.schedule import low_peak_order
from snuggrad.planning.split import split


@dataclass(frozen=True)
class Splitting:
    fraction: int  # values larger than 1/fraction of the largest one are split
    max_slices: int
    # Fusing a split is slow, so it is tried only once all other candidates are this many times
    # slower than the plain schedule.
    slowdown: float
    is_deep: bool = False


# Two micro-batches can at best halve the arena, so they are tried only where that is enough.
HALVING = Splitting(3, 2, 1.1, is_deep=True)
SPLITTINGS = (Splitting(2, 8, 1.1), Splitting(8, 16, 1.3))


def fit_to_budget(
    outputs: Sequence[Node], state: Mapping[int, int], target: Target, room: float = math.inf
) -> MemoryPlan:
    """A plan whose arenas fit in `room` bytes, or else the smallest that was found.

    Calling it again with the size of that smallest plan as `room` always gives a plan that fits.
    """
    liveness = Liveness(fuse(outputs, target))
    plan = _in_order(liveness, state, target)
    if _footprint(plan, target) <= (False, room):
        return plan
    candidates = [_Candidate(liveness, 1, state, target, room)]
    splittings = [HALVING, *SPLITTINGS] if 2 * room > plan.arena_bytes else [*SPLITTINGS]
    # With several cores, long sums would already be split for parallelism, capping the slices.
    prepared = functools.cache(lambda: prepare(outputs, replace(target, cores=1)))
    smallest, plain_time = plan, candidates[0].time
    while candidates or splittings:
        # A candidate that cannot fit goes last: it only shows how much memory would be needed.
        candidate = min(
            candidates,
            key=lambda candidate: (candidate.min_peak > room, candidate.time),
            default=None,
        )
        time = candidate.time if candidate and candidate.min_peak <= room else math.inf
        if splittings and time >= splittings[0].slowdown * plain_time:
            if parts := fuse_split(prepared(), liveness, splitting := splittings.pop(0), target):
                candidates.append(_Candidate(*parts, state, target, room))
                candidates[-1].is_always_tried = splitting is not HALVING
        elif candidate and candidate.min_peak > max(room, smallest.arena_bytes):
            candidates.remove(candidate)
        elif candidate and (found := candidate.advance()):
            if _footprint(found, target) <= (False, room):
                return found
            if candidate.is_exhausted:  # only these plans are made for every budget
                if candidate.is_always_tried:
                    smallest = min(smallest, found, key=lambda plan: _footprint(plan, target))
                candidates.remove(candidate)
    return smallest


def _footprint(plan: MemoryPlan, target: Target) -> tuple[bool, int]:
    return max(plan.arenas, default=0) > target.max_buffer_bytes, plan.arena_bytes


def _in_order(liveness: Liveness, state: Mapping[int, int], target: Target) -> MemoryPlan:
    """A plan in low-peak order, or in fusion's order if that has the lower peak."""
    order, given = low_peak_order(liveness, state), list(range(len(liveness.reads)))
    if order != given and liveness.simulate(order)[1].max() <= liveness.simulate(given)[1].max():
        return plan_memory(unrolled(liveness, order), state, target)
    return plan_memory(liveness.schedule, state, target)


def fuse_split(
    outputs: Sequence[Node], liveness: Liveness, splitting: Splitting, target: Target
) -> tuple[Liveness, int] | None:
    largest = max((high(node.size) for node in liveness.nodes), default=0)
    parts = largest and split(
        outputs, largest // splitting.fraction + 1, splitting.max_slices, splitting.is_deep
    )
    if not parts:
        return None
    fused = fuse([*parts.outputs, *parts.stored], target)
    return Liveness(Schedule(fused.calls, fused.outputs[: len(parts.outputs)])), parts.slices


class _Candidate:
    def __init__(
        self, liveness: Liveness, slices: int, state: Mapping[int, int], target: Target, room: float
    ) -> None:
        self._liveness, self._slices, self._state, self._target = liveness, slices, state, target
        self._times = [time_of(call, target) for call in liveness.schedule.calls]
        self._orders = lower_peaks(liveness, low_peak_order(liveness, state), self._times)
        self._order, self._estimate = next(self._orders)
        self._room = self._goal = room
        is_possible = max(liveness.sizes, default=0) <= target.max_buffer_bytes
        self.min_peak = liveness.min_peak() if is_possible else math.inf
        self.time, self.is_exhausted = sum(self._times), False
        self.is_always_tried = True

    def advance(self) -> MemoryPlan | None:
        """Step to the next schedule, or return a plan for the current one.

        Packing is slow, so only a schedule whose estimate fits is packed, and the last one.
        """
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
        plan = plan_memory(unrolled(self._liveness, self._order), self._state, self._target)
        return replace(plan, repeats=len(self._order) - len(self._times), slices=self._slices)
