"""Decode attention on a GPU (Flash-Decoding): one query or a few, with the keys split."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import (
    Size,
    ceil_divide,
    divide,
    high,
)
from snuggrad.core.operators import Op
from snuggrad.core.shapes import product, unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.attention import max_cluster_size
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.decode_common import dot, is_decoding, key_range, shares_keys
from snuggrad.generators.attention.operands import (
    LOWEST,
    Parts,
    at_least,
    larger,
    weight,
)
from snuggrad.generators.attention.pages import CACHED, Pages
from snuggrad.generators.config import (
    Config,
    first_fitting,
    length_of,
    powers_of_two,
    round_down_power,
    round_up_power,
    unless_idle,
)
from snuggrad.generators.frame import Frame, Point
from snuggrad.generators.gpu.group_reduce import GroupReducer
from snuggrad.loops import intrinsics
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Memory, Value, lane

# Of an online softmax: the maximum, and relative to it the sums of weights and of values.
_State = tuple[Value, Value, Value]


@dataclass(frozen=True)
class GpuDecoding(Config):
    """A work-group takes one query. A team of threads takes a key, and each thread some features.

    The teams keep separate online softmaxes, and merge them at the end. A cluster of work-groups
    splits the keys, and merges its results through distributed shared memory with no second kernel.
    Where one step covers all the keys, its first work-group does everything.
    """

    threads: int
    keys: int  # that a team loads in one step
    heads: int  # in one work-group, all of which share their keys
    cluster: int

    CHOICES: ClassVar = {
        "threads": powers_of_two(32, 1024),
        "keys": (1, 2, 4, 8),
        "heads": tuple(range(1, 9)),
        "cluster": (1, 2, 4, 8),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return not target.capabilities.uses_thread_pool and is_decoding(kernel)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Attention)
        queries = math.prod(map(length_of, (anchor.batch, anchor.split, anchor.query)))
        keys = length_of(anchor.key) // length_of(anchor.split)
        useful = max(round_up_power(keys * _team(kernel) // 4), 32)  # threads, for a single step
        configs = []
        for threads, heads in itertools.product((256, 128, 64, 32), (4, 3, 2, 1)):
            groups = max(queries // heads, 1)
            wanted = min(useful // threads, 2 * target.cores // groups)
            cluster = min(round_down_power(wanted), max_cluster_size(target))
            if threads <= useful and (heads == 1 or 8 * groups * cluster >= 7 * target.cores):
                is_alone = threads == 256 and groups * cluster <= target.cores
                if is_alone and useful > threads * cluster:  # it has a core, and several steps
                    if heads == 1:
                        configs.append(cls(2 * threads, 2 if cluster > 1 else 4, heads, cluster))
                    elif heads == 2 and cluster > 1:
                        configs.append(cls(threads, 8, heads, cluster))
                configs.append(cls(threads, 4, heads, cluster))
        if target.capabilities.serializes_threads:  # each further thread only adds to the merge
            configs.sort(key=lambda config: config.threads)
        return first_fitting(configs, kernel, target)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        team, lanes = _team(kernel), _lanes(kernel)
        partials = self.threads // max(team, target.subgroup)
        floats = self.heads * (partials + self.cluster) * (team * lanes + 2)
        floats += self.threads * self.keys if team > target.subgroup else 0
        registers = self.keys * lanes + self.heads * (2 * lanes + self.keys + 2) + 32
        return (
            max(team, target.subgroup) <= self.threads <= target.max_threads
            and self.cluster <= max_cluster_size(target)
            and partials <= 64
            and registers <= min(65536 // self.threads, 232)
            and 4 * floats + 512 <= target.local_bytes
            and shares_keys(kernel, self.heads)
        )

    def build(self, frame: Frame) -> None:
        _Group(self, frame).run()


def _lanes(kernel: Kernel) -> int:
    """The features of one thread: 16 bytes of them, or more so that a team fits in a warp."""
    anchor = kernel.anchor_as(Attention)
    itemsize = kernel.values[dict(anchor.operands)["key"]].dtype.itemsize
    return max(16 // itemsize, round_up_power(length_of(anchor.feature)) // 32)


def _team(kernel: Kernel) -> int:
    return round_up_power(-(-length_of(kernel.anchor_as(Attention).feature) // _lanes(kernel)))


class _Group:
    def __init__(self, knobs: GpuDecoding, frame: Frame) -> None:
        self.knobs, self.code, self.parts = knobs, frame.code, Parts(frame)
        self.anchor = anchor = self.parts.anchor
        self.team, self.lanes = _team(frame.kernel), _lanes(frame.kernel)
        self.width, self.teams = self.team * self.lanes, knobs.threads // self.team
        runs = anchor.batch.extent // knobs.heads
        grid = runs, anchor.split.extent, anchor.query.extent, knobs.cluster
        group, _ = self.code.launch(high(product(grid)), knobs.threads, cluster=knobs.cluster)
        self.room = product(grid) - 1 - group
        run, self.split, self.query, self.member = unflatten(group, grid)
        self.batches = [run * knobs.heads + head for head in range(knobs.heads)]
        self.feature = self.code.thread % self.team * self.lanes + lane(self.lanes)
        self.reducer = GroupReducer(self.code, self.team, 1)
        self.pages = Pages(frame)
        self.seen = key_range(self.parts, self.batches[0], self.query, self.split)
        # A team takes neighbours on a page, so that it looks the page up once for them all.
        self.run_length = math.gcd(self.pages.size, knobs.keys)
        self.first = self.seen.first // self.run_length * self.run_length
        # At least one step, since some back ends do not allow a conditional barrier.
        self.steps = at_least(ceil_divide(self.seen.stop - self.first, self.teams * knobs.keys), 1)

    def run(self) -> None:
        code, cluster = self.code, self.knobs.cluster
        with unless_idle(code, self.room):
            if cluster == 1:
                self.store(self.merged_teams(self.sweep()))
                return
            with code.when((self.steps - 1) * cluster - self.member):
                with code.when(self.steps - 2):
                    intrinsics.cluster_arrive(code)
                partials = self.merged_teams(self.sweep())
                with code.when(self.steps - 2):
                    self.merge_cluster(partials)
                with code.when(1 - self.steps):
                    self.store(partials)

    def sweep(self) -> list[_OnlineSoftmax]:
        code, parts, knobs = self.code, self.parts, self.knobs
        queries = [parts.features("query", x, self.query, self.feature) for x in self.batches]
        softmaxes = [_OnlineSoftmax(code, self.lanes) for _ in self.batches]
        with code.loop(ceil_divide(self.steps - self.member, knobs.cluster)) as turn:
            start = self.first + (turn * knobs.cluster + self.member) * knobs.keys * self.teams
            team, length = code.thread // self.team, self.run_length
            runs = [start + (n * self.teams + team) * length for n in range(knobs.keys // length)]
            pages = [self.pages.of(self.batches[0], first) for first in runs]
            places = [first + n for first in runs for n in range(length)]
            keys, values = (
                [self.cached(name, key, pages[n // length]) for n, key in enumerate(places)]
                for name in CACHED
            )
            for batch, query, softmax in zip(self.batches, queries, softmaxes, strict=True):
                softmax.add(self.scores(batch, query, keys, places), values)
        return softmaxes

    def cached(self, name: str, key: Size, page: Point | None) -> Value:
        room = self.seen.room(key) if self.parts.is_bounded else None
        return self.parts.features(name, self.batches[0], key, self.feature, page, room)

    def scores(
        self, batch: Size, query: Value, keys: list[Value], places: list[Size]
    ) -> list[Value]:
        code, parts = self.code, self.parts
        dots = [dot(code, _scalars(code, query), _scalars(code, key)) for key in keys]
        whole = self.reducer.combine(Op.ADD, code.shuffle(dots, range(len(dots))))
        scores = []
        for score, key in zip(_scalars(code, whole), places, strict=True):
            bias = parts.at_scores("bias", batch, self.query, key) if "bias" in parts.refs else 0
            score, scale = parts.masked(score, batch, self.query, key), self.anchor.scale
            if self.anchor.softcap:
                score, scale = parts.capped(code.multiply(score, scale)), 1
            is_seen = code.holds([key - self.seen.first, self.seen.stop - 1 - key])
            scores.append(code.select(is_seen, code.multiply_add(score, scale, bias), -math.inf))
        return scores

    def merged_teams(self, softmaxes: list[_OnlineSoftmax]) -> _Partials:
        """Each subgroup merges its teams, and writes the partial result to local memory."""
        code, size = self.code, max(self.team, self.code.target.subgroup)
        partial, own = divide(code.thread, size)
        partials = _Partials(code, len(softmaxes), self.knobs.threads // size, self.width)
        teams = GroupReducer(code, size // self.team, self.team)
        for head, softmax in enumerate(softmaxes):
            places = partials.places(head, partial, self.feature)
            writers = -own, -own, self.team - 1 - own
            for place, value, writes in zip(places, softmax.merged(teams), writers, strict=True):
                code.store(*place, value, [writes])
        code.barrier()
        return partials

    def merge_cluster(self, own: _Partials) -> None:
        code = self.code
        partials = _Partials(code, self.knobs.heads, self.knobs.cluster, self.width)
        intrinsics.cluster_wait(code)  # until the first work-group has started, it has no memory
        with self.each_feature() as (head, feature):
            places, state = partials.places(head, self.member, feature), own.merged(head, feature)
            for place, value, writes in zip(places, state, (-feature, -feature, 0), strict=True):
                with code.when(writes):
                    intrinsics.cluster_store(code, code.address(*place), 0, value)
        intrinsics.cluster_sync(code)
        with code.when(-self.member):
            self.store(partials)

    def store(self, partials: _Partials) -> None:
        code, parts = self.code, self.parts
        with self.each_feature() as (head, feature):
            maximum, total, result = partials.merged(head, feature)
            place, inverse_sum = (self.batches[0] + head, self.query), parts.inverse_sum(total)
            parts.store("result", code.multiply(result, inverse_sum), *place, feature, self.split)
            for name, value in (("row_max", maximum), ("inverse_sum", inverse_sum)):
                parts.store(name, value, *place, split=self.split, only_if=[-feature])

    @contextlib.contextmanager
    def each_feature(self) -> Iterator[tuple[Size, Size]]:
        """Loop over the features of all heads, with one thread for each."""
        code, knobs = self.code, self.knobs
        with code.loop(-(-knobs.heads * self.width // knobs.threads)) as step:
            head, feature = divide(step * knobs.threads + code.thread, self.width)
            with code.when(knobs.heads - 1 - head):
                yield head, feature


class _Partials:
    """For each head, `count` partial softmaxes over different keys, in local memory."""

    def __init__(self, code: Builder, heads: int, count: int, width: int) -> None:
        self.code, self.count, self.width = code, count, width
        self.row_max, self.sums = (code.local(float32, heads * count) for _ in range(2))
        self.results = code.local(float32, heads * count * width)

    def places(self, head: Size, partial: Size, feature: Size) -> list[tuple[Memory, Size]]:
        slot = head * self.count + partial
        return [
            (self.row_max, slot),
            (self.sums, slot),
            (self.results, slot * self.width + feature),
        ]

    def merged(self, head: Size, feature: Size) -> _State:
        code, partials = self.code, (self.places(head, n, feature) for n in range(self.count))
        row_max, sums, results = (
            [code.load(*x) for x in each] for each in zip(*partials, strict=True)
        )
        maximum = functools.reduce(functools.partial(larger, code), row_max)
        weights = [weight(code, x, maximum) for x in row_max]
        return maximum, dot(code, weights, sums), dot(code, weights, results)


class _OnlineSoftmax:
    """A `_State` in registers."""

    def __init__(self, code: Builder, lanes: int) -> None:
        self.code, self.result = code, code.register(0, float32, lanes)
        self.maximum, self.total = code.register(LOWEST, float32), code.register(0, float32)

    def add(self, scores: list[Value], values: list[Value]) -> None:
        code, before = self.code, self.code.read(self.maximum)
        maximum = functools.reduce(functools.partial(larger, code), scores, before)
        factors = [weight(code, x, maximum) for x in (before, *scores)]
        total = code.multiply(code.read(self.total), factors[0])
        code.assign(self.total, functools.reduce(code.add, factors[1:], total))
        code.assign(self.result, dot(code, [code.read(self.result), *values], factors))
        code.assign(self.maximum, maximum)

    def merged(self, reducer: GroupReducer) -> _State:
        code, own = self.code, self.code.read(self.maximum)
        maximum = reducer.combine(Op.MAXIMUM, own)
        total, result = (
            reducer.combine(Op.ADD, code.multiply(code.read(x), weight(code, own, maximum)))
            for x in (self.total, self.result)
        )
        return maximum, total, result


def _scalars(code: Builder, vector: Value) -> list[Value]:
    return [code.shuffle([vector], [n]) for n in range(vector.lanes)]
