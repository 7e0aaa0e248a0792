"""Autotunes the decisions that shape a program's kernels: split-K, layouts and fusion.

For each option it fuses the graph again, and times the kernels that come against those that go.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from snuggrad.core.activity import report_progress, totals
from snuggrad.core.decisions import Decisions, Site
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.families import default_configs
from snuggrad.planning.cost import time_of
from snuggrad.planning.plan import MemoryPlan
from snuggrad.search import results
from snuggrad.search.beam import clearly_beats, paired_ratio
from snuggrad.search.builders import Built, Job
from snuggrad.search.inputs import arguments_of
from snuggrad.search.testbed import Contestant, Testbed
from snuggrad.search.trials import COMPILE_SECONDS
from snuggrad.search.worker import WorkerLost
from snuggrad.search.workload import Workload, workloads_of

MIN_STAKE = 0.002  # of the program's estimated time; a site with less to gain is left alone
MAX_KERNELS = 24  # that one comparison may hold at once
ROUNDS, PATIENCE_SECONDS = 21, 0.5  # a comparison ends with whichever comes first


@dataclass(frozen=True)
class Change:
    """An option that beat the default, and the times of the kernels that it bears on."""

    site: Site
    option: int
    before_seconds: float
    after_seconds: float


class DecisionSearch:
    """Coordinate descent, from the site with the most at stake.

    `draft` gives the program's kernels under some decisions, and `fits` says if its plan has room.
    `rejected` are the sites whose stored options it has no room for.
    """

    def __init__(
        self,
        draft: Callable[[Decisions], MemoryPlan],
        fits: Callable[[Mapping[str, int]], bool],
        rejected: Container[str],
        testbed: Testbed,
    ) -> None:
        self._draft, self._fits, self._testbed = draft, fits, testbed
        stored = results.stored_decisions(testbed.target)
        self.chosen = {key: x for key, x in stored.items() if key not in rejected}
        self._tried = set(stored)
        self.changes: list[Change] = []
        self._built: dict[Kernel, Built | None] = {}

    def run(self, until: float, deadline: float, share: float) -> None:
        """It begins nothing that would end after `until`. Its progress goes up to `share`."""
        start, target = time.monotonic(), self._testbed.target
        plan = self._draft(decisions := Decisions(self.chosen))
        cost = time.monotonic() - start
        least = MIN_STAKE * sum(time_of(call, target) for call in plan.calls)
        current = workloads_of([plan], target)
        while waiting := [
            site
            for site, question in decisions.asked.items()
            if question.stake >= least and site.key not in self._tried
        ]:
            site = max(waiting, key=lambda x: decisions.asked[x].stake)
            question, is_settled = decisions.asked[site], True
            self._tried.add(site.key)
            for option in question.options:
                if (now := time.monotonic()) + cost > until:
                    return
                report_progress("Tuning", share * (now - start) / (until - start), 1)
                self._testbed.start()
                varied = Decisions({**self.chosen, site.key: option})
                workloads = workloads_of([self._draft(varied)], target)
                gain = None
                try:
                    gain = self._gain(current, workloads, deadline)
                except WorkerLost:
                    is_settled = False
                if gain and self._fits(varied.chosen):
                    self._choose(site, option)
                    self.changes.append(Change(site, option, *gain))
                    current, decisions = workloads, varied
                elif gain:  # another budget may have room for it
                    is_settled = False
            if is_settled and site.key not in self.chosen:
                self._choose(site, question.default)

    def _choose(self, site: Site, option: int) -> None:
        self.chosen = {**self.chosen, site.key: option}
        results.store_winner(results.decision_of(site, self._testbed.target, option))

    def _gain(
        self, old: Mapping[Kernel, Workload], new: Mapping[Kernel, Workload], deadline: float
    ) -> tuple[float, float] | None:
        """The seconds before and after, if the new kernels are clearly faster than the old."""
        before, after = (Counter({k: x.launches for k, x in own.items()}) for own in (old, new))
        sides = before - after, after - before
        workloads = {k: old[k] for k in sides[0]} | {k: new[k] for k in sides[1]}
        if not all(sides) or len(workloads) > MAX_KERNELS:
            return None
        if not (contestants := self._contestants(workloads, deadline)):
            return None
        totals.candidates_timed += 1
        ratio = 0.0
        for _ in range(2):  # among many comparisons, one may win once by chance
            times = self._testbed.compare(contestants, ROUNDS, PATIENCE_SECONDS, deadline)
            own = dict(zip(workloads, times, strict=True))
            slow, fast = (
                [sum(n * own[k][turn] for k, n in side.items()) for turn in range(len(times[0]))]
                for side in sides
            )
            if not clearly_beats(fast, slow):
                return None
            ratio = max(ratio, paired_ratio(fast, slow))
        return (min(slow), ratio * min(slow))

    def _contestants(
        self, workloads: Mapping[Kernel, Workload], deadline: float
    ) -> list[Contestant] | None:
        """Each kernel with its default config, so that neither side has had a head start."""
        target, builders = self._testbed.target, self._testbed.builders
        jobs = [
            Job(kernel, default_configs(kernel, target)[0], (), COMPILE_SECONDS)
            for kernel in workloads
            if kernel not in self._built
        ]
        builders.submit(jobs)
        builders.wait(jobs, deadline)
        builders.abandon()
        if not all(job.is_done for job in jobs):
            raise WorkerLost("the time was up")
        self._built |= {job.kernel: job.built for job in jobs}
        found = [
            Contestant(arguments_of(kernel, x.cold_bytes, target=target), built)
            for kernel, x in workloads.items()
            if (built := self._built[kernel])
        ]
        return found if len(found) == len(workloads) else None
