"""Builds, checks and times one kernel's candidates on the testbed, with timeouts to catch hangs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

from snuggrad.core.activity import totals
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.config import Config
from snuggrad.generators.families import default_configs
from snuggrad.generators.opencl_images import usable_defaults
from snuggrad.search.builders import Built, Job
from snuggrad.search.inputs import arguments_of
from snuggrad.search.testbed import Testbed
from snuggrad.search.worker import WorkerLost
from snuggrad.search.workload import Workload, small_sizes, typical_sizes

COMPILE_SECONDS = 60  # the compile timeout until the default's compile time is known
PATIENCE_SECONDS = 2  # added to each timeout, which otherwise scales with the default's time


class Trials:
    """The default config defines the right result. A method with a deadline raises `WorkerLost`."""

    def __init__(self, kernel: Kernel, workload: Workload, testbed: Testbed) -> None:
        self.kernel, self.workload, self.testbed = kernel, workload, testbed
        self.default, *self.alternatives = usable_defaults(kernel, testbed.target)
        self.alternatives[:0] = _serial_configs(kernel, testbed)
        self.built: dict[Config, Built] = {}
        # Wall-clock seconds that each of these steps took with the default config.
        self.setup_cost = self.check_cost = self.sample_cost = 0.0
        self._is_opencl = testbed.target.language == "opencl"

    def submit(self, configs: Sequence[Config]) -> list[Job]:
        """Begin to build them. `collect` takes the results."""
        default = self.built.get(self.default)
        seconds = PATIENCE_SECONDS + 20 * default.seconds if default else COMPILE_SECONDS
        seen = {built.digest for built in self.built.values()}
        jobs = [Job(self.kernel, config, seen, seconds) for config in configs]
        self.testbed.builders.submit(jobs)
        return jobs

    def collect(self, jobs: Sequence[Job]) -> list[Config]:
        """Of the jobs that are done, the configs that gave new code."""
        fresh = []
        for job in jobs:
            if job.built and all(job.built.digest != x.digest for x in self.built.values()):
                self.built[job.config] = job.built
                fresh.append(job.config)
        return fresh

    def build(self, configs: Sequence[Config], deadline: float) -> list[Config]:
        """Build the configs, and return those that compiled."""
        jobs = self.submit([config for config in configs if config not in self.built])
        self.testbed.builders.wait(jobs, deadline)
        self.testbed.builders.abandon()
        self.collect(jobs)
        return [config for config in configs if config in self.built]

    def time_default(self, deadline: float) -> list[float]:
        """On Windows, `time.monotonic` moves every 16 ms, which is too coarse to divide by."""
        self.prepare_bench(deadline)
        start, sources = time.perf_counter(), [self.built[self.default].source]
        times: list[float] = self._ask(deadline, "time_interleaved", sources, 1, True)[0]
        rounds = min(int(0.1 / (time.perf_counter() - start)), 8)
        times += self._ask(deadline, "time_interleaved", sources, rounds, True)[0]
        self.sample_cost = (time.perf_counter() - start) / len(times)
        totals.candidates_timed += 1
        return times

    def compile_together(self, configs: Sequence[Config], deadline: float) -> None:
        """For drivers that must compile on the bench. After a failure, each is compiled alone."""
        if self._is_opencl and len(configs) > 1:
            with contextlib.suppress(WorkerLost):
                self.prepare_bench(deadline)
                sources = [self.built[config].source for config in configs]
                self._ask(self._give_up_time(deadline), "compile", sources)

    def time_roughly(self, config: Config, cutoff: float, deadline: float) -> float | None:
        """A rough time in seconds: infinite if the config fails, and None if the time ran out."""
        self.prepare_bench(deadline + self.check_cost)
        limit = self._give_up_time(deadline)
        try:
            if self._load(config, limit):
                seconds: float = self._ask(limit, "time_roughly", self.built[config].source, cutoff)
                totals.candidates_timed += 1
                return seconds
        except WorkerLost:
            if time.monotonic() >= limit:
                return None
        return math.inf

    def time_interleaved(
        self, configs: Sequence[Config], rounds: int, deadline: float, is_whole: bool = True
    ) -> list[list[float]]:
        """The times of the default and then of each config, measured interleaved."""
        self.prepare_bench(deadline)
        return self._time_interleaved(configs, rounds, deadline, is_whole)

    def is_right(self, config: Config, deadline: float) -> bool:
        self.prepare_bench(deadline)
        return self._is_right(config, deadline)

    def time_at_small_sizes(self, config: Config, deadline: float) -> list[list[float]] | None:
        """Like `time_interleaved`, at small, odd dynamic sizes. None if it is wrong there."""
        self.prepare_bench(deadline, is_small=True)
        if not self._is_right(config, deadline):
            return None
        return self._time_interleaved([config], 5, deadline, True)

    def affordable_rounds(self, configs: int, until: float) -> int:
        return int((until - time.monotonic()) / (1.2 * (configs + 1) * self.sample_cost))

    def prepare_bench(self, deadline: float, is_small: bool = False) -> None:
        """Set the bench up for this kernel if need be, with the default's results as reference."""
        testbed = self.testbed
        if testbed.owner == (self, is_small):
            return
        testbed.start()
        if self.default not in self.built and not self.build([self.default], deadline):
            raise WorkerLost("a kernel cannot be built")
        built, sizes = self.built[self.default], small_sizes if is_small else typical_sizes
        arguments = arguments_of(
            self.kernel, self.workload.cold_bytes, sizes(self.kernel), testbed.target
        )
        testbed.wait_until_open(deadline)
        start = time.monotonic()
        testbed.prepare((self, is_small), arguments, deadline)
        if not testbed.ask(COMPILE_SECONDS, deadline, "load", built.source, built.binary):
            testbed.owner = None
            raise WorkerLost("a kernel cannot be built")
        checking = time.monotonic()
        testbed.ask(math.inf, deadline, "check", built.source)
        self.check_cost = self.check_cost or time.monotonic() - checking
        testbed.ask(math.inf, deadline, "calibrate", built.source)
        self.setup_cost = self.setup_cost or time.monotonic() - start

    def _is_right(self, config: Config, deadline: float) -> bool:
        source = self.built[config].source
        try:
            return self._load(config, deadline) and bool(self._ask(deadline, "check", source))
        except WorkerLost:
            if time.monotonic() >= deadline:
                raise
            return False

    def _time_interleaved(
        self, configs: Sequence[Config], rounds: int, deadline: float, is_whole: bool
    ) -> list[list[float]]:
        for config in configs:
            self._load(config, deadline)
        sources = [self.built[config].source for config in (self.default, *configs)]
        seconds = len(sources) * (self._timeout() + 10 * rounds * self.sample_cost)
        return list(
            self.testbed.ask(seconds, deadline, "time_interleaved", sources, rounds, is_whole)
        )

    def _load(self, config: Config, deadline: float) -> bool:
        built = self.built[config]
        return bool(self._ask(deadline, "load", built.source, built.binary))

    def _ask(self, deadline: float, method: str, *arguments: object) -> Any:
        return self.testbed.ask(self._timeout(), deadline, method, *arguments)

    def _timeout(self) -> float:
        """An OpenCL driver compiles on the bench, and some do so at a kernel's first launch."""
        return PATIENCE_SECONDS + 5 * self._is_opencl + 10 * self.setup_cost + 20 * self.sample_cost

    def _give_up_time(self, deadline: float) -> float:
        """When to give up on a candidate, so that a new worker could still time the finalists."""
        recovery = self.testbed.opening_cost + self.setup_cost
        return min(max(deadline - recovery, time.monotonic() + recovery), deadline)


def _serial_configs(kernel: Kernel, testbed: Testbed) -> list[Config]:
    """Seeds for a CPU's OpenCL driver, with wide vectors and one thread, far from GPU defaults."""
    if testbed.target.language != "opencl" or not testbed.builders.shares_cores:
        return []
    serial = dataclasses.replace(testbed.target, max_threads=1, vector_bytes=64)
    return [x for x in default_configs(kernel, serial)[::-1] if x.is_legal(kernel, testbed.target)]
