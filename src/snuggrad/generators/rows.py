"""The rows family: reductions, row kernels such as softmax, and matrix-vector products.

A row is swept once for each round of reductions that need earlier ones, and once more to store.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from snuggrad.core.index import Size, ceil_divide, divide, high, variables, within
from snuggrad.core.operators import identity
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Reduction, Ref, Rows
from snuggrad.generators import config
from snuggrad.generators.config import (
    Config,
    length_of,
    powers_of_two,
    round_down_power,
    round_up_power,
)
from snuggrad.generators.points import Frame, Point, across_lanes
from snuggrad.generators.reduction import reads_across, reduced, rounds_of
from snuggrad.generators.sharing import Sharers
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.ir import lane

MOST_UNROLLED = 4096  # lanes of values in one sweep's body, which bounds the time to compile


@dataclass(frozen=True)
class RowSweep(Config):
    """A thread takes `height` rows, or vectors of rows, and may share their columns with others."""

    across: bool  # a vector's lanes are neighbouring rows, not neighbouring columns
    lanes: int
    height: int
    unroll: int  # steps along the columns in each turn of the loop
    sharers: int  # threads that take turns along a row
    threads: int
    tasks: int  # CPUs only

    CHOICES: ClassVar = {
        "across": (False, True),
        "lanes": powers_of_two(1, 32),
        "height": (1, 2, 3, 4, 6, 8, 12, 16, 24),
        "unroll": (1, 2, 3, 4, 6, 8, 12, 16),
        "sharers": powers_of_two(1, 1024),
        "threads": powers_of_two(1, 1024),
        "tasks": config.TASKS,
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return isinstance(kernel.anchor, Rows)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Rows)
        across = reads_across(kernel, anchor)
        lanes = config.natural_lanes(kernel, target, anchor.row if across else anchor.column)
        plain = cls(across, lanes, 1, 1, 1, 1, config.natural_tasks(kernel.points, target))
        best = (plain._for_cpu if target.is_cpu else plain._for_gpu)(anchor, target)
        smaller = (best, replace(best, unroll=1), replace(best, unroll=1, height=1), plain)
        return next(candidate for candidate in smaller if candidate.fits(kernel, target))

    def _for_cpu(self, anchor: Rows, target: Target) -> Self:
        """Enough independent sums to keep the adders busy, in long runs through memory."""
        if self.across:
            vectors = -(-length_of(anchor.row) // self.lanes)
            heights = [h for h in self.CHOICES["height"] if h <= target.vector_registers * 3 // 4]
            cores = min(target.cores, self.tasks)

            def time(height: int) -> int:
                items = length_of(anchor.outer) * -(-vectors // height)
                return -(-items // cores) * (height + 2)

            return replace(self, height=min(heights, key=time))
        return replace(
            self, unroll=min(4, round_down_power(length_of(anchor.column) // self.lanes))
        )

    def _for_gpu(self, anchor: Rows, target: Target) -> Self:
        """Enough threads to fill the device, each with a few loads in flight."""
        lanes, axis = self.lanes, anchor.row if self.across else anchor.column
        while lanes > 1 and isinstance(axis.extent, int) and axis.extent % lanes:
            lanes //= 2
        if not isinstance(axis.extent, int):
            lanes = 1
        vectors = length_of(anchor.outer) * length_of(anchor.row) // lanes
        is_tall = (
            self.across and lanes == 8 and vectors < target.cores and anchor.column.high >= 2047
        )
        lanes //= 1 + is_tall  # or most cores would have no work-group
        rows = length_of(anchor.outer) * -(-length_of(anchor.row) // (lanes if self.across else 1))
        steps = -(-length_of(anchor.column) // (1 if self.across else lanes))
        limit, wanted = (
            round_down_power(target.max_threads),
            round_up_power(1024 * target.cores // rows),
        )
        if self.across:
            threads = min(512 if is_tall else 256, limit)
            sharers = min(wanted, round_up_power(-(-steps // 4)), max(threads // 2, 1))
        else:
            least = min(round_up_power(-(-steps // 4)), 256)
            sharers = min(max(wanted, least, 32), round_up_power(steps), limit)
            threads = min(max(sharers, 128), limit)
        turns = -(-steps // sharers)
        unroll = next((u for u in self.CHOICES["unroll"] if turns <= u <= 8), 8)
        return replace(self, lanes=lanes, unroll=unroll, sharers=sharers, threads=threads)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        copies = self.height * self.unroll
        size = copies * len(kernel.values) * (4 if target.is_cpu else self.lanes)
        shared = 0 if self.sharers == 1 else self.threads * 8 * (self.lanes if self.across else 1)
        return (
            self.sharers <= self.threads <= target.max_threads
            and (self.sharers == 1 or self.threads >= target.subgroup)
            and (target.is_cpu or self.tasks == 1)
            and (copies == 1 or size <= MOST_UNROLLED)
            and shared <= target.local_bytes
        )

    def build(self, frame: Frame) -> None:
        code = frame.code
        anchor = frame.kernel.anchor_as(Rows)
        row_lanes = self.lanes if self.across else 1
        blocks = ceil_divide(anchor.row.extent, self.height * row_lanes)
        slots = anchor.outer.extent * blocks

        def run(slot: Size, sharers: Sharers) -> None:
            outer, block = divide(slot, blocks)
            rows = [
                (block * self.height + n) * row_lanes + lane(row_lanes) for n in range(self.height)
            ]
            _Slot(self, frame, outer, rows, sharers).run()

        if code.target.is_cpu:
            with config.spread(code, slots, self.tasks) as slot:
                run(slot, Sharers(code, count=1, spacing=1))
            return
        in_group = self.threads // self.sharers
        group, thread = code.launch(-(-high(slots) // in_group), self.threads)
        # Neighbouring threads take whatever lies side by side in memory.
        sharers = Sharers(code, self.sharers, spacing=in_group if self.across else 1)
        with config.unless_idle(code, slots - 1 - group * in_group):
            run(
                group * in_group + (thread % in_group if self.across else thread // self.sharers),
                sharers,
            )


class _Slot:
    """The rows that one thread works on, and the reductions that it knows so far."""

    def __init__(
        self, knobs: RowSweep, frame: Frame, outer: Size, rows: Sequence[Size], sharers: Sharers
    ) -> None:
        anchor = frame.kernel.anchor_as(Rows)
        self.knobs, self.frame, self.sharers, self.anchor = knobs, frame, sharers, anchor
        self.code, self.kernel = frame.code, frame.kernel
        self.rows = [frame.at({anchor.outer: outer, anchor.row: row}) for row in rows]

    def run(self) -> None:
        column, stores = self.anchor.column, self.kernel.stores
        for reductions in rounds_of(self.kernel):
            self.reduce(reductions)
        if whole := [store for store in stores if column in variables(store.offset)]:
            self.sweep(
                [store.value for store in whole], lambda point, row, turn: point.store(whole)
            )
        for row in self.rows:
            row.store(
                [store for store in stores if store not in whole], only_if=[-self.sharers.own]
            )

    def reduce(self, reductions: dict[Ref, Reduction]) -> None:
        code, knobs = self.code, self.knobs
        # On a CPU each unrolled step has its own sum, or it would wait for the one before.
        chains = knobs.unroll if code.target.is_cpu else 1
        sums = {
            (ref, row, chain): code.register(identity(r.op, r.dtype), r.dtype, knobs.lanes)
            for ref, r in reductions.items()
            for row in range(len(self.rows))
            for chain in range(chains)
        }

        def accumulate(point: Point, row: int, turn: int) -> None:
            for ref, reduction in reductions.items():
                total = sums[ref, row, turn % chains]
                code.assign(total, reduced(point, reduction, code.read(total)))

        self.sweep([reduction.argument for reduction in reductions.values()], accumulate)
        for ref, reduction in reductions.items():
            for number, row in enumerate(self.rows):
                total, *others = (code.read(sums[ref, number, chain]) for chain in range(chains))
                for other in others:
                    total = compute(code, reduction.op, total, other)
                if not knobs.across:
                    total = across_lanes(code, reduction.op, total)
                row.values[ref] = self.sharers.combine(reduction.op, total)

    def sweep(self, wanted: Sequence[Ref], visit: Callable[[Point, int, int], None]) -> None:
        """Call `visit(point, row, turn)` for this thread's share of the columns."""
        code, knobs, column = self.code, self.knobs, self.anchor.column
        lanes = 1 if knobs.across else knobs.lanes
        step = self.sharers.count * lanes
        for ref in self.kernel.needed_by(*wanted):
            if column not in self.kernel.varies_with[ref]:
                for row in self.rows:
                    row.value(ref)

        def visit_step(number: Size, turn: int, is_whole: bool) -> None:
            position = number * step + self.sharers.own * lanes + lane(lanes)
            position = within(position, column.extent) if is_whole else position
            for n, row in enumerate(self.rows):
                visit(row.moved({column: position}), n, turn)

        loops, steps = column.extent // (step * knobs.unroll), ceil_divide(column.extent, step)
        with code.loop(loops) as loop:
            for turn in range(knobs.unroll):
                visit_step(loop * knobs.unroll + turn, turn, is_whole=True)
        if isinstance(steps, int) and isinstance(loops, int):
            for turn, number in enumerate(range(loops * knobs.unroll, steps)):
                visit_step(number, turn, is_whole=False)
        else:
            with code.loop(steps, start=loops * knobs.unroll) as last:
                visit_step(last, 0, is_whole=False)
