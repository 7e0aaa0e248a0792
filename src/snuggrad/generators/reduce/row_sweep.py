"""Row reductions: sums, softmax, norms and matrix-vector products (GEMV).

A row is swept once for each round of reductions that need earlier ones, and once more to store.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from snuggrad.core.index import Size, ceil_divide, divide, high, variables
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Load, Rows
from snuggrad.generators import config
from snuggrad.generators.config import (
    Config,
    length_of,
    powers_of_two,
    round_down_power,
    round_up_power,
)
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu.group_reduce import GroupReducer
from snuggrad.generators.reduce.common import reads_across
from snuggrad.generators.reduce.dequantize import dequantization_of
from snuggrad.generators.reduce.passes import (
    Sweep,
    common_values,
    is_gemv,
    streamed_loads,
    sweeps_of,
)
from snuggrad.generators.reduce.thread_rows import ThreadRows, stage

MAX_UNROLLED = 4096  # lanes of values in one sweep's body, which bounds the time to compile


@dataclass(frozen=True)
class RowSweep(Config):
    """A thread takes `height` rows, or vectors of rows, and may share their columns with others."""

    across: bool  # vectorise across rows, not along the columns
    lanes: int
    height: int
    unroll: int  # steps along the columns in each iteration of the loop
    threads_per_row: int  # threads that share one row, with interleaved columns
    threads: int
    tasks: int  # CPUs only
    run: int = 1  # consecutive steps that one of those threads takes
    blocked: bool = False  # each of them takes one contiguous block instead
    strided_rows: bool = False  # a thread's rows are far apart, so each is a memory stream
    cache_in_local: bool = False  # keep values for the later sweeps that need them
    prefetch_bytes: int = 0  # CPUs only: the distance of software prefetches
    staged: bool = False  # CPUs only: a task first computes what all its rows have in common

    FORMER_KNOBS: ClassVar = {
        "sharers": "threads_per_row",
        "apart": "strided_rows",
        "keeps": "cache_in_local",
        "ahead": "prefetch_bytes",
    }
    CHOICES: ClassVar = {
        "across": (False, True),
        "lanes": powers_of_two(1, 32),
        "height": (1, 2, 3, 4, 6, 8, 12, 16, 24),
        "unroll": (1, 2, 3, 4, 6, 8, 12, 16),
        "threads_per_row": powers_of_two(1, 1024),
        "threads": powers_of_two(1, 1024),
        "tasks": config.TASKS,
        "run": (1, 2, 4),
        "blocked": (False, True),
        "strided_rows": (False, True),
        "cache_in_local": (False, True),
        "prefetch_bytes": (0, *powers_of_two(512, 16384)),
        "staged": (False, True),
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
        best = (plain._for_cpu if target.capabilities.uses_thread_pool else plain._for_gpu)(
            kernel, target
        )
        # Threads that share a row would only run one after another.
        if target.capabilities.serializes_threads:
            cache_in_local = not across and any(
                sweep.recalled for sweep in sweeps_of(kernel, "costly")
            )
            unroll = (
                2 if across else 16 if cache_in_local and length_of(anchor.column) >= 512 else 4
            )
            best = replace(
                plain, height=4 if across else 1, unroll=unroll, cache_in_local=cache_in_local
            )
        if not best.fits(kernel, target):
            best = replace(best, cache_in_local=False)
        unrolls = [u for u in cls.CHOICES["unroll"][::-1] if u <= best.unroll]
        smaller = [replace(best, unroll=unroll) for unroll in unrolls]
        smaller += [replace(best, unroll=1, run=1, height=1, strided_rows=False), plain]
        return next(candidate for candidate in smaller if candidate.fits(kernel, target))

    def _for_cpu(self, kernel: Kernel, target: Target) -> Self:
        """Enough accumulators to hide the adder's latency, and long sequential reads."""
        anchor = kernel.anchor_as(Rows)
        if self.across:
            vectors = -(-length_of(anchor.row) // self.lanes)
            heights = [h for h in self.CHOICES["height"] if h <= target.vector_registers * 3 // 4]
            cores = min(target.cores, self.tasks)

            def time(height: int) -> int:
                items = length_of(anchor.outer) * -(-vectors // height)
                return -(-items // cores) * (height + 2)

            return replace(self, height=min(heights, key=time))
        length, sweeps = length_of(anchor.column), sweeps_of(kernel, "costly")
        short = replace(self, unroll=min(4, round_down_power(length // self.lanes)))
        nbytes = _streamed_bytes(kernel)
        if len(sweeps) > 1:
            is_near = 4 * length <= target.core_cache_bytes // 4
            prefetch_bytes = 2048 if is_near and nbytes > target.core_cache_bytes else 0
            return replace(
                short,
                cache_in_local=is_near and any(x.recalled for x in sweeps),
                prefetch_bytes=prefetch_bytes,
            )
        if sweeps[0].stores or anchor.row.high < 16 * target.cores or self.lanes < 4 or not nbytes:
            return short
        if length <= 4 * self.lanes:  # most of the work comes after the sweep, where rows are lanes
            return replace(short, height=4)
        if not any(variables(x.offset) == {anchor.column} for x in kernel.loads()):
            return short
        # A core fetches four long streams faster than one, and they share the vector's loads.
        tasks = min(self.tasks, max(round_down_power(nbytes >> 19), round_up_power(target.cores)))
        if target.cores & target.cores - 1:  # a power of two would divide unevenly
            tasks = self.tasks
        staged = bool(common_values(kernel)) and length <= 4096  # so it stays in L1
        return replace(
            short, height=4, strided_rows=True, prefetch_bytes=1024, tasks=tasks, staged=staged
        )

    def _for_gpu(self, kernel: Kernel, target: Target) -> Self:
        """Enough threads to fill the device, each with a few loads in flight."""
        anchor = kernel.anchor_as(Rows)
        if quantized := self._for_quantized_weights(kernel, target):
            return quantized
        lanes, axis = self.lanes, anchor.row if self.across else anchor.column
        while lanes > 1 and isinstance(axis.extent, int) and axis.extent % lanes:
            lanes //= 2
        if not isinstance(axis.extent, int):
            lanes = 1
        if self.across:
            return replace(self, lanes=lanes)._down_columns(kernel, target)
        rows = length_of(anchor.outer) * length_of(anchor.row)
        steps, limit = -(-length_of(anchor.column) // lanes), round_down_power(target.max_threads)
        # Fewer long rows at once still lie in the cache when they are swept again.
        most = 512 if steps > 2048 and len(self.sweeps(kernel, target)) > 1 else 256
        least = min(round_up_power(-(-steps // 4)), most)
        wanted = round_up_power(1024 * target.cores // rows)
        threads_per_row = min(max(wanted, least, 32), round_up_power(steps), limit)
        threads = min(max(threads_per_row, 128), limit)
        is_alone = lanes == 1 and rows < target.cores  # so only its own loads hide their latency
        unroll = self._unroll_for(steps, threads_per_row, 16 if is_alone else 8)
        is_large = steps >= 256 and length_of(anchor.row) >= 16 * target.cores
        shape = replace(self, lanes=lanes, height=2 if is_large and is_gemv(kernel) else 1)
        return replace(shape, unroll=unroll, threads_per_row=threads_per_row, threads=threads)

    def _down_columns(self, kernel: Kernel, target: Target) -> Self:
        """Few threads to a row, with many loads each, and about one work-group to a core."""
        anchor, steps = kernel.anchor_as(Rows), length_of(kernel.anchor_as(Rows).column)
        is_narrow = length_of(anchor.outer) * length_of(anchor.row) < 64 * target.cores
        is_long = steps >= 128
        lanes = min(self.lanes, 4) if is_narrow or is_long else self.lanes
        # Several short sweeps, as where attention's splits are merged, wait on arithmetic.
        is_serial = is_narrow and not is_long and len(self.sweeps(kernel, target)) > 1
        lanes = 1 if is_serial else lanes
        vectors = length_of(anchor.outer) * -(-length_of(anchor.row) // lanes)
        # Coalesced reads must be wider where they come from memory, and not from the cache.
        least = 16 if _streamed_bytes(kernel) < target.cache_bytes // 4 else 32
        beside = max(min(round_up_power(vectors // target.cores), 16), least // lanes)
        beside, limit = min(beside, round_up_power(vectors)), round_down_power(target.max_threads)
        wanted = max(round_up_power(1024 * target.cores // vectors), 16 if is_long else 0)
        fewest = round_up_power(-(-steps // (4 if is_serial else 24)))
        fewest *= 2 if is_long and fewest * beside < 256 else 1
        threads_per_row = min(wanted, fewest, max(min(512, limit) // beside, 1))
        threads = min(max(threads_per_row * beside, 128), limit)
        unroll = self._unroll_for(steps, threads_per_row, 64 // max(lanes, 4))
        return replace(
            self, lanes=lanes, unroll=unroll, threads_per_row=threads_per_row, threads=threads
        )

    def _unroll_for(self, steps: int, threads_per_row: int, most: int) -> int:
        turns = min(-(-steps // threads_per_row), most)
        return int(next(unroll for unroll in self.CHOICES["unroll"] if unroll >= turns))

    def _for_quantized_weights(self, kernel: Kernel, target: Target) -> Self | None:
        """This is compute-bound, so two rows share each piece of the vector."""
        anchor, reductions = kernel.anchor_as(Rows), self.sweeps(kernel, target)[0].reductions
        quantized = next(
            filter(None, (dequantization_of(kernel, r) for r in reductions.values())), None
        )
        pairs, length = length_of(anchor.outer) * length_of(anchor.row) // 2, anchor.column.extent
        is_even = isinstance(length, int) and not length % 32
        if not (quantized and is_even) or self.across or pairs < 16 * target.cores:
            return None
        run = 1 if isinstance(kernel.values[quantized.integer], Load) else 2  # codes in a byte
        threads = min(128, round_down_power(target.max_threads))
        threads_per_row = min(max(round_up_power(1024 * target.cores // pairs), 8), threads)
        shape = replace(self, lanes=8 * run, height=2, unroll=2 * run, run=run)
        return replace(shape, threads_per_row=threads_per_row, threads=threads)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        copies = self.height * self.unroll
        size = (
            copies
            * len(kernel.values)
            * (4 if target.capabilities.has_native_vectors else self.lanes)
        )
        shared = (
            0
            if self.threads_per_row == 1
            else self.threads * 8 * (self.lanes if self.across else 1)
        )
        sweeps, common = self.sweeps(kernel, target), common_values(kernel) if self.staged else []
        kept = {ref for sweep in sweeps for ref in sweep.recalled}
        for ref in (*kept, *common):
            shared += self.kept_size(kernel) * kernel.values[ref].dtype.itemsize + 64
        return (
            self.threads_per_row <= self.threads <= target.max_threads
            and (self.threads_per_row == 1 or self.threads >= target.subgroup)
            and (target.capabilities.uses_thread_pool or self.tasks == 1)
            and (target.capabilities.has_private_cache or not self.prefetch_bytes)
            and (self.threads_per_row > 1 or (self.run == 1 and not self.blocked))
            and (self.run == 1 if self.blocked else self.unroll % self.run == 0)
            and self.cache_in_local == bool(kept)
            and self.staged
            == bool(common and target.capabilities.has_private_cache and len(sweeps) == 1)
            and not (self.across and (self.prefetch_bytes or self.strided_rows or self.staged))
            and (self.height > 1 or not self.strided_rows)
            and (copies == 1 or size <= MAX_UNROLLED)
            and shared <= target.local_bytes
        )

    def sweeps(self, kernel: Kernel, target: Target) -> tuple[Sweep, ...]:
        """A CPU finds a row again in its cache, and a GPU computes faster than it loads."""
        if not self.cache_in_local:
            return sweeps_of(kernel, "nothing")
        return sweeps_of(kernel, "costly" if target.capabilities.has_private_cache else "loads")

    def steps(self, anchor: Rows) -> Size:
        """The steps that each thread takes along a row."""
        turn = self.threads_per_row * self.run * (1 if self.across else self.lanes)
        return ceil_divide(anchor.column.extent, turn) * self.run

    def kept_size(self, kernel: Kernel) -> int:
        steps = max(high(self.steps(kernel.anchor_as(Rows))), 1)
        return self.height * steps * self.threads * self.lanes

    def build(self, frame: Frame) -> None:
        code = frame.code
        anchor = frame.kernel.anchor_as(Rows)
        row_lanes = self.lanes if self.across else 1
        blocks = ceil_divide(anchor.row.extent, self.height * row_lanes)
        slots = anchor.outer.extent * blocks

        staged = stage(self, frame) if self.staged else {}

        def run(slot: Size, reducer: GroupReducer) -> None:
            outer, block = divide(slot, blocks)
            first, stride = (
                (block, blocks) if self.strided_rows else (block * self.height * row_lanes, 1)
            )
            ThreadRows(self, frame, outer, first, stride, reducer, staged).run()

        if code.target.capabilities.uses_thread_pool:
            with config.spread(code, slots, self.tasks) as slot:
                run(slot, GroupReducer(code, count=1, spacing=1))
            return
        in_group = self.threads // self.threads_per_row
        group, thread = code.launch(-(-high(slots) // in_group), self.threads)
        # Adjacent threads take adjacent addresses, so that loads coalesce.
        reducer = GroupReducer(code, self.threads_per_row, spacing=in_group if self.across else 1)
        with config.unless_idle(code, slots - 1 - group * in_group):
            run(
                group * in_group
                + (thread % in_group if self.across else thread // self.threads_per_row),
                reducer,
            )


def _streamed_bytes(kernel: Kernel) -> int:
    operands = (kernel.operands[number] for number in {x.operand for x in streamed_loads(kernel)})
    return sum(high(x.size) * x.dtype.itemsize for x in operands)
