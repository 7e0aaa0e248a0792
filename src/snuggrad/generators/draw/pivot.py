"""The family that draws a column from each row of scores."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, high
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Draw, Kernel
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of, powers_of_two
from snuggrad.generators.draw.row import MAX_SUMS, Row
from snuggrad.generators.draw.searches import LOWEST, column_at, larger, smaller, threshold
from snuggrad.generators.frame import Frame

# Logarithms of weights below the largest. Top-p skips the chunks below the first that is enough.
RUNGS = 14, 12, 10, 8, 6, 4
ROUNDING = 1e-3  # far more than another order of summation changes a sum by


@dataclass(frozen=True)
class PivotDraw(Config):
    """A work-group takes a row. Each cutoff is a score, which it finds by trying pivots.

    It reads only the chunks whose peak can pass the cutoff. With top-k, that is about k of them.
    """

    lanes: int
    unroll: int  # vectors that a thread has in flight
    threads: int
    tasks: int  # CPUs only
    cache_in_local: bool  # compute each weight once

    CHOICES: ClassVar = {
        "lanes": powers_of_two(1, 32),
        "unroll": (1, 2, 4),
        "threads": powers_of_two(1, 512),
        "tasks": config.TASKS,
        "cache_in_local": (False, True),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return isinstance(kernel.anchor, Draw)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        if target.capabilities.has_simd_registers:
            tasks = config.natural_tasks(kernel.points, target)
            best = cls(min(target.vector_bytes // 2, 32), 1, 1, tasks, cache_in_local=True)
            return config.first_fitting([best, replace(best, cache_in_local=False)], kernel, target)
        # More threads would read faster, but most of the time goes into sums across them.
        wanted = config.round_up_power(length_of(kernel.anchor_as(Draw).column) // 128)
        most = max(min(wanted, 256), target.subgroup)
        # Intel's OpenCL compiler for CPUs has crashed on the unrolled kernel.
        unroll = 4 if wanted >= 256 and target.capabilities.has_large_register_file else 1
        options = (cls(4, unroll, threads, 1, False) for threads in powers_of_two(1, most)[::-1])
        return config.first_fitting(options, kernel, target)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor_as(Draw)
        chunks = -(-length_of(anchor.column) // anchor.chunk)
        words = chunks * (1 + anchor.chunk * self.cache_in_local) + 2 * MAX_SUMS * self.threads
        return (
            self.threads <= target.max_threads
            and self.lanes * self.unroll <= 32  # which bounds the time to compile
            and (self.threads == 1 or self.threads >= target.subgroup)
            and (target.capabilities.uses_thread_pool or self.tasks == 1)
            and 4 * words + 512 <= target.local_bytes
        )

    def build(self, frame: Frame) -> None:
        code, rows = frame.code, frame.kernel.anchor_as(Draw).row.extent
        if code.target.capabilities.uses_thread_pool:
            with config.spread(code, rows, self.tasks) as row:
                self._draw(frame, row)
        else:
            row, _ = code.launch(high(rows), self.threads)
            with config.unless_idle(code, rows - 1 - row):
                self._draw(frame, row)

    def _draw(self, frame: Frame, number: Size) -> None:
        code, row = frame.code, Row(frame, number, self.lanes, self.unroll, self.cache_in_local)
        top_k, top_p, margin, uniform = map(row.setting, range(1, 5))
        has_top_k = code.less(top_k, code.convert(code.position(row.length), float32))
        has_top_p = code.less(top_p, 1)

        # The k-th largest peak is no larger than the k-th largest score.
        lowest = code.literal(LOWEST, float32)
        bound = threshold(row, row.peaks(), lowest, top_k, has_top_k, is_coarse=True).score
        row.list_chunks(bound)
        least = threshold(row, row.scores(), bound, top_k, has_top_k).score

        row.cache_weights()
        min_p_floor = larger(code, least, code.subtract(row.top, margin))
        rungs = [code.subtract(row.top, code.apply(Op.DIVIDE, x, row.scale)) for x in RUNGS]
        rungs = [larger(code, least, x) for x in rungs]
        total, min_p_mass, *masses = row.masses(row.weights(), [least, min_p_floor, *rungs])
        goal = code.multiply(top_p, total)
        for rung, mass in zip(rungs, masses, strict=True):
            least = code.select(code.less(code.multiply(goal, 1 + ROUNDING), mass), rung, least)
        row.list_chunks(code.select(has_top_p, least, min_p_floor))

        # Of the scores that tie at the edge of the nucleus, it takes as many as it needs.
        edge = threshold(row, row.weights(), least, goal, has_top_p)
        each = row.weight_of(edge.score)
        ties = code.apply(Op.CEIL, code.apply(Op.DIVIDE, code.subtract(goal, edge.above), each))
        nucleus = code.add(edge.above, code.multiply(larger(code, ties, 1), each))
        kept = code.select(has_top_p, smaller(code, nucleus, min_p_mass), min_p_mass)

        # With top-p the draw runs down the scores, and then along the columns that tie.
        goal = code.multiply(uniform, kept)
        drawn = threshold(row, row.weights(), edge.score, goal, has_top_p)
        first = code.select(has_top_p, drawn.score, min_p_floor)
        last = code.select(has_top_p, drawn.score, math.inf)
        column = column_at(row, first, last, code.subtract(goal, drawn.above))
        row.store(code.select(row.is_finite, column, -1))
