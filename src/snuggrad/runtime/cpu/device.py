"""The `cpu` device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from snuggrad.core import system
from snuggrad.core.errors import CompileError
from snuggrad.core.settings import settings
from snuggrad.core.target import Target
from snuggrad.generators.source import Source
from snuggrad.runtime.cpu import pool
from snuggrad.runtime.cpu.compiler import LLVM_LOCK, Compiler, Linked, Processor
from snuggrad.runtime.device import Launch, Loaded, Region, Replay
from snuggrad.runtime.host import HostDevice
from snuggrad.runtime.kernels import BINARIES


class CpuDevice(HostDevice):
    compiles_in_parallel = False  # llvmlite takes one call at a time

    def __init__(self) -> None:
        self._compiler, self._growth = Compiler(), 0
        super().__init__("cpu", describe(self._compiler.processor), self._compiler.identity)

    @property
    def target(self) -> Target:
        return (
            _with_cores(self._target, threads) if (threads := settings().threads) else self._target
        )

    @functools.cached_property
    def pool(self) -> pool.Pool:
        key = self.compiler + (source := pool.source_for(self._compiler.processor.triple))
        if binary := BINARIES.get(key):
            with contextlib.suppress(CompileError):  # a binary that cannot be linked is a miss
                return pool.Pool(self._compiler.link(binary, "run", "work"))
        BINARIES.put(key, binary := self._compiler.compile(source))
        return pool.Pool(self._compiler.link(binary, "run", "work"))

    def allocate(self, nbytes: int) -> int:
        self._growth += nbytes
        if self._growth >= 4 << 20:  # drop LLVM's pages before the process grows
            self._growth = 0
            self._compiler.release_pages()
        return super().allocate(nbytes)

    def compile(self, source: Source) -> Loaded:
        return self.load(source, self._compiler.compile(source.text))

    def load(self, source: Source, binary: bytes) -> Loaded:
        _ = self.pool  # built later, it would page LLVM back in while the arena is live
        return Loaded(self._compiler.link(binary, source.name), lambda: binary)

    def load_all(self, names: Sequence[str], binary: bytes) -> list[Loaded]:
        """The kernels of these names, from one object file."""
        linked = self._compiler.link(binary, *names)
        return [Loaded(Linked((x,), linked.library), lambda: binary) for x in linked.addresses]

    def assembly(self, source: Source) -> str:
        return self._compiler.assembly(source.text)

    def record(self, launches: Sequence[Launch]) -> Replay:
        return _Table(self, launches)

    def fork_locks(self) -> list[Any]:
        return [*super().fork_locks(), LLVM_LOCK]

    def after_fork(self) -> None:
        super().after_fork()
        if "pool" in vars(self):
            self.pool = pool.Pool(self.pool.linked)


class _Table(Replay):
    """The table of launches, in the layout that the thread pool reads."""

    def __init__(self, device: CpuDevice, launches: Sequence[Launch]) -> None:
        self.device, self.code = device, [launch.loaded for launch in launches]
        tasks = max(launch.source.groups for launch in launches)
        self.threads = min(device.target.cores, tasks, pool.MAX_THREADS)
        self.starts = [0, *itertools.accumulate(len(launch.arguments) for launch in launches)]
        self.buffers = np.array([_address(r) for x in launches for r in x.arguments], np.int64)
        rows = [
            (
                launch.loaded.handle.addresses[0],
                self.buffers.ctypes.data + 8 * start,
                launch.source.groups,
            )
            for launch, start in zip(launches, self.starts, strict=False)
        ]
        self.table = np.array(rows, np.int64)
        self.address = self.table.ctypes.data

    def run(self) -> None:
        self.device.pool.run(self.address, len(self.code), self.threads)

    def repeat(self, times: int) -> None:
        self.device.pool.run(self.address, len(self.code), self.threads, times)

    def rebind(self, launch: int, argument: int, region: Region) -> None:
        self.buffers[self.starts[launch] + argument] = _address(region)

    def time(self) -> float:
        start = time.perf_counter()
        self.run()
        return time.perf_counter() - start


def _address(region: Region) -> int:
    address: int = region.block.handle
    return address + region.offset


@functools.cache
def _with_cores(target: Target, cores: int) -> Target:
    return dataclasses.replace(target, cores=cores)


def describe(processor: Processor) -> Target:
    features = processor.features.split(",")
    is_x86 = "+sse2" in features
    vector_bytes = 64 if "+avx512vl" in features else 32 if "+avx" in features else 16
    core_cache, last_cache = system.cache_bytes()
    memory = system.usable_memory()
    return Target(
        language="llvm",
        name=processor.name,
        architecture=processor.name,
        cores=system.usable_cores(),
        memory_bytes=memory,
        max_buffer_bytes=memory,
        cache_bytes=last_cache,
        core_cache_bytes=core_cache,
        local_bytes=pool.SCRATCH_BYTES,
        vector_bytes=vector_bytes,
        vector_registers=16 if is_x86 and vector_bytes < 64 else 32,
        has_vnni=("+avx512vnni" if vector_bytes == 64 else "+avxvnni") in features,
        has_pmaddubsw={64: "+avx512bw", 32: "+avx2", 16: "+ssse3"}[vector_bytes] in features,
        has_sdot="+dotprod" in features,
        has_bfloat16_dot="+avx512bf16" in features and processor.name.startswith("znver"),
        has_fma=not is_x86 or "+fma" in features or "+fma4" in features,
        converts_float16=not is_x86 or "+f16c" in features,
    )
