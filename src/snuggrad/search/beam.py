"""Beam search over the configs of one kernel."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence

from snuggrad.core.activity import totals
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.config import Config
from snuggrad.generators.families import Source, generate
from snuggrad.search.bench import arguments_of
from snuggrad.search.worker import Worker, WorkerLost

WIDTH = 3
CLEAR_GAIN = 0.97  # a challenger must take at most this share of the incumbent's time
PATIENCE = 2  # rounds without a clear gain after which the search ends
RACE_ROUNDS = 9
COMPILE_SECONDS = 60  # after which a compiler is taken to hang


class Search:
    """`starts` has the config to beat first. It is also the one that defines the right result."""

    def __init__(
        self, kernel: Kernel, starts: Sequence[Config], worker: Worker, is_cold: bool
    ) -> None:
        self.kernel, self.starts, self.worker, self.is_cold = kernel, starts, worker, is_cold
        self.target = worker.device.target
        self.times: dict[Config, float] = {}
        self._tried: set[Source] = set()
        self._on_bench: set[Source] = set()

    def time_incumbent(self, deadline: float) -> float:
        """Set the bench up afresh, and time the config to beat. Raises `WorkerLost`."""
        self._on_bench.clear()
        self.worker.ask(deadline, "prepare", arguments_of(self.kernel), self.is_cold)
        if not self._measure(self.starts[0], deadline):
            raise WorkerLost
        return self.times[self.starts[0]]

    def run(self, until: float, deadline: float) -> Config:
        """The best config found: the incumbent, unless another clearly beat it.

        It aims to end at `until`. Only `deadline` stops the worker, since a new one takes long.
        """
        try:
            incumbent = self.time_incumbent(deadline)
            final_seconds = 0.3 + 2 * RACE_ROUNDS * (WIDTH + 1) * max(incumbent, 1e-3)
            reserve = min(final_seconds, (until - time.monotonic()) / 3)
            self._explore(until - reserve, deadline - reserve / 2)
            return self._final(deadline)
        except WorkerLost:
            return self.starts[0]

    def _explore(self, until: float, deadline: float) -> None:
        candidates, stale_rounds = list(self.starts[1:]), 0
        expanded: set[Config] = set()
        while stale_rounds < PATIENCE:
            before = min(self.times.values())
            for config in [c for c in self._fastest() if c not in expanded][:WIDTH]:
                expanded.add(config)
                candidates += config.neighbours(self.kernel, self.target)
            for batch in self._batches(candidates):
                started = time.monotonic()
                if started > until:
                    return
                self._try(batch, deadline)
                if 2 * time.monotonic() - started > until:  # another as long would not finish
                    return
            stale_rounds = 0 if min(self.times.values()) < CLEAR_GAIN * before else stale_rounds + 1
            candidates = []

    def _batches(self, candidates: Sequence[Config]) -> Iterator[list[Config]]:
        """As many as can be compiled at once, without those whose code has been seen."""
        size = (os.cpu_count() or 1) if self.worker.device.compiles_in_parallel else 1
        batch: list[Config] = []
        for config in candidates:
            if (source := self._source(config)) not in self._tried:
                self._tried.add(source)
                batch.append(config)
            if len(batch) == size:
                yield batch
                batch = []
        if batch:
            yield batch

    def _try(self, batch: Sequence[Config], deadline: float) -> None:
        allowance = 2 + 50 * self.times[self.starts[0]]
        try:
            limit = min(deadline, time.monotonic() + COMPILE_SECONDS)
            self.worker.ask(limit, "compile", [self._source(config) for config in batch])
        except WorkerLost:
            if time.monotonic() < deadline:
                self.time_incumbent(deadline)
            return
        for config in batch:
            try:
                self._measure(config, min(deadline, time.monotonic() + allowance))
            except WorkerLost:
                if time.monotonic() >= deadline:
                    return
                self.time_incumbent(deadline)

    def _measure(self, config: Config, deadline: float) -> bool:
        source, cutoff = self._source(config), 1.5 * min(self.times.values(), default=math.inf)
        self._tried.add(source)
        seconds = self.worker.ask(deadline, "measure", source, cutoff)
        totals.candidates_timed += 1
        if seconds is not None:
            self.times[config] = seconds
            self._on_bench.add(source)
        return seconds is not None

    def _final(self, deadline: float) -> Config:
        """Time the finalists again: the fastest of many noisy figures is mostly the luckiest."""
        if not self.worker.is_running:
            self.time_incumbent(deadline)
        finalists = [
            config
            for config in dict.fromkeys([self.starts[0], *self._fastest()[:WIDTH]])
            if self._source(config) in self._on_bench or self._measure(config, deadline)
        ]
        affordable = (deadline - time.monotonic()) / (2 * sum(self.times[c] for c in finalists))
        rounds = max(min(RACE_ROUNDS, int(affordable)), 1)
        times = self.worker.ask(deadline, "race", [self._source(c) for c in finalists], rounds)
        return finalists[times.index(min(times)) if min(times) < CLEAR_GAIN * times[0] else 0]

    def _fastest(self) -> list[Config]:
        return sorted(self.times, key=self.times.__getitem__)

    def _source(self, config: Config) -> Source:
        return generate(self.kernel, config, self.target)
