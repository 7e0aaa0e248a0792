"""Rematerialisation (activation checkpointing): drops temporaries and recomputes them when needed.

A greedy search lowers the peak one dropped value at a time. Random values come out the same, since
they are pure functions of a counter.
"""

from __future__ import annotations

import bisect
import copy
import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from snuggrad.fusion.fuse import Schedule
from snuggrad.fusion.kernel import OnHost, UserSource
from snuggrad.graph.node import Node
from snuggrad.planning.liveness import Liveness

MAX_GROWTH = 3  # a schedule may grow to this many times its original number of calls
MAX_REPEATED = 96  # calls that may be repeated to recompute one value
SMALL = 8  # a value this many times smaller than the dropped one is kept, not recomputed
NEGLIGIBLE = 64  # a value this many times smaller than the largest is not worth dropping
MOVED = 0.05  # the share of its cost that counts for a call that is repeated later anyway
NEAR = 24  # steps within which that later repeat must lie
TRIES = 8  # drops that may fail to lower the peak before the best of them is taken anyway
PATIENCE = 8  # such forced drops without a new lowest peak, before the search ends


@dataclass(frozen=True)
class _Drop:
    value: int
    before: int  # the step that needs the value again
    calls: list[int]


class _Trial:
    """An order in which calls may repeat, with its live ranges and its peak."""

    def __init__(self, liveness: Liveness, order: list[int]) -> None:
        self.order, self.calls = order, np.array(order, np.int64)
        self.uses, levels = liveness.simulate(self.calls)
        self.peak_step = int(levels.argmax())
        self.peak = int(levels[self.peak_step])
        self.rank = self.peak, int((levels == self.peak).sum())

    @functools.cached_property
    def last_steps(self) -> dict[int, int]:
        return dict(zip(self.order, itertools.count()))

    def waiting(self) -> Iterator[tuple[int, int, int]]:
        """Each value that is live across the peak but unused there, with its last and next use."""
        values, steps, _, is_last = self.uses
        (at,) = ((steps[:-1] < self.peak_step) & (steps[1:] > self.peak_step)).nonzero()
        at = at[~is_last[at]]
        return zip(values[at].tolist(), steps[at].tolist(), steps[at + 1].tolist(), strict=True)

    def last_use(self, value: int, before: int) -> int | None:
        """The end of the latest live range of `value` that starts before the step `before`."""
        starts, ends = self._live_ranges
        at = bisect.bisect_left(starts, value << 32 | before) - 1
        return ends[at] if at >= 0 and starts[at] >> 32 == value else None

    @functools.cached_property
    def _live_ranges(self) -> tuple[list[int], list[int]]:
        values, steps, is_write, is_last = self.uses
        return (values << 32 | steps)[is_write].tolist(), steps[is_last].tolist()


def lower_peaks(
    liveness: Liveness, order: list[int], times: Sequence[float]
) -> Iterator[tuple[list[int], int]]:
    """Yield `order` and then orders with recomputation, each with its peak, which keeps falling.

    The sequence does not depend on the budget, so a budget that was met once is always met.
    """
    search = _Search(liveness, times)
    trial = _Trial(liveness, order)
    lowest, patience = trial.peak, PATIENCE
    yield order, lowest
    while patience and len(trial.order) <= MAX_GROWTH * len(order) + 32:
        if not (following := search.next_trial(trial)):
            return
        patience -= following.rank >= trial.rank
        trial = following
        if trial.peak < lowest:
            lowest, patience = trial.peak, PATIENCE
            yield trial.order, lowest


def unrolled(liveness: Liveness, order: Sequence[int]) -> Schedule:
    """The calls in `order`. A repeat writes new nodes, which later calls read."""
    latest: dict[Node, Node] = {}
    seen: set[int] = set()
    calls = []
    for number in order:
        call = liveness.schedule.calls[number]
        reads = tuple([latest.get(node, node) for node in call.reads])
        writes = tuple(map(copy.copy, call.writes)) if number in seen else call.writes
        base = call.base and latest.get(call.base, call.base)
        calls.append(replace(call, reads=reads, writes=writes, base=base))
        latest |= {
            old: new
            for old, new in zip(call.writes, writes, strict=True)
            if old in liveness.numbers
        }
        seen.add(number)
    return Schedule(tuple(calls), liveness.schedule.outputs)


class _Search:
    def __init__(self, liveness: Liveness, times: Sequence[float]) -> None:
        self.liveness, calls = liveness, liveness.schedule.calls
        self.costs, self.has_effect = times, np.array(liveness.has_effect, np.bool_)
        # An update has overwritten its base, and a user's kernel may not be deterministic.
        once = UserSource | OnHost
        self.repeats = [not (x.base or isinstance(x.kernel.anchor, once)) for x in calls]
        self.refused: set[tuple[int, int]] = set()  # a value, and the call that next reads it

    def next_trial(self, trial: _Trial) -> _Trial | None:
        failed = []
        for drop in itertools.islice(self._drops(trial), TRIES):
            for order in self._orders(trial.order, drop):
                failed.append(self._pruned(_Trial(self.liveness, order)))
                if failed[-1].rank < trial.rank:
                    return failed[-1]
            self.refused.add((drop.value, trial.order[drop.before]))
        return min(failed, key=lambda other: other.rank, default=None)

    def _drops(self, trial: _Trial) -> Iterator[_Drop]:
        """A drop for each value that is idle at the peak, cheapest per byte saved first."""
        liveness = self.liveness
        waiting = [x for x in trial.waiting() if self.repeats[liveness.producers[x[0]]]]
        largest = max((liveness.sizes[value] for value, _, _ in waiting), default=0)
        # Finding the calls is slow, so a value is first queued at its producer's cost alone.
        queue: list[tuple[bool, float, int, int, float, list[int]]] = []
        for value, since, before in waiting:
            if liveness.sizes[value] * NEGLIGIBLE >= largest:
                use = math.sqrt(before - since)  # a longer gap lowers more peaks
                price = (
                    self._cost(trial, liveness.producers[value], before)
                    / liveness.sizes[value]
                    / use
                )
                was_refused = (value, trial.order[before]) in self.refused
                queue.append((was_refused, price, value, before, use, []))
        heapq.heapify(queue)
        while queue:
            was_refused, _, value, before, use, calls = heapq.heappop(queue)
            if calls:
                yield _Drop(value, before, calls)
                continue
            calls, gain = self._recomputation(trial, value, before)
            if gain > 0:
                price = sum(self._cost(trial, call, before) for call in calls) / gain / use
                heapq.heappush(queue, (was_refused, price, value, before, use, calls))

    def _cost(self, trial: _Trial, call: int, before: int) -> float:
        is_moved = 0 <= trial.last_steps.get(call, -1) - before < NEAR
        return self.costs[call] * (MOVED if is_moved else 1)

    def _recomputation(self, trial: _Trial, value: int, before: int) -> tuple[list[int], int]:
        """The calls that recompute `value`, and the bytes that this saves at the peak."""
        liveness, size = self.liveness, self.liveness.sizes[value]
        calls, seen, gain = [liveness.producers[value]], {value}, size
        for call in calls:  # grows as it goes
            if len(calls) > MAX_REPEATED:
                return calls, 0
            for source in liveness.reads[call]:
                if source in seen:
                    continue
                seen.add(source)
                last, producer = trial.last_use(source, before), liveness.producers[source]
                if last is not None and last >= trial.peak_step:
                    continue
                is_kept = liveness.sizes[source] * SMALL <= size or not self.repeats[producer]
                if last is not None and is_kept:
                    gain -= liveness.sizes[source]
                elif producer not in calls:
                    calls.append(producer)
        return sorted(calls), gain

    def _orders(self, order: list[int], drop: _Drop) -> Iterator[list[int]]:
        """Orders with the drop applied, first the faster one without later repeats of its calls."""
        early, late = order[: drop.before] + drop.calls, order[drop.before :]
        repeated = set(drop.calls)
        if not repeated.isdisjoint(late):
            yield early + [call for call in late if call not in repeated]
        yield early + late

    def _pruned(self, trial: _Trial) -> _Trial:
        """Dead-code elimination: remove the calls whose results are no longer read."""
        _, steps, is_write, _ = trial.uses
        # For each step, the reads of what it writes. A first call with an effect counts as read.
        writers, readers = steps[is_write][is_write.cumsum() - 1][~is_write], steps[~is_write]
        wanted = np.bincount(writers, minlength=len(trial.order))
        (effects,) = self.has_effect[trial.calls].nonzero()
        wanted[effects[np.unique(trial.calls[effects], return_index=True)[1]]] += 1
        dead = (wanted == 0).nonzero()[0].tolist()
        for step in dead:  # grows as it goes
            for writer in writers[readers == step].tolist():
                wanted[writer] -= 1
                if not wanted[writer]:
                    dead.append(writer)
        return _Trial(self.liveness, np.delete(trial.calls, dead).tolist()) if dead else trial
