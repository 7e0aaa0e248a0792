"""The autotuner's processes: builders that compile, and one worker that checks and times."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from snuggrad.core.errors import CompileError, OutOfMemoryError
from snuggrad.core.settings import set_defaults, settings
from snuggrad.generators.source import Source
from snuggrad.runtime.capacity import unheld_bytes
from snuggrad.runtime.device import Device
from snuggrad.runtime.registry import get_device
from snuggrad.search.bench import Bench
from snuggrad.search.builders import Builders, Built
from snuggrad.search.inputs import Argument
from snuggrad.search.roofline import Probe, Roofline, runs_on_host
from snuggrad.search.worker import START_SECONDS, Worker, WorkerLost

UNSET_ROOFLINE = Roofline(0, float("inf"), float("inf"))  # where the probe does not fit in memory
MIN_ROUNDS = 5  # of a comparison


class Contestant(NamedTuple):
    """One of several kernels that are timed in turns."""

    arguments: tuple[Argument, ...]
    built: Built


class Testbed:
    def __init__(self, device: Device) -> None:
        self.device, self.target = device, device.target
        self.builders = Builders(self.target, runs_on_host(device))
        self.owner: object = None  # identifies the kernel that the worker's `Bench` is set up for
        self.opening_cost = 0.0  # the seconds that a new worker takes to get ready
        self._worker, self._opened_at = Worker(), 0.0
        self._roofline: Roofline | None = None

    def start(self) -> None:
        """Start the workers without waiting. The bench may use the device's free memory."""
        self.builders.start()
        if not self._worker.is_running:
            room = unheld_bytes(self.device)
            self._worker.send(START_SECONDS, _open, self.device.name, settings().threads, room)
            self._opened_at = time.monotonic()

    def wait_until_open(self, deadline: float) -> None:
        """Like the methods below, it raises `WorkerLost`."""
        if start := self._opened_at:
            self._opened_at = 0
            self._worker.receive(deadline)
            self.opening_cost = self.opening_cost or time.monotonic() - start

    def prepare(self, owner: object, arguments: Sequence[Argument], deadline: float) -> None:
        """Replace the bench."""
        self._call(START_SECONDS, deadline, _prepare, self.device.name, arguments)
        self.owner = owner

    def ask(self, seconds: float, deadline: float, method: str, *arguments: Any) -> Any:
        """Call a method of the bench, which is lost if that takes more than `seconds`."""
        return self._call(seconds, deadline, _on_bench, method, *arguments)

    def compare(
        self, contestants: Sequence[Contestant], rounds: int, patience: float, deadline: float
    ) -> list[list[float]]:
        """Each one's times, in up to `rounds` rounds, and in fewer if they outlast `patience`."""
        self.start()
        self.wait_until_open(deadline)
        if self.owner is not contestants:
            self._call(START_SECONDS, deadline, _prepare_each, self.device.name, contestants)
            self.owner = contestants
        sources = [x.built.source for x in contestants]
        return list(self._call(START_SECONDS, deadline, _time_each, sources, rounds, patience))

    def roofline(self, deadline: float) -> Roofline:
        """Needs a bench, and idle builders."""
        if not self._roofline:
            self._roofline = self._call(START_SECONDS, deadline, _measure)
        return self._roofline

    def close(self) -> None:
        self.builders.close()
        self._worker.close()

    def _call(self, seconds: float, deadline: float, function: Any, *arguments: Any) -> Any:
        if time.monotonic() >= deadline:
            raise WorkerLost("the time was up")
        owner, self.owner = self.owner, None
        self._worker.send(seconds, function, *arguments)
        result = self._worker.receive(deadline)
        self.owner = owner
        return result


# What follows runs in the worker.

_benches: list[Bench] = []
_probes: list[Probe] = []


def _open(name: str, threads: int, room: int) -> None:
    set_defaults(threads=threads, images=False)
    device = get_device(name)
    device.allocator.limit = room
    with contextlib.suppress(OutOfMemoryError):
        # An OpenCL driver for a CPU has the same limits and caches, and compiles far more slowly.
        _probes.append(Probe(get_device("cpu") if runs_on_host(device) else device))


def _prepare(name: str, arguments: Sequence[Argument]) -> None:
    _benches.clear()
    make = functools.partial(Bench, get_device(name), arguments, True)
    with contextlib.suppress(OutOfMemoryError):
        _benches.append(make(*_probes))
    if not _benches:  # the kernel's own data matters more than a cold cache
        _probes.clear()
        _benches.append(make())


def _prepare_each(name: str, contestants: Sequence[Contestant]) -> None:
    _benches.clear()
    for arguments, built in contestants:
        _benches.append(bench := Bench(get_device(name), arguments, True, *_probes))
        if not bench.load(built.source, built.binary):
            raise CompileError(f"{built.source.name} cannot be built")
        bench.fill()
        bench.calibrate(built.source)


def _time_each(sources: Sequence[Source], rounds: int, patience: float) -> list[list[float]]:
    turns: list[list[float]] = []
    pairs, end = [*zip(_benches, sources, strict=True)], time.monotonic() + patience
    while len(turns) < MIN_ROUNDS or (len(turns) < rounds and time.monotonic() < end):
        turns.append([bench.time_interleaved([x], 1, True)[0][0] for bench, x in pairs])
    return [list(times) for times in zip(*turns, strict=True)]


def _on_bench(method: str, *arguments: Any) -> Any:
    return getattr(_benches[0], method)(*arguments)


def _measure() -> Roofline:
    return _probes[0].measure() if _probes else UNSET_ROOFLINE
