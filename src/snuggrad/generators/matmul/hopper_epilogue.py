"""Epilogue warps (warp specialisation), so that a GEMM's epilogue overlaps the next main loop."""

from __future__ import annotations

from collections.abc import Mapping

from snuggrad.core.dtypes import uint64
from snuggrad.core.index import Size, Var, divide, minimum
from snuggrad.fusion.kernel import Contraction, Convert, Kernel, Product, Ref
from snuggrad.fusion.layout import ALIGNED
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu.mma_tiles import stores_in_vectors, streamed_loads
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Address, Value, lane


def rounded_product(kernel: Kernel) -> Ref | None:
    """The product rounded to a 16-bit float, if the epilogue uses it in no other way."""
    (product,) = (ref for ref, value in enumerate(kernel.values) if isinstance(value, Product))
    users = [ref for ref, sources in enumerate(kernel.sources) if product in sources]
    if len(users) != 1 or any(store.value == product for store in kernel.stores):
        return None
    value = kernel.values[users[0]]
    return users[0] if isinstance(value, Convert) and value.dtype.is_half else None


def epilogue_buffer_bytes(rows: int, columns: int) -> int:
    return rows * (columns + ALIGNED) * 2 + 64


class EpilogueBuffer:
    """A tile of rounded results in local memory, which consumers fill and epilogue warps empty.

    Make it before the ring, whose initial barrier also makes these mbarriers visible to all
    threads.
    """

    def __init__(self, frame: Frame, rows: int, columns: int, writers: int, readers: int) -> None:
        rounded = rounded_product(frame.kernel)
        assert rounded is not None
        self.frame, self.code, self.rounded = frame, frame.code, rounded
        self.rows, self.columns, self.readers = rows, columns, readers
        self.pitch = columns + ALIGNED  # padding against bank conflicts
        self.memory = self.code.local(frame.kernel.values[rounded].dtype, rows * self.pitch)
        barriers = self.code.local(uint64, 2)
        self.full, self.empty = (self.code.address(barriers, n) for n in range(2))
        with self.code.when(-self.code.thread):
            intrinsics.mbarrier_init(self.code, self.full, writers)
            intrinsics.mbarrier_init(self.code, self.empty, readers)

    def write(self, turn: Size, fragment_rows: Mapping[Size, Value]) -> None:
        """`fragment_rows` has this warp's fragments for 16 rows, by the first of those rows."""
        code, (matrix, line) = self.code, divide(self.code.thread % intrinsics.WARP, 8)
        intrinsics.mbarrier_wait(code, self.empty, (turn + 1) % 2)
        for top, sums in fragment_rows.items():
            for first in range(0, sums.lanes, 8):
                square = code.shuffle([sums], range(first, first + 8))
                to = self._address(top + matrix % 2 * 8 + line, 2 * first + matrix // 2 * 8)
                intrinsics.stmatrix(
                    code, to, intrinsics.pack_pairs(code, square, self.memory.dtype)
                )
        intrinsics.mbarrier_arrive(code, self.full)

    def read_and_finish(
        self, turn: Size, corner: Mapping[Var, Size], reader: Size, together: int
    ) -> None:
        """Run the epilogue. A thread keeps to eight columns, and loads `together` rows at once."""
        code, kernel = self.code, self.frame.kernel
        anchor, across = kernel.anchor_as(Contraction), self.columns // ALIGNED
        down, (top, vector) = self.readers // across, divide(reader, across)
        column = vector * ALIGNED + lane(ALIGNED)
        if not stores_in_vectors(kernel.stores, anchor.column):
            column = vector + lane(ALIGNED) * across
        prefetched = streamed_loads(kernel, kernel.stores, anchor.row, anchor.column)

        def finish_rows(first: Size, count: int) -> None:
            points = []
            for n in range(count):
                wanted = top + (first + n) * down
                row = minimum(wanted, self.rows - 1)
                sums = code.load(self.memory, row * self.pitch + column)
                place = {anchor.row: corner[anchor.row] + row}
                place[anchor.column] = corner[anchor.column] + column
                point = self.frame.at({**corner, **place}, {self.rounded: sums})
                points.append((point, self.rows - 1 - wanted))
                for ref in prefetched:
                    point.value(ref)
            for point, room in points:
                point.store(kernel.stores, only_if=[room])

        intrinsics.mbarrier_wait(code, self.full, turn % 2)
        steps, rest = divmod(-(-self.rows // down), together)
        with code.when(down - 1 - top):
            with code.loop(steps) as step:
                finish_rows(step * together, together)
            if rest:
                with code.when(self.rows - 1 - top - steps * together * down):
                    finish_rows(steps * together, rest)
        intrinsics.mbarrier_arrive(code, self.empty)

    def _address(self, row: Size, column: Size) -> Address:
        return self.code.address(self.memory, row * self.pitch + column)
