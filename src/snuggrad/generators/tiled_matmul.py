"""The portable GPU matmul family, in plain arithmetic."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.index import Size, ceil_divide, divide, high
from snuggrad.core.shapes import unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel
from snuggrad.generators.config import Config, length_of, powers_of_two, unless_idle
from snuggrad.generators.contraction import Side, finish, sides_of, sum_dtype
from snuggrad.generators.points import Frame
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Register, Value, lane

PADDING = 4  # elements after each staged row, so that transposing stores spread over the banks


@dataclass(frozen=True)
class TiledMatmul(Config):
    """Each work-group stages a slab of both operands in local memory; each thread owns a tile.

    The next slab is loaded into registers while this one is multiplied.
    """

    block_rows: int
    block_columns: int
    thread_rows: int
    thread_columns: int
    depth: int  # terms staged at a time
    buffers: int  # with two, one barrier for each slab is enough

    CHOICES: ClassVar = {
        "block_rows": powers_of_two(4, 256),
        "block_columns": powers_of_two(4, 256),
        "thread_rows": powers_of_two(1, 16),
        "thread_columns": powers_of_two(1, 16),
        "depth": powers_of_two(4, 64),
        "buffers": (1, 2),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return not target.is_cpu and isinstance(kernel.anchor, Contraction)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Contraction)
        shapes = [(128, 128, 8, 8, 8), (128, 64, 8, 4, 16), (64, 64, 4, 4, 16), (32, 64, 4, 4, 16)]
        shapes += [(32, 32, 2, 4, 32), (16, 32, 2, 2, 32), (16, 16, 2, 4, 8), (4, 4, 4, 4, 4)]

        def time(c: TiledMatmul) -> float:
            """Blocks on the busiest core, each paying for its products and for its loads."""
            down = -(-length_of(anchor.row) // c.block_rows)
            blocks = (
                length_of(anchor.batch) * down * -(-length_of(anchor.column) // c.block_columns)
            )
            step = c.thread_rows * c.thread_columns + 2 * (c.thread_rows + c.thread_columns)
            return max(-(-blocks // target.cores) * max(c.threads, 32), 256) * step

        return min((c for s in shapes if (c := cls(*s, 2)).fits(kernel, target)), key=time)

    @property
    def threads(self) -> int:
        return self.block_rows // self.thread_rows * (self.block_columns // self.thread_columns)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        itemsize, edges = sum_dtype(kernel).itemsize, self.block_rows + self.block_columns
        staged = self.buffers * self.depth * (edges + 2 * PADDING) * itemsize + 128
        if not 1 <= self.threads <= target.max_threads or staged > target.local_bytes:
            return False
        held = self.thread_rows * self.thread_columns + self.depth * edges // self.threads
        registers = held * max(itemsize // 4, 1) + 32
        return registers <= min(224, 65536 // self.threads)

    def build(self, frame: Frame) -> None:
        code, dtype = frame.code, sum_dtype(frame.kernel)
        anchor = frame.kernel.anchor_as(Contraction)
        grid = (
            anchor.batch.extent,
            ceil_divide(anchor.row.extent, self.block_rows),
            ceil_divide(anchor.column.extent, self.block_columns),
        )
        blocks = grid[0] * grid[1] * grid[2]
        group, thread = code.launch(high(blocks), self.threads)
        batch, down, across = unflatten(group, grid)
        own_row, own_column = divide(thread, self.block_columns // self.thread_columns)
        sides = sides_of(frame)
        left = _Staged(self, sides[0], batch, down, self.block_rows, own_row, self.thread_rows)
        right = _Staged(
            self, sides[1], batch, across, self.block_columns, own_column, self.thread_columns
        )
        with unless_idle(code, blocks - 1 - group):
            places = itertools.product(range(self.thread_rows), range(len(right.owned)))
            sums = {place: code.register(0, dtype, right.lanes) for place in places}
            for side in (left, right):
                side.stage(side.fetch(0), buffer=0)
            code.barrier()
            with code.loop(ceil_divide(anchor.depth.extent, self.depth)) as slab:
                fetched = left.fetch(slab + 1), right.fetch(slab + 1)
                self.accumulate(code, sums, left, right, slab % self.buffers)
                if self.buffers == 1:
                    code.barrier()
                for side, values in zip((left, right), fetched, strict=True):
                    side.stage(values, (slab + 1) % self.buffers)
                code.barrier()
            for (n, vector), total in sums.items():
                row = left.first + left.owned[n // left.lanes] + n % left.lanes
                column = right.first + right.owned[vector] + lane(right.lanes)
                finish(frame, batch, row, column, code.read(total))

    def accumulate(
        self,
        code: Builder,
        sums: dict[tuple[int, int], Register],
        left: _Staged,
        right: _Staged,
        buffer: Size,
    ) -> None:
        with code.loop(self.depth, unroll=min(self.depth, 16)) as term:
            lefts, rights = left.read(buffer, term), right.read(buffer, term)
            for (n, vector), total in sums.items():
                factor = code.shuffle([lefts[n // left.lanes]], [n % left.lanes])
                code.assign(total, code.multiply_add(factor, rights[vector], code.read(total)))


class _Staged:
    """One operand's slab in local memory, laid out as [buffer][term][row or column]."""

    def __init__(
        self,
        knobs: TiledMatmul,
        side: Side,
        batch: Size,
        block: Size,
        size: int,
        own: Size,
        share: int,
    ) -> None:
        self.side, self.code, self.batch, self.depth = side, side.frame.code, batch, knobs.depth
        self.first, self.pitch, self.lanes = block * size, size + PADDING, min(share, 4)
        self.memory = self.code.local(
            sum_dtype(side.frame.kernel), knobs.buffers * self.depth * self.pitch
        )
        # A thread's vectors are spread out, so that neighbouring threads read neighbouring ones.
        self.owned = [(n * (size // share) + own) * self.lanes for n in range(share // self.lanes)]
        width = max(min(4, size * self.depth // knobs.threads), 1)
        self.places: list[tuple[Size, Size]] = []  # the (outer, term) that this thread carries
        for start in range(0, size * self.depth, knobs.threads * width):
            element = (start + self.code.thread * width + lane(width)) % (size * self.depth)
            if side.is_depth_contiguous:
                self.places.append(divide(element, self.depth))
            else:
                self.places.append(divide(element, size)[::-1])

    def fetch(self, slab: Size) -> list[Value]:
        start = slab * self.depth
        return [self.side.load(self.batch, self.first + o, start + t) for o, t in self.places]

    def stage(self, values: list[Value], buffer: Size) -> None:
        for (outer, term), value in zip(self.places, values, strict=True):
            self.code.store(self.memory, (buffer * self.depth + term) * self.pitch + outer, value)

    def read(self, buffer: Size, term: Size) -> list[Value]:
        row = (buffer * self.depth + term) * self.pitch
        return [self.code.load(self.memory, row + outer + lane(self.lanes)) for outer in self.owned]
