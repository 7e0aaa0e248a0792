"""Operand packing for the CPU's GEMM: the register tile reads in place, or from packed copies.

A K tile is the range of K that is taken at once. A row panel is the rows of one register tile, and
a panel of the right operand is its columns.
"""

from __future__ import annotations

from dataclasses import dataclass

from snuggrad.core.index import (
    Size,
    ceil_divide,
    counter,
    divide,
    high,
    is_nonnegative,
    minimum,
    recombined,
    substitute,
    within,
)
from snuggrad.fusion.kernel import Contraction
from snuggrad.fusion.layout import runs_along
from snuggrad.generators.config import CACHE_LINE
from snuggrad.generators.cpu.register_tile import Factors, transposed
from snuggrad.generators.cpu.strides import plain_load, runs_of
from snuggrad.generators.matmul.operands import Side, sum_dtype
from snuggrad.loops.ir import Value, lane

_PREFETCH_DISTANCE = 16  # elements along K; the hardware's prefetcher stops at each page


@dataclass(frozen=True)
class KTile:
    batch: Size
    start: Size
    k_size: Size


@dataclass(frozen=True)
class Sizes:
    lanes: int
    rows: int  # of the tile
    vectors: int
    row_panels: int  # at most, in a block
    panels: int
    block_k: int  # the most elements in a K tile,
    piece: int  # and in one of its pieces, which the innermost loop takes

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class Reader:
    """Each hook is called as the loops of a block reach it. A subclass fills in those it needs."""

    def __init__(self, side: Side, sizes: Sizes) -> None:
        self.side, self.sizes, self.code = side, sizes, side.frame.code
        self.lane = lane(sizes.lanes)
        self.memory = self.code.local(sum_dtype(side.frame.kernel), self.elements(sizes))

    @staticmethod
    def elements(sizes: Sizes) -> int:
        """How much local memory it takes."""
        return 0

    def begin_k_tile(self, k_tile: KTile, first: Size, count: Size) -> None:
        """The block has `count` rows or panels, from row or column `first` on."""
        self.k_tile, self.first = k_tile, first

    def begin_row_panel(self, row: Size, number: Size) -> None:
        """`number` counts the row panels of the block."""

    def factors(self, outer: Size, start: Size) -> Factors:
        """For the row panel at row `outer`, or the column panel `outer`, from `start` along K."""
        raise NotImplementedError

    def _k(self, k: Size) -> Size:
        return within(self.k_tile.start + k, self.side.anchor.k.extent)


class LeftInPlace(Reader):
    """Indirect GEMM: one pointer for each row and piece, which in padding points at zeros."""

    @staticmethod
    def elements(sizes: Sizes) -> int:
        return sizes.piece + sizes.lanes

    def __init__(self, side: Side, sizes: Sizes) -> None:
        super().__init__(side, sizes)
        load = plain_load(side.frame.kernel, side.ref)
        assert load is not None
        self.load, self.step = load, runs_of(load, side.anchor.k).step
        if load.valid:
            with self.code.loop(ceil_divide(sizes.piece, sizes.lanes)) as vector:
                self.code.store(self.memory, vector * sizes.lanes + self.lane, 0)

    def factors(self, outer: Size, start: Size) -> Factors:
        anchor, code = self.side.anchor, self.code
        source, pointers = self.side.frame.operands[self.load.operand], []
        for down in range(self.sizes.rows):
            row = outer + down
            if not isinstance(anchor.row.extent, int):  # then the last row panel may be partial
                row = minimum(row, anchor.row.top)
            at = {anchor.batch: self.k_tile.batch, anchor.row: row, anchor.k: self._k(start)}
            offset, *valid = (substitute(x, at) for x in (self.load.offset, *self.load.valid))
            pointers.append(code.pointer(source, recombined(offset), valid, self.memory))
        return lambda row, k: code.fetch(pointers[row], k * self.step)


class LeftRowPanel(Reader):
    """Each row panel is packed just before it is used, row by row."""

    @staticmethod
    def elements(sizes: Sizes) -> int:
        return sizes.rows * _pitch(sizes)

    def begin_row_panel(self, row: Size, number: Size) -> None:
        code, k_tile, lanes = self.code, self.k_tile, self.sizes.lanes
        with code.loop(self.sizes.rows) as down, code.loop(ceil_divide(k_tile.k_size, lanes)) as n:
            k = n * lanes + self.lane
            value = self.side.load(k_tile.batch, row + down, k_tile.start + k)
            code.store(self.memory, down * _pitch(self.sizes) + k, value)

    def factors(self, outer: Size, start: Size) -> Factors:
        pitch = _pitch(self.sizes)
        return lambda row, k: self.code.load(self.memory, row * pitch + start + k)


class LeftBlock(Reader):
    """For a transposed left operand. The block's rows are packed at once, in aligned vectors."""

    @staticmethod
    def elements(sizes: Sizes) -> int:
        return (sizes.row_panels * sizes.rows + 2 * sizes.lanes) * (sizes.block_k + 1)

    def begin_k_tile(self, k_tile: KTile, first: Size, count: Size) -> None:
        code, lanes = self.code, self.sizes.lanes
        super().begin_k_tile(k_tile, first // lanes * lanes, count)
        vectors = ceil_divide(first % lanes + count, lanes)
        with code.loop(k_tile.k_size) as k, code.loop(vectors) as vector:
            row = self.first + vector * lanes + self.lane
            self.side.prefetch(k_tile.batch, row - self.lane, k_tile.start + k + _PREFETCH_DISTANCE)
            value = self.side.load(k_tile.batch, row, self._k(k))
            code.store(self.memory, self._offset(vector, k) + self.lane, value)

    def _offset(self, vector: Size, k: Size) -> Size:
        # One line of padding keeps the vectors out of each other's cache sets.
        return (vector * (self.sizes.block_k + 1) + k) * self.sizes.lanes

    def factors(self, outer: Size, start: Size) -> Factors:
        code, lanes = self.code, self.sizes.lanes
        places = (divide(outer + down, lanes) for down in range(self.sizes.rows))
        pointers = [
            code.pointer(self.memory, self._offset(vector - self.first // lanes, start) + rest)
            for vector, rest in places
        ]
        return lambda row, k: code.fetch(pointers[row], k * lanes)


class RightInPlace(Reader):
    def factors(self, outer: Size, start: Size) -> Factors:
        def factor(vector: int, k: Size) -> Value:
            column = self.first + outer * self.sizes.width + vector * self.sizes.lanes + self.lane
            if self._is_padded():  # what lies past the last column is then read, and never stored
                column = within(column, self.side.outer.extent)
            return self.side.load(self.k_tile.batch, column, self._k(start + k))

        return factor

    def _is_padded(self) -> bool:
        kernel, columns, width = self.side.frame.kernel, self.side.outer, self.sizes.width
        whole = counter("whole", ceil_divide(columns.extent, width) * width)
        if not (load := plain_load(kernel, self.side.ref)) or load.valid:
            return False
        if load.operand in kernel.displaced:
            return False
        offset = substitute(load.offset, {columns: whole})
        room = kernel.operands[load.operand].size - 1 - offset
        return is_nonnegative(offset) and is_nonnegative(room)


class RightPrepacked(RightInPlace):
    """Weights that lie in panels. Each step prefetches a line of the K tile that comes next.

    Otherwise the first row panel would wait for memory, which would be idle during the others.
    """

    def begin_row_panel(self, row: Size, number: Size) -> None:
        lines_a_step = ceil_divide(self.sizes.width * self.memory.dtype.itemsize, CACHE_LINE)
        self.first_line = minimum(number, lines_a_step - 1) * self.sizes.block_k

    def factors(self, outer: Size, start: Size) -> Factors:
        sizes, k_tile, factors = self.sizes, self.k_tile, super().factors(outer, start)
        column, first_k = self.first + outer * sizes.width, k_tile.start
        if high(self.side.anchor.k.extent) > sizes.block_k:
            first_k += sizes.block_k
        else:
            column += sizes.panels * sizes.width

        def factor(vector: int, k: Size) -> Value:
            if vector == 0:
                self.side.prefetch(k_tile.batch, column, first_k, self.first_line + start + k)
            return factors(vector, k)

        return factor


class RightPanels(Reader):
    """The block's column panels are packed at once, each in order along K."""

    @staticmethod
    def elements(sizes: Sizes) -> int:
        return sizes.panels * _pitch(sizes) * sizes.width

    def begin_k_tile(self, k_tile: KTile, first: Size, count: Size) -> None:
        super().begin_k_tile(k_tile, first, count)
        code, lanes, width = self.code, self.sizes.lanes, self.sizes.width
        if not (self.side.is_k_contiguous or _has_codes_along_k(self.side)):
            with code.loop(k_tile.k_size) as k, code.loop(count) as panel:
                for n in range(self.sizes.vectors):
                    column = first + panel * width + n * lanes + self.lane
                    self.side.prefetch(
                        k_tile.batch, column - self.lane, k_tile.start + k + _PREFETCH_DISTANCE
                    )
                    value = self.side.load(k_tile.batch, column, self._k(k))
                    code.store(self.memory, self._offset(panel, k, n), value)
            return
        with (
            code.loop(count) as panel,
            code.loop(self.sizes.vectors) as vector,
            code.loop(ceil_divide(k_tile.k_size, lanes)) as square,
        ):
            column, k_size = first + panel * width + vector * lanes, square * lanes + self.lane
            columns = [
                code.splat(self.side.load(k_tile.batch, column + n, k_tile.start + k_size), lanes)
                for n in range(lanes)
            ]
            for n, value in enumerate(transposed(code, columns)):
                code.store(self.memory, self._offset(panel, square * lanes + n, vector), value)

    def _offset(self, panel: Size, k: Size, vector: Size) -> Size:
        line = (panel * _pitch(self.sizes) + k) * self.sizes.width
        return line + vector * self.sizes.lanes + self.lane

    def factors(self, outer: Size, start: Size) -> Factors:
        code = self.code
        return lambda vector, k: code.load(self.memory, self._offset(outer, start + k, vector))


def _has_codes_along_k(side: Side) -> bool:
    """Whether it reads bytes that each hold two or four neighbours along K."""
    kernel, k = side.frame.kernel, side.frame.kernel.anchor_as(Contraction).k
    codes = (load for load in kernel.loads(side.ref) if load.dtype.itemsize == 1)
    return any(runs_along(substitute(x.offset, {k: k * n}), k) for x in codes for n in (2, 4))


def _pitch(sizes: Sizes) -> int:
    """A K tile in whole vectors, and one more as padding against conflicts in the cache."""
    return (-(-sizes.block_k // sizes.lanes) + 1) * sizes.lanes
