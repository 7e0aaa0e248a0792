"""The CPU matmul family: blocks that suit the caches, and a tile of sums in registers."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from snuggrad.core.index import Size, ceil_divide, high, minimum, substitute, variables, within
from snuggrad.core.shapes import unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Convert, Kernel
from snuggrad.fusion.weight_packing import panel_width, sum_lanes, tile_rows
from snuggrad.generators import config
from snuggrad.generators.config import Config, is_contiguous, length_of, powers_of_two
from snuggrad.generators.cpu.register_tile import add_products, registers_for
from snuggrad.generators.cpu.strides import plain_load, runs_of, step_within
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul import cpu_packing as operands
from snuggrad.generators.matmul.cpu_packing import Reader, Sizes, Slab
from snuggrad.generators.matmul.operands import finish, sides_of, sum_dtype
from snuggrad.loops.ir import lane

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_FEW_ROWS = 32  # a dynamic number of rows should suit this as well as its bound


@dataclass(frozen=True)
class PackedMatmul(Config):
    """A task computes blocks of the result, up to `depth` terms of the sums at a time.

    The block's part of the right operand is a few panels, which stay in the core's cache. Each
    strip of the left operand is multiplied with every panel. Either is packed, or read in place.
    """

    rows: int  # of the register tile
    vectors: int  # across the register tile
    row_blocks: int  # that the result is cut into
    panels: int  # register tiles across a block
    depth: int
    unroll: int
    packs_left: bool = True
    packs_right: bool = True
    prefetches: bool = False  # what the epilogue will touch, while the tile is computed

    CHOICES: ClassVar = {
        "rows": (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14),
        "vectors": (1, 2, 3, 4, 6),
        "row_blocks": (*_COUNTS, *powers_of_two(2048, 1 << 30)),
        "panels": _COUNTS[:12],
        "depth": _COUNTS[_COUNTS.index(8) :],
        "unroll": (1, 2, 4),
        "packs_left": (False, True),
        "packs_right": (False, True),
        "prefetches": (False, True),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        # Local memory must hold one panel of each operand. A thread pool's scratch always does.
        has_room = target.capabilities.uses_thread_pool or target.local_bytes >= 30 << 10
        has_registers = target.capabilities.has_simd_registers
        return has_registers and has_room and isinstance(kernel.anchor, Contraction)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor, dtype = kernel.anchor_as(Contraction), sum_dtype(kernel)
        m, n = length_of(anchor.row), length_of(anchor.column)
        lanes, width = sum_lanes(n, dtype, target), panel_width(n, dtype, target)
        assert width is not None
        vectors = width // lanes
        rows = min(tile_rows(vectors, target), 8)
        depth, packs_right = 32 * lanes, not _is_in_panels(kernel, width)
        if packs_right and m <= 6 * rows and _is_right_streamed(kernel, width):
            # So few strips cannot repay a copy. Memory is fastest read as a few long lines.
            depth, packs_right = 16, False
        is_large = length_of(anchor.batch) * m * n * dtype.itemsize > target.core_cache_bytes // 4
        first = cls(
            rows, vectors, 1, 1, depth, 2, _packs_left(kernel, lanes, target), packs_right, is_large
        )
        cuts = [c for c in cls.CHOICES["row_blocks"] if c == 1 or m // 4096 <= c <= -(-m // rows)]
        shapes = itertools.product(
            cuts, (p for p in cls.CHOICES["panels"] if p < 2 * -(-n // width))
        )
        configs = (replace(first, row_blocks=down, panels=across) for down, across in shapes)
        counts = {m} if isinstance(anchor.row.extent, int) else {m, min(m, _FEW_ROWS)}
        return min(
            (c for c in configs if c.fits(kernel, target)),
            key=lambda c: math.prod(c._cost(kernel, target, count) for count in counts),
        )

    def _cost(self, kernel: Kernel, target: Target, rows: int) -> float:
        """The time that the busiest core takes for each term of the sums, in vector operations."""
        anchor, sizes = kernel.anchor_as(Contraction), self.sizes(kernel, target)
        n, strips = length_of(anchor.column), -(-rows // self.rows)
        cuts = high(self.cuts(strips, sizes))
        height = -(-strips // cuts) * self.rows
        width = min(self.panels, -(-n // sizes.width)) * sizes.width
        blocks = length_of(anchor.batch) * cuts * -(-n // width)
        fill = width * sizes.depth * sum_dtype(kernel).itemsize / max(target.core_cache_bytes, 1)
        reading = (12.0 if self.packs_left else 3.0) * height
        reading += width * (12 + 6 * fill if self.packs_right else 6)
        # Memory is much slower in parts of lines, be they a large result's or a streamed operand's.
        reading += 512 * (sizes.depth <= 16)
        writing = 16 * (self.prefetches and width < n) / length_of(anchor.depth)
        one = (height * width * (1 + writing) + reading) / sizes.lanes
        # Cores are not equally fast, so the last block tends to stick out.
        return (-(-blocks // target.cores) + 0.1) * one * (1 if fill <= 0.5 else 1.2)

    def cuts(self, strips: Size, sizes: Sizes) -> Size:
        """Fewer row blocks, where a dynamic size would leave them too short to be worthwhile."""
        least = min(sizes.strips, 16 if self.packs_right else 2)
        return minimum(self.row_blocks, ceil_divide(strips, least))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor_as(Contraction)
        if not self.packs_left and not _is_left_plain(kernel):
            return False
        sizes = self.sizes(kernel, target)
        local = [reader.elements(sizes) for reader in self.readers(kernel, sizes.lanes)]
        local.append(_kept_tiles(anchor, sizes) * self.rows * sizes.width)
        return (
            registers_for(self.rows, self.vectors) <= target.vector_registers
            and self.row_blocks <= -(-length_of(anchor.row) // self.rows)
            and sum(size * sum_dtype(kernel).itemsize + 64 for size in local) <= target.local_bytes
        )

    def sizes(self, kernel: Kernel, target: Target) -> Sizes:
        """The slabs are even, and are made of pieces that lie within the left operand's runs."""
        anchor = kernel.anchor_as(Contraction)
        lanes = sum_lanes(length_of(anchor.column), sum_dtype(kernel), target)
        load = None if self.packs_left else plain_load(kernel, anchor.left)
        run = runs_of(load, anchor.depth).length if load else anchor.depth.extent
        is_whole, unit = run == anchor.depth.extent, min(lanes, self.depth)
        if not is_whole:
            unit = next(n for n in range(min(self.depth, high(run)), 0, -1) if run % n == 0)
        units = -(-length_of(anchor.depth) // unit)
        depth = -(-units // -(-units // (self.depth // unit))) * unit
        strips = -(-length_of(anchor.row) // (self.rows * self.row_blocks))
        piece = depth if is_whole else unit
        return Sizes(lanes, self.rows, self.vectors, strips, self.panels, depth, piece)

    def readers(self, kernel: Kernel, lanes: int) -> tuple[type[Reader], type[Reader]]:
        left: type[Reader] = operands.LeftInPlace
        if self.packs_left:
            left = operands.LeftBlock if _is_left_turned(kernel, lanes) else operands.LeftStrip
        return left, operands.RightPanels if self.packs_right else operands.RightInPlace

    def build(self, frame: Frame) -> None:
        _Blocks(self, frame).run()


def _is_left_plain(kernel: Kernel) -> bool:
    load = plain_load(kernel, kernel.anchor_as(Contraction).left)
    return load is not None and load.dtype is sum_dtype(kernel) and load.dtype.itemsize > 1


def _is_left_turned(kernel: Kernel, lanes: int) -> bool:
    """Whether whole vectors of its rows lie side by side."""
    anchor = kernel.anchor_as(Contraction)
    loads = kernel.loads(anchor.left)
    is_turned = any(step_within(load.offset, anchor.row, lanes) == 1 for load in loads)
    return is_turned and not is_contiguous(loads, anchor.depth)


def _packs_left(kernel: Kernel, lanes: int, target: Target) -> bool:
    """In OpenCL no pointer can choose between a buffer and local zeros, so padding costs a test."""
    load = plain_load(kernel, kernel.anchor_as(Contraction).left)
    is_tested = not target.capabilities.has_indirect_gemm and bool(load and load.valid)
    return is_tested or not _is_left_plain(kernel) or _is_left_turned(kernel, lanes)


def _is_in_panels(kernel: Kernel, width: int) -> bool:
    anchor = kernel.anchor_as(Contraction)
    load = plain_load(kernel, anchor.right)
    if not load or load.valid or load.dtype is not sum_dtype(kernel):
        return False
    step = step_within(load.offset, anchor.depth, anchor.depth.extent)
    return step == width and step_within(load.offset, anchor.column, width) == 1


def _is_right_streamed(kernel: Kernel, width: int) -> bool:
    """Whether it takes next to no work to read, along its rows."""
    anchor = kernel.anchor_as(Contraction)
    value = kernel.values[anchor.right]
    load = plain_load(kernel, value.argument if isinstance(value, Convert) else anchor.right)
    return bool(load and not load.valid and step_within(load.offset, anchor.column, width) == 1)


def _kept_tiles(anchor: Contraction, sizes: Sizes) -> int:
    """The tiles whose sums wait in local memory for a later slab, or the one that is stored."""
    return sizes.strips * sizes.panels if length_of(anchor.depth) > sizes.depth else 1


class _Blocks:
    def __init__(self, knobs: PackedMatmul, frame: Frame) -> None:
        kernel, code = frame.kernel, frame.code
        self.knobs, self.frame, self.code = knobs, frame, code
        self.anchor, self.dtype = kernel.anchor_as(Contraction), sum_dtype(kernel)
        self.sizes = sizes = knobs.sizes(kernel, code.target)
        self.lane, self.tile = lane(sizes.lanes), sizes.rows * sizes.width
        self.left, self.right = (
            reader(side, sizes)
            for reader, side in zip(
                knobs.readers(kernel, sizes.lanes), sides_of(frame), strict=True
            )
        )
        self.sums = code.local(self.dtype, _kept_tiles(self.anchor, sizes) * self.tile)

    def run(self) -> None:
        code, knobs, anchor, sizes = self.code, self.knobs, self.anchor, self.sizes
        all_strips = ceil_divide(anchor.row.extent, sizes.rows)
        all_panels = ceil_divide(anchor.column.extent, sizes.width)
        cuts = knobs.cuts(all_strips, sizes)
        grid = anchor.batch.extent, cuts, ceil_divide(all_panels, sizes.panels)
        slabs = -minimum(-ceil_divide(anchor.depth.extent, sizes.depth), -1)
        tasks = min(self.frame.kernel.points >> 16, 32 * code.target.cores)
        with config.spread(code, grid[0] * grid[1] * grid[2], tasks) as block:
            batch, down, across = unflatten(block, grid)
            batch = within(batch, anchor.batch.extent)
            first_strip = down * all_strips // cuts
            strips = (down + 1) * all_strips // cuts - first_strip
            panels = minimum(sizes.panels, all_panels - across * sizes.panels)
            first_column = across * sizes.panels * sizes.width
            with code.loop(slabs) as number:
                start = number * sizes.depth
                slab = Slab(batch, start, minimum(sizes.depth, anchor.depth.extent - start))
                self.left.begin_slab(slab, first_strip * sizes.rows, strips * sizes.rows)
                self.right.begin_slab(slab, first_column, panels)
                with code.loop(strips) as strip:
                    row = (first_strip + strip) * sizes.rows
                    self.left.begin_strip(row)
                    with code.loop(panels) as panel:
                        kept = 0 if slabs == 1 else (strip * sizes.panels + panel) * self.tile
                        column = first_column + panel * sizes.width
                        if knobs.prefetches:
                            with code.when(number - (slabs - 1)):
                                self.prefetch_epilogue(batch, row, column)
                        self.multiply_strip(slab, row, panel, kept)
                        with code.when(number - (slabs - 1)):
                            self.store(batch, row, column, kept)

    def multiply_strip(self, slab: Slab, row: Size, panel: Size, kept: Size) -> None:
        """The rows that are left over at the end have a shorter tile of their own."""
        code, rows, extent = self.code, self.sizes.rows, self.anchor.row.extent
        if not isinstance(extent, int) or extent % rows == 0 or extent < rows:
            self.multiply(min(rows, high(extent)), slab, row, panel, kept)
            return
        with code.when(extent - rows - row):
            self.multiply(rows, slab, row, panel, kept)
        with code.when(row + rows - 1 - extent):
            self.multiply(extent % rows, slab, extent - extent % rows, panel, kept)

    def multiply(self, rows: int, slab: Slab, row: Size, panel: Size, kept: Size) -> None:
        code, sizes = self.code, self.sizes
        tile = list(itertools.product(range(rows), range(sizes.vectors)))
        sums = {place: code.register(0, self.dtype, sizes.lanes) for place in tile}
        is_whole = sizes.piece == sizes.depth
        with code.loop(1 if is_whole else slab.terms // sizes.piece) as piece:
            lefts = self.left.factors(row, piece * sizes.piece)
            rights = self.right.factors(panel, piece * sizes.piece)
            terms = slab.terms if is_whole else sizes.piece
            add_products(code, sums, lefts, rights, terms, self.knobs.unroll)
        with code.when(slab.start - 1):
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
                for across in range(0, self.sizes.width, 64 // memory.dtype.itemsize):
                    at |= {anchor.row: row + down, anchor.column: column + across}
                    code.prefetch(memory, substitute(offset, at))

    def store(self, batch: Size, row: Size, column: Size, kept: Size) -> None:
        """Several vectors are finished as one, so that their chains of operations overlap."""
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
