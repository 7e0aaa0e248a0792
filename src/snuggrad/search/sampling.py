"""What the probes of a machine's rates share: scratch memory, and timing amid noise."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from snuggrad.runtime.allocator import Block
from snuggrad.runtime.device import Device

MIB = 1 << 20
Timer = Callable[[], float]


@contextlib.contextmanager
def scratch(device: Device, nbytes: int) -> Iterator[Block]:
    """Memory straight from the driver, so that no plan or peak counts it. Raises MemoryError.

    It holds random numbers near 1, whether they are read as float32 or as bfloat16.
    """
    block = Block(device.allocate(nbytes), nbytes)
    try:
        bits = np.random.default_rng(0).integers(0, 1 << 16, MIB // 2, np.uint16)
        piece = (bits & 0x80FF | 0x3F00).view(np.uint8)
        for start in range(0, nbytes, MIB):
            device.copy_in(Block(device.within(block.handle, start), MIB), piece)
        yield block
    finally:
        device.synchronize()
        device.free(block.handle)


def wall_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def least_seconds(timers: Mapping[str, Timer], patience: float) -> dict[str, float]:
    """Of as many rounds as start within `patience` seconds, and two at least.

    Noise only ever slows. The timers take turns, so that a burst spoils few samples of each.
    """
    rounds: list[list[float]] = []
    end = time.perf_counter() + patience
    while len(rounds) < 2 or time.perf_counter() < end:
        rounds.append([timer() for timer in timers.values()])
    return {name: max(min(x[n] for x in rounds), 1e-9) for n, name in enumerate(timers)}
