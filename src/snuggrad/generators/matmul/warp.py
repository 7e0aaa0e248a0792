"""GEMM of 16-bit floats with `mma.sync` (sm_80 and later), for operands of any kind."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, ceil_divide, divide
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel
from snuggrad.generators.config import Config
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu.mma_tiles import STAGING_BYTES, Epilogue, FragmentRow, SharedTile
from snuggrad.generators.matmul.gpu_tiles import BlockTile, waves
from snuggrad.loops import intrinsics


@dataclass(frozen=True)
class WarpMatmul(Config):
    """K tiles pass through a multi-stage cp.async pipeline, and each warp owns a tile."""

    block_rows: int
    block_columns: int
    warp_rows: int
    warp_columns: int
    block_k: int
    stages: int

    FORMER_KNOBS: ClassVar = {"depth": "block_k"}
    CHOICES: ClassVar = {
        "block_rows": (16, 32, 64, 128, 256),
        "block_columns": (32, 64, 128, 256),
        "warp_rows": (16, 32, 64),
        "warp_columns": (32, 64),
        "block_k": (16, 32, 64),
        "stages": (2, 3, 4),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor
        return (
            target.has_mma
            and isinstance(anchor, Contraction)
            and kernel.values[anchor.left].dtype.is_half
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        shapes = [
            (128, 128, 64, 32, 32),
            (64, 128, 32, 32, 32),
            (64, 64, 32, 32, 64),
            (32, 64, 16, 32, 64),
            (16, 32, 16, 32, 32),
        ]

        def time(c: WarpMatmul) -> int:
            blocks = waves(kernel, target, c.block_rows, c.block_columns)
            one = c.block_rows * c.block_columns + 64 * (c.block_rows + c.block_columns)
            return blocks * one * max(4 // c.warps, 1)

        return min((c for s in shapes if (c := cls(*s, 3)).fits(kernel, target)), key=time)

    @property
    def warps(self) -> int:
        return self.block_rows // self.warp_rows * (self.block_columns // self.warp_columns)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        k_tile = (self.block_rows + self.block_columns + 16) * (self.block_k + 8) * 2
        nbytes = self.stages * k_tile + self.warps * STAGING_BYTES
        return (
            1 <= self.warps <= min(8, target.max_threads // intrinsics.WARP)
            and nbytes <= target.local_bytes
        )

    def build(self, frame: Frame) -> None:
        code, anchor = frame.code, frame.kernel.anchor_as(Contraction)
        block = BlockTile(frame, self.block_rows, self.block_columns, self.warps * intrinsics.WARP)
        batch, row, column, thread = block.batch, block.row, block.column, code.thread
        warp_down, warp_across = divide(
            thread // intrinsics.WARP, self.block_columns // self.warp_columns
        )
        own_row, own_column = warp_down * self.warp_rows, warp_across * self.warp_columns
        left, right = (
            SharedTile(frame, ref, {axis: size, anchor.k: self.block_k}, anchor.k, self.stages)
            for ref, axis, size in (
                (anchor.left, anchor.row, self.block_rows),
                (anchor.right, anchor.column, self.block_columns),
            )
        )

        def fetch(k_tile: Size) -> None:
            corner = {anchor.batch: batch, anchor.k: k_tile * self.block_k}
            with code.when(anchor.k.top - k_tile * self.block_k, block.is_needed - 1):
                left.fill(corner | {anchor.row: row}, k_tile % self.stages)
                right.fill(corner | {anchor.column: column}, k_tile % self.stages)
            intrinsics.commit_copies(code)

        with block.unless_idle():
            rows = range(0, self.warp_rows, 16)
            sums = {
                n: [code.register(0, float32, 4) for _ in range(self.warp_columns // 8)]
                for n in rows
            }
            with code.loop(self.stages - 1) as k_tile:
                fetch(k_tile)
            with code.loop(ceil_divide(anchor.k.extent, self.block_k) * block.is_needed) as k_tile:
                intrinsics.wait_for_copies(code, self.stages - 2)
                code.barrier()
                fetch(k_tile + self.stages - 1)
                for k in range(0, self.block_k, 16):
                    columns = range(0, self.warp_columns, 16)
                    squares = [
                        right.right_operands(k_tile % self.stages, own_column + n, k)
                        for n in columns
                    ]
                    for n in rows:
                        factor = left.square(k_tile % self.stages, own_row + n, k)
                        for total, other in zip(sums[n], itertools.chain(*squares), strict=True):
                            intrinsics.mma(code, total, factor, other, left.memory.dtype)
            corner = {anchor.batch: batch, anchor.column: column + own_column}
            fragment_rows = []
            for n in rows:
                joined = code.shuffle([*map(code.read, sums[n])], range(self.warp_columns // 2))
                fragment_rows.append(FragmentRow(corner | {anchor.row: row + own_row + n}, joined))
            Epilogue(frame, anchor.row, anchor.column, self.warps).run(
                fragment_rows, frame.kernel.stores, prefetch=1
            )
