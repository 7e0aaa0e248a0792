"""The elementwise families. Points are independent, so only memory bandwidth matters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.index import Size, ceil_divide, divide, high, minimum, stride_along, within
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Map
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of, powers_of_two
from snuggrad.generators.frame import Frame
from snuggrad.loops.ir import lane


def _is_transposing(kernel: Kernel, anchor: Map) -> bool:
    """Whether a load that jumps between columns could reuse its cache line in the next row."""
    strides = [stride_along(load.offset, anchor.column) for load in kernel.loads()]
    return anchor.row.high > 0 and any(s is not None and high(s) >= 16 for s in strides)


@dataclass(frozen=True)
class CpuMap(Config):
    """Each item is a tile of `height` rows by `width` vectors."""

    lanes: int
    height: int
    width: int
    tasks: int

    CHOICES: ClassVar = {
        "lanes": powers_of_two(1, 64),
        "height": (1, 16, 64),
        "width": (1, 4, 16, 256),
        "tasks": config.TASKS,
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return target.capabilities.uses_thread_pool and isinstance(kernel.anchor, Map)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Map)
        height, width = (64, 1) if _is_transposing(kernel, anchor) else (1, 256)
        lanes = config.natural_lanes(kernel, target, anchor.column)
        return cls(lanes, height, width, config.natural_tasks(kernel.points, target))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        return self.lanes <= target.vector_bytes

    def build(self, frame: Frame) -> None:
        code, stores = frame.code, frame.kernel.stores
        anchor = frame.kernel.anchor_as(Map)
        rows, columns = anchor.row.extent, anchor.column.extent
        vectors, ragged = divide(columns, self.lanes)
        tile_columns = ceil_divide(columns, self.width * self.lanes)
        with config.spread(code, ceil_divide(rows, self.height) * tile_columns, self.tasks) as item:
            tile_row, tile_column = divide(item, tile_columns)
            with code.loop(minimum(self.height, rows - tile_row * self.height)) as step:

                def store(column: Size) -> None:
                    row = within(tile_row * self.height + step, rows)
                    frame.at({anchor.row: row, anchor.column: column}).store(stores)

                with code.loop(minimum(self.width, vectors - tile_column * self.width)) as vector:
                    first = (tile_column * self.width + vector) * self.lanes
                    store(within(first + lane(self.lanes), columns))
                if ragged != 0:
                    with code.when(tile_column - (tile_columns - 1)):
                        store(vectors * self.lanes + lane(self.lanes))


@dataclass(frozen=True)
class GpuMap(Config):
    """Each thread takes `items` vectors. Consecutive threads go down `height` rows, then across."""

    lanes: int
    height: int
    items: int
    threads: int

    CHOICES: ClassVar = {
        "lanes": powers_of_two(1, 16),
        "height": (1, 4, 8, 16),
        "items": (1, 2, 4, 8),
        "threads": powers_of_two(1, 1024),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return not target.capabilities.uses_thread_pool and isinstance(kernel.anchor, Map)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Map)
        lanes = config.natural_lanes(kernel, target, anchor.column)
        while lanes > 1 and (anchor.column.extent % lanes != 0 or kernel.points < 1024 * lanes):
            lanes //= 2
        height = 8 if _is_transposing(kernel, anchor) else 1
        if (
            target.capabilities.serializes_threads
        ):  # a loop over threads would only get in the way of the vectors
            is_tiled = height > 1 and len(kernel.values) <= 8
            return cls(lanes, 16, 8, 2) if is_tiled else cls(lanes, height, 1, 1)
        if height > 1 and len(kernel.stores) > 2:  # an update: only its gradient is transposed
            height = 4
        return cls(lanes, height, 1, min(256, config.round_down_power(target.max_threads)))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor_as(Map)
        return self.threads <= target.max_threads and self.lanes < 2 * length_of(anchor.column)

    def build(self, frame: Frame) -> None:
        anchor = frame.kernel.anchor_as(Map)
        vectors, share = ceil_divide(anchor.column.extent, self.lanes), self.threads * self.items
        tile_rows = ceil_divide(anchor.row.extent, self.height)
        groups = -(-high(tile_rows * vectors * self.height) // share)
        if self.threads == 1 and groups > 256:  # an OpenCL driver groups these, by some divisor
            groups += -groups % 256
        group, thread = frame.code.launch(groups, self.threads)
        points = []
        for item in range(self.items):
            place, down = divide(group * share + item * self.threads + thread, self.height)
            tile_row, vector = divide(place, vectors)
            row, column = tile_row * self.height + down, vector * self.lanes + lane(self.lanes)
            points.append(frame.at({anchor.row: row, anchor.column: column}))
            for store in frame.kernel.stores:
                points[-1].value(store.value)  # every load is in flight before the first store
        for point in points:
            point.store(frame.kernel.stores)
