"""Finds the fastest mix of keeping, recomputing, splitting and offloading that fits a budget.

Each order of calls that rematerialisation yields is drafted with several reserves for transfers in
flight, and each draft's time is predicted. Only the fastest are packed.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from snuggrad.core.target import Target
from snuggrad.core.tiers import Tier
from snuggrad.fusion.fuse import fuse
from snuggrad.fusion.prepare import prepare
from snuggrad.graph.node import Node
from snuggrad.planning.budget import SPLITTINGS, fuse_split
from snuggrad.planning.cost import seconds_of
from snuggrad.planning.liveness import Liveness
from snuggrad.planning.offload.draft import Draft, Problem
from snuggrad.planning.offload.request import Offloading
from snuggrad.planning.offload.rows import with_row_fetches
from snuggrad.planning.plan import MemoryPlan, in_order
from snuggrad.planning.recompute import lower_peaks, unrolled
from snuggrad.planning.schedule import low_peak_order

RESERVES = (1 / 32, 1 / 8, 1 / 3)  # shares of the room for transfers in flight
SLICE_SHARE = 1 / 8  # of the room, beyond which a call's offloadable operands are sliced
HOST_SHARES = (0.25, 0.5, 0.75, 1)  # of the updates
LEAP = 0.6  # an order is drafted when its peak is this share of the last one's that was
LOW_PEAK = 1 / 4  # of the room. Temporaries within it need no recomputing or splitting.
FRAGMENTATION = 0.03  # of the room, which a first draft leaves for the gaps of its packing
REPACKS = 4
MAX_PACKED = 3


@dataclass(frozen=True)
class _Option:
    draft: Draft
    repeats: int
    slices: int

    def packed(self) -> MemoryPlan:
        return replace(self.draft.packed(), repeats=self.repeats, slices=self.slices)


def device_bytes(plan: MemoryPlan, offloading: Offloading) -> int:
    """What the plan takes of its room."""
    resident = (size for x, size in offloading.movable.items() if x not in plan.offloaded)
    return plan.arena_bytes + sum(resident)


def fit_by_offloading(
    outputs: Sequence[Node],
    state: Mapping[int, int],
    target: Target,
    room: int,
    offloading: Offloading,
) -> MemoryPlan:
    """A plan that fits in `room` bytes of the device, or else the smallest that was found."""
    search = _Search(with_row_fetches(outputs, offloading, room), state, target, room, offloading)
    options = sorted(search.options(), key=lambda option: option.draft.rank)
    for option in options[:MAX_PACKED]:
        if plan := search.packed_to_fit(_with_best_host_share(option)):
            return plan
    # This must not depend on the room, so that a budget of the smallest plan's size is met.
    return _Search(
        with_row_fetches(outputs, offloading, 0), state, target, 0, offloading
    ).smallest()


def _with_best_host_share(option: _Option) -> _Option:
    best = option.draft
    if Tier.HOST not in best.problem.offloading.rooms or best.rank <= (
        False,
        1.05 * best.timing.kernels,
    ):
        return option
    for share in HOST_SHARES:
        problem = best.problem.with_host_share(share)
        if not problem.updates:
            continue
        if (draft := Draft(problem, best.capacity, best.reserve)).rank >= best.rank:
            break
        best = draft
    return replace(option, draft=best)


class _Search:
    def __init__(
        self,
        outputs: Sequence[Node],
        state: Mapping[int, int],
        target: Target,
        room: int,
        offloading: Offloading,
    ) -> None:
        self.outputs, self.state, self.target = outputs, state, target
        self.room, self.offloading = room, offloading
        # What is left for temporaries if nothing is offloaded.
        self.spare = room * (1 - FRAGMENTATION) - sum(offloading.movable.values())
        self.best = True, float("inf")  # the rank of the best draft so far

    def options(self) -> Iterator[_Option]:
        for liveness, slices in self._fusions():
            times = [seconds_of(x, self.offloading.rates) for x in liveness.schedule.calls]
            last = True, float("inf")
            for order in self._orders(liveness, times):
                if not (drafts := self._drafts(liveness, order)):
                    continue
                draft = min(drafts, key=lambda draft: draft.rank)
                yield _Option(draft, len(order) - len(times), slices)
                if draft.rank >= last and not draft.overflow:
                    break
                last, self.best = draft.rank, min(self.best, draft.rank)

    def _fusions(self) -> Iterator[tuple[Liveness, int]]:
        """The whole graph, and then ever finer splits while one call needs much of the room."""
        whole = liveness = Liveness(fuse(self.outputs, self.target))
        yield whole, 1
        prepared = functools.cache(lambda: prepare(self.outputs, replace(self.target, cores=1)))
        for splitting in SPLITTINGS:
            if liveness.min_peak() <= LOW_PEAK * (self.spare if self.spare > 0 else self.room):
                return
            if found := fuse_split(prepared(), whole, splitting, self.target):
                yield found
                liveness = found[0]

    def _orders(self, liveness: Liveness, times: Sequence[float]) -> Iterator[list[int]]:
        """A sample of the orders, until recomputing alone takes longer than the best draft."""
        if liveness.min_peak() > self.room:
            return
        spare, goal, skipped = self.spare, float("inf"), None
        for order, peak in lower_peaks(
            liveness, low_peak_order(liveness, self.state), times, self.state
        ):
            if (False, sum(map(times.__getitem__, order))) >= self.best:
                return
            skipped = order
            if peak <= goal:
                yield order
                if peak <= max(spare, 0) or (spare < 0 and peak <= LOW_PEAK * self.room):
                    return
                goal, skipped = max(LEAP * peak, spare), None
        if skipped:
            yield skipped

    def _drafts(self, liveness: Liveness, order: Sequence[int]) -> list[Draft]:
        schedule = unrolled(liveness, order)
        ordered, capacity = in_order(schedule, self.state), self.room * (1 - FRAGMENTATION)
        problem = functools.partial(Problem, schedule, ordered, self.offloading, self.target)
        problems = [problem(max(int(SLICE_SHARE * self.room), 1))]
        if problems[0].is_sliced:  # which keeps the sliced operands off the device
            problems.append(problem(1 << 62))
        drafts = []
        for each in problems:
            for share in RESERVES if each.gaps.least_bytes <= capacity else ():
                drafts.append(Draft(each, capacity, share * self.room))
        return drafts

    def packed_to_fit(self, option: _Option) -> MemoryPlan | None:
        """Each miss lowers the capacity by more than it missed."""
        for _ in range(REPACKS):
            plan, draft = option.packed(), option.draft
            if (excess := device_bytes(plan, self.offloading) - self.room) <= 0:
                return plan if max(plan.arenas, default=0) <= self.target.max_buffer_bytes else None
            capacity = draft.capacity - 1.25 * excess - 0.01 * self.room
            option = replace(option, draft=Draft(draft.problem, capacity, draft.reserve))
        return None

    def smallest(self) -> MemoryPlan:
        """Nothing stays that need not, and no transfer is hidden."""
        options = []
        for liveness, slices in self._fusions():
            schedule = unrolled(liveness, low_peak_order(liveness, self.state))
            largest = max((x.nbytes for x in (*liveness.writer, *_reads(liveness))), default=0)
            limit = max(liveness.min_peak() // 4, largest // 16, 1)
            ordered = in_order(schedule, self.state)
            problem = Problem(schedule, ordered, self.offloading, self.target, limit)
            options.append(_Option(Draft(problem, 0, 0), 0, slices))
        return min(options, key=lambda x: x.draft.problem.gaps.least_bytes).packed()


def _reads(liveness: Liveness) -> Iterator[Node]:
    return (node for call in liveness.schedule.calls for node in call.reads)
