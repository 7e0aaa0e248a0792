"""Finds the fastest mix of keeping, recomputing, splitting and offloading that fits a budget.

A draft's time can be predicted quickly, so the search climbs one choice at a time: how much is
recomputed, the reserve for transfers in flight, slicing, and the host's share of the updates. Only
the fastest drafts are packed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from snuggrad.core.target import Target
from snuggrad.core.tiers import Tier
from snuggrad.fusion.fuse import fuse
from snuggrad.fusion.prepare import prepare
from snuggrad.graph.node import Node
from snuggrad.planning.budget import SPLITTINGS, fit_to_budget, fuse_split
from snuggrad.planning.cost import seconds_of
from snuggrad.planning.eviction import Lookahead
from snuggrad.planning.liveness import Liveness
from snuggrad.planning.offload.draft import Draft, Problem
from snuggrad.planning.offload.request import Offloading
from snuggrad.planning.offload.rows import with_row_fetches
from snuggrad.planning.offload.writes import with_streamed_writes
from snuggrad.planning.plan import MemoryPlan, in_order
from snuggrad.planning.recompute import unrolled, within
from snuggrad.planning.schedule import low_peak_order
from snuggrad.planning.timeline import timing_of

# These are shares of the room.
CAPS = (0.3, 0.45, 0.65, 1, 1.6, 3, math.inf)  # on temporaries, which recomputing keeps to
USUAL_CAP = 2  # its position there
RESERVES = (1 / 128, 1 / 32, 1 / 8, 1 / 3)  # for transfers in flight
USUAL_RESERVE = 2
SLICED = (1 / 32, 1 / 8, math.inf)  # a call whose offloadable operands take more is sliced
USUAL_SLICED = 1
SPLIT = 0.5  # the graph is split if one call's temporaries take more
STREAMED = 0.25  # if nothing else fits, writes to tensors that take more are made as maps
FRAGMENTATION = 0.02  # what a first draft leaves for the gaps of its packing

HOST_SHARES = (0, 0.2, 0.4, 0.55, 0.7, 0.85, 1)  # of the updates
WORTHWHILE = 0.995  # of the time so far, which a step of the search must beat
REPACKS = 4


@dataclass(frozen=True)
class _Option:
    draft: Draft
    repeats: int
    slices: int

    def packed(self) -> MemoryPlan:
        return replace(self.draft.packed(), repeats=self.repeats, slices=self.slices)


def fit_by_offloading(
    outputs: Sequence[Node],
    state: Mapping[int, int],
    target: Target,
    room: int,
    offloading: Offloading,
) -> MemoryPlan:
    """A plan that fits in `room` bytes of the device, or else the smallest that was found."""
    search = _Search(outputs, state, target, room, offloading)
    plans = [search.fastest()]
    if not offloading.away and (spare := room - sum(offloading.movable.values())) >= 0:
        plans.append(
            plain if search.fits(plain := fit_to_budget(outputs, state, target, spare)) else None
        )
    if found := [*filter(None, plans[::-1])]:
        return min(found, key=search.rank)
    streamed = with_streamed_writes(outputs, STREAMED * room)
    is_new = list(streamed) != list(outputs)
    if is_new and (plan := _Search(streamed, state, target, room, offloading).fastest()):
        return plan
    # This must not depend on the room, so that a budget of the smallest plan's size is met.
    graphs = dict.fromkeys(map(tuple, (outputs, with_streamed_writes(outputs, 0))))
    smallest = (_Search(x, state, target, 0, offloading).smallest() for x in graphs)
    return min(smallest, key=search.device_bytes)


def _beats(option: _Option, other: _Option) -> bool:
    overflow, seconds = other.draft.rank
    return option.draft.rank < (overflow, WORTHWHILE * seconds)


def _climbed(count: int, start: int, option_at: Callable[[int], _Option | None]) -> _Option | None:
    """The best of `count` choices, by steps each way from `start` for as long as they gain."""
    best = option_at(start)
    for numbers in (range(start + 1, count), range(start - 1, -1, -1)):
        before = best
        for option in filter(None, map(option_at, numbers)):
            if best and not _beats(option, best):
                break
            best = option
        if before and best is not before:
            break
    return best


class _Search:
    def __init__(
        self,
        outputs: Sequence[Node],
        state: Mapping[int, int],
        target: Target,
        room: int,
        offloading: Offloading,
    ) -> None:
        self.outputs = with_row_fetches(outputs, offloading, room)
        self.state, self.target, self.room, self.offloading = state, target, room, offloading

    def fastest(self) -> MemoryPlan | None:
        options = sorted(self._options(), key=lambda option: option.draft.rank)
        return next(filter(None, map(self._packed_to_fit, options)), None)

    def _options(self) -> Iterator[_Option]:
        for liveness, slices in self._fusions():
            if liveness.min_peak() <= self.room and (option := self._best(liveness, slices)):
                yield option

    def _fusions(self) -> Iterator[tuple[Liveness, int]]:
        """The whole graph, and then ever finer splits while one call needs much of the room."""
        whole = liveness = Liveness(fuse(self.outputs, self.target))
        yield whole, 1
        prepared = functools.cache(lambda: prepare(self.outputs, replace(self.target, cores=1)))
        for splitting in SPLITTINGS:
            if liveness.min_peak() <= SPLIT * self.room:
                return
            if found := fuse_split(prepared(), whole, splitting, self.target):
                yield found
                liveness = found[0]

    def _best(self, liveness: Liveness, slices: int) -> _Option | None:
        times = [seconds_of(call, self.offloading.rates) for call in liveness.schedule.calls]
        plain = low_peak_order(liveness, self.state)
        peak, lookahead = liveness.peak(plain), Lookahead(liveness, plain, times, self.state)
        caps = [cap for share in CAPS if (cap := share * self.room) < peak]

        def recomputing(number: int) -> _Option | None:
            found = within(lookahead, caps[number]) if number < len(caps) else (plain, peak)
            if not found:
                return None
            schedule = unrolled(liveness, found[0])
            ordered = in_order(schedule, self.state)
            for share in SLICED[USUAL_SLICED::-1]:
                problem = Problem(
                    schedule, ordered, self.offloading, self.target, share * self.room
                )
                if problem.gaps.least_bytes <= self.room:
                    capacity, reserve = self.room * (1 - FRAGMENTATION), RESERVES[USUAL_RESERVE]
                    draft = Draft(problem, capacity, reserve * self.room)
                    return _Option(draft, len(found[0]) - len(plain), slices)
            return None

        if not (best := _climbed(len(caps) + 1, min(USUAL_CAP, len(caps)), recomputing)):
            return None
        best = self._varied(best, "limit", [x * self.room for x in SLICED])
        if Tier.HOST in self.offloading.rooms:  # small shares may gain too little to lead the way
            shared = self._varied(best, "host_share", HOST_SHARES, len(HOST_SHARES) // 2)
            best = shared if _beats(shared, best) else best
        return self._varied(best, "reserve", [x * self.room for x in RESERVES])

    def _varied(
        self, option: _Option, choice: str, values: Sequence[float], start: int | None = None
    ) -> _Option:
        """The best that differs from `option` in this one choice, of its draft or its problem."""
        draft = option.draft
        own = values.index(getattr(draft if choice == "reserve" else draft.problem, choice))

        def option_at(number: int) -> _Option | None:
            if number == own:
                return option
            problem, reserve = draft.problem, values[number]
            if choice != "reserve":
                problem = replace(problem, **{choice: values[number]})  # type: ignore[arg-type]
                reserve = draft.reserve
                is_same = len(problem.steps) == len(draft.problem.steps)
                if (is_same and not problem.updates) or problem.gaps.least_bytes > self.room:
                    return None
            varied = Draft(problem, draft.capacity, reserve)
            return replace(option, draft=varied) if varied.is_possible else None

        return _climbed(len(values), own if start is None else start, option_at) or option

    def _packed_to_fit(self, option: _Option) -> MemoryPlan | None:
        """Each miss lowers the capacity by more than it missed."""
        for _ in range(REPACKS):
            if self.fits(plan := option.packed()):
                return plan
            draft, excess = option.draft, max(self.device_bytes(plan) - self.room, 0)
            capacity = draft.capacity - 1.25 * excess - 0.01 * self.room
            if not (lower := Draft(draft.problem, capacity, draft.reserve)).is_possible:
                lower = Draft(replace(draft.problem, host_share=0), capacity, draft.reserve)
            option = replace(option, draft=lower)
        return None

    def fits(self, plan: MemoryPlan) -> bool:
        is_possible = max(plan.arenas, default=0) <= self.target.max_buffer_bytes
        return is_possible and self.device_bytes(plan) <= self.room

    def device_bytes(self, plan: MemoryPlan) -> int:
        movable = self.offloading.movable.items()
        return plan.arena_bytes + sum(size for x, size in movable if x not in plan.offloaded)

    def rank(self, plan: MemoryPlan) -> tuple[float, float]:
        movable, rooms = self.offloading.movable, self.offloading.rooms
        taken = sum(movable.get(x, 0) for x in plan.offloaded) + sum(plan.spill_bytes.values())
        timing = timing_of(plan, self.offloading.rates, self.target)
        return max(taken - sum(rooms.values()), 0), timing.seconds

    def smallest(self) -> MemoryPlan:
        """Nothing stays that need not, and no transfer is hidden."""
        options = []
        for liveness, slices in self._fusions():
            schedule = unrolled(liveness, low_peak_order(liveness, self.state))
            used = (x for call in schedule.calls for x in (*call.reads, *call.writes))
            limit = max((x.nbytes for x in used), default=0) / 16
            ordered = in_order(schedule, self.state)
            problem = Problem(schedule, ordered, self.offloading, self.target, limit)
            options.append(_Option(Draft(problem, 0, 0), 0, slices))
        return min(options, key=lambda x: x.draft.problem.gaps.least_bytes).packed()
