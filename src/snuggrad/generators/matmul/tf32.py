"""float32 GEMM on tensor cores, for users who allow its operands to be rounded to TF32."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, divide
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel
from snuggrad.generators.config import Config
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul.gpu_tiles import BlockTile, KTile, waves
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Value, lane

PADDING = 8  # against bank conflicts among the four positions along K that a warp reads
SQUARE = 32  # rows and columns: two fragments down and four across


@dataclass(frozen=True)
class Tf32Matmul(Config):
    """Each warp owns some squares of the result.

    Their rows and columns are assigned to the fragments so that a thread reads four adjacent
    elements at a time, and ends with four rows of eight adjacent columns.
    """

    block_rows: int
    block_columns: int
    warp_rows: int
    warp_columns: int
    block_k: int

    FORMER_KNOBS: ClassVar = {"depth": "block_k"}
    CHOICES: ClassVar = {
        "block_rows": (32, 64, 128, 256),
        "block_columns": (32, 64, 128, 256),
        "warp_rows": (32, 64),
        "warp_columns": (32, 64),
        "block_k": (8, 16, 32),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor
        return (
            target.uses_tf32
            and isinstance(anchor, Contraction)
            and kernel.values[anchor.left].dtype is float32
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        def time(c: Tf32Matmul) -> int:
            one = c.block_rows * c.block_columns + 64 * (c.block_rows + c.block_columns)
            return waves(kernel, target, c.block_rows, c.block_columns) * one * max(4 // c.warps, 1)

        shapes = [(128, 128, 64, 64), (64, 128, 32, 64), (64, 64, 32, 32), (32, 32, 32, 32)]
        return min((c for s in shapes if (c := cls(*s, 16)).fits(kernel, target)), key=time)

    @property
    def warps(self) -> int:
        return self.block_rows // self.warp_rows * (self.block_columns // self.warp_columns)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        staged = 2 * self.block_k * (self.block_rows + self.block_columns + 2 * PADDING) * 4 + 128
        return 1 <= self.warps <= min(8, target.max_threads // intrinsics.WARP) and (
            staged <= target.local_bytes
        )

    def build(self, frame: Frame) -> None:
        code = frame.code
        block = BlockTile(frame, self.block_rows, self.block_columns, self.warps * intrinsics.WARP)
        left, right = block.staged(self.block_k, 2, PADDING)
        warp, own = divide(code.thread, intrinsics.WARP)
        down, across = divide(warp, self.block_columns // self.warp_columns)
        line, quarter = divide(own, 4)
        rows = [down * self.warp_rows + n for n in range(0, self.warp_rows, SQUARE)]
        columns = [across * self.warp_columns + n for n in range(0, self.warp_columns, SQUARE)]

        def read(k_tile: KTile, buffer: Size, k: int, first: Size) -> list[Value]:
            outer = first + 4 * line + lane(4)
            return [k_tile.read(buffer, k + quarter + further, outer) for further in (0, 4)]

        def accumulate(buffer: Size) -> None:
            for k in range(0, self.block_k, 8):
                lefts = {row: read(left, buffer, k, row) for row in rows}
                rights = {column: read(right, buffer, k, column) for column in columns}
                for (row, i, column, j), total in sums.items():
                    factor = code.shuffle(lefts[row], (i, i + 1, i + 4, i + 5))
                    intrinsics.mma_tf32(
                        code, total, factor, code.shuffle(rights[column], (j, j + 4))
                    )

        with block.unless_idle():
            places = itertools.product(rows, (0, 2), columns, range(4))
            sums = {place: code.register(0, float32, 4) for place in places}
            block.sweep(left, right, accumulate, lambda x: intrinsics.rounded_to_tf32(code, x))
            for row, n, column in itertools.product(rows, range(4), columns):
                fragments = [code.read(sums[row, n & 2, column, j]) for j in range(4)]
                picks = (4 * j + 2 * (n & 1) + pair for pair in (0, 1) for j in range(4))
                at = row + 4 * line + n, column + 8 * quarter + lane(8)
                block.finish(*at, code.shuffle(fragments, picks))
