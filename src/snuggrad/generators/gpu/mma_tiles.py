"""What the tensor-core (MMA) families share: the layouts of their operands, and the epilogue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, Var, divide, stride_along
from snuggrad.fusion.kernel import Kernel, Load, Product, Ref, Store
from snuggrad.fusion.layout import ALIGNED, Layout, layout_of
from snuggrad.generators.frame import Frame
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Value, lane

STAGED_COLUMNS = 32
_STAGED_PITCH = STAGED_COLUMNS + 8
STAGING_BYTES = 16 * _STAGED_PITCH * 4  # for each warp


def plain_layout(
    kernel: Kernel, ref: Ref, first: Var, second: Var, may_mask: bool = False
) -> Layout | None:
    """The layout of a value that is a plain load, which cp.async or TMA can therefore fetch."""
    load = kernel.values[ref]
    if not isinstance(load, Load) or (load.valid and not may_mask) or kernel.sources[ref]:
        return None
    return layout_of(load.offset, first, second, load.valid)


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


def stores_in_vectors(stores: Sequence[Store], column: Var) -> bool:
    """False if rows start at odd addresses. Threads then store single elements, side by side."""
    return not any(
        stride_along(x.offset, column) == 1 and (x.offset - column) % (ALIGNED // 2) != 0
        for x in stores
    )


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
        # A thread's two vectors lie along rows, or else down a column.
        places = [(line + down, quarter * 8 + lane(8)) for down in (0, 8)]
        if not stores_in_vectors(stores, self.column):
            places = [(down + lane(8), own) for down in (0, 8)]
        steps = []
        # Rows are the inner loop, so that what is loaded for a column is live only briefly.
        for first in range(0, fragment_rows[0].sums.lanes // 4, step):
            for fragment_row in fragment_rows:
                corner = fragment_row.corner
                top, left = corner[self.row], corner[self.column] + first * 8
                points = [
                    self.frame.at({**corner, self.row: top + row, self.column: left + column})
                    for row, column in places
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
            for (row, column), point in zip(places, points, strict=True):
                sums = code.load(self.staging, start + row * _STAGED_PITCH + column)
                point.values |= dict.fromkeys(products, sums)
            intrinsics.sync_warp(code)
            for point in points:
                point.store(stores)
