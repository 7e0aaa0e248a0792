"""What the tensor-core (MMA) families share: tiles in shared memory, and the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, Var, counter, divide, substitute, variables
from snuggrad.fusion.kernel import Kernel, Load, Product, Ref, Store
from snuggrad.fusion.layout import ALIGNED, Layout, layout_of
from snuggrad.generators.config import is_contiguous
from snuggrad.generators.frame import Frame, Point
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Value, lane

STAGED_COLUMNS = 32
_STAGED_PITCH = STAGED_COLUMNS + 8
STAGING_BYTES = 16 * _STAGED_PITCH * 4  # for each warp


def plain_layout(kernel: Kernel, ref: Ref, first: Var, second: Var) -> Layout | None:
    """The layout of a value that is a plain load, which cp.async or TMA can therefore fetch."""
    load = kernel.values[ref]
    if not isinstance(load, Load) or load.valid or kernel.lookups_in(load.offset):
        return None
    return layout_of(load.offset, first, second)


def _is_in_aligned_pieces(kernel: Kernel, ref: Ref, axis: Var) -> bool:
    """Whether a value is loaded in aligned pieces of 16 bytes, each wholly valid or wholly not."""
    load = kernel.values[ref]
    is_looked_up = any(axis in kernel.varies_with[x] for x in kernel.sources[ref])
    if not isinstance(load, Load) or is_looked_up or axis.extent % ALIGNED != 0:
        return False
    step = counter("step", ALIGNED)
    place = {axis: counter("piece", axis.extent // ALIGNED) * ALIGNED + step}
    start, misaligned = divide(substitute(load.offset, place) - step, ALIGNED)
    conditions = [substitute(condition, place) // ALIGNED for condition in load.valid]
    return misaligned == 0 and not any(step in variables(x) for x in (start, *conditions))


class SharedTile:
    """A tile in local (shared) memory, with `copies` stages and the operand's own orientation."""

    def __init__(
        self, frame: Frame, ref: Ref, sizes: Mapping[Var, int], k_axis: Var, copies: int
    ) -> None:
        """Past the end of either axis, the tile is zero."""
        self.frame, self.code, self.ref, self.k_axis = frame, frame.code, ref, k_axis
        (other,) = sizes.keys() - {k_axis}
        loads = frame.kernel.loads(ref)
        is_transposed = is_contiguous(loads, other) and not is_contiguous(loads, k_axis)
        self.outer, self.inner = (k_axis, other) if is_transposed else (other, k_axis)
        self.lines, self.width = sizes[self.outer], sizes[self.inner]
        self.pitch = self.width + ALIGNED  # padding against bank conflicts
        self.memory = self.code.local(
            frame.kernel.values[ref].dtype, copies * self.lines * self.pitch
        )

    def fill(
        self,
        corner: Mapping[Var, Size],
        copy: Size,
        at: Callable[[Mapping[Var, Size]], Point] | None = None,
        is_cut_along: Var | None = None,
    ) -> None:
        """Fill a stage with the tile at `corner`, which has a position for every axis.

        Plain loads use cp.async, so the caller must commit them and wait. `at` stands in for
        `Frame.at`. It may look up pages, and mask any position on the axis that `is_cut_along`.
        """
        code, kernel, threads = self.code, self.frame.kernel, self.code.thread.high + 1
        ref = kernel.unchecked(self.ref) if at else self.ref
        load, pieces = kernel.values[ref], self.lines * self.width // ALIGNED
        is_copied = (
            _is_in_aligned_pieces(kernel, ref, self.inner) and is_cut_along is not self.inner
        )
        waiting = []
        for first in range(0, pieces, threads):
            room = pieces - 1 - first - code.thread
            line, piece = divide((first + code.thread) % pieces, self.width // ALIGNED)
            along = piece * ALIGNED + (0 if is_copied else lane(ALIGNED))
            place = {self.outer: corner[self.outer] + line, self.inner: corner[self.inner] + along}
            point = (at or self.frame.at)({**corner, **place})
            offset = self._offset(copy, line, along)
            if is_copied and isinstance(load, Load):
                source = code.address(self.frame.operands[load.operand], point.index(load.offset))
                is_valid = code.holds((*point.guards.values(), *map(point.index, load.valid)))
                with code.when(room):
                    intrinsics.copy_async(code, code.address(self.memory, offset), source, is_valid)
            else:
                is_inside = code.holds(point.guards.values())
                waiting.append((offset, code.select(is_inside, point.value(self.ref), 0), room))
        for offset, value, room in waiting:
            code.store(self.memory, offset, value, [room])

    def square(self, copy: Size, other: Size, k: Size, k_axis: Var | None = None) -> Value:
        """`ldmatrix` of 16 x 16 elements: the left operand of an `mma`, or two right ones."""
        matrix, line = divide(self.code.thread % intrinsics.WARP, 8)
        other, k = other + matrix % 2 * 8, k + matrix // 2 * 8
        is_transposed = self.outer is (k_axis or self.k_axis)
        offset = self._offset(copy, *((k + line, other) if is_transposed else (other + line, k)))
        return intrinsics.ldmatrix(self.code, self.code.address(self.memory, offset), is_transposed)

    def right_operands(
        self, copy: Size, other: Size, k: Size, k_axis: Var | None = None
    ) -> list[Value]:
        square = self.square(copy, other, k, k_axis)
        return [self.code.shuffle([square], picks) for picks in ((0, 2), (1, 3))]

    def _offset(self, copy: Size, line: Size, along: Size) -> Size:
        return (copy * self.lines + line) * self.pitch + along


@dataclass(frozen=True)
class FragmentRow:
    """A warp's finished accumulators for 16 rows: fragments side by side, from `corner` on."""

    corner: Mapping[Var, Size]
    sums: Value


def streamed_loads(kernel: Kernel, stores: Sequence[Store], row: Var, column: Var) -> list[Ref]:
    """The epilogue's loads that are worth prefetching: no other point has brought them to cache."""
    return [
        ref
        for ref in kernel.needed_by(*(store.value for store in stores))
        if isinstance(kernel.values[ref], Load)
        and not kernel.sources[ref]
        and {row, column} <= kernel.varies_with[ref]
    ]


class Epilogue:
    """Rearranges fragments in local memory, so that each thread stores eight adjacent columns."""

    def __init__(self, frame: Frame, row: Var, column: Var, warps: int) -> None:
        self.frame, self.code, self.row, self.column = frame, frame.code, row, column
        self.staging = self.code.local(float32, warps * STAGING_BYTES // 4)

    def run(
        self, fragment_rows: Sequence[FragmentRow], stores: Sequence[Store], prefetch: int
    ) -> None:
        """The epilogue's loads are issued `prefetch` steps before they are needed."""
        code, kernel, step = self.code, self.frame.kernel, STAGED_COLUMNS // 8
        warp, own = divide(code.thread, intrinsics.WARP)
        (line, quarter), start = divide(own, 4), warp * 16 * _STAGED_PITCH
        products = [ref for ref, value in enumerate(kernel.values) if isinstance(value, Product)]
        prefetched = streamed_loads(kernel, stores, self.row, self.column)
        steps = []
        # Rows are the inner loop, so that what is loaded for a column is live only briefly.
        for first in range(0, fragment_rows[0].sums.lanes // 4, step):
            for fragment_row in fragment_rows:
                column = fragment_row.corner[self.column] + (first + quarter) * 8 + lane(8)
                rows = (fragment_row.corner[self.row] + line + down for down in (0, 8))
                points = [
                    self.frame.at({**fragment_row.corner, self.row: row, self.column: column})
                    for row in rows
                ]
                lanes = (range(4 * n, 4 * n + 4) for n in range(first, first + step))
                steps.append(
                    ([code.shuffle([fragment_row.sums], picks) for picks in lanes], points)
                )
        for number, (fragments, points) in enumerate(steps):
            for _, coming in steps[number : number + 1 + prefetch]:
                for point in coming:
                    for ref in prefetched:
                        point.value(ref)
            for n, fragment in enumerate(fragments):
                for half in (0, 1):
                    offset = (
                        start + (line + 8 * half) * _STAGED_PITCH + 8 * n + 2 * quarter + lane(2)
                    )
                    code.store(
                        self.staging, offset, code.shuffle([fragment], (2 * half, 2 * half + 1))
                    )
            intrinsics.sync_warp(code)
            for half, point in enumerate(points):
                sums = code.load(
                    self.staging, start + (line + 8 * half) * _STAGED_PITCH + 8 * quarter + lane(8)
                )
                point.values |= dict.fromkeys(products, sums)
            intrinsics.sync_warp(code)
            for point in points:
                point.store(stores)
