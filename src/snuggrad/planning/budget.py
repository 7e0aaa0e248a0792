"""Finds a fast plan within a memory budget, by scheduling, rematerialisation and splitting.

Each candidate, the whole graph or a split of it, is asked for its fastest order within the budget.
If none has one, each is asked for its smallest, which does not depend on the budget.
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
from snuggrad.planning.eviction import Lookahead
from snuggrad.planning.liveness import Liveness
from snuggrad.planning.plan import MemoryPlan, plan_memory
from snuggrad.planning.recompute import lowest_peaks, unrolled, within
from snuggrad.planning.schedule import low_peak_order
from snuggrad.planning.split import split
from snuggrad.planning.two_pass import two_pass_orders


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
ROOMY = 0.25  # a finer split would gain little where no call needs more than this share of the room
TRIES = 4  # caps for one order, each lowered by as much as the last one's plan was too large


def fit_to_budget(
    outputs: Sequence[Node], state: Mapping[int, int], target: Target, room: float = math.inf
) -> MemoryPlan:
    """A plan whose arenas fit in `room` bytes, or else the smallest that was found.

    Calling it again with the size of that smallest plan as `room` always gives a plan that fits.
    """
    whole = _Candidate(Liveness(fuse(outputs, target)), 1, state, target)
    if whole.peak <= 2 * room and _footprint(whole.plain, target) <= (False, room):
        return whole.plain
    # With several cores, long sums would already be split for parallelism, capping the slices.
    prepared = functools.cache(lambda: prepare(outputs, replace(target, cores=1)))

    @functools.cache
    def candidate_for(splitting: Splitting) -> _Candidate | None:
        parts = fuse_split(prepared(), whole.liveness, splitting, target)
        return _Candidate(*parts, state, target) if parts else None

    attempts = whole.attempts(room)
    splittings = [HALVING, *SPLITTINGS] if 2 * room > whole.peak else [*SPLITTINGS]
    while attempts or splittings:
        best = min(attempts, key=lambda attempt: attempt.time, default=None)
        if splittings and (not best or best.time >= splittings[0].slowdown * sum(whole.times)):
            splitting = splittings.pop(0)
            is_roomy = best and best.candidate.min_peak <= ROOMY * room and not splitting.is_deep
            if not is_roomy and (candidate := candidate_for(splitting)):
                attempts += candidate.attempts(room)
        elif best:
            if _footprint(plan := best.plan(), target) <= (False, room):
                return plan
            if not best.lower(plan.arena_bytes - room):
                attempts.remove(best)
    return _smallest([whole, *filter(None, map(candidate_for, SPLITTINGS))], target, room)


def _smallest(candidates: list[_Candidate], target: Target, room: float) -> MemoryPlan:
    """The same search for every `room`, except that it ends at the first plan that fits."""
    smallest: MemoryPlan | None = None
    for candidate in sorted(candidates, key=lambda candidate: candidate.min_peak):
        if smallest and (False, candidate.min_peak) >= _footprint(smallest, target):
            break
        if candidate.min_peak == math.inf:  # it has a value that no buffer can hold
            return smallest or candidates[0].plain
        plan = candidate.smallest(room, smallest.arena_bytes if smallest else math.inf)
        if plan and _footprint(plan, target) <= (False, room):
            return plan
        smallest = min(filter(None, (smallest, plan)), key=lambda x: _footprint(x, target))
    assert smallest
    return smallest


def _footprint(plan: MemoryPlan, target: Target) -> tuple[bool, int]:
    return max(plan.arenas, default=0) > target.max_buffer_bytes, plan.arena_bytes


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
    """The kernels of the whole graph or of a split."""

    def __init__(
        self, liveness: Liveness, slices: int, state: Mapping[int, int], target: Target
    ) -> None:
        self.liveness, self._slices, self._state, self._target = liveness, slices, state, target
        self.order = low_peak_order(liveness, state)
        self.peak = liveness.peak(self.order)

    @functools.cached_property
    def times(self) -> list[float]:
        return [time_of(call, self._target) for call in self.liveness.schedule.calls]

    @functools.cached_property
    def min_peak(self) -> float:
        is_possible = max(self.liveness.sizes, default=0) <= self._target.max_buffer_bytes
        return self.liveness.min_peak() if is_possible else math.inf

    @functools.cached_property
    def plain(self) -> MemoryPlan:
        """A plan in low-peak order, or in fusion's order if that has the lower peak."""
        given = list(range(len(self.order)))
        return self.plan(self.order if self.peak <= self.liveness.peak(given) else given)

    def plan(self, order: list[int]) -> MemoryPlan:
        plan = plan_memory(unrolled(self.liveness, order), self._state, self._target)
        return replace(plan, repeats=len(order) - len(self.order), slices=self._slices)

    def attempts(self, room: float) -> list[_Attempt]:
        """Of the orders that may fit, the two that repeat the least before anything is evicted."""
        found: list[_Attempt] = []
        for order, least in self._starts if self.min_peak <= room else ():
            if least <= room and len(found) < 2:
                attempt = _Attempt(self, self._lookahead(order), room)
                found += [attempt] if attempt.lower(0) else []
        return found

    def smallest(self, room: float, known: float) -> MemoryPlan | None:
        """Its smallest plan, or an earlier one within `room`. None if it cannot beat `known`."""
        order, peak = self.order, self.peak
        for start, _ in self._starts[1:][-1:] + self._starts[:1]:
            if (own := self.liveness.peak(start)) < peak:
                order, peak = start, own
            for order, peak in lowest_peaks(self._lookahead(start), 0, min(peak, known)):  # noqa: B020
                if peak <= room and (plan := self.plan(order)).arena_bytes <= room:
                    return plan
        if peak >= known:
            return None
        return self.plain if order is self.order else self.plan(order)

    @functools.cached_property
    def _starts(self) -> list[tuple[list[int], int]]:
        """The orders to evict from, each with bytes that it must keep."""
        return [(self.order, 0), *two_pass_orders(self.liveness, self._state, self.peak)]

    def _lookahead(self, order: list[int]) -> Lookahead:
        return Lookahead(self.liveness, order, self.times, self._state)


class _Attempt:
    """An order whose peak is within the room. Packing is slow, so only the fastest is packed."""

    def __init__(self, candidate: _Candidate, lookahead: Lookahead, room: float) -> None:
        self.candidate, self._lookahead, self._tries = candidate, lookahead, TRIES
        self._cap = self._peak = room
        self._order: list[int] = []
        self.time = math.inf

    def plan(self) -> MemoryPlan:
        return self.candidate.plan(self._order)

    def lower(self, excess: float) -> bool:
        """Find an order whose peak is lower by `excess`. Returns whether there is one."""
        goal = self._peak - max(excess, 1 if self._order else 0)
        self._cap = min(self._cap - excess, goal) if self._order else goal
        while self._tries and (found := within(self._lookahead, self._cap)):
            self._tries -= 1
            self._order, self._peak = found
            if self._peak <= goal:
                self.time = sum(map(self.candidate.times.__getitem__, self._order))
                return True
            self._cap -= 2 * (self._peak - goal)
        return False
