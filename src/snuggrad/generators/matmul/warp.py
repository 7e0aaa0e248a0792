"""GEMM of 16-bit floats with `mma.sync` (sm_75 and later), for operands of any kind."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32, uint32
from snuggrad.core.index import Size, Var, ceil_divide, divide, minimum, within
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel, Ref
from snuggrad.generators.config import Config, length_of
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu.mma_tiles import STAGING_BYTES, Epilogue, FragmentRow
from snuggrad.generators.gpu.shared_tile import (
    WHOLE,
    SharedTile,
    Staged,
    is_read_in_pieces,
    store_staged,
)
from snuggrad.generators.matmul.gpu_tiles import BlockTile, waves
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Register, Value

BAND = 8  # rows of blocks that are taken together
MAX_WARP_TILE = 48 * 96  # the elements whose sums leave a thread enough registers
# Each with its block, its warp's tile, and its K tile and stages, which fit 99 KB.
SHAPES = [
    (128, 256, 64, 64, 64, 2),
    (192, 192, 48, 96, 64, 2),
    (128, 128, 64, 64, 64, 3),
    (96, 192, 48, 96, 32, 4),
    (128, 128, 64, 64, 32, 3),
    (128, 128, 64, 32, 32, 3),
    (64, 128, 32, 64, 64, 3),
    (64, 128, 32, 32, 32, 3),
    (64, 64, 32, 32, 64, 3),
    (32, 64, 16, 32, 64, 3),
    (16, 32, 16, 32, 32, 3),
]


@dataclass(frozen=True)
class WarpMatmul(Config):
    """K tiles pass through a multi-stage pipeline, and each warp owns a tile."""

    block_rows: int
    block_columns: int
    warp_rows: int
    warp_columns: int
    block_k: int
    stages: int

    FORMER_KNOBS: ClassVar = {"depth": "block_k"}
    CHOICES: ClassVar = {
        "block_rows": (16, 32, 64, 96, 128, 192, 256),
        "block_columns": (32, 64, 96, 128, 192, 256),
        "warp_rows": (16, 32, 48, 64),
        "warp_columns": (32, 64, 96),
        "block_k": (16, 32, 64),
        "stages": (2, 3, 4, 5, 6),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor
        return isinstance(anchor, Contraction) and target.has_mma_for(
            kernel.values[anchor.left].dtype
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        k = length_of(kernel.anchor_as(Contraction).k)

        def time(c: WarpMatmul) -> float:
            blocks = waves(kernel, target, c.block_rows, c.block_columns)
            one = c.block_rows * c.block_columns + 96 * (c.block_rows + c.block_columns)
            # A block that fills its core has no other to hide its prologue and epilogue behind.
            ends = 128 if c.block_rows * c.block_columns >= 128 * 256 else 0
            return blocks * one * (k + ends) * max(4 // c.warps, 1)

        is_async = target.capabilities.has_async_copy
        configs = [cls(*x) if is_async else cls(*x[:5], stages=2) for x in SHAPES]
        fitting = [c for c in configs if c.fits(kernel, target)]
        return min([c for c in fitting if c.registers(kernel, target) <= 224] or fitting, key=time)

    def registers(self, kernel: Kernel, target: Target) -> int:
        """For a thread's sums, the squares of two steps, and what it stages of a K tile."""
        anchor = kernel.anchor_as(Contraction)
        count = self.warp_rows * self.warp_columns + 16 * (self.warp_rows + self.warp_columns)
        for ref, axis, size in self._sides(anchor):
            if not is_read_in_pieces(kernel, ref, axis, anchor.k):
                count += 2 * size * self.block_k // self.warps
            elif not target.capabilities.has_async_copy:
                count += size * self.block_k // 2 // self.warps
        return count // intrinsics.WARP

    def _sides(self, anchor: Contraction) -> list[tuple[Ref, Var, int]]:
        return [
            (anchor.left, anchor.row, self.block_rows),
            (anchor.right, anchor.column, self.block_columns),
        ]

    @property
    def warps(self) -> int:
        return self.block_rows // self.warp_rows * (self.block_columns // self.warp_columns)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        tiles = self.stages * (self.block_rows + self.block_columns) * self.block_k * 2
        return (
            not (self.block_rows % self.warp_rows or self.block_columns % self.warp_columns)
            and self.warp_rows * self.warp_columns <= MAX_WARP_TILE
            and 1 <= self.warps <= min(8, target.max_threads // intrinsics.WARP)
            and max(tiles, self.warps * STAGING_BYTES) <= target.local_bytes
        )

    def build(self, frame: Frame) -> None:
        code, anchor = frame.code, frame.kernel.anchor_as(Contraction)
        threads = self.warps * intrinsics.WARP
        block = BlockTile(frame, self.block_rows, self.block_columns, threads, BAND, resident=1)
        down, across = divide(
            code.thread // intrinsics.WARP, self.block_columns // self.warp_columns
        )
        rows = [down * self.warp_rows + n for n in range(0, self.warp_rows, 16)]
        columns = [across * self.warp_columns + n for n in range(0, self.warp_columns, 16)]
        with code.overlaid():
            epilogue = Epilogue(frame, anchor.row, anchor.column, self.warps)
        with block.unless_idle():
            sums = self._main_loop(block, rows, columns)
            intrinsics.wait_for_copies(code, 0)
            code.barrier()
            corner = {anchor.batch: block.batch, anchor.column: block.column + columns[0]}
            fragment_rows = []
            for row, fragments in zip(rows, sums, strict=True):
                joined = code.shuffle([*map(code.read, fragments)], range(4 * len(fragments)))
                fragment_rows.append(FragmentRow(corner | {anchor.row: block.row + row}, joined))
            epilogue.run(fragment_rows, frame.kernel.stores, prefetch=1)

    def _main_loop(
        self, block: BlockTile, rows: list[Size], columns: list[Size]
    ) -> list[list[Register]]:
        """Each step along K loads its squares, and multiplies those of the step before it.

        So the tensor cores have work while the first loads after a barrier are on their way.
        """
        code, anchor, steps = block.code, block.anchor, self.block_k // 16
        tiles = left, right = [
            SharedTile(
                block.frame, ref, {axis: size, anchor.k: self.block_k}, anchor.k, self.stages
            )
            for ref, axis, size in self._sides(anchor)
        ]
        # cp.async runs all the other stages ahead. Loads through registers run one ahead.
        copied, loaded = ([x for x in tiles if x.is_copied == wanted] for wanted in (True, False))
        k_tiles = ceil_divide(anchor.k.extent, self.block_k)

        def fetch(
            some: list[SharedTile], k_tile: Size, turn: Size, share: slice = WHOLE
        ) -> list[Staged]:
            corner, staged = {anchor.batch: block.batch, anchor.k: k_tile * self.block_k}, []
            for tile in some:
                own = {anchor.row: block.row} if tile is left else {anchor.column: block.column}
                staged += tile.fetch(corner | own, turn % self.stages, share=share)
            return staged

        def multiply(squares: list[Value]) -> None:
            lefts, rights = squares[: len(rows)], squares[len(rows) :]
            intrinsics.mma(code, sums, lefts, rights, left.memory.dtype)

        with code.when(block.is_needed - 1):
            for first in range(self.stages - 1):
                fetch(copied, first, first)
                intrinsics.commit_copies(code)
            store_staged(code, fetch(loaded, 0, 0))
        sums = [[code.register(0, float32, 4) for _ in range(2 * len(columns))] for _ in rows]
        carried = [code.register(0, uint32, 4) for _ in (*rows, *columns)]
        with code.loop(k_tiles * block.is_needed) as k_tile:
            following = within(minimum(k_tile + 1, k_tiles - 1), k_tiles)  # it needs no mask
            staged = fetch(loaded, following, k_tile + 1)
            intrinsics.wait_for_copies(code, self.stages - 2)
            code.barrier()
            stage, ahead = k_tile % self.stages, k_tile + self.stages - 1
            squares = [*map(code.read, carried)]
            if self.stages == 2:  # the copies have only this turn to arrive
                fetch(copied, ahead, ahead)
            for step in range(steps):
                before = squares
                squares = [left.square(stage, row, 16 * step) for row in rows]
                squares += [right.right_square(stage, column, 16 * step) for column in columns]
                if self.stages > 2:
                    fetch(copied, ahead, ahead, slice(step, None, steps))
                multiply(before)
            intrinsics.commit_copies(code)
            store_staged(code, staged)
            for register, square in zip(carried, squares, strict=True):
                code.assign(register, square)
        multiply([*map(code.read, carried)])
        return sums
