"""Measures a device's roofline, with a probe kernel that only reads or only multiplies.

The same kernel flushes the caches, by reading more than they hold.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from snuggrad.core.dtypes import float16, float32, int64
from snuggrad.core.index import counter, symbol
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Contraction, Kernel, Literal, Map, Operand, Store
from snuggrad.generators.config import Config
from snuggrad.generators.families import generate
from snuggrad.generators.frame import Frame
from snuggrad.loops.ir import lane
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device, Launch, Region, Replay
from snuggrad.search.workload import Workload

TENSOR_CORES = 16  # at most this many times the plain rate, on any GPU so far
CHAINS = 12  # independent sums, to cover the latency of two multiply-add units
LOADS = 4  # in flight in each thread


@dataclass(frozen=True)
class Roofline:
    launch_seconds: float
    bytes_per_second: float  # from memory
    operations_per_second: float  # in float32

    def floor(self, kernel: Kernel, workload: Workload, target: Target) -> float:
        """A lower bound on any config's time. Data that is in a cache counts as free."""
        rate = self.operations_per_second
        if isinstance(kernel.anchor, Contraction | Attention) and target.has_mma_for(float16):
            is_narrow = any(x.dtype.itemsize < 4 for x in kernel.loads())
            rate *= TENSOR_CORES if is_narrow else TENSOR_CORES / 2 if target.allows_tf32 else 1
        moving = sum(workload.cold_bytes) / self.bytes_per_second
        return self.launch_seconds + max(moving, workload.operations / rate)


def runs_on_host(device: Device) -> bool:
    """Whether the device's kernels compete with the compilers for the host's cores."""
    if device.target.language != "opencl":
        return device.target.is_cpu
    from snuggrad.runtime.opencl.device import find

    return not find()[int(device.name.partition(":")[2])]


def _flush_bytes(target: Target) -> int:
    """Enough bytes to flush the cache. OpenCL drivers may report only a GPU's L1 size."""
    return 2 * max(target.cache_bytes, 64 << 20 if target.language == "opencl" else 1 << 20)


@dataclass(frozen=True)
class _ReadAndMultiply(Config):
    """Each thread reads once for each of the kernel's rows, then multiplies for each column."""

    groups: int
    threads: int
    lanes: int

    CHOICES: ClassVar = {}

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return True

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        if target.capabilities.uses_thread_pool:
            return cls(8 * target.cores, 1, target.vector_bytes // 4)
        return cls(8 * target.cores, min(256, target.max_threads), 4)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        return True

    def build(self, frame: Frame) -> None:
        code, anchor, (data, out) = frame.code, frame.kernel.anchor_as(Map), frame.operands
        group, thread = code.launch(self.groups, self.threads)
        own, step = thread * self.lanes + lane(self.lanes), self.threads * self.lanes
        sums = [code.register(code.load(data, own + n), float32, self.lanes) for n in range(CHAINS)]
        factor = code.load(data, own + CHAINS)
        with code.loop(anchor.row.extent) as turn:
            first = (group * anchor.row.extent + turn) * LOADS * step + own
            for n, total in enumerate(sums[:LOADS]):
                code.assign(total, code.add(code.read(total), code.load(data, first + n * step)))
        with code.loop(anchor.column.extent, unroll=4):
            for total in sums:
                code.assign(total, code.multiply_add(code.read(total), factor, factor))
        result = code.read(sums[0])
        for total in sums[1:]:
            result = code.add(result, code.read(total))
        code.store(out, group * step + own, result)


class Probe:
    def __init__(self, device: Device) -> None:
        target, rows, columns = device.target, symbol("a", 0, 1 << 20), symbol("b", 0, 1 << 20)
        anchor = Map(counter("row", rows), counter("column", columns))
        operands = (Operand(float32, 1),) * 2
        kernel = Kernel(anchor, operands, (Literal(float32, 0),), (Store(1, 0, 0),))
        knobs = _ReadAndMultiply.default(kernel, target)
        self.device, self.source = device, generate(kernel, knobs, target)
        self.loaded = device.compile(self.source)
        self.lanes = knobs.groups * knobs.threads * knobs.lanes
        self.turns = -(-_flush_bytes(target) // (4 * LOADS * self.lanes))
        self.data = Buffer(device, self.turns * LOADS * self.lanes, float32)
        self.data.write(np.full(self.data.size, 0.5, np.float32))
        self.out, self.numbers = Buffer(device, self.lanes, float32), list[Buffer]()
        self.flush = self._replay(self.turns, 0)

    def measure(self) -> Roofline:
        """Each figure is the best of several, since noise only ever slows."""

        def seconds(replay: Replay) -> float:
            return max(min(replay.time() for _ in range(7)), 1e-9)

        launch = seconds(self._replay(0, 0, count=32, groups=1)) / 32
        count = max(min(round(1e-3 / seconds(self.flush)), 16), 1)
        reading = seconds(self._replay(self.turns, 0, count)) / count
        turns = min(max(round(256 * 2e-3 / seconds(self._replay(0, 256))), 256), 1 << 20)
        multiplying = seconds(self._replay(0, turns))
        return Roofline(
            launch,
            self.data.nbytes / max(reading - launch, reading / 2),
            2 * CHAINS * self.lanes * turns / multiplying,
        )

    def _replay(self, reads: int, multiplies: int, count: int = 1, groups: int = 0) -> Replay:
        for number in (reads, multiplies):
            self.numbers.append(Buffer(self.device, 1, int64))
            self.numbers[-1].write(np.array([number]))
        regions = [Region(x.block, 0) for x in (self.data, self.out, *self.numbers[-2:])]
        source = dataclasses.replace(self.source, groups=groups or self.source.groups)
        return self.device.record([Launch(source, self.loaded, regions)] * count)
