"""Attention for one query or a few on a GPU."""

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
from snuggrad.fusion.attention import most_in_cluster
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.decode_common import dot, is_decoding, key_range, shares_keys
from snuggrad.generators.attention.operands import (
    LOWEST,
    Parts,
    at_least,
    larger,
    weight,
)
from snuggrad.generators.config import (
    Config,
    length_of,
    powers_of_two,
    round_down_power,
    round_up_power,
    unless_idle,
)
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu.group_reduce import Sharers
from snuggrad.loops import intrinsics
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Memory, Value, lane

_State = tuple[Value, Value, Value]  # the top, and relative to it the sums of weights and of values


@dataclass(frozen=True)
class GpuDecoding(Config):
    """A work-group takes one query. A team of its threads takes a key, and each thread a few of
    the features. The teams keep separate softmaxes, and join them at the end.

    A cluster of work-groups shares out the keys and joins its results with no second kernel.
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
            cluster = min(round_down_power(wanted), most_in_cluster(target))
            if threads <= useful and (heads == 1 or 8 * groups * cluster >= 7 * target.cores):
                is_alone = threads == 256 and heads == 1 and groups * cluster <= target.cores
                if is_alone and useful > threads * cluster:  # it has a core, and several steps
                    configs.append(cls(2 * threads, 2 if cluster > 1 else 4, heads, cluster))
                configs.append(cls(threads, 4, heads, cluster))
        if (
            target.capabilities.serializes_threads
        ):  # its threads only take turns, and each adds to what is merged
            configs.sort(key=lambda config: config.threads)
        return next(config for config in configs if config.fits(kernel, target))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        team, lanes = _team(kernel), _lanes(kernel)
        posts = self.threads // max(team, target.subgroup)
        floats = self.heads * (posts + self.cluster) * (team * lanes + 2)
        floats += self.threads * self.keys * (team > target.subgroup)
        registers = self.keys * lanes + self.heads * (2 * lanes + self.keys + 2) + 32
        return (
            max(team, target.subgroup) <= self.threads <= target.max_threads
            and self.cluster <= most_in_cluster(target)
            and posts <= 64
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
        self.sharers = Sharers(self.code, self.team, 1)
        self.first, self.stop = key_range(self.parts, self.split, self.query)
        # At least one step, since PoCL miscompiles a barrier that may be skipped.
        self.steps = at_least(ceil_divide(self.stop - self.first, self.teams * knobs.keys), 1)

    def run(self) -> None:
        code, cluster = self.code, self.knobs.cluster
        with unless_idle(code, self.room):
            if cluster == 1:
                self.store(self.joined_teams(self.sweep()))
                return
            with code.when((self.steps - 1) * cluster - self.member):
                with code.when(self.steps - 2):
                    intrinsics.cluster_arrive(code)
                posts = self.joined_teams(self.sweep())
                with code.when(self.steps - 2):
                    self.join_cluster(posts)
                with code.when(1 - self.steps):
                    self.store(posts)

    def sweep(self) -> list[_Softmax]:
        code, parts, knobs = self.code, self.parts, self.knobs
        queries = [parts.features("query", x, self.query, self.feature) for x in self.batches]
        softmaxes = [_Softmax(code, self.lanes) for _ in self.batches]
        with code.loop(ceil_divide(self.steps - self.member, knobs.cluster)) as turn:
            start = self.first + (turn * knobs.cluster + self.member) * knobs.keys * self.teams
            places = [start + n * self.teams + code.thread // self.team for n in range(knobs.keys)]
            keys, values = (
                [parts.features(name, self.batches[0], key, self.feature) for key in places]
                for name in ("key", "value")
            )
            for batch, query, softmax in zip(self.batches, queries, softmaxes, strict=True):
                softmax.add(self.scores(batch, query, keys, places), values)
        return softmaxes

    def scores(
        self, batch: Size, query: Value, keys: list[Value], places: list[Size]
    ) -> list[Value]:
        code, parts = self.code, self.parts
        dots = [dot(code, _apart(code, query), _apart(code, key)) for key in keys]
        whole = self.sharers.combine(Op.ADD, code.shuffle(dots, range(len(dots))))
        scores = []
        for score, key in zip(_apart(code, whole), places, strict=True):
            bias = parts.at_scores("bias", batch, self.query, key) if "bias" in parts.refs else 0
            score = parts.masked(score, batch, self.query, key)
            score = code.multiply_add(score, self.anchor.scale, bias)
            scores.append(code.select(code.holds([self.stop - 1 - key]), score, -math.inf))
        return scores

    def joined_teams(self, softmaxes: list[_Softmax]) -> _Posts:
        """Each subgroup joins its teams, and posts the result."""
        code, size = self.code, max(self.team, self.code.target.subgroup)
        post, own = divide(code.thread, size)
        posts = _Posts(code, len(softmaxes), self.knobs.threads // size, self.width)
        teams = Sharers(code, size // self.team, self.team)
        for head, softmax in enumerate(softmaxes):
            places = posts.places(head, post, self.feature)
            writers = -own, -own, self.team - 1 - own
            for place, value, writes in zip(places, softmax.joined(teams), writers, strict=True):
                code.store(*place, value, [writes])
        code.barrier()
        return posts

    def join_cluster(self, own: _Posts) -> None:
        code = self.code
        posts = _Posts(code, self.knobs.heads, self.knobs.cluster, self.width)
        intrinsics.cluster_wait(code)  # until the first work-group has started, it has no memory
        with self.each_feature() as (head, feature):
            places, state = posts.places(head, self.member, feature), own.joined(head, feature)
            for place, value, writes in zip(places, state, (-feature, -feature, 0), strict=True):
                with code.when(writes):
                    intrinsics.cluster_store(code, code.address(*place), 0, value)
        intrinsics.cluster_sync(code)
        with code.when(-self.member):
            self.store(posts)

    def store(self, posts: _Posts) -> None:
        code, parts = self.code, self.parts
        with self.each_feature() as (head, feature):
            top, total, result = posts.joined(head, feature)
            place, share = (self.batches[0] + head, self.query), parts.inverse_sum(total)
            parts.store("result", code.multiply(result, share), *place, feature, self.split)
            for name, value in (("row_max", top), ("inverse_sum", share)):
                parts.store(name, value, *place, split=self.split, only_if=[-feature])

    @contextlib.contextmanager
    def each_feature(self) -> Iterator[tuple[Size, Size]]:
        """Of each head, with one thread for it."""
        code, knobs = self.code, self.knobs
        with code.loop(-(-knobs.heads * self.width // knobs.threads)) as step:
            head, feature = divide(step * knobs.threads + code.thread, self.width)
            with code.when(knobs.heads - 1 - head):
                yield head, feature


class _Posts:
    """For each head, `count` softmaxes over different keys, in local memory."""

    def __init__(self, code: Builder, heads: int, count: int, width: int) -> None:
        self.code, self.count, self.width = code, count, width
        self.row_max, self.sums = (code.local(float32, heads * count) for _ in range(2))
        self.results = code.local(float32, heads * count * width)

    def places(self, head: Size, post: Size, feature: Size) -> list[tuple[Memory, Size]]:
        slot = head * self.count + post
        return [
            (self.row_max, slot),
            (self.sums, slot),
            (self.results, slot * self.width + feature),
        ]

    def joined(self, head: Size, feature: Size) -> _State:
        code, posts = self.code, (self.places(head, n, feature) for n in range(self.count))
        row_max, sums, results = (
            [code.load(*x) for x in each] for each in zip(*posts, strict=True)
        )
        top = functools.reduce(functools.partial(larger, code), row_max)
        weights = [weight(code, x, top) for x in row_max]
        return top, dot(code, weights, sums), dot(code, weights, results)


class _Softmax:
    """A `_State` in registers."""

    def __init__(self, code: Builder, lanes: int) -> None:
        self.code, self.result = code, code.register(0, float32, lanes)
        self.top, self.total = code.register(LOWEST, float32), code.register(0, float32)

    def add(self, scores: list[Value], values: list[Value]) -> None:
        code, before = self.code, self.code.read(self.top)
        top = functools.reduce(functools.partial(larger, code), scores, before)
        factors = [weight(code, x, top) for x in (before, *scores)]
        total = code.multiply(code.read(self.total), factors[0])
        code.assign(self.total, functools.reduce(code.add, factors[1:], total))
        code.assign(self.result, dot(code, [code.read(self.result), *values], factors))
        code.assign(self.top, top)

    def joined(self, sharers: Sharers) -> _State:
        code, own = self.code, self.code.read(self.top)
        top = sharers.combine(Op.MAXIMUM, own)
        total, result = (
            sharers.combine(Op.ADD, code.multiply(code.read(x), weight(code, own, top)))
            for x in (self.total, self.result)
        )
        return top, total, result


def _apart(code: Builder, vector: Value) -> list[Value]:
    return [code.shuffle([vector], [n]) for n in range(vector.lanes)]
