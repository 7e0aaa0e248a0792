"""Products of block-scaled operands on a CPU, with integer dot products, for any number of rows.

Each lane has one column. For each group along K it takes an exact int32 sum, scales that, and adds
it to a float32 total. So a result has the same bits for any config, and beside any other rows.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32, int16, int32
from snuggrad.core.index import Size, ceil_divide, divide, high, minimum, variables, within
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel
from snuggrad.fusion.weight_packing import BLOCK_PANEL, WORD
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of, powers_of_two
from snuggrad.generators.cpu.byte_products import add_byte_products
from snuggrad.generators.frame import Frame, Point, across_lanes
from snuggrad.generators.matmul.block_operands import BlockScaled, block_operands, word_vector
from snuggrad.generators.matmul.grouped import begin_matrix, length_of_rows
from snuggrad.generators.matmul.operands import finish
from snuggrad.graph.block_scaled import BLOCK
from snuggrad.loops.ir import Register, Value, lane

_LINE = 64  # bytes
_FEW_ROWS = 64
_EXCESS = 3  # a tile has less than so many times the rows that it is needed for


@dataclass(frozen=True)
class BlockScaledMatmul(Config):
    """A task stages a block of rows, and multiplies it with one column tile after another.

    The weights are read in place, and unpacked in registers.
    """

    rows: int  # of the register tile
    vectors: int  # across it
    row_tiles: int  # in a block
    tasks: int
    prefetch_blocks: int  # the distance along K

    CHOICES: ClassVar = {
        "rows": (1, 2, 3, 4, 5, 6, 8, 12),
        "vectors": (1, 2, 3, 4, 6, 8),
        "row_tiles": powers_of_two(1, 64),
        "tasks": config.TASKS,
        "prefetch_blocks": (0, *powers_of_two(2, 64)),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        if not (target.capabilities.has_byte_dot and block_operands(kernel)):
            return False
        return cls(1, 1, 1, 1, 0).fits(kernel, target)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Contraction)
        m, k = length_of(anchor.row), length_of(anchor.k)
        # Few rows are bound by memory, which is read fastest as one stream: a panel at a time.
        vectors = max(BLOCK_PANEL // _lanes(target), 2 if m > _FEW_ROWS else 1)
        vectors = 1 if m > 1 and target.vector_registers <= 16 else vectors  # or the tile spills
        most = min(((target.vector_registers - 1) // vectors - 1) // 2, m)
        rows = max(n for n in cls.CHOICES["rows"] if n <= most)
        in_cache = max(target.core_cache_bytes // (3 * k * rows), 4)
        row_tiles = min(config.round_down_power(in_cache), config.round_up_power(-(-m // rows)), 16)
        tasks = config.natural_tasks(kernel.points // 2, target)
        if m <= _FEW_ROWS and target.cores.bit_count() == 1:  # each task starts a cold stream
            tasks = min(tasks, max(config.round_down_power(kernel.points // m >> 19), target.cores))
        best = cls(rows, vectors, row_tiles, tasks, 16)
        smaller = replace(best, row_tiles=1), replace(best, rows=1, row_tiles=1)
        return config.first_fitting((best, *smaller, cls(1, 1, 1, tasks, 0)), kernel, target)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor_as(Contraction)
        staged = self.row_tiles * self.rows * (2 * length_of(anchor.k) + _LINE)
        return (
            (2 * self.rows + 1) * self.vectors + 1 <= target.vector_registers
            and self.rows <= length_of(anchor.row)
            and staged + (1 << 14) <= target.local_bytes
        )

    def build(self, frame: Frame) -> None:
        _Tiles(self, frame).run()


def _lanes(target: Target) -> int:
    return min(target.vector_bytes // WORD, BLOCK_PANEL)


class _StagedRows:
    """The left operand in local memory, with what each group needs of it."""

    def __init__(self, frame: Frame, left: BlockScaled, right: BlockScaled, rows: int) -> None:
        self.code, self.anchor = code, anchor = frame.code, frame.kernel.anchor_as(Contraction)
        self.left, self.group = left, min(left.group, right.group)
        self.pitch = length_of(anchor.k) // WORD + _LINE // WORD
        self.groups = length_of(anchor.k) // self.group
        # The dot product takes the weights less this, to have them unsigned or, for `sdot`, signed.
        is_kept = code.target.has_sdot and -128 <= right.lowest <= right.highest < 128
        self.offset = 0 if is_kept else right.lowest + (128 if code.target.has_sdot else 0)
        self.words = code.local(int32, rows * self.pitch)
        self.scales = code.local(float32, rows * self.groups)
        self.starts = code.local(int32, rows * self.groups) if self.offset else None
        self.sums = None if right.minimum is None else code.local(float32, rows * self.groups)

    def fill(self, start: Point, first: Size, count: Size) -> None:
        code, anchor, size = self.code, self.anchor, self.group
        with code.loop(count) as down, code.loop(anchor.k.extent // size) as group:
            # A tile that reaches past the last row has that row again.
            row = within(minimum(first + down, anchor.row.top), anchor.row.extent)
            point = start.moved({anchor.row: row, anchor.k: group * size + lane(size)})
            codes, place = (
                code.splat(point.value(self.left.integer), size),
                down * self.groups + group,
            )
            words = down * self.pitch + group * (size // WORD) + lane(size // WORD)
            code.store(self.words, words, code.regroup(codes, int32))
            scale = start.moved({anchor.row: row, anchor.k: group * size}).value(self.left.scale)
            code.store(self.scales, place, scale)
            total = code.convert(across_lanes(code, Op.ADD, code.convert(codes, int16)), int32)
            if self.starts:
                code.store(self.starts, place, code.multiply(total, self.offset))
            if self.sums:
                code.store(self.sums, place, code.multiply(code.convert(total, float32), scale))


class _Tiles:
    def __init__(self, knobs: BlockScaledMatmul, frame: Frame) -> None:
        operands = block_operands(frame.kernel)
        assert operands is not None
        self.knobs, self.frame, self.code, self.right = knobs, frame, frame.code, operands[1]
        self.anchor = frame.kernel.anchor_as(Contraction)
        self.lanes = _lanes(frame.code.target)
        self.width = knobs.vectors * self.lanes
        self.staged = _StagedRows(frame, *operands, knobs.rows * knobs.row_tiles)
        self.results = self.code.local(float32, knobs.rows * self.width)

    def run(self) -> None:
        """The tasks take even shares of all pairs of a row block and a column tile."""
        code, knobs, anchor = self.code, self.knobs, self.anchor
        row_tiles = ceil_divide(anchor.row.extent, knobs.rows)
        blocks = ceil_divide(row_tiles, knobs.row_tiles)
        across = ceil_divide(anchor.column.extent, self.width)
        pairs = anchor.batch.extent * blocks * across
        tasks = max(min(knobs.tasks, high(pairs)), 1)
        task, _ = code.launch(tasks)
        begin, end = task * pairs // tasks, (task + 1) * pairs // tasks
        with (
            code.when(end - begin - 1),
            code.loop(ceil_divide(end, across), start=begin // across) as number,
        ):
            batch, block = divide(number, blocks)
            batch, top = within(batch, anchor.batch.extent), block * row_tiles // blocks
            count = minimum((block + 1) * row_tiles // blocks - top, knobs.row_tiles)
            first, needed = top * knobs.rows, begin_matrix(self.frame, batch)
            rows = minimum(count * knobs.rows, anchor.row.extent - first)
            wanted = rows if needed is None else minimum(rows, needed - first)
            start = self.frame.at({anchor.batch: batch})
            self.staged.fill(start, first, minimum(count * knobs.rows, _EXCESS * wanted))
            leftmost = -minimum(number * across - begin, 0)
            with (
                code.loop(minimum(end - number * across, across), start=leftmost) as tile,
                code.loop(count) as row_tile,
            ):
                down, column = row_tile * knobs.rows, tile * self.width
                self.multiply_any(start, down, minimum(wanted - down, knobs.rows), column)
                self.store(batch, first + down, minimum(rows - down, knobs.rows), column)

    def multiply_any(self, start: Point, down: Size, rows: Size, column: Size) -> None:
        """A few heights of the tile serve all numbers of rows."""
        most, extent = self.knobs.rows, self.anchor.row.extent
        heights = {1, most // 4 or 1, -(-most // 2), most}
        if isinstance(extent, int) and length_of_rows(self.frame.kernel) is None:
            heights = {most, extent % most or most}
        for below, height in itertools.pairwise([0, *sorted(heights)]):
            with self.code.when(rows - below - 1, height - rows):
                self.multiply(start, down, height, column)

    def multiply(self, start: Point, down: Size, height: int, column: Size) -> None:
        code, anchor, lanes = self.code, self.anchor, self.lanes
        tile = list(itertools.product(range(height), range(self.knobs.vectors)))
        totals = {place: code.register(0, float32, lanes) for place in tile}
        last = ceil_divide(anchor.column.extent, lanes) - 1
        firsts = [column // lanes + n for n in range(self.knobs.vectors)]
        if anchor.column.extent % self.width != 0:
            firsts = [minimum(first, last) for first in firsts]
        columns = [first * lanes for first in firsts]
        with code.loop(anchor.k.extent // BLOCK) as block:
            if self.knobs.prefetch_blocks:
                self.prefetch(start, columns[:: BLOCK_PANEL // lanes], block)
            for k in range(0, BLOCK, self.staged.group):
                self.add_group(start, down, columns, block * BLOCK + k, totals)
        for (row, vector), total in totals.items():
            place = row * self.width + vector * lanes + lane(lanes)
            code.store(self.results, place, code.read(total))

    def add_group(
        self,
        start: Point,
        down: Size,
        columns: list[Size],
        k: Size,
        totals: dict[tuple[int, int], Register],
    ) -> None:
        code, staged, right, lanes = self.code, self.staged, self.right, self.lanes
        places = {row: (down + row) * staged.groups + k // staged.group for row, _ in totals}
        sums = {
            (row, vector): code.splat(
                code.load(staged.starts, places[row]) if staged.starts else code.literal(0, int32),
                lanes,
            )
            for row, vector in totals
        }

        def weights(vector: int, step: int) -> Value:
            codes = word_vector(self.at(start, columns[vector], k + step), right.integer, lanes)
            return code.subtract(codes, staged.offset % 256)

        def word(row: int, step: int) -> Value:
            return code.load(staged.words, (down + row) * staged.pitch + (k + step) // WORD)

        # Words 16 apart share their bytes, which then need a register only briefly.
        steps = sorted(range(0, staged.group, WORD), key=lambda step: step % 16)
        add_byte_products(code, sums, word, weights, steps, right.highest - staged.offset)
        for (row, vector), total in totals.items():
            point = self.at(start, columns[vector] + lane(lanes), k)
            scale = code.multiply(point.value(right.scale), code.load(staged.scales, places[row]))
            value = code.convert(sums[row, vector], float32)
            value = code.multiply_add(value, scale, code.read(total))
            if staged.sums and right.minimum is not None:
                row_sum = code.load(staged.sums, places[row])
                value = code.multiply_add(point.value(right.minimum), row_sum, value)
            code.assign(total, value)

    def at(self, start: Point, column: Size, k: Size) -> Point:
        """The last panel's padding is read like any column, and never stored."""
        anchor = self.anchor
        return start.moved({anchor.column: within(column, anchor.column.extent), anchor.k: k})

    def prefetch(self, start: Point, columns: list[Size], block: Size) -> None:
        """The weights that are so many blocks ahead, in this column tile or a later one."""
        kernel, anchor, right = self.frame.kernel, self.anchor, self.right
        tiles, block = divide(block + self.knobs.prefetch_blocks, anchor.k.extent // BLOCK)
        refs = [x for x in (right.integer, right.scale, right.minimum) if x is not None]
        loads = [x for x in kernel.loads(*refs) if anchor.column in variables(x.offset)]
        lines: dict[tuple[int, Size], None] = {}
        for column, load, step in itertools.product(columns, loads, range(0, BLOCK, WORD)):
            column += tiles * self.width
            point = self.at(start, column // BLOCK_PANEL * BLOCK_PANEL, block * BLOCK + step)
            lines[load.operand, point.index(load.offset)] = None
        for operand, offset in lines:
            self.code.prefetch(self.frame.operands[operand], offset)

    def store(self, batch: Size, row: Size, rows: Size, column: Size) -> None:
        code, anchor, lanes = self.code, self.anchor, self.lanes
        span = lanes * (1 if self.frame.kernel.lookups else math.gcd(self.knobs.vectors, 2))
        with code.loop(rows) as down, code.loop(self.width // span) as part:
            across = part * span + lane(span)
            at, columns = column + across, anchor.column.extent
            at = within(at, columns) if columns % self.width == 0 else at
            sums = code.load(self.results, down * self.width + across)
            finish(self.frame, batch, within(row + down, anchor.row.extent), at, sums)
