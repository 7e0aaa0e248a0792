"""Beam search over the configs of one kernel."""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from snuggrad.generators.config import Config
from snuggrad.search.builders import Job
from snuggrad.search.cost_model import most_promising
from snuggrad.search.trials import Trials
from snuggrad.search.worker import WorkerLost

ROUND = 20  # candidates for each place in the beam
MIN_GAIN = 0.02  # a smaller gain counts as noise, even on a quiet device
PRUNE_RATIO = 1.5  # a candidate that takes this many times the best one's time is not timed again
SCREENING_ROUNDS = 5
FINAL_ROUNDS = 21
FINALISTS = 4


@dataclass
class History:
    """The state of one kernel's search, from which a later process can resume it."""

    # Times relative to the default's, so that device drift cancels. A failure is infinite.
    ratios: dict[Config, float] = field(default_factory=dict)
    duplicates: set[Config] = field(default_factory=set)
    finished_width: int = 0  # the widest beam with which the search has converged
    default_seconds: float = 0
    best_seconds: float = 0
    floor_seconds: float = 0


class Search:
    """The beam search for one kernel. `on_step` is called whenever its history has grown."""

    def __init__(self, trials: Trials, history: History, on_step: Callable[[Search], None]) -> None:
        self.trials, self.history, self.has_baseline = trials, history, False
        self.kernel, self.default, self.testbed = trials.kernel, trials.default, trials.testbed
        self._on_step, self._noise = on_step, MIN_GAIN
        self._checked = {self.default}
        self._moves: dict[Config, list[Config]] = {}

    def time_baseline(self, deadline: float) -> None:
        """Time the default, and compute the kernel's roofline bound. Raises `WorkerLost`."""
        history, seconds = self.history, _typical(self.trials.time_default(deadline))
        roofline = self.testbed.roofline(deadline)
        history.floor_seconds = roofline.floor(
            self.kernel, self.trials.workload, self.testbed.target
        )
        history.best_seconds = (
            seconds * (history.best_seconds or 1) / (history.default_seconds or 1)
        )
        history.default_seconds, history.ratios[self.default] = seconds, 1
        self.has_baseline = True
        self._on_step(self)

    def run(
        self,
        incumbent: Config | None,
        seeds: Sequence[Config],
        width: int,
        until: float,
        deadline: float,
    ) -> Config:
        """Return the default, unless another config clearly beat it. Raises `WorkerLost`.

        It aims to end at `until`. Only `deadline` kills the worker, since starting one is slow.
        """
        trials, incumbent = self.trials, incumbent or self.default
        checking = 0.1 + 1.5 * trials.check_cost + 2 * trials.setup_cost * bool(self.kernel.symbols)
        retiming = (FINALISTS + 1) * FINAL_ROUNDS * trials.sample_cost
        reserve = checking + min(retiming, (until - time.monotonic()) / 5)
        starts = [*dict.fromkeys([incumbent, *seeds, *trials.alternatives])]
        try:
            is_finished = self._explore(starts, width, until - reserve, deadline - checking)
        finally:
            self.testbed.builders.abandon()
        until = min(max(until, time.monotonic() + reserve), deadline)
        winner = self._final(incumbent, until - checking, deadline)
        if is_finished:
            self.history.finished_width = max(self.history.finished_width, width)
        return winner

    def _explore(self, starts: list[Config], width: int, until: float, deadline: float) -> bool:
        """Return True if the search converged, and False if it ran out of time."""
        builders, jobs = self.testbed.builders, list[Job]()
        # A GPU times some candidates while the next compile. A CPU's cores do one or the other.
        size = max(builders.count, 1 if self.testbed.target.language == "opencl" else 4)
        enough = None if builders.shares_cores else -(-size // 2)
        # Rebuild the leaders of a resumed search.
        self.trials.build(self._fastest()[:FINALISTS], until)
        self._check_leader(until, deadline)
        record, stale = self._best_ratio(), 0
        while time.monotonic() < until:
            pending = [job.config for job in jobs]
            batch = self._next(starts, width, stale >= ROUND * width, pending, size - len(jobs))
            if not (jobs := jobs + self.trials.submit(batch)):
                return True
            builders.wait(jobs, until, enough)
            if time.monotonic() >= until:
                break
            fresh = self.trials.collect(jobs)
            for job in [job for job in jobs if job.is_done and job.config not in fresh]:
                if job.built:
                    self.history.duplicates.add(job.config)
                else:
                    self.history.ratios[job.config] = math.inf
            jobs = [job for job in jobs if not job.is_done]
            self._time(fresh, until, deadline)
            self._on_step(self)
            stale += len(fresh)
            if self._best_ratio() < record * (1 - self._noise):
                record, stale = self._best_ratio(), 0
        return False

    def _next(
        self, starts: list[Config], width: int, is_stale: bool, pending: list[Config], count: int
    ) -> list[Config]:
        """The next batch. After a round with no gain, only the best config's neighbours remain."""
        history, beam = self.history, self._fastest()[:width]
        taken = {*history.ratios, *history.duplicates, *pending}
        batch = [x for x in starts if x not in taken][:count]
        if is_stale:
            moves = [*beam[0].neighbours(self.kernel, self.testbed.target)]
        else:
            moves = [*itertools.chain(*map(self._moves_from, beam))]
        moves = [x for x in dict.fromkeys(moves) if x not in taken and x not in batch]
        return batch + most_promising(moves, history.ratios, count - len(batch), pending + batch)

    def _moves_from(self, config: Config) -> list[Config]:
        """Any change to one knob, or a step in each of two, since knobs often interact."""
        if config not in self._moves:
            where = self.kernel, self.testbed.target
            twice = (y for x in config.neighbours(*where) for y in (x, *x.neighbours(*where)))
            self._moves[config] = [*config.variants(*where), *twice]
        return self._moves[config]

    def _time(self, configs: Sequence[Config], until: float, deadline: float) -> None:
        """Time each config roughly, and then the promising ones interleaved with the default."""
        trials, ratios, unit = self.trials, self.history.ratios, self.history.default_seconds
        cutoff = PRUNE_RATIO * self._best_ratio()
        trials.compile_together(configs, deadline)
        for config in configs:
            seconds = time.monotonic() < until and trials.time_roughly(
                config, cutoff * unit, deadline
            )
            if seconds:
                ratios[config] = seconds / unit
            else:
                del trials.built[config]  # or it would later count as a duplicate of itself
        cutoff = min(cutoff, PRUNE_RATIO * self._best_ratio())
        promising = [config for config in configs if ratios.get(config, math.inf) <= cutoff]
        rounds = min(SCREENING_ROUNDS, trials.affordable_rounds(len(promising), until))
        if promising and rounds > 1:
            with contextlib.suppress(WorkerLost):
                own, *others = trials.time_interleaved(promising, rounds, deadline, is_whole=False)
                for config, times in zip(promising, others, strict=True):
                    ratios[config] = _typical(times) / _typical(own)
                self._noise = max((self._noise + _spread(own)) / 2, MIN_GAIN)
        self._check_leader(until, deadline)

    def _check_leader(self, until: float, deadline: float) -> None:
        """Verify a config that leads by far: if wrong, it would get all the others pruned."""
        ratios = self.history.ratios
        while time.monotonic() < until and (best := self._fastest()[0]) in self.trials.built:
            is_far_ahead = ratios[best] < 0.75 * min(ratios[x] for x in self._checked)
            if not is_far_ahead or self._is_right(best, deadline + self.trials.check_cost):
                break

    def _final(self, incumbent: Config, until: float, deadline: float) -> Config:
        """Time the finalists again, since the minimum of many noisy times is biased low."""
        history, ratios, tried = self.history, self.history.ratios, {self.default}
        entrants = [incumbent] if ratios.get(incumbent) != math.inf else []
        entrants += [x for x in self._fastest() if ratios[x] < 1 and x != incumbent]
        while finalists := [x for x in entrants if x not in tried][:FINALISTS]:
            tried.update(finalists)
            finalists = self.trials.build(finalists, deadline)
            rounds = min(max(self.trials.affordable_rounds(len(finalists), until), 3), FINAL_ROUNDS)
            try:
                own, *others = self.trials.time_interleaved(finalists, rounds, deadline)
            except WorkerLost:  # a finalist that has only run on a reduced grid may crash
                finalists = [x for x in finalists if self._is_right(x, deadline)]
                own, *others = self.trials.time_interleaved(finalists, rounds, deadline)
            clear = []
            for config, times in zip(finalists, others, strict=True):
                ratios[config] = paired_ratio(times, own)
                still_leads = config == incumbent and ratios[config] < 1
                if still_leads or clearly_beats(times, own):
                    clear.append(config)
            for config in sorted(clear, key=ratios.__getitem__):
                if self._is_right(config, deadline) and self._holds_when_small(config, deadline):
                    history.best_seconds = history.default_seconds * ratios[config]
                    return config
            if not clear or time.monotonic() > until + self.trials.setup_cost:
                break
        history.best_seconds = history.default_seconds
        return self.default

    def _is_right(self, config: Config, deadline: float) -> bool:
        if config in self._checked or self.trials.is_right(config, deadline):
            self._checked.add(config)
            return True
        self.history.ratios[config] = math.inf
        return False

    def _holds_when_small(self, config: Config, deadline: float) -> bool:
        """Whether it is also right at small dynamic sizes, and loses less there than it gains."""
        if not self.kernel.symbols:
            return True
        if not (times := self.trials.time_at_small_sizes(config, deadline)):
            self._checked.discard(config)
            self.history.ratios[config] = math.inf
            return False
        return paired_ratio(times[1], times[0]) * self.history.ratios[config] < 1

    def _fastest(self) -> list[Config]:
        ratios = self.history.ratios
        return sorted((x for x in ratios if ratios[x] < math.inf), key=ratios.__getitem__)

    def _best_ratio(self) -> float:
        return min(self.history.ratios.values())


def clearly_beats(times: Sequence[float], others: Sequence[float]) -> bool:
    """Whether it wins by more than `MIN_GAIN`, and in significantly many rounds (a sign test)."""
    wins, turns = sum(a < b for a, b in zip(times, others, strict=True)), len(times)
    is_steady = wins >= min(turns / 2 + math.sqrt(turns), turns)
    return is_steady and paired_ratio(times, others) < 1 - MIN_GAIN


def paired_ratio(times: Sequence[float], others: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, others, strict=True))


def _typical(times: Sequence[float]) -> float:
    """The lower quartile, since other work on the device only ever adds time."""
    return sorted(times)[len(times) // 4]


def _spread(times: Sequence[float]) -> float:
    return min(_typical(times) / min(times) - 1, 0.1)
