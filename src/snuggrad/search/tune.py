"""Autotunes the kernels of some programs, within one budget of time."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from snuggrad.core.activity import report_progress
from snuggrad.core.settings import settings
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.config import Config
from snuggrad.planning.cost import time_of
from snuggrad.planning.plan import MemoryPlan
from snuggrad.runtime.device import Device
from snuggrad.runtime.disk_cache import PINS, WINNERS
from snuggrad.search import results
from snuggrad.search.beam import History, Search
from snuggrad.search.testbed import Testbed
from snuggrad.search.trials import Trials
from snuggrad.search.worker import WorkerLost
from snuggrad.search.workload import is_searchable, workloads_of

MIN_SECONDS = 1.5  # with less, a search hardly gets past its first few candidates
MIN_PART = 0.002  # of the program's time; a kernel with less to gain is left alone
# A kernel whose roofline share is in this range is skipped. Above it, the roofline is wrong.
AT_ROOFLINE = 0.95, 1.1


@dataclass(frozen=True)
class Outcome:
    """What is known of one kernel after a search. The history's times are 0 if it was not timed."""

    kernel: Kernel
    launches: int
    history: History
    config: Config | None  # None if it was not searched, and so has its default


def tune(
    plans: Sequence[MemoryPlan], testbed: Testbed, seconds: float, used: float = 0
) -> list[Outcome]:
    """Search with a budget of `seconds`, of which the caller has `used` some for other work.

    A budget that was spent on these programs before is not spent again.
    """
    tuner = _Tuner(plans, testbed, seconds - used)
    if is_due(plans, testbed.device, seconds):
        try:
            if tuner.run():
                for plan in plans:
                    results.store_seconds_spent(_launches(plan), testbed.device, seconds)
        finally:
            report_progress("Tuning", 1, 1)
    return [
        Outcome(kernel, search.trials.workload.launches, search.history, tuner.chosen[kernel])
        for kernel, search in tuner.searches.items()
    ]


def is_at_roofline(history: History) -> bool:
    least, most = AT_ROOFLINE
    return 0 < least * history.best_seconds <= history.floor_seconds <= most * history.best_seconds


def _launches(plan: MemoryPlan) -> Mapping[Kernel, int]:
    return dict(Counter(call.kernel for call in plan.calls if is_searchable(call.kernel)))


def is_due(plans: Sequence[MemoryPlan], device: Device, seconds: float) -> bool:
    return any(x and results.seconds_spent(x, device) < seconds for x in map(_launches, plans))


class _Tuner:
    def __init__(self, plans: Sequence[MemoryPlan], testbed: Testbed, seconds: float) -> None:
        self.testbed, self.start, self.seconds = testbed, time.monotonic(), seconds
        self.deadline, self.width = self.start + seconds, settings().tune_width
        guesses = {x.kernel: time_of(x, testbed.target) for plan in plans for x in plan.calls}
        workloads = workloads_of(plans, testbed.target)
        self.searches = {
            k: Search(
                Trials(k, workloads[k], testbed),
                results.stored_history(k, testbed.device) or History(),
                self._note,
            )
            for k in sorted(workloads, key=lambda k: -workloads[k].launches * guesses[k])
        }
        self.chosen = {k: results.stored_config(k, testbed.target) for k in self.searches}
        self.failures: dict[Search, str] = {}

    def run(self) -> bool:
        """Return whether the budget counts as spent, which it does only if a kernel was timed."""
        caches = (WINNERS, PINS) if settings().use_tuned else ()
        known = [winner for cache in caches for winner in results.winners_in(cache)]
        served: set[Search] = set()
        untimed = [x for x in self.searches.values() if not self._is_finished(x)]
        self._time_baselines(untimed, self.start + self.seconds / 3)
        while (now := time.monotonic()) < self.deadline - bool(served) * MIN_SECONDS / 2:
            gains = {x: gain for x in self.searches.values() if (gain := self._gain(x))}
            if not gains and not untimed:
                break
            # Every kernel is searched once before any is twice. Unused time goes to later ones.
            waiting = {x: gain for x, gain in gains.items() if x not in served}
            if not waiting and untimed:
                self._time_baselines(untimed, now + (self.deadline - now) / 3)
                continue
            waiting, left = waiting or gains, self.deadline - now
            search = max(waiting, key=waiting.__getitem__)
            least = max(MIN_SECONDS, 6 * search.trials.setup_cost)
            allowed = max(left * waiting[search] / sum(waiting.values()), least)
            served.add(search)
            self._search(search, known, now + (allowed if allowed < left - MIN_SECONDS else left))
        is_timed = any(x.has_baseline or self._is_finished(x) for x in self.searches.values())
        if self.failures:
            warnings.warn(
                f"{len(self.failures)} of {len(self.searches)} kernels could not be tuned on "
                f"{self.testbed.device.name}: {next(iter(self.failures.values()))}",
                stacklevel=2,
            )
        elif not is_timed:
            message = "The budget for tuning ran out before any kernel was timed. Give it more."
            warnings.warn(message, stacklevel=2)
        return is_timed

    def _time_baselines(self, searches: list[Search], until: float) -> None:
        """Time the defaults of as many as `until` allows, and remove those from the list."""
        builders = self.testbed.builders
        while searches:
            batch, searches[:] = searches[: builders.count], searches[builders.count :]
            self.testbed.start()
            jobs = [search.trials.submit([search.default]) for search in batch]
            builders.wait([job for (job,) in jobs], self.deadline)
            builders.abandon()
            for search, own in zip(batch, jobs, strict=True):
                search.trials.collect(own)
                with self._tolerating(search):
                    search.time_baseline(self.deadline)
            if time.monotonic() > until:
                return

    def _search(self, search: Search, known: list[results.Winner], until: float) -> None:
        kernel, target = search.kernel, self.testbed.target
        seeds = results.seeds_for(kernel, target, known)
        with self._tolerating(search):
            config = search.run(self.chosen[kernel], seeds, self.width, until, self.deadline)
            self.chosen[kernel] = config
            known.append(winner := results.winner_of(kernel, target, config))
            results.store_winner(winner)
            self._note(search)

    def _gain(self, search: Search) -> float:
        """The most time that a search could still save the program, or 0 if that is negligible."""
        history = search.history
        if self._is_finished(search) or search in self.failures or not search.has_baseline:
            return 0
        floor = history.floor_seconds if history.floor_seconds < history.best_seconds else 0
        gain = search.trials.workload.launches * (history.best_seconds - floor)
        total = sum(
            x.trials.workload.launches * x.history.best_seconds for x in self.searches.values()
        )
        return 0 if is_at_roofline(history) or gain < MIN_PART * total else gain

    def _is_finished(self, search: Search) -> bool:
        return search.history.finished_width >= self.width and bool(self.chosen[search.kernel])

    def _note(self, search: Search) -> None:
        results.store_history(search.kernel, self.testbed.device, search.history)
        report_progress("Tuning", min((time.monotonic() - self.start) / self.seconds, 0.99), 1)

    @contextlib.contextmanager
    def _tolerating(self, search: Search) -> Iterator[None]:
        try:
            yield
        except WorkerLost as error:
            if time.monotonic() < self.deadline:
                self.failures[search] = str(error)
