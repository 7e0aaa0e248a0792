"""The autotuner's benchmark harness: checks and times one kernel's candidates on scratch data."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.errors import CompileError, OutOfMemoryError
from snuggrad.core.system import usable_cores
from snuggrad.generators.source import Source
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device, Launch, Loaded, Region, Replay
from snuggrad.search.image_data import ImageBuffer
from snuggrad.search.inputs import Argument, agree, same_bits, scratch_data, sizes_in
from snuggrad.search.inputs import arguments_of as arguments_of
from snuggrad.search.roofline import Probe, runs_on_host

MAX_LAUNCHES = 32  # in one sample
SAMPLE_SECONDS = 1e-3  # a sample repeats a short kernel until it takes about this long
LONG_SECONDS = 0.02  # of a longer kernel, about this much of the grid is timed while exploring


class _Sample(NamedTuple):
    before: list[Replay]  # puts the caches in the state that the real program has
    timed: Replay
    scale: float  # converts the sample's time to that of one whole launch


class Bench:
    """The first candidate that is checked sets the results that all others must match.

    With `is_cold` and a probe, the arguments that have `cold_bytes` are timed with a cold cache.
    """

    def __init__(
        self,
        device: Device,
        arguments: Sequence[Argument],
        is_cold: bool,
        probe: Probe | None = None,
    ) -> None:
        self.device, self.arguments, self._probe = device, arguments, probe
        random = np.random.default_rng(0)
        self._data = [scratch_data(argument, random) for argument in arguments]
        self._copies = [[_scratch_buffer(device, x) for x in arguments]]
        self._cold = [n for n, x in enumerate(arguments) if is_cold and x.cold_bytes]
        self._expected: dict[int, NDArray[Any]] = {}
        self._loaded: dict[Source, Loaded | None] = {}
        self._samples: dict[tuple[Source, float], _Sample] = {}
        self._count, self._share, self._warms_up, self._flushes = 0, 1.0, False, False

    def compile(self, sources: Sequence[Source]) -> None:
        with ThreadPoolExecutor(usable_cores() if self.device.compiles_in_parallel else 1) as pool:
            list(pool.map(self.load, sources))

    def load(self, source: Source, binary: bytes | None = None) -> bool:
        """Whether it builds. With no binary, it is compiled here."""
        if source not in self._loaded:
            device = self.device
            try:
                loaded = device.load(source, binary) if binary else device.compile(source)
                device.check_limits(source, loaded)
            except CompileError:
                loaded = None
            self._loaded[source] = loaded
        return self._loaded[source] is not None

    def fill(self) -> None:
        """Give the arguments their data, for a kernel that is timed without a check."""
        self._restore(range(len(self.arguments)), self._copies[:1])

    def measure(self, source: Source, cutoff: float) -> float | None:
        """Seconds for one launch, or None if it is wrong. Past `cutoff`, a rough figure will do."""
        if not self.check(source):
            return None
        if not self._count:
            self.calibrate(source)
        seconds = self.time_roughly(source, cutoff)
        return seconds if seconds > cutoff else min(map(min, self.time_interleaved([source], 3)))

    def check(self, source: Source) -> bool:
        """Whether it gives the expected results, and leaves its inputs as they were."""
        if not self.load(source):
            return False
        results = self._results(source)
        if not self._expected:
            if any(np.isnan(x).any() for x in results.values() if x.dtype.kind not in "iub"):
                # Roots and logarithms of negative inputs give NaN, which leaves little to compare.
                pairs = zip(self._data, self.arguments, strict=True)
                self._data = [x if argument.is_poisoned else np.abs(x) for x, argument in pairs]
                results = self._results(source)
            self._expected = results
            return True
        inputs = (self._pieces(x, n) for n, x in enumerate(self._copies[0]) if n not in results)
        if all(agree(x, self._expected[n], self.arguments[n]) for n, x in results.items()) and all(
            same_bits(piece.read(), data) for piece, data in itertools.chain(*inputs)
        ):
            return True
        self._restore(range(len(self.arguments)), self._copies)
        return False

    def calibrate(self, source: Source) -> None:
        """Choose the launches and the share of the grid in a sample, from a checked candidate."""
        once = self.device.record([self._launch(source, 0)])
        if (seconds := once.time()) < LONG_SECONDS:
            seconds = min(seconds, once.time(), once.time())
        self._count = max(min(round(SAMPLE_SECONDS / max(seconds, 1e-9)), MAX_LAUNCHES), 1)
        self._share = min(LONG_SECONDS / max(seconds, 1e-9), 1)
        self._warms_up = seconds < 2 * SAMPLE_SECONDS
        if self._cold and self._probe and seconds < LONG_SECONDS:
            self._make_cold(self._probe.data.nbytes)

    def time_roughly(self, source: Source, cutoff: float) -> float:
        """A rough time for one launch. A time above `cutoff` may be measured once more."""
        seconds = self._time(source, self._share)
        # An OpenCL driver may still have been compiling.
        is_doubtful = seconds < 3 * cutoff + 0.01 or self.device.target.language == "opencl"
        if seconds > cutoff and is_doubtful:
            return min(seconds, self._time(source, self._share))
        return seconds

    def time_interleaved(
        self, sources: Sequence[Source], rounds: int, is_whole: bool = False
    ) -> list[list[float]]:
        """Each source's times, interleaved in random order so that noise affects all alike."""
        times: list[list[float]] = [[] for _ in sources]
        random = np.random.default_rng(0)
        for _ in range(rounds):
            for number in random.permutation(len(sources)):
                times[number].append(self._time(sources[number], 1 if is_whole else self._share))
        return times

    def _make_cold(self, enough: int) -> None:
        """Rotate launches through copies of the cold data, or flush the cache if they fit it."""
        first = self._copies[0]
        wanted = min(-(-enough // sum(first[n].nbytes for n in self._cold)), self._count + 1)
        with contextlib.suppress(OutOfMemoryError):
            while len(self._copies) < wanted:
                self._copies.append(
                    [x.copy() if n in self._cold else x for n, x in enumerate(first)]
                )
        copies = len(self._copies)
        if copies * sum(self.arguments[n].cold_bytes for n in self._cold) >= enough:
            self._count = -(-self._count // copies) * copies
        else:
            self._flushes, self._count = True, max(copies - 1, 1)
            self._warms_up &= copies > 1

    def _time(self, source: Source, share: float) -> float:
        if (source, share) not in self._samples:
            self._samples[source, share] = self._record(source, share)
        before, timed, scale = self._samples[source, share]
        # Data that is updated in place would drift to denormals, which are slow on a CPU.
        if runs_on_host(self.device):
            pairs = enumerate(self.arguments)
            self._restore([n for n, x in pairs if x.is_written and not x.is_poisoned], self._copies)
        for replay in before:
            replay.run()
        return max(timed.time(), 1e-9) * scale

    def _record(self, source: Source, share: float) -> _Sample:
        groups, scale = reduced_grid(source.groups, share, self.device)
        launches = [self._launch(source, n, groups) for n in range(self._count + 1)]
        before = [self._probe.flush] if self._flushes and self._probe else []
        before += [self.device.record(launches[:1])] if self._warms_up else []
        return _Sample(before, self.device.record(launches[1:]), scale / self._count)

    def _launch(self, source: Source, turn: int, groups: int = 0) -> Launch:
        loaded, buffers = self._loaded[source], self._copies[turn % len(self._copies)]
        assert loaded is not None
        launched = dataclasses.replace(source, groups=groups or source.groups)
        regions = [Region(buffer.block, 0) for buffer in buffers]
        return Launch(launched, loaded, regions, sizes=sizes_in(self.arguments))

    def _results(self, source: Source) -> dict[int, NDArray[Any]]:
        self.fill()
        once = self.device.record([self._launch(source, 0)])
        once.run()
        return {n: x.read() for n, x in enumerate(self._copies[0]) if self.arguments[n].is_written}

    def _restore(self, numbers: Sequence[int], copies: Sequence[Sequence[Buffer]]) -> None:
        for number in numbers:
            for buffer in {copy[number] for copy in copies}:
                for piece, data in self._pieces(buffer, number):
                    piece.write(data)

    def _pieces(self, buffer: Buffer, number: int) -> Iterator[tuple[Buffer, NDArray[Any]]]:
        """The parts of an argument's buffer, each with the data that it starts with."""
        data, dtype = self._data[number], buffer.dtype
        if len(data) == buffer.size:
            yield buffer, data
            return
        for start in range(0, buffer.size, len(data)):
            size = min(len(data), buffer.size - start)
            yield buffer.view(start * dtype.itemsize, size, dtype), data[:size]


def _scratch_buffer(device: Device, argument: Argument) -> Buffer:
    if argument.image:
        return ImageBuffer(device, argument.image, argument.dtype)
    return Buffer(device, argument.size, argument.dtype)


def reduced_grid(groups: int, share: float, device: Device) -> tuple[int, float]:
    """The work-groups to launch, in whole waves, and how many times longer all of them take."""
    cores = device.target.cores
    wave = cores if runs_on_host(device) else 32 * cores  # the most that a GPU runs at once
    kept = math.ceil(groups * share / wave) * wave
    return (groups, 1.0) if kept >= groups else (kept, math.ceil(groups / cores) * cores / kept)
