"""Decode attention on a CPU: one query or a few, with an online softmax over the KV cache."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import (
    Size,
    ceil_divide,
    divide,
    minimum,
    within,
)
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.decode_common import dot, is_decoding, key_range, shares_keys
from snuggrad.generators.attention.operands import (
    LOWEST,
    Parts,
    larger,
    weight,
)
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
    def __init__(self, knobs: CpuDecoding, frame: Frame, most_queries: int) -> None:
        self.knobs, self.code, self.parts = knobs, frame.code, Parts(frame)
        self.anchor, self.lanes = self.parts.anchor, frame.code.target.vector_bytes // 4
        chunks = -(-length_of(self.anchor.feature) // self.lanes)
        self.chunks = [n * self.lanes + lane(self.lanes) for n in range(chunks)]
        self.pitch, rows = chunks * self.lanes, knobs.heads * most_queries
        self.queries, self.totals = (self.code.local(float32, rows * self.pitch) for _ in range(2))
        self.row_max, self.sums = (self.code.local(float32, rows) for _ in range(2))
        self.scores = self.code.local(float32, knobs.block)
        self.partial = self.code.local(float32, knobs.block * self.lanes)

    def run(self, first_head: Size, split: Size) -> None:
        code, knobs, anchor, parts = self.code, self.knobs, self.anchor, self.parts
        queries = anchor.query.extent

        def place(row: Size) -> tuple[Size, Size]:
            query, head = divide(row, knobs.heads)
            return within(first_head + head, anchor.batch.extent), within(query, queries)

        with code.loop(knobs.heads * queries) as row:
            for chunk in self.chunks:
                query = code.multiply(parts.features("query", *place(row), chunk), anchor.scale)
                code.store(self.queries, row * self.pitch + chunk, query)
                code.store(self.totals, row * self.pitch + chunk, 0)
            code.store(self.row_max, row, LOWEST)
            code.store(self.sums, row, 0)
        first, stop = key_range(parts, split, queries - 1)
        with code.loop(ceil_divide(stop - first, knobs.block)) as block:
            start = first + block * knobs.block
            with code.loop(knobs.heads * queries) as row:
                self.take_block(row, *place(row), start, minimum(knobs.block, stop - start))
        with code.loop(knobs.heads * queries) as row:
            inverse_sum = parts.inverse_sum(code.load(self.sums, row))
            parts.store("row_max", code.load(self.row_max, row), *place(row), split=split)
            parts.store("inverse_sum", inverse_sum, *place(row), split=split)
            for chunk in self.chunks:
                result = code.multiply(
                    code.load(self.totals, row * self.pitch + chunk), inverse_sum
                )
                parts.store("result", result, *place(row), chunk, split)

    def take_block(self, row: Size, batch: Size, query: Size, start: Size, keys: Size) -> None:
        code, parts, lanes, vectors = (
            self.code,
            self.parts,
            self.lanes,
            ceil_divide(keys, self.lanes),
        )

        def features(name: str, key: Size) -> list[Value]:
            key = within(start + key, self.anchor.key.extent)
            return [parts.features(name, batch, key, chunk) for chunk in self.chunks]

        own = [code.load(self.queries, row * self.pitch + chunk) for chunk in self.chunks]
        with code.loop(keys, unroll=2) as key:
            code.store(
                self.partial, key * lanes + lane(lanes), dot(code, own, features("key", key))
            )
        with code.loop(vectors * lanes, start=keys) as key:
            code.store(self.partial, key * lanes + lane(lanes), 0)
        before = code.load(self.row_max, row)
        largest = code.register(before, float32, lanes)
        with code.loop(vectors) as vector:
            square = [(vector * lanes + n) * lanes + lane(lanes) for n in range(lanes)]
            scores = _sums_of_lanes(code, [code.load(self.partial, offset) for offset in square])
            key = vector * lanes + lane(lanes)
            scores = parts.masked(scores, batch, query, start + key)
            if "bias" in parts.refs:
                scores = code.add(scores, parts.at_scores("bias", batch, query, start + key))
            is_seen = code.holds([keys - 1 - key, *parts.sees(query, start + key)])
            scores = code.select(is_seen, scores, -math.inf)
            code.store(self.scores, key, scores)
            code.assign(largest, larger(code, code.read(largest), scores))
        row_max = across_lanes(code, Op.MAXIMUM, code.read(largest))
        rescale, added = weight(code, before, row_max), code.register(0, float32, lanes)
        with code.loop(vectors) as vector:
            key = vector * lanes + lane(lanes)
            weights = weight(code, code.load(self.scores, key), row_max)
            code.store(self.scores, key, weights)
            code.assign(added, code.add(code.read(added), weights))
        total = across_lanes(code, Op.ADD, code.read(added))
        code.store(self.sums, row, code.multiply_add(code.load(self.sums, row), rescale, total))
        code.store(self.row_max, row, row_max)
        totals = [code.register(0, float32, lanes) for _ in self.chunks]
        with code.loop(keys, unroll=2) as key:
            factor = code.load(self.scores, key)
            for part, value in zip(totals, features("value", key), strict=True):
                code.assign(part, code.multiply_add(value, factor, code.read(part)))
        for part, chunk in zip(totals, self.chunks, strict=True):
            at = row * self.pitch + chunk
            rescaled = code.multiply_add(code.load(self.totals, at), rescale, code.read(part))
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
