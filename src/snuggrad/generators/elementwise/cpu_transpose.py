"""Tiled transposition on a CPU, for maps that read along rows and write along columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from snuggrad.core.index import (
    Size,
    ceil_divide,
    counter,
    high,
    minimum,
    recombined,
    substitute,
    within,
)
from snuggrad.core.shapes import unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Load, Map, Ref, Store
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of
from snuggrad.generators.cpu.register_tile import transposed
from snuggrad.generators.cpu.strides import runs_of, step_within
from snuggrad.generators.frame import Frame
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value, lane

# The least number of rows in a run, and of elements between columns. Below it, shuffled
# loads are faster.
_MIN_LENGTH = 8
_MAX_LOADS = 4  # that are transposed, since each adds an unrolled transposition to the code


@dataclass(frozen=True)
class CpuTranspose(Config):
    """Each item is a tile of `height` by `width` squares, whose side is a vector.

    Loads that are contiguous along the rows are transposed in registers, square by square, and
    staged in local memory.
    """

    height: int
    width: int
    tasks: int
    prefetches: bool = False  # the next tile, which has too many streams for the hardware to follow

    FORMER_NAMES: ClassVar = ("TurningMap",)
    CHOICES: ClassVar = {
        "height": (1, 2, 4, 8),
        "width": (1, 2, 4, 8, 16),
        "tasks": config.TASKS,
        "prefetches": (False, True),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return (
            target.capabilities.uses_thread_pool
            and isinstance(kernel.anchor, Map)
            and bool(_transposed_loads(kernel)[1])
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        side = 4 if target.vector_bytes == 64 else 8  # a tile of 64 by 64 floats is fastest
        is_large = 4 * kernel.points > target.cores * target.core_cache_bytes
        return cls(side, side, config.natural_tasks(kernel.points, target), is_large)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        return True

    def build(self, frame: Frame) -> None:
        code, kernel = frame.code, frame.kernel
        anchor, (run, loads) = kernel.anchor_as(Map), _transposed_loads(kernel)
        lanes = code.target.vector_bytes // max(4, *(x.dtype.itemsize for x in loads.values()))
        rows, columns, own = anchor.row.extent, anchor.column.extent, lane(lanes)
        height, width = self.height * lanes, self.width * lanes
        if _is_narrow(kernel, lanes):
            self._interleave(frame, lanes)
            return
        staged = {ref: code.local(load.dtype, height * width) for ref, load in loads.items()}
        runs = 1 if run == rows else rows // run
        grid = runs, ceil_divide(run, height), ceil_divide(columns, width)
        with config.spread(code, grid[0] * grid[1] * grid[2], self.tasks) as item:
            number, tile_row, tile_column = unflatten(item, grid)
            count = minimum(height, run - tile_row * height)
            vectors = minimum(self.width, ceil_divide(columns, lanes) - tile_column * self.width)
            ahead = unflatten(minimum(item + 1, grid[0] * grid[1] * grid[2] - 1), grid)
            starts = ahead[0] * run + ahead[1] * height, ahead[2] * width

            def prefetch(access: Load | Store, down: Size, across: Size) -> None:
                if self.prefetches and not kernel.lookups_in(access.offset):
                    at = {anchor.row: starts[0] + down, anchor.column: starts[1] + across}
                    code.prefetch(frame.operands[access.operand], substitute(access.offset, at))

            def transpose(ref: Ref, down: Size, across: Size) -> None:
                for n in range(lanes):
                    prefetch(loads[ref], down, across + n)
                steps, first = tile_row * height + down + own, tile_column * width + across
                square = _columns(frame, loads[ref], (number, run, steps), first, lanes)
                for n, value in enumerate(transposed(code, square)):
                    code.store(staged[ref], (down + n) * width + across + own, value)

            with code.loop(vectors) as across, code.loop(ceil_divide(count, lanes)) as down:
                for ref in loads:
                    transpose(ref, down * lanes, across * lanes)
            with code.loop(count) as down, code.loop(vectors) as across:
                place = across * lanes + own
                known = {ref: code.load(x, down * width + place) for ref, x in staged.items()}
                row = within(number * run + tile_row * height + down, rows)
                column = tile_column * width + place
                column = within(column, columns) if columns % lanes == 0 else column
                frame.at({anchor.row: row, anchor.column: column}, known).store(kernel.stores)
                for store in kernel.stores:
                    prefetch(store, down, across * lanes)

    def _interleave(self, frame: Frame, lanes: int) -> None:
        """Few columns, such as an image's colours, are computed along the rows and then zipped."""
        code, kernel = frame.code, frame.kernel
        anchor, (run, loads) = kernel.anchor_as(Map), _transposed_loads(kernel)
        rows, columns, own = anchor.row.extent, high(anchor.column.extent), lane(lanes)
        runs, vectors = 1 if run == rows else rows // run, ceil_divide(run, lanes)
        with config.spread(code, runs * vectors, self.tasks) as item:
            number, vector = unflatten(item, (runs, vectors))
            first, steps, points = number * run + vector * lanes, vector * lanes + own, []
            loaded = {
                ref: _columns(frame, load, (number, run, steps), 0, columns)
                for ref, load in loads.items()
            }
            for column in range(columns):
                known = {ref: each[column] for ref, each in loaded.items()}
                points.append(frame.at({anchor.row: first + own, anchor.column: column}, known))
            values = [[x.value(store.value) for x in points] for store in kernel.stores]
            for store, each in zip(kernel.stores, values, strict=True):
                for n, value in enumerate(_zipped(code, [code.splat(x, lanes) for x in each])):
                    left = (run - vector * lanes) * columns - 1 - n * lanes - own
                    at = first * columns + n * lanes + own
                    code.store(frame.operands[store.operand], at, value, [left])


def _columns(
    frame: Frame, load: Load, rows: tuple[Size, Size, Size], first: Size, count: int
) -> list[Value]:
    """A vector down each column. `rows` are the number of a run, its length, and steps in it."""
    anchor, (number, run, steps) = frame.kernel.anchor_as(Map), rows
    step = counter("step", run)
    at = {anchor.row: number * run + step}
    indices = [recombined(substitute(x, at)) for x in (load.offset, *load.valid)]
    vectors = []
    for column in (first + n for n in range(count)):
        offset, *valid = (substitute(x, {step: steps, anchor.column: column}) for x in indices)
        valid += [run - 1 - steps, anchor.column.extent - 1 - column]
        vectors.append(frame.code.load(frame.operands[load.operand], offset, valid))
    return vectors


def _zipped(code: Builder, vectors: list[Value]) -> Iterator[Value]:
    """The first lane of each, then the second of each, and so on, as vectors of the same width."""
    count, lanes = len(vectors), vectors[0].lanes
    for start in range(0, count * lanes, lanes):
        places = [divmod(n, count) for n in range(start, start + lanes)]
        result = code.shuffle(vectors[:1], (row for row, _ in places))
        for n, vector in enumerate(vectors[1:], 1):
            picks = (lanes + row if column == n else at for at, (row, column) in enumerate(places))
            result = code.shuffle([result, vector], picks)
        yield result


def _is_narrow(kernel: Kernel, lanes: int) -> bool:
    """Whether it has at most half a vector of columns, and writes its rows one after another."""
    anchor = kernel.anchor_as(Map)
    columns = anchor.column.extent
    is_dense = all(x.offset == anchor.row * columns + anchor.column for x in kernel.stores)
    return isinstance(columns, int) and 2 * columns <= lanes and is_dense and not kernel.lookups


def _transposed_loads(kernel: Kernel) -> tuple[Size, dict[Ref, Load]]:
    """A number of rows, and the loads that are contiguous for that many rows at a time."""
    anchor, found = kernel.anchor_as(Map), {}
    if length_of(anchor.row) < _MIN_LENGTH or length_of(anchor.column) < 2:
        return 1, {}
    for ref, load in enumerate(kernel.values):
        if isinstance(load, Load) and not kernel.lookups_in(load.offset, *load.valid):
            stride = step_within(load.offset, anchor.column, anchor.column.extent)
            if stride is not None and high(stride) > _MIN_LENGTH:
                runs = runs_of(replace(load, valid=()), anchor.row)
                if runs.step == 1 and high(runs.length) >= _MIN_LENGTH:
                    found[ref] = runs.length, load
    run = max((length for length, _ in found.values()), key=high, default=1)
    loads = [(ref, load) for ref, (length, load) in found.items() if length == run]
    return run, dict(loads[:_MAX_LOADS])
