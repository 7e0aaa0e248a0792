"""The portable GEMM for GPUs, with no tensor cores (SIMT)."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.index import Size
from snuggrad.core.shapes import unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel
from snuggrad.generators.config import Config, powers_of_two
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul.gpu_tiles import BlockTile, waves
from snuggrad.generators.matmul.operands import sum_dtype
from snuggrad.loops.ir import Value, lane

PADDING = 4  # elements after each staged row, against bank conflicts in transposing stores


@dataclass(frozen=True)
class TiledMatmul(Config):
    """Each work-group stages a K tile of both operands, and each thread owns a register tile."""

    block_rows: int
    block_columns: int
    thread_rows: int
    thread_columns: int
    block_k: int  # elements along K that are staged at a time
    buffers: int  # with double buffering, one barrier for each K tile is enough
    side_by_side: int  # neighbouring threads that share their rows

    ALLOWS_DEPENDENT_LAUNCH: ClassVar = False
    FORMER_KNOBS: ClassVar = {"depth": "block_k"}
    CHOICES: ClassVar = {
        "block_rows": (4, 8, 16, 32, 64, 96, 128, 192, 256),
        "block_columns": (4, 8, 16, 32, 64, 96, 128, 192, 256),
        "thread_rows": (1, 2, 4, 6, 8, 12, 16),
        "thread_columns": (1, 2, 4, 6, 8, 12, 16),
        "block_k": powers_of_two(4, 64),
        "buffers": (1, 2),
        "side_by_side": powers_of_two(2, 32),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return not target.capabilities.uses_thread_pool and isinstance(kernel.anchor, Contraction)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        if target.capabilities.has_large_register_file:
            configs = [cls(128, 128, 16, 8, 16, 2, 8), cls(192, 192, 12, 12, 16, 2, 8)]
        else:
            configs = [cls(128, 128, 8, 8, 8, 2, 16)]
        shapes = [(128, 64, 8, 8, 16), (64, 64, 8, 4, 16), (64, 32, 8, 4, 16), (32, 32, 4, 4, 32)]
        shapes += [(32, 32, 2, 4, 32), (16, 32, 2, 2, 32), (16, 16, 2, 4, 8), (4, 4, 4, 4, 4)]
        shapes += [(96, 192, 6, 12, 16), (96, 96, 6, 12, 16)]  # where these fill the last wave
        configs += [cls(*shape, 2, 8) for shape in shapes]

        def time(c: TiledMatmul) -> float:
            """Threads on the busiest core, each paying for its products, reads and loads."""
            sums, reads = c.thread_rows * c.thread_columns, c.thread_rows + c.thread_columns
            step = (
                max(sums + 2 * reads, 4 * reads) + 8 * (c.block_rows + c.block_columns) / c.threads
            )
            threads = waves(kernel, target, c.block_rows, c.block_columns) * max(c.threads, 32)
            together = 256 if sums > 96 else 128  # fewer take no less time
            return -(-threads // together) * together * step

        return min((c for c in configs if c.fits(kernel, target)), key=time)

    @property
    def threads(self) -> int:
        return self.block_rows // self.thread_rows * (self.block_columns // self.thread_columns)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        if self.block_rows % self.thread_rows or self.block_columns % self.thread_columns:
            return False
        itemsize, edges = sum_dtype(kernel).itemsize, self.block_rows + self.block_columns
        staged = self.buffers * self.block_k * (edges + 2 * PADDING) * itemsize + 128
        if not 1 <= self.threads <= target.max_threads or staged > target.local_bytes:
            return False
        held = self.thread_rows * self.thread_columns + self.block_k * edges // self.threads
        registers = held * max(itemsize // 4, 1) + 32
        return registers <= min(224, 65536 // self.threads)

    def build(self, frame: Frame) -> None:
        code, block = (
            frame.code,
            BlockTile(frame, self.block_rows, self.block_columns, self.threads),
        )
        left, right = block.staged(self.block_k, self.buffers, PADDING)
        threads = self.block_rows // self.thread_rows, self.block_columns // self.thread_columns
        wide = math.gcd(self.side_by_side, threads[1])
        across, own_row, within_row = unflatten(code.thread, (threads[1] // wide, threads[0], wide))
        rows = _owned(own_row, threads[0], self.thread_rows)
        columns = _owned(across * wide + within_row, threads[1], self.thread_columns)
        lanes = math.gcd(self.thread_rows, 4), math.gcd(self.thread_columns, 4)

        def read(buffer: Size, k: Size) -> list[Value]:
            lefts = [left.read(buffer, k, row + lane(lanes[0])) for row in rows]
            return lefts + [right.read(buffer, k, column + lane(lanes[1])) for column in columns]

        def multiply(vectors: list[Value]) -> None:
            for (n, vector), total in sums.items():
                factor = code.shuffle([vectors[n // lanes[0]]], [n % lanes[0]])
                other = vectors[len(rows) + vector]
                code.assign(total, code.multiply_add(factor, other, code.read(total)))

        def accumulate(buffer: Size) -> None:
            """Each step reads its factors, and multiplies those of the step before it."""
            # In one long run of code, NVIDIA's compiler moves the next tile's loads to the end.
            unroll = 8 if self.thread_rows * self.thread_columns >= 32 else 16
            with code.loop(self.block_k, unroll=min(self.block_k, unroll)) as k:
                vectors = read(buffer, k)
                multiply([*map(code.read, carried)])
                for register, vector in zip(carried, vectors, strict=True):
                    code.assign(register, vector)

        with block.unless_idle():
            places = itertools.product(range(self.thread_rows), range(len(columns)))
            sums = {place: code.register(0, sum_dtype(frame.kernel), lanes[1]) for place in places}
            widths = [lanes[0]] * len(rows) + [lanes[1]] * len(columns)
            carried = [code.register(0, sum_dtype(frame.kernel), n) for n in widths]
            block.sweep(left, right, accumulate)
            multiply([*map(code.read, carried)])
            for (n, vector), total in sums.items():
                row = rows[n // lanes[0]] + n % lanes[0]
                block.finish(row, columns[vector] + lane(lanes[1]), code.read(total))


def _owned(thread: Size, threads: int, share: int) -> list[Size]:
    """Threads' vectors are interleaved, so that adjacent threads read adjacent ones."""
    lanes = math.gcd(share, 4)
    return [(n * threads + thread) * lanes for n in range(share // lanes)]
