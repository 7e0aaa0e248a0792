"""Lowers the peak by dropping temporaries, and repeating their calls when they are next needed.

Random values come out the same, since they are functions of a counter like any other value.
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
from snuggrad.planning.liveness import Flow

MAX_GROWTH = 3  # times as many calls
MAX_REPEATED = 96  # calls, to get one value back
SMALL = 8  # a value this many times smaller than the dropped one is kept, not recomputed
NEGLIGIBLE = 64  # a value this many times smaller than the largest is not worth dropping
MOVED = 0.05  # the share of its cost that counts for a call that is repeated later anyway
NEAR = 24  # steps within which that later repeat must lie
TRIES = 8  # drops that fail to help, before the best of them is taken anyway
PATIENCE = 8  # drops that are so taken with no new low, before the search ends


@dataclass(frozen=True)
class _Drop:
    value: int
    before: int  # the step that needs the value again
    calls: list[int]


class _Trial:
    """An order in which calls may repeat, and what it holds in memory."""

    def __init__(self, flow: Flow, order: list[int]) -> None:
        self.order, self.calls = order, np.array(order, np.int64)
        self.uses, levels = flow.play(self.calls)
        self.peak_step = int(levels.argmax())
        self.peak = int(levels[self.peak_step])
        self.rank = self.peak, int((levels == self.peak).sum())

    @functools.cached_property
    def last_steps(self) -> dict[int, int]:
        return dict(zip(self.order, itertools.count()))

    def waiting(self) -> Iterator[tuple[int, int, int]]:
        """Each value that the peak's step holds but does not use, with its last and next use."""
        values, steps, _, is_last = self.uses
        (at,) = ((steps[:-1] < self.peak_step) & (steps[1:] > self.peak_step)).nonzero()
        at = at[~is_last[at]]
        return zip(values[at].tolist(), steps[at].tolist(), steps[at + 1].tolist(), strict=True)

    def last_use(self, value: int, before: int) -> int | None:
        """Of the latest stay of `value` that begins before this step."""
        starts, ends = self._stays
        at = bisect.bisect_left(starts, value << 32 | before) - 1
        return ends[at] if at >= 0 and starts[at] >> 32 == value else None

    @functools.cached_property
    def _stays(self) -> tuple[list[int], list[int]]:
        values, steps, is_write, is_last = self.uses
        return (values << 32 | steps)[is_write].tolist(), steps[is_last].tolist()


def lower_peaks(
    flow: Flow, order: list[int], times: Sequence[float]
) -> Iterator[tuple[list[int], int]]:
    """`order` and then some with repeats, with their peaks: each lower and slower than the last.

    They do not depend on any budget, so one that was met once is met again.
    """
    search = _Search(flow, times)
    trial = _Trial(flow, order)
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


def unrolled(flow: Flow, order: Sequence[int]) -> Schedule:
    """The calls in `order`. A repeat writes new nodes, which later calls read."""
    latest: dict[Node, Node] = {}
    seen: set[int] = set()
    calls = []
    for number in order:
        call = flow.schedule.calls[number]
        reads = tuple([latest.get(node, node) for node in call.reads])
        writes = tuple(map(copy.copy, call.writes)) if number in seen else call.writes
        base = call.base and latest.get(call.base, call.base)
        calls.append(replace(call, reads=reads, writes=writes, base=base))
        latest |= {
            old: new for old, new in zip(call.writes, writes, strict=True) if old in flow.numbers
        }
        seen.add(number)
    return Schedule(tuple(calls), flow.schedule.outputs)


class _Search:
    def __init__(self, flow: Flow, times: Sequence[float]) -> None:
        self.flow, calls = flow, flow.schedule.calls
        self.costs, self.has_effect = times, np.array(flow.has_effect, np.bool_)
        # An update has used up its base, and a user's kernel need not give the same result twice.
        once = UserSource | OnHost
        self.repeats = [not (x.base or isinstance(x.kernel.anchor, once)) for x in calls]
        self.refused: set[tuple[int, int]] = set()  # a value, and the call that next reads it

    def next_trial(self, trial: _Trial) -> _Trial | None:
        failed = []
        for drop in itertools.islice(self._drops(trial), TRIES):
            for order in self._orders(trial.order, drop):
                failed.append(self._pruned(_Trial(self.flow, order)))
                if failed[-1].rank < trial.rank:
                    return failed[-1]
            self.refused.add((drop.value, trial.order[drop.before]))
        return min(failed, key=lambda other: other.rank, default=None)

    def _drops(self, trial: _Trial) -> Iterator[_Drop]:
        """One for each value that only waits at the peak, the cheapest for each byte first."""
        flow = self.flow
        waiting = [x for x in trial.waiting() if self.repeats[flow.makers[x[0]]]]
        largest = max((flow.sizes[value] for value, _, _ in waiting), default=0)
        # A recipe takes long to find, so each first queues with the price of its last call alone.
        queue: list[tuple[bool, float, int, int, float, list[int]]] = []
        for value, since, before in waiting:
            if flow.sizes[value] * NEGLIGIBLE >= largest:
                use = math.sqrt(before - since)  # a longer absence helps with more peaks
                price = self._cost(trial, flow.makers[value], before) / flow.sizes[value] / use
                was_refused = (value, trial.order[before]) in self.refused
                queue.append((was_refused, price, value, before, use, []))
        heapq.heapify(queue)
        while queue:
            was_refused, _, value, before, use, calls = heapq.heappop(queue)
            if calls:
                yield _Drop(value, before, calls)
                continue
            calls, gain = self._recipe(trial, value, before)
            if gain > 0:
                price = sum(self._cost(trial, call, before) for call in calls) / gain / use
                heapq.heappush(queue, (was_refused, price, value, before, use, calls))

    def _cost(self, trial: _Trial, call: int, before: int) -> float:
        is_moved = 0 <= trial.last_steps.get(call, -1) - before < NEAR
        return self.costs[call] * (MOVED if is_moved else 1)

    def _recipe(self, trial: _Trial, value: int, before: int) -> tuple[list[int], int]:
        """The calls that make `value` again and the bytes saved at the peak."""
        flow, size = self.flow, self.flow.sizes[value]
        calls, seen, gain = [flow.makers[value]], {value}, size
        for call in calls:  # grows as it goes
            if len(calls) > MAX_REPEATED:
                return calls, 0
            for source in flow.reads[call]:
                if source in seen:
                    continue
                seen.add(source)
                last, maker = trial.last_use(source, before), flow.makers[source]
                if last is not None and last >= trial.peak_step:
                    continue
                is_kept = flow.sizes[source] * SMALL <= size or not self.repeats[maker]
                if last is not None and is_kept:
                    gain -= flow.sizes[source]
                elif maker not in calls:
                    calls.append(maker)
        return sorted(calls), gain

    def _orders(self, order: list[int], drop: _Drop) -> Iterator[list[int]]:
        """Later repeats of the same calls are given up if that can be, since it saves time."""
        early, late = order[: drop.before] + drop.calls, order[drop.before :]
        repeated = set(drop.calls)
        if not repeated.isdisjoint(late):
            yield early + [call for call in late if call not in repeated]
        yield early + late

    def _pruned(self, trial: _Trial) -> _Trial:
        """Without the calls whose results nothing reads any more."""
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
                dead += [writer] * (not wanted[writer])
        return _Trial(self.flow, np.delete(trial.calls, dead).tolist()) if dead else trial
