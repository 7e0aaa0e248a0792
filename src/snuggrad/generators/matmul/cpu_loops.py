"""The loop nest of the CPU's GEMM: blocks, K tiles, register tiles and their epilogue."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from snuggrad.core.index import Size, ceil_divide, high, minimum, substitute, variables, within
from snuggrad.core.operators import C_FUNCTIONS
from snuggrad.core.shapes import unflatten
from snuggrad.fusion.kernel import Apply, Contraction
from snuggrad.generators import config
from snuggrad.generators.config import CACHE_LINE, length_of
from snuggrad.generators.cpu.register_tile import add_products
from snuggrad.generators.cpu.strides import step_within
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul.cpu_packing import KTile, Sizes
from snuggrad.generators.matmul.cpu_words import sides_in_space, space_of, word_factors
from snuggrad.generators.matmul.grouped import begin_matrix
from snuggrad.generators.matmul.operands import finish, sum_dtype
from snuggrad.loops.ir import Register, lane

if TYPE_CHECKING:
    from snuggrad.generators.matmul.cpu import PackedMatmul

_SHORT_K = 64
_WORTH_UNROLLING = 1 << 22  # multiply-adds; a smaller product would not repay its time to compile
_FEW_VALUES = 12  # in a kernel with a bias, a clamp and a residual
_Sums = dict[tuple[int, int], Register]  # by row and vector


def kept_tiles(anchor: Contraction, sizes: Sizes) -> int:
    """The tiles whose accumulators wait in local memory for a later K tile, or else just one."""
    return sizes.row_panels * sizes.panels if length_of(anchor.k) > sizes.block_k else 1


class Blocks:
    def __init__(self, knobs: PackedMatmul, frame: Frame) -> None:
        kernel, code = frame.kernel, frame.code
        self.knobs, self.frame, self.code = knobs, frame, code
        self.anchor, self.dtype = space_of(kernel, code.target), sum_dtype(kernel)
        self.sizes = sizes = knobs.sizes(kernel, code.target)
        self.lane, self.tile = lane(sizes.lanes), sizes.rows * sizes.width
        self.left, self.right = (
            reader(side, sizes)
            for reader, side in zip(
                knobs.readers(kernel, code.target, sizes), sides_in_space(frame), strict=True
            )
        )
        self.in_words = bool(word_factors(kernel, code.target))
        self.sums = code.local(self.dtype, kept_tiles(self.anchor, sizes) * self.tile)

    def run(self) -> None:
        code, knobs, anchor, sizes = self.code, self.knobs, self.anchor, self.sizes
        all_row_panels = ceil_divide(anchor.row.extent, sizes.rows)
        all_panels = ceil_divide(anchor.column.extent, sizes.width)
        cuts = knobs.cuts(all_row_panels, sizes)
        grid = anchor.batch.extent, cuts, ceil_divide(all_panels, sizes.panels)
        k_tiles = -minimum(-ceil_divide(anchor.k.extent, sizes.block_k), -1)
        tasks = min(self.frame.kernel.points >> 16, 32 * code.target.cores)
        with config.spread(code, grid[0] * grid[1] * grid[2], tasks) as block:
            batch, down, across = unflatten(block, grid)
            batch = within(batch, anchor.batch.extent)
            first_row_panel = down * all_row_panels // cuts
            row_panels = (down + 1) * all_row_panels // cuts - first_row_panel
            panels = minimum(sizes.panels, all_panels - across * sizes.panels)
            first_column = across * sizes.panels * sizes.width
            needed = begin_matrix(self.frame, batch)

            def unless_padding(row: Size) -> AbstractContextManager[None]:
                return code.when(0 if needed is None else needed - 1 - row)

            with code.loop(k_tiles) as number:
                start = number * sizes.block_k
                k_tile = KTile(batch, start, minimum(sizes.block_k, anchor.k.extent - start))
                self.left.begin_k_tile(
                    k_tile, first_row_panel * sizes.rows, row_panels * sizes.rows
                )
                with unless_padding(first_row_panel * sizes.rows):
                    self.right.begin_k_tile(k_tile, first_column, panels)
                with code.loop(row_panels) as row_panel:
                    row = (first_row_panel + row_panel) * sizes.rows
                    with unless_padding(row):
                        self.left.begin_row_panel(row, row_panel)
                    self.right.begin_row_panel(row, row_panel)
                    with code.loop(panels) as panel:
                        kept = 0 if k_tiles == 1 else (row_panel * sizes.panels + panel) * self.tile
                        column = first_column + panel * sizes.width
                        if knobs.prefetches:
                            with code.when(number - (k_tiles - 1)):
                                self.prefetch_epilogue(batch, row, column)
                        if needed is None and self.finishes_in_registers():
                            for first, sums in self.tiles(k_tile, row, panel):
                                self.finish_registers(sums, batch, first, column)
                        else:
                            with unless_padding(row):
                                for _, sums in self.tiles(k_tile, row, panel):
                                    self.keep(sums, k_tile, kept)
                            with code.when(number - (k_tiles - 1)):
                                self.store(batch, row, column, kept)

    def tiles(self, k_tile: KTile, row: Size, panel: Size) -> Iterator[tuple[Size, _Sums]]:
        """A tile's first row and its sums. The remainder rows have a shorter tile of their own."""
        code, rows, extent = self.code, self.sizes.rows, self.anchor.row.extent
        if not isinstance(extent, int) or extent % rows == 0 or extent < rows:
            yield row, self.multiply(min(rows, high(extent)), k_tile, row, panel)
            return
        with code.when(extent - rows - row):
            yield row, self.multiply(rows, k_tile, row, panel)
        with code.when(row + rows - 1 - extent):
            last = extent - extent % rows
            yield last, self.multiply(extent % rows, k_tile, last, panel)

    def multiply(self, rows: int, k_tile: KTile, row: Size, panel: Size) -> _Sums:
        code, sizes = self.code, self.sizes
        tile = list(itertools.product(range(rows), range(sizes.vectors)))
        sums = {place: code.register(0, self.dtype, sizes.lanes) for place in tile}
        is_whole = sizes.piece == sizes.block_k
        with code.loop(1 if is_whole else k_tile.k_size // sizes.piece) as piece:
            lefts = self.left.factors(row, piece * sizes.piece)
            rights = self.right.factors(panel, piece * sizes.piece)
            k_size = k_tile.k_size if is_whole else sizes.piece
            add_products(code, sums, lefts, rights, k_size, self.knobs.unroll, self.in_words)
        return sums

    def finishes_in_registers(self) -> bool:
        """With a short K, the trip through local memory shows. But the epilogue is unrolled."""
        kernel, anchor, sizes = self.frame.kernel, self.anchor, self.sizes
        return (
            self.code.target.capabilities.uses_thread_pool
            and length_of(anchor.k) <= min(sizes.block_k, _SHORT_K)
            and kernel.points >= _WORTH_UNROLLING
            and isinstance(anchor.row.extent, int)
            and anchor.column.extent % sizes.width == 0
            and len(kernel.values) <= _FEW_VALUES
            and not kernel.lookups
            and not any(isinstance(x, Apply) and x.op in C_FUNCTIONS for x in kernel.values)
        )

    def finish_registers(self, sums: _Sums, batch: Size, row: Size, column: Size) -> None:
        rows, columns = self.anchor.row.extent, self.anchor.column.extent
        for (down, vector), total in sums.items():
            at = within(column + vector * self.sizes.lanes + self.lane, columns)
            finish(self.frame, batch, within(row + down, rows), at, self.code.read(total))

    def keep(self, sums: _Sums, k_tile: KTile, kept: Size) -> None:
        code = self.code
        with code.when(k_tile.start - 1):
            for place, total in sums.items():
                earlier = code.load(self.sums, self.sum_offset(kept, *place))
                code.assign(total, code.add(code.read(total), earlier))
        for place, total in sums.items():
            code.store(self.sums, self.sum_offset(kept, *place), code.read(total))

    def sum_offset(self, kept: Size, row: Size, vector: Size) -> Size:
        return kept + row * self.sizes.width + vector * self.sizes.lanes + self.lane

    def prefetch_epilogue(self, batch: Size, row: Size, column: Size) -> None:
        kernel, anchor, code = self.frame.kernel, self.anchor, self.code
        touched = [(x.operand, x.offset) for x in kernel.loads(*(x.value for x in kernel.stores))]
        touched += [(x.operand, x.offset) for x in kernel.stores]
        with code.loop(self.sizes.rows) as down:
            for operand, offset in touched:
                if {anchor.row, anchor.column} - variables(offset) or kernel.lookups_in(offset):
                    continue
                memory, at = self.frame.operands[operand], {anchor.batch: batch}
                for across in range(0, self.sizes.width, CACHE_LINE // memory.dtype.itemsize):
                    at |= {anchor.row: row + down, anchor.column: column + across}
                    code.prefetch(memory, substitute(offset, at))

    def store(self, batch: Size, row: Size, column: Size, kept: Size) -> None:
        """The epilogue takes several vectors as one, so that their dependency chains overlap."""
        code, sizes, kernel = self.code, self.sizes, self.frame.kernel
        rows, columns = self.anchor.row.extent, self.anchor.column.extent
        span = sizes.lanes * math.gcd(
            sizes.vectors, 4 if code.target.capabilities.has_native_vectors else 1
        )
        loads = kernel.loads(*(store.value for store in kernel.stores))
        if kernel.lookups or any(
            step_within(x.offset, self.anchor.column, span) not in (0, 1) for x in loads
        ):
            span = sizes.lanes

        def finish_tile(is_whole: bool) -> None:
            height = minimum(sizes.rows, rows - row)
            with code.loop(height) as down, code.loop(sizes.width // span) as part:
                across = part * span + lane(span)
                sums = code.load(self.sums, kept + down * sizes.width + across)
                at = within(column + across, columns) if is_whole else column + across
                finish(self.frame, batch, within(row + down, rows), at, sums)

        if columns % sizes.width == 0 or high(columns) < sizes.width:
            finish_tile(columns % sizes.width == 0)
            return
        with code.when(columns - sizes.width - column):  # masks are slow, above all with AVX2
            finish_tile(True)
        with code.when(column + sizes.width - 1 - columns):
            finish_tile(False)
