"""Runs candidates for one kernel on scratch data: checks their results, then times them."""

from __future__ import annotations

import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType, bool_, int32, int64
from snuggrad.core.errors import SnuggradError
from snuggrad.core.index import high
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.families import Source
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device, Launch, Loaded, Region, Replay

MOST_LAUNCHES = 32  # in one sample
SAMPLE_SECONDS = 5e-4  # a sample repeats a short kernel until it takes about this long


@dataclass(frozen=True)
class Argument:
    dtype: DType
    size: int
    is_output: bool = False  # poisoned before a check, unless the kernel also reads it
    is_checked: bool = False
    least: int = 0  # for integers, the range of values
    most: int = 0


def arguments_of(kernel: Kernel) -> tuple[Argument, ...]:
    """Scratch data for a kernel's parameters. Integers are valid as indices."""
    most = min((var.high for var in kernel.lookups), default=7)
    stored, shared = {store.operand for store in kernel.stores}, dict(kernel.in_place)
    checked = {shared.get(operand, operand) for operand in stored}
    arguments = [
        Argument(x.dtype, max(high(x.size), 1), n in stored, n in checked, most=min(most, 127))
        for n, x in enumerate(kernel.operands)
    ]
    # With every symbol halfway to its bound, sums of them stay in range too, as do the sizes.
    halfway = [(symbol.low + symbol.high + 1) // 2 for symbol in kernel.symbols]
    arguments += [Argument(int64, 1, least=value, most=value) for value in halfway]
    return (*arguments, *[Argument(int32, 1)] * bool(kernel.lookups))


class Bench:
    """The first candidate that is measured sets the results that all others must match."""

    def __init__(self, device: Device, arguments: Sequence[Argument], is_cold: bool) -> None:
        self.device, self.arguments = device, arguments
        random = np.random.default_rng(0)
        self.data = [_scratch(argument, random) for argument in arguments]
        # Where the real program finds the caches cold, launches take turns on copies of the data.
        nbytes = sum(array.nbytes for array in self.data)
        copies = min(-(-2 * device.target.cache_bytes // nbytes), MOST_LAUNCHES) if is_cold else 1
        self.copies = [
            [self._upload(n) for n in range(len(arguments))] for _ in range(max(copies, 1))
        ]
        self.expected: list[NDArray[Any]] | None = None
        self.replays: dict[Source, tuple[Replay, int]] = {}
        self.compiled: dict[Source, Loaded | None] = {}

    def compile(self, sources: Sequence[Source]) -> None:
        def attempt(source: Source) -> Loaded | None:
            try:
                return self.device.compile(source)
            except SnuggradError:
                return None

        with ThreadPoolExecutor(os.cpu_count() if self.device.compiles_in_parallel else 1) as pool:
            self.compiled.update(zip(sources, pool.map(attempt, sources), strict=True))

    def measure(self, source: Source, cutoff: float) -> float | None:
        """Seconds for one launch, or None if it is wrong. Past `cutoff`, a rough figure will do."""
        if source not in self.compiled:
            self.compile([source])
        if not (loaded := self.compiled[source]):
            return None
        launches = [
            Launch(source, loaded, [Region(b.block, 0) for b in copy]) for copy in self.copies
        ]
        once = self.device.record(launches[:1])
        if not self._is_right(once):
            return None
        rough = once.time()
        count = max(min(round(SAMPLE_SECONDS / max(rough, 1e-7)), MOST_LAUNCHES), len(launches))
        self.replays[source] = self.device.record((launches * count)[:count]), count
        if rough > max(cutoff, SAMPLE_SECONDS):
            return rough
        return min(self._sample(source) for _ in range(3))

    def race(self, sources: Sequence[Source], rounds: int) -> list[float]:
        """Median times of candidates that were measured, taken in turns so that noise hits all."""
        samples = [[self._sample(source) for source in sources] for _ in range(rounds)]
        return [statistics.median(column) for column in zip(*samples, strict=True)]

    def _sample(self, source: Source) -> float:
        replay, count = self.replays[source]
        return replay.time() / count

    def _upload(self, number: int) -> Buffer:
        buffer = Buffer(self.device, self.arguments[number].size, self.arguments[number].dtype)
        buffer.write(self.data[number])
        return buffer

    def _is_right(self, once: Replay) -> bool:
        checked = [n for n, argument in enumerate(self.arguments) if argument.is_checked]
        for number in checked:
            self.copies[0][number].write(self.data[number])
        once.run()
        results = [self.copies[0][number].read() for number in checked]
        self.expected = self.expected or results
        dtypes = [self.arguments[number].dtype for number in checked]
        return all(map(_agree, results, self.expected, dtypes))


def _scratch(argument: Argument, random: np.random.Generator) -> NDArray[Any]:
    dtype = argument.dtype
    if dtype.is_float and argument.is_output:  # far from any result, but it can still be added to
        return np.full(argument.size, -12345.0, dtype.numpy)
    if argument.is_output:
        return np.full(argument.size, 85, dtype.numpy)
    period = min(argument.size, 1_000_003)  # a prime, so that no stride sees the data repeat
    if dtype.is_float:
        values: NDArray[Any] = random.standard_normal(period, np.float32) / 2
    else:
        values = random.integers(argument.least, 2 if dtype is bool_ else argument.most + 1, period)
    return np.resize(values.astype(dtype.numpy), argument.size)


def _agree(result: NDArray[Any], expected: NDArray[Any], dtype: DType) -> bool:
    """Equal, but for the rounding that another order of summation brings."""
    if np.array_equal(result.view(np.uint8), expected.view(np.uint8)):
        return True
    if not dtype.is_float:
        return False
    result, expected = (x.astype(dtype.computed_as.numpy, copy=False) for x in (result, expected))
    sizes = np.abs(expected[np.isfinite(expected) & (np.abs(expected + 12345) > 100)])
    tolerance = 2e-2 if dtype.is_half else 1e-4
    return np.allclose(
        result, expected, tolerance, tolerance * sizes.max(initial=0), equal_nan=True
    )
