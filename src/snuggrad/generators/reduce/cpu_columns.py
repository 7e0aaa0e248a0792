"""Column reductions of a wide matrix on a CPU, which read it in memory order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.index import Size, ceil_divide, divide, minimum, stride_along, variables, within
from snuggrad.core.operators import identity
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Load, Rows
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of, powers_of_two
from snuggrad.generators.cpu.strides import step_within
from snuggrad.generators.frame import Frame, Point
from snuggrad.generators.reduce.common import reads_across, reduced, rounds_of
from snuggrad.loops.ir import lane


@dataclass(frozen=True)
class StreamedRows(Config):
    """The rows are strip-mined. A strip's accumulators, too many for registers, stay in cache."""

    lanes: int
    strip: int  # vectors of rows in a strip
    unroll: int  # distant ranges of columns that are read as parallel streams
    tasks: int

    CHOICES: ClassVar = {
        "lanes": powers_of_two(2, 32),
        "strip": (1, 2, 3, 4, *powers_of_two(32, 4096)),
        "unroll": (1, 2, 4, 8),
        "tasks": config.TASKS,
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return (
            target.capabilities.uses_thread_pool
            and isinstance(anchor := kernel.anchor, Rows)
            and reads_across(kernel, anchor)
            and length_of(anchor.row) > target.vector_registers * target.vector_bytes // 8
            and length_of(anchor.column) > 16
            and len(rounds_of(kernel)) == 1
            and not any(anchor.column in variables(store.offset) for store in kernel.stores)
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Rows)
        lanes = config.natural_lanes(kernel, target, anchor.row)
        strip = _panel_vectors(kernel, lanes) or 256
        return cls(lanes, strip, 4, config.natural_tasks(kernel.points, target))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        return len(rounds_of(kernel)[0]) * self.strip * self.lanes * 8 <= target.local_bytes

    def build(self, frame: Frame) -> None:
        code, (reductions,) = frame.code, rounds_of(frame.kernel)
        anchor = frame.kernel.anchor_as(Rows)
        totals = {
            ref: code.local(r.dtype, self.strip * self.lanes) for ref, r in reductions.items()
        }
        vectors = ceil_divide(anchor.row.extent, self.lanes)
        strips = ceil_divide(vectors, self.strip)
        with config.spread(code, anchor.outer.extent * strips, self.tasks) as item:
            outer, strip = divide(item, strips)

            @contextlib.contextmanager
            def each_vector() -> Iterator[tuple[Point, Size]]:
                with code.loop(minimum(self.strip, vectors - strip * self.strip)) as vector:
                    row = within(strip * self.strip + vector, vectors) * self.lanes + lane(
                        self.lanes
                    )
                    point = frame.at(
                        {anchor.outer: within(outer, anchor.outer.extent), anchor.row: row}
                    )
                    yield point, vector * self.lanes + lane(self.lanes)

            with each_vector() as (_, place):
                for ref, reduction in reductions.items():
                    code.store(totals[ref], place, identity(reduction.op, reduction.dtype))
            turns = ceil_divide(anchor.column.extent, self.unroll)
            with code.loop(turns) as turn, each_vector() as (point, place):
                points = [
                    point.moved({anchor.column: turn + n * turns}) for n in range(self.unroll)
                ]
                for ref, reduction in reductions.items():
                    total = code.load(totals[ref], place)
                    for moved in points:
                        total = reduced(moved, reduction, total)
                    code.store(totals[ref], place, total)
            with each_vector() as (point, place):
                point.values |= {ref: code.load(memory, place) for ref, memory in totals.items()}
                point.store(frame.kernel.stores)


def _panel_vectors(kernel: Kernel, lanes: int) -> int | None:
    """The width of a pre-packed matrix's panels, each of which is one range of memory."""
    anchor = kernel.anchor_as(Rows)
    for load in (x for x in kernel.values if isinstance(x, Load)):
        step = stride_along(load.offset, anchor.column)
        for vectors in range(1, 5):
            if step == vectors * lanes and step_within(load.offset, anchor.row, step) == 1:
                return vectors
    return None
