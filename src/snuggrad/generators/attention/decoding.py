"""Attention for one query or a few, as when a model decodes. Keys and values are read in place.

A vector holds neighbouring features. A fused kernel of this kind may take one split of the keys.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import (
    Size,
    ceil_divide,
    counter,
    divide,
    exact_quotient,
    high,
    minimum,
    substitute,
    variables,
    within,
)
from snuggrad.core.operators import Op
from snuggrad.core.shapes import product, unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.attention import has_few_queries
from snuggrad.fusion.kernel import Attending, Kernel
from snuggrad.generators.attention.parts import (
    LOWEST,
    Parts,
    at_least,
    is_backward,
    larger,
    share_of,
    weight,
)
from snuggrad.generators.config import (
    Config,
    length_of,
    powers_of_two,
    round_down_power,
    round_up_power,
    spread,
    unless_idle,
)
from snuggrad.generators.points import Frame, across_lanes
from snuggrad.generators.sharing import Sharers
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value, lane


def _is_decoding(kernel: Kernel, target: Target) -> bool:
    anchor = kernel.anchor
    return (
        isinstance(anchor, Attending)
        and not is_backward(kernel)
        and has_few_queries(anchor.query.extent, target)
    )


def _shares_keys(kernel: Kernel, heads: int) -> bool:
    """Whether the batch falls into runs of that many heads, which read the same keys."""
    anchor = kernel.anchor_as(Attending)
    runs, own = exact_quotient(anchor.batch.extent, heads), counter("own", heads)
    if runs is None:
        return False
    place = {anchor.batch: counter("run", runs) * heads + own}
    loads = kernel.loads(dict(anchor.operands)["key"])
    return not any(own in variables(substitute(load.offset, place)) for load in loads)


def _key_range(parts: Parts, split: Size, last_query: Size) -> tuple[Size, Size]:
    """The keys of a split that the queries up to that one see. Splits share what there is."""
    seen, splits = at_least(parts.keys_seen(last_query), 0), length_of(parts.anchor.split)
    return split * seen // splits, (split + 1) * seen // splits


@dataclass(frozen=True)
class CpuDecoding(Config):
    """A task takes blocks of keys, and each block for all its queries while it is in the cache."""

    heads: int  # in one task, all of which share their keys
    block: int  # keys

    CHOICES: ClassVar = {"heads": tuple(range(1, 17)), "block": powers_of_two(16, 1024)}

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return target.is_cpu and _is_decoding(kernel, target)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Attending)
        items = length_of(anchor.batch) * length_of(anchor.split)
        configs = (c for n in cls.CHOICES["heads"] if (c := cls(n, 64)).fits(kernel, target))
        # Fetching a key takes about twice as long as using it.
        return min(configs, key=lambda c: -(-items // c.heads // target.cores) * (c.heads + 2))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        return _shares_keys(kernel, self.heads)

    def build(self, frame: Frame) -> None:
        _CpuTask(self, frame).run()


class _CpuTask:
    def __init__(self, knobs: CpuDecoding, frame: Frame) -> None:
        self.knobs, self.code, self.parts = knobs, frame.code, Parts(frame)
        self.anchor, self.lanes = self.parts.anchor, frame.code.target.vector_bytes // 4
        chunks = -(-length_of(self.anchor.feature) // self.lanes)
        self.chunks = [n * self.lanes + lane(self.lanes) for n in range(chunks)]
        self.pitch, rows = chunks * self.lanes, knobs.heads * length_of(self.anchor.query)
        self.queries, self.totals = (self.code.local(float32, rows * self.pitch) for _ in range(2))
        self.tops, self.sums = (self.code.local(float32, rows) for _ in range(2))
        self.scores = self.code.local(float32, knobs.block)
        self.partial = self.code.local(float32, knobs.block * self.lanes)

    def run(self) -> None:
        code, knobs, anchor, parts = self.code, self.knobs, self.anchor, self.parts
        runs, queries = anchor.batch.extent // knobs.heads, anchor.query.extent
        items = runs * anchor.split.extent
        tasks = 1 if parts.kernel.points < 1 << 14 else 8 * code.target.cores
        with spread(code, items, tasks) as item:
            run, split = divide(item, anchor.split.extent)

            def place(row: Size) -> tuple[Size, Size]:
                query, head = divide(row, knobs.heads)
                return within(run * knobs.heads + head, anchor.batch.extent), within(query, queries)

            with code.loop(knobs.heads * queries) as row:
                for chunk in self.chunks:
                    query = code.multiply(parts.features("query", *place(row), chunk), anchor.scale)
                    code.store(self.queries, row * self.pitch + chunk, query)
                    code.store(self.totals, row * self.pitch + chunk, 0)
                code.store(self.tops, row, LOWEST)
                code.store(self.sums, row, 0)
            first, stop = _key_range(parts, split, queries - 1)
            with code.loop(ceil_divide(stop - first, knobs.block)) as block:
                start = first + block * knobs.block
                with code.loop(knobs.heads * queries) as row:
                    self.take_block(row, *place(row), start, minimum(knobs.block, stop - start))
            with code.loop(knobs.heads * queries) as row:
                share = share_of(code, code.load(self.sums, row))
                parts.store("tops", code.load(self.tops, row), *place(row), split=split)
                parts.store("shares", share, *place(row), split=split)
                for chunk in self.chunks:
                    result = code.multiply(code.load(self.totals, row * self.pitch + chunk), share)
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
                self.partial, key * lanes + lane(lanes), _dot(code, own, features("key", key))
            )
        with code.loop(vectors * lanes, start=keys) as key:
            code.store(self.partial, key * lanes + lane(lanes), 0)
        before = code.load(self.tops, row)
        largest = code.register(before, float32, lanes)
        with code.loop(vectors) as vector:
            square = [(vector * lanes + n) * lanes + lane(lanes) for n in range(lanes)]
            scores = _sums_of_lanes(code, [code.load(self.partial, offset) for offset in square])
            key = vector * lanes + lane(lanes)
            if "bias" in parts.refs:
                scores = code.add(scores, parts.at_scores("bias", batch, query, start + key))
            is_seen = code.holds([keys - 1 - key, *parts.sees(query, start + key)])
            scores = code.select(is_seen, scores, -math.inf)
            code.store(self.scores, key, scores)
            code.assign(largest, larger(code, code.read(largest), scores))
        top = across_lanes(code, Op.MAXIMUM, code.read(largest))
        fading, added = weight(code, before, top), code.register(0, float32, lanes)
        with code.loop(vectors) as vector:
            key = vector * lanes + lane(lanes)
            weights = weight(code, code.load(self.scores, key), top)
            code.store(self.scores, key, weights)
            code.assign(added, code.add(code.read(added), weights))
        total = across_lanes(code, Op.ADD, code.read(added))
        code.store(self.sums, row, code.multiply_add(code.load(self.sums, row), fading, total))
        code.store(self.tops, row, top)
        totals = [code.register(0, float32, lanes) for _ in self.chunks]
        with code.loop(keys, unroll=2) as key:
            factor = code.load(self.scores, key)
            for part, value in zip(totals, features("value", key), strict=True):
                code.assign(part, code.multiply_add(value, factor, code.read(part)))
        for part, chunk in zip(totals, self.chunks, strict=True):
            at = row * self.pitch + chunk
            faded = code.multiply_add(code.load(self.totals, at), fading, code.read(part))
            code.store(self.totals, at, faded)


def _dot(code: Builder, lefts: list[Value], rights: list[Value]) -> Value:
    total = code.multiply(lefts[0], rights[0])
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total = code.multiply_add(left, right, total)
    return total


def _sums_of_lanes(code: Builder, square: list[Value]) -> Value:
    """Lane `n` is the sum over the lanes of vector `n`."""
    size = len(square)
    for bit in powers_of_two(1, size // 2):
        lower = [size + n - bit if n & bit else n for n in range(size)]
        upper = [size + n if n & bit else n + bit for n in range(size)]
        pairs = zip(square[::2], square[1::2], strict=True)
        square = [code.add(code.shuffle(x, lower), code.shuffle(x, upper)) for x in pairs]
    return square[0]


@dataclass(frozen=True)
class GpuDecoding(Config):
    """A work-group takes one query. A team of its threads takes a key, and each thread a few of
    the features. The teams keep separate softmaxes, and join them at the end."""

    threads: int
    keys: int  # that a team loads at once
    heads: int  # in one work-group, all of which share their keys

    CHOICES: ClassVar = {
        "threads": powers_of_two(32, 1024),
        "keys": (1, 2, 4, 8),
        "heads": tuple(range(1, 9)),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return not target.is_cpu and _is_decoding(kernel, target)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Attending)
        groups = math.prod(map(length_of, (anchor.batch, anchor.split, anchor.query)))
        useful = round_up_power(
            length_of(anchor.key) // length_of(anchor.split) * _team(kernel) // 4
        )
        filling = round_down_power(1024 * target.cores // groups)
        most = max(min(useful, max(filling, 128), 512), 32)
        shapes = (
            (threads, 4, heads)
            for threads in reversed(powers_of_two(32, most))
            for heads in (4, 3, 2, 1)
            if heads == 1 or groups // heads >= 2 * target.cores
        )
        return next(c for shape in shapes if (c := cls(*shape)).fits(kernel, target))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        team, lanes = _team(kernel), _lanes(kernel)
        posts = self.threads // max(team, target.subgroup)
        floats = self.heads * posts * (team * lanes + 2)
        floats += self.threads * self.keys * (team > target.subgroup)
        registers = 2 * self.keys * 4 + self.heads * (2 * lanes + self.keys + 2) + 40
        return (
            max(team, target.subgroup) <= self.threads <= target.max_threads
            and posts <= 64
            and registers <= 65536 // self.threads
            and 4 * floats + 256 <= target.local_bytes
            and _shares_keys(kernel, self.heads)
        )

    def build(self, frame: Frame) -> None:
        _GpuGroup(self, frame).run()


def _lanes(kernel: Kernel) -> int:
    """The features of one thread: 16 bytes of them, or more so that a team fits in a warp."""
    anchor = kernel.anchor_as(Attending)
    itemsize = kernel.values[dict(anchor.operands)["key"]].dtype.itemsize
    return max(16 // itemsize, round_up_power(length_of(anchor.feature)) // 32)


def _team(kernel: Kernel) -> int:
    return round_up_power(-(-length_of(kernel.anchor_as(Attending).feature) // _lanes(kernel)))


class _GpuGroup:
    def __init__(self, knobs: GpuDecoding, frame: Frame) -> None:
        self.knobs, self.code, self.parts = knobs, frame.code, Parts(frame)
        self.anchor = anchor = self.parts.anchor
        self.team, self.lanes = _team(frame.kernel), _lanes(frame.kernel)
        grid = anchor.batch.extent // knobs.heads, anchor.split.extent, anchor.query.extent
        group, _ = self.code.launch(high(product(grid)), knobs.threads)
        self.room = product(grid) - 1 - group
        run, self.split, self.query = unflatten(group, grid)
        self.batches = [run * knobs.heads + head for head in range(knobs.heads)]
        self.feature = self.code.thread % self.team * self.lanes + lane(self.lanes)
        self.sharers = Sharers(self.code, self.team, 1)

    def run(self) -> None:
        code, parts, teams = self.code, self.parts, self.knobs.threads // self.team
        with unless_idle(code, self.room):
            queries = [
                code.multiply(
                    parts.features("query", b, self.query, self.feature), self.anchor.scale
                )
                for b in self.batches
            ]
            softmaxes = [_Softmax(code, self.lanes) for _ in self.batches]
            first, stop = _key_range(parts, self.split, self.query)
            # At least one step, since PoCL miscompiles a barrier that may be skipped.
            steps = at_least(ceil_divide(stop - first, teams * self.knobs.keys), 1)
            with code.loop(steps) as step:
                own = first + step * self.knobs.keys * teams + code.thread // self.team
                places = [own + n * teams for n in range(self.knobs.keys)]
                keys, values = (
                    [parts.features(name, self.batches[0], key, self.feature) for key in places]
                    for name in ("key", "value")
                )
                for batch, query, softmax in zip(self.batches, queries, softmaxes, strict=True):
                    softmax.add(self.scores(batch, query, keys, places, stop), values)
            self.finish(softmaxes)

    def scores(
        self, batch: Size, query: Value, keys: list[Value], places: list[Size], stop: Size
    ) -> list[Value]:
        code, parts = self.code, self.parts
        dots = [_dot(code, _apart(code, query), _apart(code, key)) for key in keys]
        whole = self.sharers.combine(Op.ADD, code.shuffle(dots, range(len(dots))))
        scores = []
        for score, key in zip(_apart(code, whole), places, strict=True):
            if "bias" in parts.refs:
                score = code.add(score, parts.at_scores("bias", batch, self.query, key))
            scores.append(code.select(code.holds([stop - 1 - key]), score, -math.inf))
        return scores

    def finish(self, softmaxes: list[_Softmax]) -> None:
        """Each subgroup joins its teams and posts the result. Then a thread sums one feature."""
        code, parts, width = self.code, self.parts, self.team * self.lanes
        joined = max(self.team, code.target.subgroup)
        posts, (post, own) = self.knobs.threads // joined, divide(code.thread, joined)
        within_subgroup = Sharers(code, joined // self.team, self.team)
        totals = code.local(float32, len(softmaxes) * posts * width)
        tops, sums = (code.local(float32, len(softmaxes) * posts) for _ in range(2))
        for number, softmax in enumerate(softmaxes):
            top, total, result = softmax.joined(within_subgroup)
            slot = number * posts + post
            code.store(totals, slot * width + self.feature, result, [self.team - 1 - own])
            code.store(tops, slot, top, [-own])
            code.store(sums, slot, total, [-own])
        code.barrier()
        with code.loop(-(-len(softmaxes) * width // self.knobs.threads)) as step:
            head, feature = divide(step * self.knobs.threads + code.thread, width)
            with code.when(len(softmaxes) - 1 - head):
                slots = [head * posts + n for n in range(posts)]
                each = [code.load(tops, slot) for slot in slots]
                top = functools.reduce(functools.partial(larger, code), each)
                weights = [weight(code, x, top) for x in each]
                total = _dot(code, weights, [code.load(sums, slot) for slot in slots])
                result = _dot(
                    code, weights, [code.load(totals, x * width + feature) for x in slots]
                )
                place = self.batches[0] + head, self.query
                result = code.multiply(result, share_of(code, total))
                parts.store("result", result, *place, feature, self.split)
                for name, value in (("tops", top), ("shares", share_of(code, total))):
                    parts.store(name, value, *place, split=self.split, only_if=[-feature])


class _Softmax:
    """The largest score so far, and relative to it the sum of weights and of weighted values."""

    def __init__(self, code: Builder, lanes: int) -> None:
        self.code, self.result = code, code.register(0, float32, lanes)
        self.top, self.total = code.register(LOWEST, float32), code.register(0, float32)

    def add(self, scores: list[Value], values: list[Value]) -> None:
        code, before = self.code, self.code.read(self.top)
        top = functools.reduce(functools.partial(larger, code), scores, before)
        factors = [weight(code, x, top) for x in (before, *scores)]
        total = code.multiply(code.read(self.total), factors[0])
        code.assign(self.total, functools.reduce(code.add, factors[1:], total))
        code.assign(self.result, _dot(code, [code.read(self.result), *values], factors))
        code.assign(self.top, top)

    def joined(self, sharers: Sharers) -> tuple[Value, Value, Value]:
        code, own = self.code, self.code.read(self.top)
        top = sharers.combine(Op.MAXIMUM, own)
        total, result = (
            sharers.combine(Op.ADD, code.multiply(code.read(x), weight(code, own, top)))
            for x in (self.total, self.result)
        )
        return top, total, result


def _apart(code: Builder, vector: Value) -> list[Value]:
    return [code.shuffle([vector], [n]) for n in range(vector.lanes)]
