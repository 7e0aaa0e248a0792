"""FlashAttention of 16-bit floats with `mma.sync`, for any operands and lengths."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, Var, minimum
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
from snuggrad.generators.gpu.mma_tiles import STAGED_COLUMNS, STAGING_BYTES, Epilogue, FragmentRow
from snuggrad.generators.gpu.shared_tile import SharedTile, Staged, store_staged
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Register, Value

_PLAIN = {"query", "key", "value", "gradient", "logsumexp", "delta"}


def _width(kernel: Kernel) -> int:
    return -(-length_of(kernel.anchor_as(Attention).feature) // STAGED_COLUMNS) * STAGED_COLUMNS


@dataclass(frozen=True)
class WarpAttention(Config):
    """Double buffering: the next block is fetched while this one is multiplied."""

    warps: int
    block: int  # rows that are streamed at a time
    warp_rows: int = 16  # resident ones. With 32, each `ldmatrix` feeds twice the products

    CHOICES: ClassVar = {"warps": (1, 2, 4, 8), "block": (16, 32, 64, 128), "warp_rows": (16, 32)}

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return (
            is_whole(kernel)
            and target.has_mma_for(kernel.values[kernel.anchor_as(Attention).operands[0][1]].dtype)
            and cls(1, 16).fits(kernel, target)
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Attention)
        shapes: list[tuple[int, ...]] = [(4, 64), (4, 32), (4, 16), (2, 16), (1, 16)]
        rows = length_of(anchor.key if is_key_block(kernel) else anchor.query)
        # Masks, dropout and pages need the registers that taller warps would take.
        is_plain = dict(anchor.operands).keys() <= _PLAIN and not kernel.lookups
        if is_plain and rows > 64 and length_of(anchor.batch) * rows >= 256 * target.cores:
            shapes.insert(0, (4, 64, 32))
        return next(c for shape in shapes if (c := cls(*shape)).fits(kernel, target))

    def local_bytes(self, kernel: Kernel) -> int:
        lines = (1 + is_backward(kernel)) * self.warp_rows * self.warps + 4 * self.block
        return max(lines * _width(kernel) * 2, self.warps * STAGING_BYTES)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        width, resident = _width(kernel), 1 + is_backward(kernel)
        by_column = self.block // 2 if is_key_block(kernel) else 0
        by_row = width // 2 * accumulator_count(kernel) + resident * self.block // 2
        staged = 0 if target.capabilities.has_async_copy else self.block * width // 32 // self.warps
        registers = by_row * self.warp_rows // 16 + by_column + staged + 40
        is_smallest = self.block == self.warp_rows == 16  # even with spills, tensor cores win
        return (
            self.warps * intrinsics.WARP <= target.max_threads
            and self.local_bytes(kernel) <= target.local_bytes
            and (registers <= 232 or is_smallest)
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
        super().__init__(frame, knobs.warp_rows * knobs.warps, knobs.block)
        self.own_rows, self.downs = knobs.warp_rows // 8, range(0, knobs.warp_rows, 16)
        self.score_lanes, self.sum_lanes = (
            x // 4 * self.own_rows for x in (knobs.block, self.width)
        )
        with self.code.overlaid():  # every step ends with a barrier
            self.epilogue = Epilogue(frame, self.row, self.anchor.feature, knobs.warps)
        self.resident = self._tiles(self.resident_names, self.row, self.height, copies=1)
        self.streamed = self._tiles(self.streamed_names, self.column, knobs.block, copies=2)
        self.dtype = self.resident[0].memory.dtype
        self.held: dict[int, list[Value]] = {}  # the resident tile along K, if registers are spare
        self.staged: list[Staged] = []  # the next block, where cp.async does not copy it

    def _tiles(self, names: Sequence[str], axis: Var, size: int, copies: int) -> list[SharedTile]:
        feature = self.anchor.feature
        sizes = {axis: size, feature: self.width}
        return [SharedTile(self.frame, self.parts.refs[x], sizes, feature, copies) for x in names]

    def launch(self, groups: int) -> Size:
        return self.code.launch(groups, self.knobs.warps * intrinsics.WARP)[0]

    def warp_top(self) -> Size:
        return self.code.thread // intrinsics.WARP * self.knobs.warp_rows

    def rows_nearby(self) -> tuple[Size, Size]:
        return self.warp_top(), self.warp_top() + self.knobs.warp_rows - 1

    def start(self) -> None:
        store_staged(self.code, self._fill(self.resident, self.row, self.top, 0))
        self._fetch(0)
        self._wait()
        if len(self.resident) == 1 and self.sum_lanes <= 64:
            k_steps = range(0, self.width, 16)
            self.held = {k: self._squares(self.resident[0], k) for k in k_steps}

    def _squares(self, resident: SharedTile, k: int) -> list[Value]:
        return [resident.square(0, self.warp_top() + down, k) for down in self.downs]

    def _fill(self, tiles: list[SharedTile], axis: Var, first: Size, copy: Size) -> list[Staged]:
        page = functools.cache(lambda number: self.pages.of(self.batch, number * self.pages.size))

        def at(axes: Mapping[Var, Size]) -> Point:
            if axis is not self.anchor.key:
                return self.frame.at(axes)
            # In a transposed tile the keys lie along the lanes, and may be on several pages.
            own = (
                page(axes[axis] // self.pages.size) if self.code.lanes_of(axes[axis]) == 1 else None
            )
            return self.parts.at(axes, own, self.key_room(axis, axes[axis]))

        corner, cut = self.corner(axis, first), axis if self.spans else None
        return [x for tile in tiles for x in tile.fetch(corner, copy, at, is_cut_along=cut)]

    def _fetch(self, step: Size) -> None:
        with self.code.when(self.blocks - 1 - step):
            staged = self._fill(self.streamed, self.column, self.left(step), step % 2)
            store_staged(self.code, staged)
        intrinsics.commit_copies(self.code)

    def _wait(self) -> None:
        intrinsics.wait_for_copies(self.code, 0)
        self.code.barrier()

    def products(self, step: Size) -> list[Register]:
        code, feature, products = self.code, self.anchor.feature, []
        if code.target.capabilities.has_async_copy or self.sums_heads:
            self._fetch(step + 1)
        else:
            following = self.left(minimum(step + 1, self.blocks - 1))
            self.staged = self._fill(self.streamed, self.column, following, (step + 1) % 2)
        for resident, streamed in zip(self.resident, self.streamed, strict=False):
            total = code.register(0, float32, self.score_lanes)
            k_steps = range(0, length_of(feature), 16)
            lefts = (self.held.get(k) or self._squares(resident, k) for k in k_steps)
            self._multiply(total, lefts, streamed, step, feature)
            products.append(total)
        return products

    def accumulate(self, step: Size, additions: Sequence[Addition]) -> None:
        code = self.code
        for total, scores, tile in additions:
            rows = [intrinsics.pack_pairs(code, x, self.dtype) for x in self._fragment_rows(scores)]
            firsts = range(0, rows[0].lanes, 4)
            lefts = [[code.shuffle([x], range(n, n + 4)) for x in rows] for n in firsts]
            self._multiply(total, lefts, self.streamed[tile], step, self.column)
        store_staged(code, self.staged)
        self._wait()

    def store(self, part: str, sums: Value) -> None:
        if store := self.parts.stores.get(part):
            corners = (self.corner(self.row, self.top + self.warp_top() + x) for x in self.downs)
            rows = list(map(FragmentRow, corners, self._fragment_rows(sums)))
            self.epilogue.run(rows, [store], prefetch=0)

    def _fragment_rows(self, x: Value) -> list[Value]:
        """The fragments of each 16 rows. In `x`, those of the same columns are adjacent."""
        count = len(self.downs)
        picks = ([n for n in range(x.lanes) if n // 4 % count == row] for row in range(count))
        return [self.code.shuffle([x], own) for own in picks]

    def _multiply(
        self,
        total: Register,
        lefts: Iterable[list[Value]],
        right: SharedTile,
        step: Size,
        k_axis: Var,
    ) -> None:
        """`lefts` has the squares of this warp's rows, for each 16 elements along K."""
        code, before, count = self.code, self.code.read(total), len(self.downs)
        pieces = (code.shuffle([before], range(n, n + 4)) for n in range(0, total.lanes, 4))
        sums = [code.register(piece, float32, 4) for piece in pieces]
        for number, squares in enumerate(lefts):
            columns = range(0, 8 * len(sums) // count, 16)
            rights = [right.right_square(step % 2, x, 16 * number, k_axis) for x in columns]
            rows = [sums[row::count] for row in range(count)]
            intrinsics.mma(code, rows, squares, rights, self.dtype)
        code.assign(total, code.shuffle([*map(code.read, sums)], range(total.lanes)))
