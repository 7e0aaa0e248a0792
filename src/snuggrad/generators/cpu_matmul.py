"""The CPU matmul family: operands packed to suit the caches, and a tile of sums in registers."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.index import Size, ceil_divide, minimum, within
from snuggrad.core.shapes import unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of, powers_of_two
from snuggrad.generators.contraction import finish, sides_of, sum_dtype
from snuggrad.generators.points import Frame
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value, lane

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)


@dataclass(frozen=True)
class PackedMatmul(Config):
    """A task computes blocks of the result, `depth` terms of the sums at a time.

    The block's part of the right operand is packed into panels that stay in the core's cache. Each
    strip of the left operand is packed in turn, and multiplied with every panel.
    """

    rows: int  # of the register tile
    vectors: int  # across the register tile
    row_blocks: int  # that the result is cut into
    panels: int  # register tiles across a block
    depth: int
    unroll: int

    CHOICES: ClassVar = {
        "rows": (1, 2, 3, 4, 5, 6, 8, 12, 14),
        "vectors": (1, 2, 3, 4, 6),
        "row_blocks": (*_COUNTS, *powers_of_two(2048, 1 << 30)),
        "panels": _COUNTS[:12],
        "depth": _COUNTS[_COUNTS.index(64) :],
        "unroll": (1, 2, 4),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return target.is_cpu and isinstance(kernel.anchor, Contraction)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Contraction)
        m, n, k = map(length_of, (anchor.row, anchor.column, anchor.depth))
        lanes = _lanes(kernel, target)

        def tile_cost(tile: tuple[int, int]) -> float:
            """Multiply-adds with padding, unless loads or the adder's latency take longer."""
            rows, vectors = tile
            step = max(rows * vectors, rows + vectors, 8) + (rows + vectors) / 4
            return -(-m // rows) * -(-n // (vectors * lanes)) * step

        tiles = itertools.product((2, 3, 4, 6, 8, 12), (1, 2, 3, 4))
        rows, vectors = min(
            (t for t in tiles if _registers(*t) <= target.vector_registers), key=tile_cost
        )
        depths = [d for d in cls.CHOICES["depth"] if d <= (512 if lanes > 8 else 256)]
        depth = min(depths, key=lambda d: (-(-k // d), d))
        cuts = [c for c in cls.CHOICES["row_blocks"] if c == 1 or m // 4096 <= c <= -(-m // rows)]
        shapes = itertools.product(cuts, cls.CHOICES["panels"])
        configs = (cls(rows, vectors, blocks, panels, depth, 2) for blocks, panels in shapes)
        return min(
            (c for c in configs if c.fits(kernel, target)), key=lambda c: c._cost(kernel, target)
        )

    def _cost(self, kernel: Kernel, target: Target) -> float:
        """The time that the busiest core takes for each term of the sums, in vector operations."""
        anchor = kernel.anchor_as(Contraction)
        n, lanes = length_of(anchor.column), _lanes(kernel, target)
        height = -(-length_of(anchor.row) // (self.row_blocks * self.rows)) * self.rows
        width = min(self.panels, -(-n // (self.vectors * lanes))) * self.vectors * lanes
        blocks = length_of(anchor.batch) * self.row_blocks * -(-n // width)
        one = (height * width + 12 * (height + width)) / lanes
        is_cached = width * self.depth * sum_dtype(kernel).itemsize <= target.core_cache_bytes // 2
        # Cores are not equally fast, so the last block tends to stick out.
        return (-(-blocks // target.cores) + 0.1) * one * (1 if is_cached else 1.2)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor_as(Contraction)
        sizes = self._local_sizes(anchor, _lanes(kernel, target))
        return (
            _registers(self.rows, self.vectors) <= target.vector_registers
            and self.row_blocks <= length_of(anchor.row)
            and sum(size * sum_dtype(kernel).itemsize + 64 for size in sizes) <= target.local_bytes
        )

    def _local_sizes(self, anchor: Contraction, lanes: int) -> tuple[int, int, int]:
        """Elements of the left strip, the right panels, and the sums so far."""
        width = self.panels * self.vectors * lanes
        strips = -(-length_of(anchor.row) // (self.rows * self.row_blocks))
        kept = strips if length_of(anchor.depth) > self.depth else 1
        return (self.rows + 1) * (self.depth + lanes), self.depth * width, kept * self.rows * width

    def build(self, frame: Frame) -> None:
        _Blocks(self, frame).run()


def _lanes(kernel: Kernel, target: Target) -> int:
    return target.vector_bytes // max(sum_dtype(kernel).itemsize, 4)


def _registers(rows: int, vectors: int) -> int:
    return rows * vectors + vectors + 1


class _Blocks:
    def __init__(self, knobs: PackedMatmul, frame: Frame) -> None:
        anchor = frame.kernel.anchor_as(Contraction)
        self.knobs, self.frame, self.code, self.anchor = knobs, frame, frame.code, anchor
        self.left, self.right = sides_of(frame)
        self.dtype, self.lanes = sum_dtype(frame.kernel), _lanes(frame.kernel, frame.code.target)
        self.lane, self.width = lane(self.lanes), knobs.vectors * self.lanes
        sizes = knobs._local_sizes(anchor, self.lanes)
        self.strip, self.packed, self.sums = (self.code.local(self.dtype, size) for size in sizes)

    def run(self) -> None:
        code, knobs, anchor = self.code, self.knobs, self.anchor
        all_strips = ceil_divide(anchor.row.extent, knobs.rows)
        all_panels = ceil_divide(anchor.column.extent, self.width)
        grid = anchor.batch.extent, knobs.row_blocks, ceil_divide(all_panels, knobs.panels)
        slabs = -minimum(-ceil_divide(anchor.depth.extent, knobs.depth), -1)
        tasks = 1 if self.frame.kernel.points < 1 << 17 else 8 * code.target.cores
        with config.spread(code, grid[0] * grid[1] * grid[2], tasks) as block:
            batch, down, across = unflatten(block, grid)
            batch = within(batch, anchor.batch.extent)
            first_strip = down * all_strips // knobs.row_blocks
            strips = (down + 1) * all_strips // knobs.row_blocks - first_strip
            panels = minimum(knobs.panels, all_panels - across * knobs.panels)
            column = across * knobs.panels * self.width
            with code.loop(slabs) as slab:
                start = slab * knobs.depth
                terms = minimum(knobs.depth, anchor.depth.extent - start)
                self.pack_right(batch, column, panels, start, terms)
                with code.loop(strips) as strip:
                    row = (first_strip + strip) * knobs.rows
                    kept = 0 if slabs == 1 else strip * knobs.rows * knobs.panels * self.width
                    self.pack_left(batch, row, start, terms)
                    with code.loop(panels) as panel:
                        self.multiply(panel, terms, kept, has_sums=slab - 1)
                    with code.when(slab - (slabs - 1)):
                        self.store(batch, row, column, panels, kept)

    def strip_offset(self, row: Size, term: Size) -> Size:
        """The strip keeps the operand's own order, so that packing it is a plain copy."""
        if self.left.is_depth_contiguous:
            return row * (self.knobs.depth + self.lanes) + term
        return term * self.knobs.rows + row

    def pack_left(self, batch: Size, row: Size, start: Size, terms: Size) -> None:
        code, rows = self.code, self.knobs.rows
        if self.left.is_depth_contiguous:
            with code.loop(rows) as down, code.loop(ceil_divide(terms, self.lanes)) as vector:
                term = vector * self.lanes + self.lane
                value = self.left.load(batch, row + down, start + term)
                code.store(self.strip, self.strip_offset(down, term), value)
            return
        down = lane(config.round_up_power(rows)) + 0
        with code.loop(terms) as term:
            value = self.left.load(
                batch, row + down, within(start + term, self.anchor.depth.extent)
            )
            code.store(
                self.strip, self.strip_offset(down, term), value
            )  # the next covers any excess

    def panel_offset(self, panel: Size, term: Size, vector: Size) -> Size:
        return (panel * self.knobs.depth + term) * self.width + vector * self.lanes + self.lane

    def pack_right(self, batch: Size, column: Size, panels: Size, start: Size, terms: Size) -> None:
        code, lanes = self.code, self.lanes
        if not self.right.is_depth_contiguous:
            with code.loop(terms) as term, code.loop(panels) as panel:
                depth = within(start + term, self.anchor.depth.extent)
                for vector in range(self.knobs.vectors):
                    first = column + panel * self.width + vector * lanes
                    value = self.right.load(batch, first + self.lane, depth)
                    code.store(self.packed, self.panel_offset(panel, term, vector), value)
            return
        with code.loop(panels) as panel, code.loop(self.knobs.vectors) as across:
            first = column + panel * self.width + across * lanes
            with code.loop(ceil_divide(terms, lanes)) as square:
                depths = start + square * lanes + self.lane
                columns = [
                    code.splat(self.right.load(batch, first + n, depths), lanes)
                    for n in range(lanes)
                ]
                for n, value in enumerate(_transposed(code, columns)):
                    code.store(
                        self.packed, self.panel_offset(panel, square * lanes + n, across), value
                    )

    def sum_offset(self, kept: Size, row: Size, vector: Size) -> Size:
        return kept + row * self.knobs.panels * self.width + vector * self.lanes + self.lane

    def multiply(self, panel: Size, terms: Size, kept: Size, has_sums: Size) -> None:
        code, knobs = self.code, self.knobs
        tile = list(itertools.product(range(knobs.rows), range(knobs.vectors)))
        sums = {place: code.register(0, self.dtype, self.lanes) for place in tile}
        with code.loop(terms, unroll=knobs.unroll) as term:
            rights = [
                code.load(self.packed, self.panel_offset(panel, term, v))
                for v in range(knobs.vectors)
            ]
            for row in range(knobs.rows):
                left = code.load(self.strip, self.strip_offset(row, term))
                for vector, right in enumerate(rights):
                    total = sums[row, vector]
                    code.assign(total, code.multiply_add(left, right, code.read(total)))
        offsets = {(r, v): self.sum_offset(kept, r, panel * knobs.vectors + v) for r, v in tile}
        with code.when(has_sums):
            for place, total in sums.items():
                code.assign(total, code.add(code.read(total), code.load(self.sums, offsets[place])))
        for place, total in sums.items():
            code.store(self.sums, offsets[place], code.read(total))

    def store(self, batch: Size, row: Size, column: Size, panels: Size, kept: Size) -> None:
        code, rows = self.code, self.anchor.row.extent
        with (
            code.loop(minimum(self.knobs.rows, rows - row)) as down,
            code.loop(panels * self.knobs.vectors) as vector,
        ):
            sums = code.load(self.sums, self.sum_offset(kept, down, vector))
            finish(
                self.frame,
                batch,
                within(row + down, rows),
                column + vector * self.lanes + self.lane,
                sums,
            )


def _transposed(code: Builder, square: list[Value]) -> list[Value]:
    """Swap one bit of the vector's number with the same bit of the lane's, for each bit."""
    size = len(square)
    for bit in powers_of_two(1, size // 2):
        lower = [size + n - bit if n & bit else n for n in range(size)]
        upper = [size + n if n & bit else n + bit for n in range(size)]
        square = [
            code.shuffle([square[n & ~bit], square[n | bit]], upper if n & bit else lower)
            for n in range(size)
        ]
    return square
