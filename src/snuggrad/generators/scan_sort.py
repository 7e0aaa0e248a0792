"""The families for one pass of a scan (prefix sum) or a merge sort. Threads are independent."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from snuggrad.core.dtypes import int32, int64
from snuggrad.core.index import Size, Var, ceil_divide, divide, high, within
from snuggrad.core.operators import Op, identity
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Merge, Scan
from snuggrad.generators import config
from snuggrad.generators.config import Config, powers_of_two
from snuggrad.generators.frame import Frame
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import lane


@dataclass(frozen=True)
class _Independent(Config):
    lanes: int
    threads: int
    tasks: int  # CPUs only

    CHOICES: ClassVar = {
        "lanes": powers_of_two(1, 16),
        "threads": powers_of_two(1, 256),
        "tasks": config.TASKS,
    }

    @classmethod
    def _along(cls, axis: Var, work: int, target: Target) -> Self:
        lanes = min(
            target.vector_bytes // 8 if target.capabilities.has_native_vectors else 1,
            config.round_up_power(axis.high + 1),
        )
        return cls(
            lanes,
            1
            if target.capabilities.serializes_threads
            else min(128, config.round_down_power(target.max_threads)),
            config.natural_tasks(work, target),
        )

    def fits(self, kernel: Kernel, target: Target) -> bool:
        return self.threads <= target.max_threads and (
            target.capabilities.uses_thread_pool or self.tasks == 1
        )

    @contextlib.contextmanager
    def _each_vector(self, code: Builder, outer: Var, inner: Var) -> Iterator[dict[Var, Size]]:
        vectors = ceil_divide(inner.extent, self.lanes)
        with contextlib.ExitStack() as block:
            if code.target.capabilities.uses_thread_pool:
                item = block.enter_context(config.spread(code, outer.extent * vectors, self.tasks))
            else:
                group, thread = code.launch(
                    -(-high(outer.extent * vectors) // self.threads), self.threads
                )
                item = group * self.threads + thread
            which, vector = divide(item, vectors)
            yield {outer: which, inner: vector * self.lanes + lane(self.lanes)}


@dataclass(frozen=True)
class SerialScan(_Independent):
    """Each lane scans one row serially. Fusion has cut long rows into chunks."""

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return isinstance(kernel.anchor, Scan)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        row = kernel.anchor_as(Scan).row
        plain = cls._along(row, kernel.points, target)
        has_vectors = target.capabilities.has_simd_registers
        if has_vectors and config.is_contiguous(kernel.loads(), row):  # no lane needs a gather
            return replace(plain, lanes=min(config.natural_lanes(kernel, target, row), 16))
        return plain

    def build(self, frame: Frame) -> None:
        code, anchor, (store,) = frame.code, frame.kernel.anchor_as(Scan), frame.kernel.stores
        dtype = frame.kernel.values[store.value].dtype
        with self._each_vector(code, anchor.outer, anchor.row) as rows:
            total = code.register(identity(anchor.op, dtype), dtype, self.lanes)
            with code.loop(anchor.column.extent) as column:
                point = frame.at(rows | {anchor.column: column})
                code.assign(
                    total, compute(code, anchor.op, code.read(total), point.value(store.value))
                )
                point.values[store.value] = code.read(total)
                point.store([store])


@dataclass(frozen=True)
class RankMerge(_Independent):
    """Each element finds its rank in the merged order, by binary search in every run."""

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return isinstance(kernel.anchor, Merge)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        return cls._along(kernel.anchor_as(Merge).column, 32 * kernel.points, target)

    def build(self, frame: Frame) -> None:
        code, anchor, stores = frame.code, frame.kernel.anchor_as(Merge), frame.kernel.stores
        span, length = anchor.width * anchor.runs, anchor.column.extent
        dtype = int32 if high(length) + 2 * span < 2**31 else int64
        with self._each_vector(code, anchor.row, anchor.column) as axes:
            own, first = frame.at(axes), axes[anchor.column] // span * span
            key = own.value(anchor.key)
            column, start, end = (
                code.convert(code.position(x), dtype) for x in (axes[anchor.column], first, length)
            )
            place = code.register(start, dtype, self.lanes)
            with code.loop(anchor.runs) as run:
                begin = code.convert(code.position(first + run * anchor.width), dtype)
                limit = compute(code, Op.MINIMUM, code.add(begin, anchor.width), end)
                reached, step = (code.register(x, dtype, self.lanes) for x in (begin, anchor.width))
                with code.loop(anchor.width.bit_length()):
                    probe = code.add(code.read(reached), code.subtract(code.read(step), 1))
                    exists = code.less(probe, limit)
                    at = code.bind(code.select(exists, probe, 0), high(length))
                    other = frame.at(axes | {anchor.column: at}).value(anchor.key)
                    # Equal keys keep their order, which makes the sort stable.
                    is_tied = code.apply(Op.AND, code.equal(other, key), code.less(probe, column))
                    is_before = code.apply(
                        Op.AND, exists, code.apply(Op.OR, code.less(other, key), is_tied)
                    )
                    code.assign(
                        reached, code.select(is_before, code.add(probe, 1), code.read(reached))
                    )
                    code.assign(step, code.apply(Op.SHIFT_RIGHT, code.read(step), 1))
                code.assign(
                    place, code.add(code.read(place), code.subtract(code.read(reached), begin))
                )
            at = code.bind(code.read(place), high(length) + 2 * span)
            moved = frame.at(
                axes | {anchor.column: within(at, length)},
                {s.value: own.value(s.value) for s in stores},
            )
            moved.store(stores, only_if=own.guards.values())
