"""The ways in which a CPU's register tile gets its operands: in place, or from packed copies.

A slab is the terms of the sums that are taken together, and a strip is the rows of one tile.
"""

from __future__ import annotations

from dataclasses import dataclass

from snuggrad.core.index import (
    Size,
    ceil_divide,
    counter,
    divide,
    is_nonnegative,
    minimum,
    recombined,
    substitute,
    within,
)
from snuggrad.generators.cpu.register_tile import Factors, transposed
from snuggrad.generators.cpu.strides import plain_load, runs_of
from snuggrad.generators.matmul.operands import Side, sum_dtype
from snuggrad.loops.ir import Value, lane

_AHEAD = 16  # terms by which a copy's prefetches lead it; the hardware's own stop at each page


@dataclass(frozen=True)
class Slab:
    batch: Size
    start: Size
    terms: Size


@dataclass(frozen=True)
class Sizes:
    lanes: int
    rows: int  # of the tile
    vectors: int
    strips: int  # the most in a block
    panels: int
    depth: int  # the most terms in a slab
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

    def begin_slab(self, slab: Slab, first: Size, count: Size) -> None:
        """The block has `count` rows or panels, from row or column `first` on."""
        self.slab, self.first = slab, first

    def begin_strip(self, row: Size) -> None:
        pass

    def factors(self, outer: Size, start: Size) -> Factors:
        """For the strip at row `outer`, or the block's panel `outer`, from the term `start` on."""
        raise NotImplementedError

    def _depth(self, term: Size) -> Size:
        return within(self.slab.start + term, self.side.anchor.depth.extent)


class LeftInPlace(Reader):
    """One pointer for each row and piece. In a window's padding, it points at zeros."""

    @staticmethod
    def elements(sizes: Sizes) -> int:
        return sizes.piece + sizes.lanes

    def __init__(self, side: Side, sizes: Sizes) -> None:
        super().__init__(side, sizes)
        load = plain_load(side.frame.kernel, side.ref)
        assert load is not None
        self.load, self.step = load, runs_of(load, side.anchor.depth).step
        if load.valid:
            with self.code.loop(ceil_divide(sizes.piece, sizes.lanes)) as vector:
                self.code.store(self.memory, vector * sizes.lanes + self.lane, 0)

    def factors(self, outer: Size, start: Size) -> Factors:
        anchor, code = self.side.anchor, self.code
        source, pointers = self.side.frame.operands[self.load.operand], []
        for down in range(self.sizes.rows):
            row = outer + down
            if not isinstance(anchor.row.extent, int):  # then the last strip may not be whole
                row = minimum(row, anchor.row.top)
            at = {anchor.batch: self.slab.batch, anchor.row: row, anchor.depth: self._depth(start)}
            offset, *valid = (substitute(x, at) for x in (self.load.offset, *self.load.valid))
            pointers.append(code.pointer(source, recombined(offset), valid, self.memory))
        return lambda row, term: code.fetch(pointers[row], term * self.step)


class LeftStrip(Reader):
    """Each strip is copied as it comes, row by row."""

    @staticmethod
    def elements(sizes: Sizes) -> int:
        return sizes.rows * _pitch(sizes)

    def begin_strip(self, row: Size) -> None:
        code, slab, lanes = self.code, self.slab, self.sizes.lanes
        with code.loop(self.sizes.rows) as down, code.loop(ceil_divide(slab.terms, lanes)) as n:
            term = n * lanes + self.lane
            value = self.side.load(slab.batch, row + down, slab.start + term)
            code.store(self.memory, down * _pitch(self.sizes) + term, value)

    def factors(self, outer: Size, start: Size) -> Factors:
        pitch = _pitch(self.sizes)
        return lambda row, term: self.code.load(self.memory, row * pitch + start + term)


class LeftBlock(Reader):
    """For rows that are neighbours in memory. They are copied in aligned vectors, all at once."""

    @staticmethod
    def elements(sizes: Sizes) -> int:
        return (sizes.strips * sizes.rows + 2 * sizes.lanes) * (sizes.depth + 1)

    def begin_slab(self, slab: Slab, first: Size, count: Size) -> None:
        code, lanes = self.code, self.sizes.lanes
        super().begin_slab(slab, first // lanes * lanes, count)
        vectors = ceil_divide(first % lanes + count, lanes)
        with code.loop(slab.terms) as term, code.loop(vectors) as vector:
            row = self.first + vector * lanes + self.lane
            self.side.prefetch(slab.batch, row - self.lane, slab.start + term + _AHEAD)
            value = self.side.load(slab.batch, row, self._depth(term))
            code.store(self.memory, self._offset(vector, term) + self.lane, value)

    def _offset(self, vector: Size, term: Size) -> Size:
        # One line more than needed keeps the vectors out of each other's cache sets.
        return (vector * (self.sizes.depth + 1) + term) * self.sizes.lanes

    def factors(self, outer: Size, start: Size) -> Factors:
        code, lanes = self.code, self.sizes.lanes
        places = (divide(outer + down, lanes) for down in range(self.sizes.rows))
        pointers = [
            code.pointer(self.memory, self._offset(vector - self.first // lanes, start) + rest)
            for vector, rest in places
        ]
        return lambda row, term: code.fetch(pointers[row], term * lanes)


class RightInPlace(Reader):
    def factors(self, outer: Size, start: Size) -> Factors:
        def factor(vector: int, term: Size) -> Value:
            column = self.first + outer * self.sizes.width + vector * self.sizes.lanes + self.lane
            if self._is_padded():  # what lies past the last column is then read, and never stored
                column = within(column, self.side.outer.extent)
            return self.side.load(self.slab.batch, column, self._depth(start + term))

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


class RightPanels(Reader):
    """The block's panels are copied at once, each with its terms one after another."""

    @staticmethod
    def elements(sizes: Sizes) -> int:
        return sizes.panels * _pitch(sizes) * sizes.width

    def begin_slab(self, slab: Slab, first: Size, count: Size) -> None:
        super().begin_slab(slab, first, count)
        code, lanes, width = self.code, self.sizes.lanes, self.sizes.width
        if not self.side.is_depth_contiguous:
            with code.loop(slab.terms) as term, code.loop(count) as panel:
                for n in range(self.sizes.vectors):
                    column = first + panel * width + n * lanes + self.lane
                    self.side.prefetch(slab.batch, column - self.lane, slab.start + term + _AHEAD)
                    value = self.side.load(slab.batch, column, self._depth(term))
                    code.store(self.memory, self._offset(panel, term, n), value)
            return
        with (
            code.loop(count) as panel,
            code.loop(self.sizes.vectors) as vector,
            code.loop(ceil_divide(slab.terms, lanes)) as square,
        ):
            column, terms = first + panel * width + vector * lanes, square * lanes + self.lane
            columns = [
                code.splat(self.side.load(slab.batch, column + n, slab.start + terms), lanes)
                for n in range(lanes)
            ]
            for n, value in enumerate(transposed(code, columns)):
                code.store(self.memory, self._offset(panel, square * lanes + n, vector), value)

    def _offset(self, panel: Size, term: Size, vector: Size) -> Size:
        line = (panel * _pitch(self.sizes) + term) * self.sizes.width
        return line + vector * self.sizes.lanes + self.lane

    def factors(self, outer: Size, start: Size) -> Factors:
        code = self.code
        return lambda vector, term: code.load(
            self.memory, self._offset(outer, start + term, vector)
        )


def _pitch(sizes: Sizes) -> int:
    """Room for a slab's terms in whole vectors, and one more, which spreads them over the cache."""
    return (-(-sizes.depth // sizes.lanes) + 1) * sizes.lanes
