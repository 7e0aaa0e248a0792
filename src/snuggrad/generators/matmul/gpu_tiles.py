"""What the GPU's GEMM families share: the block tile, and K tiles staged through registers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from snuggrad.core.index import Size, ceil_divide, divide, high, minimum, within
from snuggrad.core.shapes import product, unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel
from snuggrad.generators.config import length_of, round_down_power, unless_idle
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul.grouped import begin_matrix
from snuggrad.generators.matmul.operands import Side, finish, sides_of, sum_dtype
from snuggrad.loops.ir import Value, lane


def waves(kernel: Kernel, target: Target, rows: int, columns: int) -> int:
    """How many blocks of this size the busiest core gets."""
    anchor = kernel.anchor_as(Contraction)
    down, across = -(-length_of(anchor.row) // rows), -(-length_of(anchor.column) // columns)
    return -(-length_of(anchor.batch) * down * across // target.cores)


class BlockTile:
    """Launches a work-group for each block of the result, and says which is this one's."""

    def __init__(
        self, frame: Frame, rows: int, columns: int, threads: int, band: int = 1, resident: int = 0
    ) -> None:
        """Consecutive work-groups go down `band` blocks and then across, to share more in L2."""
        self.frame, self.code, self.sizes = frame, frame.code, (rows, columns)
        self.anchor = anchor = frame.kernel.anchor_as(Contraction)
        grid = (
            anchor.batch.extent,
            ceil_divide(anchor.row.extent, rows),
            ceil_divide(anchor.column.extent, columns),
        )
        group, _ = self.code.launch(high(product(grid)), threads, resident)
        self._room = product(grid) - 1 - group
        self.batch, down, across = unflatten(group, grid)
        if min(map(high, grid[1:])) > 1 and 1 < band < high(grid[2]):
            down, across = self._in_bands(down, across, grid[1:], band)
        self.row, self.column = down * rows, across * columns
        needed = begin_matrix(frame, self.batch)
        # 0 for a block of padding, whose main loop is empty, and otherwise 1.
        self.is_needed = 1 if needed is None else minimum(-minimum(self.row - needed, 0), 1)

    def _in_bands(self, down: Size, across: Size, grid: Sequence[Size], band: int) -> list[Size]:
        top = down // band * band
        across, down = divide(down % band * grid[1] + across, minimum(grid[0] - top, band))
        places = zip((top + down, across), grid, strict=True)
        return [self.code.bind(self.code.position(x), extent) + 0 for x, extent in places]

    def unless_idle(self) -> contextlib.AbstractContextManager[None]:
        return unless_idle(self.code, self._room)

    def staged(self, block_k: int, buffers: int, padding: int) -> tuple[KTile, KTile]:
        sides = zip(sides_of(self.frame), (self.row, self.column), self.sizes, strict=True)
        left, right = (KTile(*side, block_k, buffers, padding) for side in sides)
        return left, right

    def sweep(
        self,
        left: KTile,
        right: KTile,
        accumulate: Callable[[Size], None],
        rounded: Callable[[Value], Value] = lambda x: x,
    ) -> None:
        """The main loop: give `accumulate` each K tile, while the next loads into registers."""
        code, k_tiles = self.code, ceil_divide(self.anchor.k.extent, left.block_k)

        def stage(fetched: list[list[Value]], buffer: Size) -> None:
            for side, values in zip((left, right), fetched, strict=True):
                side.stage(list(map(rounded, values)), buffer)

        stage([side.fetch(self.batch, 0) for side in (left, right)], buffer=0)
        with code.loop(k_tiles * self.is_needed) as k_tile:
            following = within(
                minimum(k_tile + 1, k_tiles - 1), k_tiles
            )  # so that it needs no mask
            fetched = [side.fetch(self.batch, following) for side in (left, right)]
            code.barrier()
            accumulate(k_tile % left.buffers)
            if left.buffers == 1:
                code.barrier()
            stage(fetched, (k_tile + 1) % left.buffers)

    def finish(self, row: Size, column: Size, sums: Value) -> None:
        finish(self.frame, self.batch, self.row + row, self.column + column, sums)


class KTile:
    """One operand's K tile in local memory, laid out as [buffer][k][row or column]."""

    def __init__(
        self, side: Side, first: Size, size: int, block_k: int, buffers: int, padding: int
    ) -> None:
        self.side, self.code, self.first = side, side.frame.code, first
        self.block_k, self.buffers, self.pitch = block_k, buffers, size + padding
        self.memory = self.code.local(sum_dtype(side.frame.kernel), buffers * block_k * self.pitch)
        threads = self.code.thread.high + 1
        width = min(4, round_down_power(size * block_k // threads))
        self.places: list[tuple[Size, Size]] = []  # the (outer, k) that this thread copies
        self.rooms: list[Size] = []  # negative where another thread copies the same
        for start in range(0, size * block_k, threads * width):
            self.rooms.append(size * block_k - 1 - start - self.code.thread * width)
            element = (start + self.code.thread * width + lane(width)) % (size * block_k)
            if side.is_k_contiguous:
                self.places.append(divide(element, block_k))
            else:
                self.places.append(divide(element, size)[::-1])

    def fetch(self, batch: Size, k_tile: Size) -> list[Value]:
        start = k_tile * self.block_k
        return [self.side.load(batch, self.first + o, start + t) for o, t in self.places]

    def stage(self, values: list[Value], buffer: Size) -> None:
        for (outer, k), room, value in zip(self.places, self.rooms, values, strict=True):
            self.code.store(self.memory, self._offset(buffer, k, outer), value, [room])

    def read(self, buffer: Size, k: Size, outer: Size) -> Value:
        return self.code.load(self.memory, self._offset(buffer, k, outer))

    def _offset(self, buffer: Size, k: Size, outer: Size) -> Size:
        return (buffer * self.block_k + k) * self.pitch + outer
