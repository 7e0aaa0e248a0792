"""Decode attention on a CPU: one query or a few, with an online softmax over the KV cache."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32, int32
from snuggrad.core.index import (
    Size,
    ceil_divide,
    divide,
    within,
)
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.bounds import Range, Span
from snuggrad.generators.attention.decode_common import dot, is_decoding, key_range, shares_keys
from snuggrad.generators.attention.operands import (
    LOWEST,
    Parts,
    larger,
    weight,
)
from snuggrad.generators.attention.pages import Ahead, Pages
from snuggrad.generators.config import (
    Config,
    length_of,
    powers_of_two,
    spread,
)
from snuggrad.generators.frame import Frame, across_lanes
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value, lane


@dataclass(frozen=True)
class CpuDecoding(Config):
    """A task takes blocks of keys, and uses each for all its queries while it is in the cache."""

    heads: int  # in one task, all of which share their keys (grouped-query attention)
    block: int  # keys

    CHOICES: ClassVar = {"heads": tuple(range(1, 17)), "block": powers_of_two(16, 1024)}

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return target.capabilities.uses_thread_pool and is_decoding(kernel)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Attention)
        items = length_of(anchor.batch) * length_of(anchor.split)
        configs = (c for n in cls.CHOICES["heads"] if (c := cls(n, 64)).fits(kernel, target))
        # Fetching a key takes about twice as long as using it.
        return min(configs, key=lambda c: -(-items // c.heads // target.cores) * (c.heads + 2))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        return shares_keys(kernel, self.heads)

    def build(self, frame: Frame) -> None:
        code, anchor = frame.code, frame.kernel.anchor_as(Attention)
        task = DecodingTask(self, frame, length_of(anchor.query))
        items = anchor.batch.extent // self.heads * anchor.split.extent
        tasks = 1 if frame.kernel.points < 1 << 14 else 8 * code.target.cores
        with spread(code, items, tasks) as item:
            run, split = divide(item, anchor.split.extent)
            task.run(run * self.heads, split)


class DecodingTask:
    """Blocks start at multiples of their size, so a query's result depends only on its keys."""

    def __init__(self, knobs: CpuDecoding, frame: Frame, most_queries: int) -> None:
        self.knobs, self.code, self.parts = knobs, frame.code, Parts(frame)
        code, self.pages = self.code, Pages(frame)
        self.anchor, self.lanes = self.parts.anchor, code.target.vector_bytes // 4
        chunks = -(-length_of(self.anchor.feature) // self.lanes)
        self.chunks = [n * self.lanes + lane(self.lanes) for n in range(chunks)]
        self.pitch, rows = chunks * self.lanes, knobs.heads * most_queries
        # The heads that use a key while it is in registers.
        room = max((code.target.vector_registers - 4) // chunks - 1, 1)
        self.together = max(n for n in range(1, room + 1) if knobs.heads % n == 0)
        self.queries, self.totals = (code.local(float32, rows * self.pitch) for _ in range(2))
        self.row_max, self.sums = (code.local(float32, rows) for _ in range(2))
        self.scores = code.local(float32, self.together * knobs.block)
        self.rescales = code.local(float32, self.together)
        self.partial = code.local(float32, self.together * knobs.block * self.lanes)

    def run(self, first_head: Size, split: Size) -> None:
        code, knobs, anchor, parts = self.code, self.knobs, self.anchor, self.parts
        queries, rows = anchor.query.extent, knobs.heads * anchor.query.extent
        shared = within(first_head, anchor.batch.extent)

        def place(row: Size) -> tuple[Size, Size]:
            query, head = divide(row, knobs.heads)
            return within(first_head + head, anchor.batch.extent), within(query, queries)

        with code.loop(rows) as row:
            for chunk in self.chunks:
                query = code.multiply(parts.features("query", *place(row), chunk), anchor.scale)
                code.store(self.queries, row * self.pitch + chunk, query)
                code.store(self.totals, row * self.pitch + chunk, 0)
            code.store(self.row_max, row, LOWEST)
            code.store(self.sums, row, 0)
        keys = self.keys_of_all(shared, split)
        with code.loop(ceil_divide(keys.stop, knobs.block), keys.first // knobs.block) as block:
            start = block * knobs.block
            with code.loop(queries) as number:
                own = keys if queries == 1 else key_range(parts, shared, number, split)
                own = own.cut_to(start, start + knobs.block)
                groups = knobs.heads // self.together
                with code.when(own.stop - own.first - 1), code.loop(groups) as group:
                    row = number * knobs.heads + group * self.together
                    self.multiply_keys(row, shared, start, own, Ahead("value", 0, keys.stop))
                    with code.loop(self.together) as head:
                        self.weigh(row + head, head, *place(row + head), start, own)
                    self.add_values(row, shared, start, own, Ahead("key", knobs.block, keys.stop))
        with code.loop(rows) as row:
            inverse_sum = parts.inverse_sum(code.load(self.sums, row))
            parts.store("row_max", code.load(self.row_max, row), *place(row), split=split)
            parts.store("inverse_sum", inverse_sum, *place(row), split=split)
            for chunk in self.chunks:
                result = code.multiply(
                    code.load(self.totals, row * self.pitch + chunk), inverse_sum
                )
                parts.store("result", result, *place(row), chunk, split)

    def keys_of_all(self, batch: Size, split: Size) -> Range:
        code, queries = self.code, self.anchor.query.extent
        if queries == 1:
            return key_range(self.parts, batch, 0, split)
        span = Span(code)
        with code.loop(queries) as query:
            own = key_range(self.parts, batch, query, split)
            span.add(*(code.convert(code.position(x), int32) for x in (own.first, own.stop)))
        return span.total(lambda _, x: x, self.anchor.key.extent)

    def multiply_keys(self, row: Size, batch: Size, start: Size, keys: Range, ahead: Ahead) -> None:
        """For each head and key, leave a vector whose lanes add up to their score."""
        code, lanes = self.code, self.lanes
        queries = [
            [code.load(self.queries, (row + head) * self.pitch + chunk) for chunk in self.chunks]
            for head in range(self.together)
        ]
        with self.pages.each_key(batch, keys, ["key"], ahead) as (key, page):
            own = [self.parts.features("key", batch, key, x, page) for x in self.chunks]
            for head, query in enumerate(queries):
                line = head * self.knobs.block + key - start
                code.store(self.partial, line * lanes + lane(lanes), dot(code, query, own))

    def weigh(
        self, row: Size, head: Size, batch: Size, query: Size, start: Size, keys: Range
    ) -> None:
        """One step of the online softmax, which leaves the weights in `scores`."""
        code, parts, lanes, line = self.code, self.parts, self.lanes, head * self.knobs.block
        vectors = ceil_divide(keys.stop - start, lanes), (keys.first - start) // lanes
        before = code.load(self.row_max, row)
        largest = code.register(before, float32, lanes)
        with code.loop(*vectors) as vector:
            square = [(line + vector * lanes + n) * lanes + lane(lanes) for n in range(lanes)]
            scores = _sums_of_lanes(code, [code.load(self.partial, offset) for offset in square])
            key = start + vector * lanes + lane(lanes)
            scores = parts.masked(parts.capped(scores), batch, query, key)
            if "bias" in parts.refs:
                scores = code.add(scores, parts.at_scores("bias", batch, query, key))
            is_seen = code.holds([key - keys.first, keys.stop - 1 - key])
            scores = code.select(is_seen, scores, -math.inf)  # the other lanes hold stale sums
            code.store(self.scores, line + key - start, scores)
            code.assign(largest, larger(code, code.read(largest), scores))
        row_max = across_lanes(code, Op.MAXIMUM, code.read(largest))
        rescale, added = weight(code, before, row_max), code.register(0, float32, lanes)
        with code.loop(*vectors) as vector:
            at = line + vector * lanes + lane(lanes)
            weights = weight(code, code.load(self.scores, at), row_max)
            code.store(self.scores, at, weights)
            code.assign(added, code.add(code.read(added), weights))
        total = across_lanes(code, Op.ADD, code.read(added))
        code.store(self.sums, row, code.multiply_add(code.load(self.sums, row), rescale, total))
        code.store(self.row_max, row, row_max)
        code.store(self.rescales, head, rescale)

    def add_values(self, row: Size, batch: Size, start: Size, keys: Range, ahead: Ahead) -> None:
        code, heads = self.code, range(self.together)
        totals = [[code.register(0, float32, self.lanes) for _ in self.chunks] for _ in heads]
        with self.pages.each_key(batch, keys, ["value"], ahead) as (key, page):
            own = [self.parts.features("value", batch, key, x, page) for x in self.chunks]
            for head in heads:
                factor = code.load(self.scores, head * self.knobs.block + key - start)
                for total, value in zip(totals[head], own, strict=True):
                    code.assign(total, code.multiply_add(value, factor, code.read(total)))
        for head in heads:
            rescale = code.load(self.rescales, head)
            for total, chunk in zip(totals[head], self.chunks, strict=True):
                at = (row + head) * self.pitch + chunk
                rescaled = code.multiply_add(code.load(self.totals, at), rescale, code.read(total))
                code.store(self.totals, at, rescaled)


def _sums_of_lanes(code: Builder, square: list[Value]) -> Value:
    """Lane `n` is the sum over the lanes of vector `n`."""
    size = len(square)
    for bit in powers_of_two(1, size // 2):
        lower = [size + n - bit if n & bit else n for n in range(size)]
        upper = [size + n if n & bit else n + bit for n in range(size)]
        pairs = zip(square[::2], square[1::2], strict=True)
        square = [code.add(code.shuffle(x, lower), code.shuffle(x, upper)) for x in pairs]
    return square[0]
