"""The portable GEMM for GPUs, with no tensor cores (SIMT)."""

from __future__ import annotations

import itertools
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
from snuggrad.loops.ir import lane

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

    FORMER_KNOBS: ClassVar = {"depth": "block_k"}
    CHOICES: ClassVar = {
        "block_rows": powers_of_two(4, 256),
        "block_columns": powers_of_two(4, 256),
        "thread_rows": powers_of_two(1, 16),
        "thread_columns": powers_of_two(1, 16),
        "block_k": powers_of_two(4, 64),
        "buffers": (1, 2),
        "side_by_side": powers_of_two(2, 32),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return not target.capabilities.uses_thread_pool and isinstance(kernel.anchor, Contraction)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        shapes = [(128, 128, 8, 8, 8), (128, 64, 8, 4, 16), (64, 64, 4, 4, 16), (32, 64, 4, 4, 16)]
        shapes += [(32, 32, 2, 4, 32), (16, 32, 2, 2, 32), (16, 16, 2, 4, 8), (4, 4, 4, 4, 4)]
        if target.capabilities.has_large_register_file:
            shapes.append((128, 128, 8, 16, 16))

        def time(c: TiledMatmul) -> float:
            """Blocks on the busiest core, each paying for its products and for its loads."""
            blocks = waves(kernel, target, c.block_rows, c.block_columns)
            step = c.thread_rows * c.thread_columns + 2 * (c.thread_rows + c.thread_columns)
            return max(blocks * max(c.threads, 32), 256) * step

        return min((c for s in shapes if (c := cls(*s, 2, 16)).fits(kernel, target)), key=time)

    @property
    def threads(self) -> int:
        return self.block_rows // self.thread_rows * (self.block_columns // self.thread_columns)

    def fits(self, kernel: Kernel, target: Target) -> bool:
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
        wide = min(self.side_by_side, threads[1])
        across, own_row, within_row = unflatten(code.thread, (threads[1] // wide, threads[0], wide))
        rows = _owned(own_row, threads[0], self.thread_rows)
        columns = _owned(across * wide + within_row, threads[1], self.thread_columns)
        lanes = min(self.thread_rows, 4), min(self.thread_columns, 4)

        def accumulate(buffer: Size) -> None:
            with code.loop(self.block_k, unroll=min(self.block_k, 16)) as k:
                lefts = [left.read(buffer, k, row + lane(lanes[0])) for row in rows]
                rights = [right.read(buffer, k, column + lane(lanes[1])) for column in columns]
                for (n, vector), total in sums.items():
                    factor = code.shuffle([lefts[n // lanes[0]]], [n % lanes[0]])
                    code.assign(total, code.multiply_add(factor, rights[vector], code.read(total)))

        with block.unless_idle():
            places = itertools.product(range(self.thread_rows), range(len(columns)))
            sums = {place: code.register(0, sum_dtype(frame.kernel), lanes[1]) for place in places}
            block.sweep(left, right, accumulate)
            for (n, vector), total in sums.items():
                row = rows[n // lanes[0]] + n % lanes[0]
                block.finish(row, columns[vector] + lane(lanes[1]), code.read(total))


def _owned(thread: Size, threads: int, share: int) -> list[Size]:
    """Threads' vectors are interleaved, so that adjacent threads read adjacent ones."""
    lanes = min(share, 4)
    return [(n * threads + thread) * lanes for n in range(share // lanes)]
