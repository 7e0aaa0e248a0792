"""What the tensor-core families share: tiles of halves in local memory, and the epilogue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, Var, counter, divide, substitute, variables
from snuggrad.fusion.kernel import Kernel, Load, Product, Ref, Store
from snuggrad.fusion.layout import ALIGNED, Layout, layout_of
from snuggrad.generators.config import is_contiguous
from snuggrad.generators.frame import Frame
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Value, lane

STAGED_COLUMNS = 32
_STAGED_PITCH = STAGED_COLUMNS + 8
STAGING_BYTES = 16 * _STAGED_PITCH * 4  # for each warp


def plain_layout(kernel: Kernel, ref: Ref, first: Var, second: Var) -> Layout | None:
    """The layout of a value that is only loaded, so that a copy can fetch it."""
    load = kernel.values[ref]
    if not isinstance(load, Load) or load.valid or kernel.lookups_in(load.offset):
        return None
    return layout_of(load.offset, first, second)


def _lies_in_pieces(kernel: Kernel, ref: Ref, axis: Var) -> bool:
    """Whether a value is loaded in aligned pieces of 16 bytes, each wholly valid or wholly not."""
    load = kernel.values[ref]
    if not isinstance(load, Load) or kernel.sources[ref] or axis.extent % ALIGNED != 0:
        return False
    step = counter("step", ALIGNED)
    place = {axis: counter("piece", axis.extent // ALIGNED) * ALIGNED + step}
    start, misaligned = divide(substitute(load.offset, place) - step, ALIGNED)
    conditions = [substitute(condition, place) // ALIGNED for condition in load.valid]
    return misaligned == 0 and not any(step in variables(x) for x in (start, *conditions))


class SharedTile:
    """A tile of a value in local memory, `copies` times, with its lines as they are stored."""

    def __init__(
        self, frame: Frame, ref: Ref, sizes: Mapping[Var, int], summed: Var, copies: int
    ) -> None:
        """Past the end of either axis, the tile is zero."""
        self.frame, self.code, self.ref, self.summed = frame, frame.code, ref, summed
        (other,) = sizes.keys() - {summed}
        loads = frame.kernel.loads(ref)
        is_turned = is_contiguous(loads, other) and not is_contiguous(loads, summed)
        self.outer, self.inner = (summed, other) if is_turned else (other, summed)
        self.lines, self.width = sizes[self.outer], sizes[self.inner]
        self.pitch = self.width + ALIGNED  # so that eight lines fall in different banks
        self.memory = self.code.local(
            frame.kernel.values[ref].dtype, copies * self.lines * self.pitch
        )

    def fill(self, corner: Mapping[Var, Size], copy: Size) -> None:
        """Plain loads only start here: commit them, and wait. `corner` has every axis."""
        code, kernel, threads = self.code, self.frame.kernel, self.code.thread.high + 1
        load, pieces = kernel.values[self.ref], self.lines * self.width // ALIGNED
        is_copied = _lies_in_pieces(kernel, self.ref, self.inner)
        waiting = []
        for first in range(0, pieces, threads):
            room = pieces - 1 - first - code.thread
            line, piece = divide((first + code.thread) % pieces, self.width // ALIGNED)
            along = piece * ALIGNED + (0 if is_copied else lane(ALIGNED))
            place = {self.outer: corner[self.outer] + line, self.inner: corner[self.inner] + along}
            point, offset = self.frame.at({**corner, **place}), self._offset(copy, line, along)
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

    def square(self, copy: Size, other: Size, term: Size, summed: Var | None = None) -> Value:
        """16 x 16 elements as the left factor of an `mma`, or two right ones."""
        matrix, line = divide(self.code.thread % intrinsics.WARP, 8)
        other, term = other + matrix % 2 * 8, term + matrix // 2 * 8
        is_turned = self.outer is (summed or self.summed)
        offset = self._offset(copy, *((term + line, other) if is_turned else (other + line, term)))
        return intrinsics.ldmatrix(self.code, self.code.address(self.memory, offset), is_turned)

    def right_halves(
        self, copy: Size, other: Size, term: Size, summed: Var | None = None
    ) -> list[Value]:
        square = self.square(copy, other, term, summed)
        return [self.code.shuffle([square], picks) for picks in ((0, 2), (1, 3))]

    def _offset(self, copy: Size, line: Size, along: Size) -> Size:
        return (copy * self.lines + line) * self.pitch + along


@dataclass(frozen=True)
class Strip:
    """A warp's finished sums for 16 rows: fragments side by side, from the point `corner` on."""

    corner: Mapping[Var, Size]
    sums: Value


def streamed_loads(kernel: Kernel, stores: Sequence[Store], row: Var, column: Var) -> list[Ref]:
    """Those of an epilogue that are worth asking for early: no other point has them cached."""
    return [
        ref
        for ref in kernel.needed_by(*(store.value for store in stores))
        if isinstance(kernel.values[ref], Load)
        and not kernel.sources[ref]
        and {row, column} <= kernel.varies_with[ref]
    ]


class Epilogue:
    """Turns fragments, through local memory, into runs of eight columns that are stored whole."""

    def __init__(self, frame: Frame, row: Var, column: Var, warps: int) -> None:
        self.frame, self.code, self.row, self.column = frame, frame.code, row, column
        self.staging = self.code.local(float32, warps * STAGING_BYTES // 4)

    def run(self, strips: Sequence[Strip], stores: Sequence[Store], ahead: int) -> None:
        """What the epilogue loads is asked for `ahead` steps before it is needed."""
        code, kernel, step = self.code, self.frame.kernel, STAGED_COLUMNS // 8
        warp, own = divide(code.thread, intrinsics.WARP)
        (line, quarter), start = divide(own, 4), warp * 16 * _STAGED_PITCH
        products = [ref for ref, value in enumerate(kernel.values) if isinstance(value, Product)]
        early = streamed_loads(kernel, stores, self.row, self.column)
        steps = []
        # Down first, so that what a column loads is needed only briefly.
        for first in range(0, strips[0].sums.lanes // 4, step):
            for strip in strips:
                column = strip.corner[self.column] + (first + quarter) * 8 + lane(8)
                rows = (strip.corner[self.row] + line + down for down in (0, 8))
                points = [
                    self.frame.at({**strip.corner, self.row: row, self.column: column})
                    for row in rows
                ]
                lanes = (range(4 * n, 4 * n + 4) for n in range(first, first + step))
                steps.append(([code.shuffle([strip.sums], picks) for picks in lanes], points))
        for number, (fragments, points) in enumerate(steps):
            for _, coming in steps[number : number + 1 + ahead]:
                for point in coming:
                    for ref in early:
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
