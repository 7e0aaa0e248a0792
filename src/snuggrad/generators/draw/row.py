"""How a work-group reads a row of scores: it lists the chunks that matter, and sums over those."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import float32, int32
from snuggrad.core.index import Size, ceil_divide, high, minimum
from snuggrad.core.operators import Op
from snuggrad.fusion.kernel import Draw
from snuggrad.generators.config import powers_of_two
from snuggrad.generators.frame import Frame, across_lanes
from snuggrad.generators.gpu.group_reduce import GroupReducer
from snuggrad.loops import intrinsics
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.ir import Value, lane

MAX_SUMS = 8  # in one sweep
BLOCK = 64  # steps that are summed by themselves, so that small weights are not rounded away


@dataclass(frozen=True)
class Item:
    """A vector of a thread's. Past the end, its scores are -inf."""

    place: Value  # in the sequence of all items
    score: Value
    weight: Value


@dataclass(frozen=True)
class Items:
    """In each turn from `start` to `stop`, each thread reads one vector. More may be read."""

    read: Callable[[Size], tuple[Value, Value]]  # the scores and weights from this place on
    stop: Size
    start: Size = 0


class Row:
    """Every thread must make every call, and all get the same results."""

    def __init__(
        self, frame: Frame, number: Size, lanes: int, unroll: int, caches_weights: bool
    ) -> None:
        self.frame, self.code, self.anchor = frame, frame.code, frame.kernel.anchor_as(Draw)
        code, self.lanes, self.chunk = frame.code, lanes, self.anchor.chunk
        self.unroll = unroll
        self.point = frame.at({self.anchor.row: number})
        self.length, self.threads = self.anchor.column.extent, code.thread.high + 1
        self.width, self.chunks = self.threads * lanes, high(ceil_divide(self.length, self.chunk))
        self._reducer = GroupReducer(code, self.threads, spacing=1)
        self._list, self._counts = code.local(int32, self.chunks), code.local(int32, self.threads)
        self._cache = code.local(float32, self.chunks * self.chunk) if caches_weights else None
        self._listed: Size = 0
        self.scale = self.setting(0)
        peaks, top = self.peaks(), code.register(-math.inf, float32, lanes)
        with code.loop(peaks.stop) as turn:
            code.assign(top, compute(code, Op.MAXIMUM, code.read(top), self._at(peaks, turn).score))
        found = self._reducer.combine(Op.MAXIMUM, across_lanes(code, Op.MAXIMUM, code.read(top)))
        self.is_finite = code.equal(code.subtract(found, found), 0)
        self.top = code.select(self.is_finite, found, 0)

    def setting(self, number: int) -> Value:
        return self.point.moved({self.anchor.setting: number}).value(self.anchor.value)

    def store(self, column: Value) -> None:
        (store,) = self.frame.kernel.stores
        self.point.values[store.value] = column
        self.point.store([store], only_if=[-self.code.thread])

    def peaks(self) -> Items:
        """The largest score of every chunk. Each weighs 1."""

        def read(place: Size) -> tuple[Value, Value]:
            return self._peak(place + lane(self.lanes)), self.code.literal(1, float32)

        return Items(read, -(-self.chunks // self.width))

    def scores(self) -> Items:
        """The listed chunks. Each score weighs 1."""

        def read(place: Size) -> tuple[Value, Value]:
            return self._score(place)[1], self.code.literal(1, float32)

        return Items(read, ceil_divide(self._listed * self.chunk, self.width))

    def weights(self) -> Items:
        """The listed chunks, with their weights."""

        def read(place: Size) -> tuple[Value, Value]:
            columns, score = self._score(place)
            if self._cache:
                return score, self.code.load(self._cache, columns, self._is_listed(place))
            return score, self.weight_of(score)

        return Items(read, self.scores().stop)

    def weight_of(self, score: Value) -> Value:
        code = self.code
        exponent = code.multiply(code.subtract(score, self.top), self.scale)
        if code.target.capabilities.has_math_intrinsics:
            return intrinsics.exp2(code, code.multiply(exponent, math.log2(math.e)))
        return compute(code, Op.EXP, exponent)

    def cache_weights(self) -> None:
        """Of the listed chunks. No other may be listed after this."""
        if self._cache:
            with self.code.loop(self.scores().stop) as turn:
                columns, score = self._score(place := self._place(turn))
                self.code.store(self._cache, columns, self.weight_of(score), self._is_listed(place))
            self.code.barrier()

    def list_chunks(self, least: Value) -> None:
        """List, in their order, the chunks that have a score of at least `least`."""
        code, share = self.code, -(-self.chunks // self.threads)

        def is_wanted(number: Size) -> Value:
            return code.apply(Op.LESS_EQUAL, least, self._peak(code.thread * share + number))

        count = code.register(0, int32)
        if self.threads > 1:
            with code.loop(share) as number:
                code.assign(
                    count, code.add(code.read(count), code.convert(is_wanted(number), int32))
                )
            code.assign(count, self._sum_of_earlier_threads(code.read(count)))
        with code.loop(share) as number, code.when_true(is_wanted(number)):
            chunk = code.convert(code.position(code.thread * share + number), int32)
            code.store(self._list, code.bind(code.read(count), self.chunks) + 0, chunk)
            code.assign(count, code.add(code.read(count), 1))
        code.barrier()
        listed = code.load(self._counts, self.threads - 1) if self.threads > 1 else code.read(count)
        self._listed = code.bind(listed, self.chunks + 1) + 0

    def column_of(self, place: Size) -> Size:
        """The column of a place in the listed chunks. Past their end, it is still valid."""
        chunk = self.code.load(self._list, place // self.chunk, self._is_listed(place))
        return self.code.bind(chunk, self.chunks) * self.chunk + place % self.chunk

    def masses(self, items: Items, pivots: Sequence[Value]) -> list[Value]:
        """For each pivot, the weight of the items whose score reaches it."""
        code = self.code

        def terms(item: Item) -> list[Value]:
            reaches = (code.apply(Op.LESS_EQUAL, pivot, item.score) for pivot in pivots)
            return [code.select(x, item.weight, 0) for x in reaches]

        return self.sums(items, len(pivots), terms)

    def sums(self, items: Items, count: int, terms: Callable[[Item], list[Value]]) -> list[Value]:
        code, unroll = self.code, min(self.unroll, max(high(items.stop), 1))
        lanes = self.lanes if code.target.capabilities.has_simd_registers else 1
        steps = ceil_divide(items.stop - items.start, unroll)
        totals = [code.register(0, float32, lanes) for _ in range(count)]
        with code.loop(ceil_divide(steps, BLOCK)) as block:
            parts = [code.register(0, float32, lanes) for _ in range(count)]
            with code.loop(minimum((block + 1) * BLOCK, steps), start=block * BLOCK) as step:
                read = [self._at(items, items.start + step * unroll + n) for n in range(unroll)]
                for item in read:
                    for part, term in zip(parts, terms(item), strict=True):
                        term = term if lanes > 1 else across_lanes(code, Op.ADD, term)
                        code.assign(part, code.add(code.read(part), term))
            for total, part in zip(totals, parts, strict=True):
                code.assign(total, code.add(code.read(total), code.read(part)))
        own = [across_lanes(code, Op.ADD, code.read(total)) for total in totals]
        if self.threads == 1:
            return own
        # As one vector, the sums share their barriers.
        packed = code.shuffle(own, [min(n, count - 1) for n in range(4 * -(-count // 4))])
        combined = self._reducer.combine(Op.ADD, packed)
        return [code.shuffle([combined], [n]) for n in range(count)]

    def _place(self, turn: Size) -> Size:
        return turn * self.width + self.code.thread * self.lanes

    def _at(self, items: Items, turn: Size) -> Item:
        place = self._place(turn)
        places = self.code.convert(self.code.position(place + lane(self.lanes)), int32)
        return Item(places, *items.read(place))

    def _is_listed(self, place: Size) -> list[Size]:
        return [self._listed - 1 - place // self.chunk]

    def _peak(self, chunk: Size) -> Value:
        point = self.point.moved({self.anchor.column: chunk * self.chunk})
        is_inside = self.code.holds(point.guards.values())
        return self.code.select(is_inside, point.value(self.anchor.peak), -math.inf)

    def _score(self, place: Size) -> tuple[Size, Value]:
        """The columns of the vector that starts at `place`, and their scores."""
        columns = self.column_of(place) + lane(self.lanes)
        point = self.point.moved({self.anchor.column: columns})
        is_inside = self.code.holds([*point.guards.values(), *self._is_listed(place)])
        return columns, self.code.select(is_inside, point.value(self.anchor.score), -math.inf)

    def _sum_of_earlier_threads(self, own: Value) -> Value:
        """A Hillis-Steele scan. It leaves the sum over all threads in the last of `_counts`."""
        code, total = self.code, own
        for distance in powers_of_two(1, self.threads):
            code.barrier()
            code.store(self._counts, code.thread + 0, total)
            code.barrier()
            if distance < self.threads:
                other = code.thread - distance
                total = code.add(total, code.load(self._counts, other, [other]))
        return code.subtract(total, own)
