"""A GEMM with no local memory, for devices whose caches do as well: CPUs and phones' GPUs."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.index import ceil_divide, divide, high
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel
from snuggrad.generators.config import (
    Config,
    length_of,
    powers_of_two,
    round_down_power,
    round_up_power,
)
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul.operands import finish, sides_of, sum_dtype
from snuggrad.loops.ir import lane

MAX_SUMS = 128  # in one thread


@dataclass(frozen=True)
class DirectMatmul(Config):
    """Each thread reads its own operands, for a tile of `rows` by `vectors` vectors.

    Consecutive threads go down `height` tiles, then across.
    """

    rows: int
    vectors: int
    lanes: int
    height: int
    unroll: int
    threads: int

    CHOICES: ClassVar = {
        "rows": (1, 2, 4, 6, 8),
        "vectors": (1, 2, 4),
        "lanes": powers_of_two(1, 16),
        "height": (1, 4, 16, 64),
        "unroll": (1, 2, 4),
        "threads": powers_of_two(1, 256),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return not target.capabilities.uses_thread_pool and isinstance(kernel.anchor, Contraction)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Contraction)
        lanes = min(target.vector_bytes // 4, round_up_power(length_of(anchor.column)), 16)
        threads = min(64, round_down_power(target.max_threads))
        return cls(min(4, round_up_power(length_of(anchor.row))), 1, lanes, 16, 1, threads)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        sums = self.rows * self.vectors * self.lanes
        return sums <= MAX_SUMS and self.threads <= target.max_threads

    def build(self, frame: Frame) -> None:
        code, anchor = frame.code, frame.kernel.anchor_as(Contraction)
        (left, right), width = sides_of(frame), self.vectors * self.lanes
        tile_rows = ceil_divide(anchor.row.extent, self.rows * self.height)
        tile_columns = ceil_divide(anchor.column.extent, width)
        tiles = high(anchor.batch.extent * tile_rows * tile_columns) * self.height
        group, thread = code.launch(-(-tiles // self.threads), self.threads)
        place, down = divide(group * self.threads + thread, self.height)
        batch, within_batch = divide(place, tile_rows * tile_columns)
        tile_row, tile_column = divide(within_batch, tile_columns)
        rows = [(tile_row * self.height + down) * self.rows + n for n in range(self.rows)]
        columns = [
            tile_column * width + n * self.lanes + lane(self.lanes) for n in range(self.vectors)
        ]
        sums = {
            pair: code.register(0, sum_dtype(frame.kernel), self.lanes)
            for pair in itertools.product(range(self.rows), range(self.vectors))
        }
        with code.loop(anchor.k.extent, unroll=self.unroll) as k:
            lefts = [left.load(batch, row, k) for row in rows]
            rights = [right.load(batch, column, k) for column in columns]
            for (n, m), total in sums.items():
                code.assign(total, code.multiply_add(lefts[n], rights[m], code.read(total)))
        for (n, m), total in sums.items():
            finish(frame, batch, rows[n], columns[m], code.read(total))
