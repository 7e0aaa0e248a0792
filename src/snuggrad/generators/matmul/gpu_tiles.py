"""What the GPU matmul families share: a work-group's block, and slabs staged through registers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from snuggrad.core.index import Size, ceil_divide, divide, high, minimum, within
from snuggrad.core.shapes import product, unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel
from snuggrad.generators.config import length_of, unless_idle
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul.operands import Side, finish, sides_of, sum_dtype
from snuggrad.loops.ir import Value, lane


def waves(kernel: Kernel, target: Target, rows: int, columns: int) -> int:
    """How many blocks of this size the busiest core gets."""
    anchor = kernel.anchor_as(Contraction)
    down, across = -(-length_of(anchor.row) // rows), -(-length_of(anchor.column) // columns)
    return -(-length_of(anchor.batch) * down * across // target.cores)


class BlockTile:
    """Launches a work-group for each block of the result, and says which is this one's."""

    def __init__(self, frame: Frame, rows: int, columns: int, threads: int) -> None:
        self.frame, self.code, self.sizes = frame, frame.code, (rows, columns)
        self.anchor = anchor = frame.kernel.anchor_as(Contraction)
        grid = (
            anchor.batch.extent,
            ceil_divide(anchor.row.extent, rows),
            ceil_divide(anchor.column.extent, columns),
        )
        group, _ = self.code.launch(high(product(grid)), threads)
        self._room = product(grid) - 1 - group
        self.batch, down, across = unflatten(group, grid)
        self.row, self.column = down * rows, across * columns

    def unless_idle(self) -> contextlib.AbstractContextManager[None]:
        return unless_idle(self.code, self._room)

    def staged(self, depth: int, buffers: int, padding: int) -> tuple[Slab, Slab]:
        sides = zip(sides_of(self.frame), (self.row, self.column), self.sizes, strict=True)
        left, right = (Slab(*side, depth, buffers, padding) for side in sides)
        return left, right

    def sweep(
        self,
        left: Slab,
        right: Slab,
        accumulate: Callable[[Size], None],
        rounded: Callable[[Value], Value] = lambda x: x,
    ) -> None:
        """Give `accumulate` each slab's buffer in turn, while the next loads into registers."""
        code, slabs = self.code, ceil_divide(self.anchor.depth.extent, left.depth)

        def stage(fetched: list[list[Value]], buffer: Size) -> None:
            for side, values in zip((left, right), fetched, strict=True):
                side.stage(list(map(rounded, values)), buffer)
            code.barrier()

        stage([side.fetch(self.batch, 0) for side in (left, right)], buffer=0)
        with code.loop(slabs) as slab:
            following = within(minimum(slab + 1, slabs - 1), slabs)  # so that it needs no mask
            fetched = [side.fetch(self.batch, following) for side in (left, right)]
            accumulate(slab % left.buffers)
            if left.buffers == 1:
                code.barrier()
            stage(fetched, (slab + 1) % left.buffers)

    def finish(self, row: Size, column: Size, sums: Value) -> None:
        finish(self.frame, self.batch, self.row + row, self.column + column, sums)


class Slab:
    """Some terms of one operand in local memory, laid out as [buffer][term][row or column]."""

    def __init__(
        self, side: Side, first: Size, size: int, depth: int, buffers: int, padding: int
    ) -> None:
        self.side, self.code, self.first = side, side.frame.code, first
        self.depth, self.buffers, self.pitch = depth, buffers, size + padding
        self.memory = self.code.local(sum_dtype(side.frame.kernel), buffers * depth * self.pitch)
        threads = self.code.thread.high + 1
        width = max(min(4, size * depth // threads), 1)
        self.places: list[tuple[Size, Size]] = []  # the (outer, term) that this thread carries
        self.rooms: list[Size] = []  # negative where another thread carries the same
        for start in range(0, size * depth, threads * width):
            self.rooms.append(size * depth - 1 - start - self.code.thread * width)
            element = (start + self.code.thread * width + lane(width)) % (size * depth)
            if side.is_depth_contiguous:
                self.places.append(divide(element, depth))
            else:
                self.places.append(divide(element, size)[::-1])

    def fetch(self, batch: Size, slab: Size) -> list[Value]:
        start = slab * self.depth
        return [self.side.load(batch, self.first + o, start + t) for o, t in self.places]

    def stage(self, values: list[Value], buffer: Size) -> None:
        for (outer, term), room, value in zip(self.places, self.rooms, values, strict=True):
            self.code.store(self.memory, self._offset(buffer, term, outer), value, [room])

    def read(self, buffer: Size, term: Size, outer: Size) -> Value:
        return self.code.load(self.memory, self._offset(buffer, term, outer))

    def _offset(self, buffer: Size, term: Size, outer: Size) -> Size:
        return (buffer * self.depth + term) * self.pitch + outer
