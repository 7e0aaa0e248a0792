"""Compiles the autotuner's candidates in parallel, in worker processes that never open a GPU."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from snuggrad.core.errors import SnuggradError
from snuggrad.core.system import usable_cores
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.config import Config
from snuggrad.generators.families import generate
from snuggrad.generators.source import Source
from snuggrad.search.worker import Worker, WorkerLost, answered

MAX_BUILDERS = 16


@dataclass(frozen=True)
class Built:
    source: Source
    digest: bytes  # the same for configs that give the same code and launch
    binary: bytes | None  # there is none for a duplicate, nor where only a driver can compile
    seconds: float


@dataclass(eq=False)
class Job:
    kernel: Kernel
    config: Config
    seen: Collection[bytes]  # digests that need no compiling
    seconds: float  # the compiler's timeout
    is_done: bool = False
    built: Built | None = None  # if it is done and did not fail


def build(kernel: Kernel, config: Config, target: Target, seen: Collection[bytes]) -> Built | None:
    """Runs in a worker."""
    start = time.monotonic()
    with contextlib.suppress(SnuggradError):
        source = generate(kernel, config, target)
        digest = hashlib.sha256(repr(source).encode()).digest()
        binary = None if digest in seen else _compiler(target)(source.text)
        return Built(source, digest, binary, time.monotonic() - start)
    return None


@functools.cache
def _compiler(target: Target) -> Callable[[str], bytes | None]:
    match target.language:
        case "llvm":
            from snuggrad.runtime.cpu.compiler import Compiler

            return Compiler().compile
        case "cuda":
            from snuggrad.runtime.cuda.compiler import compile_cuda

            return lambda text: compile_cuda(text, target.architecture)
        case "opencl":
            return lambda text: None


class Builders:
    def __init__(self, target: Target, shares_cores: bool) -> None:
        """Where kernels run on a GPU, one core is left to feed it."""
        cores = min(usable_cores(), target.cores) if shares_cores else usable_cores() - 1
        # An OpenCL driver does its own compiling, and a few workers keep up with it.
        self.count = max(min(cores, 4 if target.language == "opencl" else MAX_BUILDERS), 1)
        self.target, self.shares_cores = target, shares_cores
        self._workers = [Worker() for _ in range(self.count)]
        self._waiting: list[Job] = []
        self._running: dict[Worker, Job] = {}

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def submit(self, jobs: Sequence[Job]) -> None:
        self._waiting += jobs
        self._hand_out()

    def wait(self, jobs: Sequence[Job], deadline: float, enough: int | None = None) -> None:
        """Until `enough` of these jobs are done, by default all, or the time is up."""
        wanted = len(jobs) if enough is None else min(enough, len(jobs))
        while self._running:
            is_met = sum(job.is_done for job in jobs) >= wanted
            if not (ready := answered(list(self._running), 0 if is_met else deadline)):
                return
            for worker in ready:
                job = self._running.pop(worker)
                with contextlib.suppress(WorkerLost):
                    job.built = worker.receive()
                job.is_done = True
            self._hand_out()

    def abandon(self) -> None:
        """Cancel queued jobs. Running ones are killed too, if they would disturb the timing."""
        self._waiting.clear()
        while self.shares_cores and self._running:
            self._running.popitem()[0].close()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _hand_out(self) -> None:
        idle = [worker for worker in self._workers if worker not in self._running]
        for worker in sorted(idle, key=lambda x: not x.is_running)[: len(self._waiting)]:
            job = self._running[worker] = self._waiting.pop(0)
            worker.send(job.seconds, build, job.kernel, job.config, self.target, job.seen)
