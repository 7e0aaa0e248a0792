"""FlashAttention of 16-bit floats with `mma.sync`, for any operands and lengths."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, Var
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.gpu_common import (
    Addition,
    accumulator_count,
    is_key_block,
)
from snuggrad.generators.attention.gpu_fragments import FragmentRowBlock
from snuggrad.generators.attention.operands import is_backward, is_whole
from snuggrad.generators.config import Config, length_of, unless_idle
from snuggrad.generators.frame import Frame, Point
from snuggrad.generators.gpu.mma_tiles import STAGED_COLUMNS, STAGING_BYTES, Epilogue, SharedTile
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Register, Value


def _width(kernel: Kernel) -> int:
    return -(-length_of(kernel.anchor_as(Attention).feature) // STAGED_COLUMNS) * STAGED_COLUMNS


@dataclass(frozen=True)
class WarpAttention(Config):
    """Double buffering: the next block is copied with cp.async while this one is multiplied."""

    warps: int  # each with 16 resident rows
    block: int  # rows that are streamed at a time

    CHOICES: ClassVar = {"warps": (1, 2, 4, 8), "block": (16, 32, 64, 128)}

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return (
            target.has_mma
            and is_whole(kernel)
            and kernel.values[kernel.anchor_as(Attention).operands[0][1]].dtype.is_half
            and cls(1, 16).fits(kernel, target)
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        shapes = ((4, 64), (4, 32), (4, 16), (2, 16), (1, 16))
        return next(c for shape in shapes if (c := cls(*shape)).fits(kernel, target))

    def local_bytes(self, kernel: Kernel) -> int:
        lines = (1 + is_backward(kernel)) * 16 * self.warps + 4 * self.block
        return (lines + 64) * (_width(kernel) + 8) * 2 + self.warps * STAGING_BYTES

    def fits(self, kernel: Kernel, target: Target) -> bool:
        width, resident = _width(kernel), 1 + is_backward(kernel)
        by_column = self.block // 2 if is_key_block(kernel) else 0
        registers = (
            width // 2 * accumulator_count(kernel) + resident * self.block // 2 + by_column + 40
        )
        return (
            self.warps * intrinsics.WARP <= target.max_threads
            and self.local_bytes(kernel) <= target.local_bytes
            and (registers <= 232 or self.block == 16)  # even with spills, tensor cores win
        )

    def build(self, frame: Frame) -> None:
        row_block = _WarpRowBlock(self, frame)
        with unless_idle(frame.code, row_block.room):
            spare_bytes = frame.code.target.local_bytes - self.local_bytes(frame.kernel)
            row_block.skip_hidden_blocks(spare_bytes)
            row_block.run()


class _WarpRowBlock(FragmentRowBlock):
    def __init__(self, knobs: WarpAttention, frame: Frame) -> None:
        self.knobs, self.width = knobs, _width(frame.kernel)
        super().__init__(frame, 16 * knobs.warps, knobs.block)
        self.score_lanes, self.sum_lanes = knobs.block // 2, self.width // 2
        self.resident = self._tiles(self.resident_names, self.row, self.height, copies=1)
        self.streamed = self._tiles(self.streamed_names, self.column, knobs.block, copies=2)
        self.epilogue = Epilogue(frame, self.row, self.anchor.feature, knobs.warps)
        self.dtype = self.resident[0].memory.dtype
        self.held: dict[int, Value] = {}  # the resident tile along K, if registers are spare

    def _tiles(self, names: Sequence[str], axis: Var, size: int, copies: int) -> list[SharedTile]:
        feature = self.anchor.feature
        sizes = {axis: size, feature: self.width}
        return [SharedTile(self.frame, self.parts.refs[x], sizes, feature, copies) for x in names]

    def launch(self, groups: int) -> Size:
        return self.code.launch(groups, self.knobs.warps * intrinsics.WARP)[0]

    def warp_top(self) -> Size:
        return self.code.thread // intrinsics.WARP * 16

    def rows_nearby(self) -> tuple[Size, Size]:
        return self.warp_top(), self.warp_top() + 15

    def start(self) -> None:
        self._fill(self.resident, self.row, self.top, 0)
        self._fetch(0)
        self._wait()
        if len(self.resident) == 1 and self.width <= 128:
            k_steps = range(0, self.width, 16)
            self.held = {k: self.resident[0].square(0, self.warp_top(), k) for k in k_steps}

    def _fill(self, tiles: list[SharedTile], axis: Var, first: Size, copy: Size) -> None:
        page = functools.cache(lambda number: self.pages.of(self.batch, number * self.pages.size))

        def at(axes: Mapping[Var, Size]) -> Point:
            if axis is not self.anchor.key:
                return self.frame.at(axes)
            # In a transposed tile the keys lie along the lanes, and may be on several pages.
            own = (
                page(axes[axis] // self.pages.size) if self.code.lanes_of(axes[axis]) == 1 else None
            )
            return self.parts.at(axes, own, self.key_room(axis, axes[axis]))

        for tile in tiles:
            tile.fill(self.corner(axis, first), copy, at, is_cut_along=axis if self.spans else None)

    def _fetch(self, step: Size) -> None:
        with self.code.when(self.blocks - 1 - step):
            self._fill(self.streamed, self.column, self.left(step), step % 2)
        intrinsics.commit_copies(self.code)

    def _wait(self) -> None:
        intrinsics.wait_for_copies(self.code, 0)
        self.code.barrier()

    def products(self, step: Size) -> list[Register]:
        code, products = self.code, []
        self._fetch(step + 1)
        for resident, streamed in zip(self.resident, self.streamed, strict=False):
            total = code.register(0, float32, self.block // 2)
            k_steps = range(0, length_of(self.anchor.feature), 16)
            lefts = [self.held.get(x) or resident.square(0, self.warp_top(), x) for x in k_steps]
            self._multiply(total, lefts, streamed, step, self.anchor.feature)
            products.append(total)
        return products

    def accumulate(self, step: Size, additions: Sequence[Addition]) -> None:
        code = self.code
        for total, scores, tile in additions:
            pairs = intrinsics.pack_pairs(code, scores, self.dtype)
            lefts = [code.shuffle([pairs], range(n, n + 4)) for n in range(0, pairs.lanes, 4)]
            self._multiply(total, lefts, self.streamed[tile], step, self.column)
        self._wait()

    def _multiply(
        self, total: Register, lefts: list[Value], right: SharedTile, step: Size, k_axis: Var
    ) -> None:
        """Each left operand has 16 elements along K."""
        code, before = self.code, self.code.read(total)
        pieces = (code.shuffle([before], range(n, n + 4)) for n in range(0, total.lanes, 4))
        sums = [code.register(piece, float32, 4) for piece in pieces]
        for number, left in enumerate(lefts):
            for first in range(0, len(sums), 2):
                operands = right.right_operands(step % 2, 8 * first, 16 * number, k_axis)
                for fragment, operand in zip(sums[first:], operands, strict=False):
                    intrinsics.mma(code, fragment, left, operand, self.dtype)
        code.assign(total, code.shuffle([*map(code.read, sums)], range(total.lanes)))
