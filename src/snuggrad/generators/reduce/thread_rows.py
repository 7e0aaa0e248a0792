"""The loop code that one thread of a `RowSweep` reduction runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from snuggrad.core.dtypes import DType
from snuggrad.core.index import Size, ceil_divide, divide, minimum, substitute, within
from snuggrad.core.operators import Op, identity
from snuggrad.fusion.kernel import Reduction, Ref, Rows
from snuggrad.generators.config import CACHE_LINE, powers_of_two
from snuggrad.generators.frame import Frame, Point, across_lanes
from snuggrad.generators.gpu.group_reduce import GroupReducer
from snuggrad.generators.reduce.common import reduced
from snuggrad.generators.reduce.dequantize import add_dequantized, dequantization_of
from snuggrad.generators.reduce.passes import Sweep, common_values, streamed_loads, work_of
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Memory, Register, Value, lane

if TYPE_CHECKING:
    from snuggrad.generators.reduce.row_sweep import RowSweep


def stage(knobs: RowSweep, frame: Frame) -> dict[Ref, Memory]:
    """Put the values that all rows have in common in local memory."""
    code, kernel, anchor = frame.code, frame.kernel, frame.kernel.anchor_as(Rows)
    size = knobs.kept_size(kernel) // knobs.height
    staged = {ref: code.local(kernel.values[ref].dtype, size) for ref in common_values(kernel)}
    with code.loop(knobs.steps(anchor)) as step:
        point = frame.at({anchor.column: (position := step * knobs.lanes + lane(knobs.lanes))})
        for ref, memory in staged.items():
            code.store(memory, position, point.value(ref))
    return staged


class ThreadRows:
    """The rows that one thread works on, and the reductions that it knows so far."""

    def __init__(
        self,
        knobs: RowSweep,
        frame: Frame,
        outer: Size,
        first: Size,
        stride: Size,
        reducer: GroupReducer,
        staged: Mapping[Ref, Memory],
    ) -> None:
        """The rows are `first`, and every `stride`th after it."""
        self.code, self.kernel = code, kernel = frame.code, frame.kernel
        self.knobs, self.reducer, self.anchor = knobs, reducer, kernel.anchor_as(Rows)
        self.start, self.staged = frame.at({self.anchor.outer: outer}), staged
        self.sweeps = knobs.sweeps(kernel, code.target)
        # With nothing more to sweep, the rows' totals can become the lanes of one vector.
        self.is_gathered = (
            code.target.capabilities.has_native_vectors
            and len(self.sweeps) == 1
            and not (knobs.across or self.sweeps[0].stores)
            and knobs.height in powers_of_two(2, knobs.lanes)
        )
        lanes = knobs.lanes if knobs.across else 1
        places = [first + (n * lanes + lane(lanes)) * stride for n in range(knobs.height)]
        self.gathered = first + lane(knobs.height) * stride
        if self.is_gathered:  # sweeping the last row again is cheaper than masking every load
            last, count = self.anchor.row.top, self.anchor.row.extent
            places = [within(minimum(place, last), count) for place in places]
        self.rows = [self.start.moved({self.anchor.row: place}) for place in places]
        self.kept = {
            ref: code.local(kernel.values[ref].dtype, knobs.kept_size(kernel))
            for ref in sorted({ref for sweep in self.sweeps for ref in sweep.recalled})
        }
        # Prefetches go in the sweep with the most arithmetic to hide them.
        self.busiest = max(self.sweeps, key=lambda sweep: work_of(kernel, sweep.computed))

    def run(self) -> None:
        knobs, rows, is_gathered = self.knobs, self.rows, self.is_gathered
        if is_gathered:
            rows = [self.start.moved({self.anchor.row: self.gathered})]
        for sweep in self.sweeps:
            for ref, totals in self.sweep(sweep).items():
                op = sweep.reductions[ref].op
                if is_gathered:
                    totals = [_across_each(self.code, op, totals)]
                elif not knobs.across:
                    totals = [across_lanes(self.code, op, total) for total in totals]
                for row, total in zip(rows, totals, strict=True):
                    row.values[ref] = self.reducer.combine(op, total)
        others = [store for store in self.kernel.stores if store not in self.sweeps[-1].stores]
        for row in rows:
            row.only_where(-self.reducer.own).store(others)

    def sweep(self, sweep: Sweep) -> dict[Ref, list[Value]]:
        """Sweep this thread's share of the columns. Returns each reduction's total for each row."""
        code, knobs, column = self.code, self.knobs, self.anchor.column
        # On a CPU, unrolled steps need separate accumulators to break the dependency chain.
        chains = (
            min(knobs.unroll, -(-8 // knobs.height))
            if code.target.capabilities.has_native_vectors
            else 1
        )
        quantized = {
            ref: x
            for ref, r in sweep.reductions.items()
            if (x := dequantization_of(self.kernel, r))
        }

        def registers(ref: Ref, r: Reduction) -> list[Register]:
            lanes = (
                knobs.lanes
                if ref not in quantized
                or knobs.across
                or code.target.capabilities.has_native_vectors
                else 1
            )
            if knobs.across and self.anchor.row not in self.kernel.varies_with[ref]:
                lanes = 1
            count = 1 if ref in quantized else chains
            return [code.register(identity(r.op, r.dtype), r.dtype, lanes) for _ in range(count)]

        sums = {ref: [registers(ref, r) for _ in self.rows] for ref, r in sweep.reductions.items()}
        for ref in self.kernel.needed_by(*sweep.wanted):
            if column not in self.kernel.varies_with[ref]:
                for row in self.rows:
                    row.value(ref)

        def visit(numbers: Iterable[Size], is_whole: bool) -> None:
            fetched: list[tuple[int, Size]] = []
            visited: list[list[Point]] = [[] for _ in self.rows]
            for turn, number in enumerate(numbers):
                position = self.position(number)
                position = within(position, column.extent) if is_whole else position
                for n, row in enumerate(self.rows):
                    visited[n].append(point := row.moved({column: position}))
                    for ref, memory in self.staged.items():
                        point.values[ref] = code.load(memory, position, is_stable=True)
                    if knobs.prefetch_bytes and sweep is self.busiest:
                        self.prefetch(point, fetched)
                    self.keep_and_recall(sweep, point, number * knobs.height + n)
                    for ref, reduction in sweep.reductions.items():
                        if ref not in quantized:
                            total = sums[ref][n][turn % chains]
                            code.assign(total, reduced(point, reduction, code.read(total)))
                    point.store(sweep.stores)
            for ref, sum_ in quantized.items():
                for points, (total,) in zip(visited, sums[ref], strict=True):
                    if points:
                        code.assign(
                            total, add_dequantized(sum_, points, knobs.lanes, code.read(total))
                        )

        steps, step = (
            knobs.steps(self.anchor),
            knobs.threads_per_row * (1 if knobs.across else knobs.lanes),
        )
        loops = (steps if knobs.blocked else column.extent // step) // knobs.unroll
        with code.loop(loops) as loop:
            visit((loop * knobs.unroll + n for n in range(knobs.unroll)), not knobs.blocked)
        if isinstance(steps, int) and isinstance(loops, int):
            visit(range(loops * knobs.unroll, steps), is_whole=False)
        else:
            with code.loop(steps, start=loops * knobs.unroll) as last:
                visit([last], is_whole=False)
        return {
            ref: [_combined(code, r.op, [code.read(x) for x in row]) for row in sums[ref]]
            for ref, r in sweep.reductions.items()
        }

    def position(self, step: Size) -> Size:
        knobs, own = self.knobs, self.reducer.own
        if knobs.blocked:
            vector = own * knobs.steps(self.anchor) + step
        else:
            turn, part = divide(step, knobs.run)
            vector = (turn * knobs.threads_per_row + own) * knobs.run + part
        return vector if knobs.across else vector * knobs.lanes + lane(knobs.lanes)

    def keep_and_recall(self, sweep: Sweep, point: Point, number: Size) -> None:
        """A thread reads only what it wrote itself, so no barrier is needed."""
        code, knobs = self.code, self.knobs
        place = (number * knobs.threads + code.thread) * knobs.lanes + lane(knobs.lanes)
        for ref in sorted(sweep.recalled):
            point.values[ref] = code.load(self.kept[ref], place)
        for ref in sorted(sweep.computed & self.kept.keys()):
            code.store(self.kept[ref], place, point.value(ref))

    def prefetch(self, point: Point, fetched: list[tuple[int, Size]]) -> None:
        """Prefetch what later rows will load and this one will store, once for each cache line."""
        knobs, kernel = self.knobs, self.kernel
        places = [(store.operand, store.offset) for store in self.sweeps[-1].stores]
        for load in streamed_loads(kernel):
            itemsize = load.dtype.itemsize
            pitch = substitute(load.offset, {self.anchor.row: self.anchor.row + 1}) - load.offset
            distance: Size = knobs.prefetch_bytes // itemsize
            is_stream = len(self.sweeps) == 1 and (knobs.strided_rows or knobs.height == 1)
            if isinstance(pitch, int) and pitch > 0 and not is_stream:  # aim at a later slot
                distance = ceil_divide(distance, pitch * knobs.height) * pitch * knobs.height
            places.append((load.operand, load.offset + distance))
        for operand, offset in places:
            memory = point.frame.operands[operand]
            first = substitute(point.index(offset), {lane(knobs.lanes): 0})
            gaps = (first - earlier for other, earlier in fetched if other == operand)
            if not any(_is_within_line(gap, memory.dtype) for gap in gaps):
                fetched.append((operand, first))
                self.code.prefetch(memory, first)


def _is_within_line(gap: Size, dtype: DType) -> bool:
    return isinstance(gap, int) and 0 <= gap * dtype.itemsize < CACHE_LINE


def _combined(code: Builder, op: Op, values: Sequence[Value]) -> Value:
    total, *others = values
    for other in others:
        total = compute(code, op, total, other)
    return total


def _across_each(code: Builder, op: Op, vectors: Sequence[Value]) -> Value:
    """Lane `n` of the result combines the lanes of vector `n`. Each round serves two vectors."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].lanes > count:
        pairs = [vectors[n : n + 2] for n in range(0, len(vectors), 2)]
        lanes = len(pairs[0]) * vectors[0].lanes
        vectors = [
            compute(code, op, *(code.shuffle(pair, range(odd, lanes, 2)) for odd in (0, 1)))
            for pair in pairs
        ]
    return vectors[0]
