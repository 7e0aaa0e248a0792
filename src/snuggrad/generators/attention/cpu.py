"""FlashAttention on a CPU, forward and backward: one block of scores at a time, in cache.

A vector holds adjacent queries. So the online softmax needs no horizontal reduction, keys and
values are never transposed, and only the number of queries has to be padded to whole vectors.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import bool_, float32
from snuggrad.core.index import Size, ceil_divide, divide, minimum, variables, within
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.cpu_decode import CpuDecoding, DecodingTask
from snuggrad.generators.attention.cpu_scratch import Matrix
from snuggrad.generators.attention.operands import (
    LOWEST,
    Parts,
    at_least,
    is_backward,
    is_whole,
    larger,
    stores_by_part,
    weight,
    zero_unless,
)
from snuggrad.generators.config import Config, is_contiguous, length_of, spread
from snuggrad.generators.cpu.register_tile import registers_for, step_cost
from snuggrad.generators.frame import Frame, across_lanes
from snuggrad.loops.builder import Operand
from snuggrad.loops.ir import Value, lane

_SPARE_BYTES = 64 << 10  # of local memory, for a `DecodingTask`
_GIVEN = ("row_max", "inverse_sum", "delta")  # for each query, to the backward pass


@dataclass(frozen=True)
class BlockedAttention(Config):
    """A query block is packed once. Each key block is packed, and multiplied with all its panels.

    A task takes one query block, or for the gradients of keys and values one key block, or for all
    three gradients a whole head. So no two write to one place, and results are deterministic.
    """

    rows: int  # of the register tile: keys or features
    vectors: int  # across the register tile, which is as wide as a panel of queries
    query_panels: int  # in a query block
    tiles: int  # register tiles down a key block
    unroll: int

    FORMER_KNOBS: ClassVar = {"strips": "query_panels"}
    CHOICES: ClassVar = {
        "rows": (2, 3, 4, 5, 6, 8, 12),
        "vectors": (1, 2, 3, 4),
        "query_panels": (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32),
        "tiles": (2, 4, 6, 8, 11, 16, 22, 32, 43, 64),
        "unroll": (1, 2, 4),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return target.capabilities.uses_thread_pool and is_whole(kernel)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor, lanes = kernel.anchor_as(Attention), target.vector_bytes // 4
        heads, queries, keys = map(length_of, (anchor.batch, anchor.query, anchor.key))

        def tile_cost(tile: tuple[int, int]) -> float:
            rows, vectors = tile
            return -(-queries // (vectors * lanes)) * -(-keys // rows) * step_cost(rows, vectors)

        shapes = itertools.product((4, 6, 8, 12), cls.CHOICES["vectors"])
        rows, vectors = min(
            (t for t in shapes if registers_for(*t) <= target.vector_registers), key=tile_cost
        )
        width = vectors * lanes

        def cost(c: Self) -> float:
            """The busiest core's panels, with the overhead of each query block and key block."""
            query_panels = -(-queries // width)
            query_blocks = -(-query_panels // c.query_panels)
            one = (min(c.query_panels, query_panels) * width + 24) * (1 + 8 / (c.tiles * rows))
            return (-(-heads * query_blocks // target.cores) + 0.5) * one

        heights = (n for n in cls.CHOICES["query_panels"] if n * width <= 512)
        depths = (n for n in cls.CHOICES["tiles"] if n * rows <= 264)
        configs = (cls(rows, vectors, *x, 2) for x in itertools.product(heights, depths))
        return next(c for c in sorted(configs, key=cost) if c.fits(kernel, target))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        sizes = self.local_sizes(kernel, target.vector_bytes // 4).values()
        nbytes = sum(4 * lines * pitch + 64 for lines, pitch in sizes) + _SPARE_BYTES
        return (
            registers_for(self.rows, self.vectors) <= target.vector_registers
            and nbytes <= target.local_bytes
        )

    def local_sizes(self, kernel: Kernel, lanes: int) -> dict[str, tuple[int, int]]:
        """For each matrix in local memory, its rows and their pitch. `.T` means transposed."""
        anchor, parts = kernel.anchor_as(Attention), stores_by_part(kernel).keys()
        width, block = self.vectors * lanes, self.tiles * self.rows
        padded = -(-length_of(anchor.feature) // lanes) * lanes
        pitch = padded + lanes  # padding against conflicts in the cache
        transposed, scores = (self.query_panels * padded, width), (block + lanes, width)
        sizes = {"query.T": transposed, "total.T": transposed, "scores": scores}
        sizes |= dict.fromkeys(("key", "value"), (block, pitch)) | {"square": (lanes, lanes)}
        sizes |= dict.fromkeys(("sums", *_GIVEN), (self.query_panels, width))
        if "mask" in dict(anchor.operands):
            sizes["mask"] = scores
        if is_backward(kernel):
            sizes |= {"gradient.T": transposed, "of scores": scores}
        if parts & {"key", "value"}:
            owned = -(-length_of(anchor.key) // block) * block if "query" in parts else block
            sizes |= dict.fromkeys(("query", "gradient"), (self.query_panels * width, pitch))
            sizes |= dict.fromkeys(("of key", "of value"), (owned, padded))
        return sizes

    def build(self, frame: Frame) -> None:
        _Task(self, frame).run()


@dataclass(frozen=True)
class _Pair:
    """A panel of queries, and the keys of one block that it may attend to."""

    panel: Size
    query: Size
    key: Size
    keys: Size


class _Task:
    batch: Size

    def __init__(self, knobs: BlockedAttention, frame: Frame) -> None:
        self.knobs, self.code, self.parts = knobs, frame.code, Parts(frame)
        self.anchor, self.lanes = self.parts.anchor, frame.code.target.vector_bytes // 4
        self.width, self.block = knobs.vectors * self.lanes, knobs.tiles * knobs.rows
        self.features = length_of(self.anchor.feature)
        self.chunks = -(-self.features // self.lanes)  # vectors that hold a row of features
        self.local = {
            name: Matrix(self.code, self.code.local(float32, lines * pitch), pitch)
            for name, (lines, pitch) in knobs.local_sizes(frame.kernel, self.lanes).items()
        }
        self.scores, self.is_backward = self.local["scores"], is_backward(frame.kernel)
        self.summed = [part for part in ("key", "value") if part in self.parts.stores]

    def along(self, vector: Size) -> Size:
        return vector * self.lanes + lane(self.lanes)

    def transposed(self, name: str, panel: Size) -> Matrix:
        return self.local[f"{name}.T"].below(panel * self.chunks * self.lanes)

    def run(self) -> None:
        code, anchor, height = self.code, self.anchor, self.knobs.query_panels * self.width
        query_blocks = ceil_divide(anchor.query.extent, height)
        blocks = ceil_divide(anchor.key.extent, self.block)
        pieces = query_blocks if not self.summed else 1 if "query" in self.parts.stores else blocks
        items = anchor.batch.extent * pieces
        is_tiny = self.parts.kernel.points < 1 << 16
        with spread(code, items, 1 if is_tiny else 32 * code.target.cores) as item:
            batch, piece = divide(item, pieces)
            self.batch = within(batch, anchor.batch.extent)
            if not self.summed:
                with self.unless_few_queries():  # the query blocks with the most keys go first
                    self.take_query_block((query_blocks - 1 - piece) * height, 0, anchor.key.extent)
                return
            first: Size = 0
            stop = anchor.key.extent
            if "query" not in self.parts.stores:
                first, stop = piece * self.block, minimum((piece + 1) * self.block, stop)
            owned = ceil_divide(stop - first, self.knobs.rows) * self.knobs.rows
            with code.loop(owned) as line, code.loop(self.chunks) as chunk:
                for part in self.summed:
                    self.local[f"of {part}"][line, chunk] = 0
            with code.loop(query_blocks) as query_block:
                self.take_query_block(query_block * height, first, stop)
            with code.loop(stop - first) as line, code.loop(self.chunks) as chunk:
                for part in self.summed:
                    total, key = self.local[f"of {part}"], within(first + line, anchor.key.extent)
                    own = total[line, chunk]
                    own = self.parts.rescaled(own) if part == "value" else own
                    self.parts.store(part, own, self.batch, key, self.along(chunk))

    def unless_few_queries(self) -> contextlib.AbstractContextManager[None]:
        """A dynamic length may leave most of a panel empty. Then the queries go one at a time."""
        code, queries, few = self.code, self.anchor.query.extent, self.width // 4
        if self.is_backward or self.anchor.dropout or isinstance(queries, int):
            return contextlib.nullcontext()
        task = DecodingTask(CpuDecoding(heads=1, block=64), self.parts.frame, few)
        with code.when(few - queries):
            task.run(self.batch, split=0)
        return code.when(queries - few - 1)

    def take_query_block(self, top: Size, first: Size, stop: Size) -> None:
        """Attend from the query block at `top` to the keys from `first` to `stop`."""
        code, parts = self.code, self.parts
        query_panels = minimum(
            self.knobs.query_panels, ceil_divide(self.anchor.query.extent - top, self.width)
        )
        stop = minimum(stop, parts.keys_seen(top + query_panels * self.width - 1))
        has_total = not parts.stores.keys().isdisjoint(("result", "query"))
        with code.when(*([stop - first - 1] if self.is_backward and not has_total else [])):
            with code.loop(query_panels) as panel:
                self.begin_panel(panel, top + panel * self.width)
            with code.loop(ceil_divide(stop - first, self.block)) as block:
                key = first + block * self.block
                self.pack_keys(key, minimum(self.block, stop - key))
                with code.loop(query_panels) as panel:
                    query = top + panel * self.width
                    keys = minimum(self.block, parts.keys_seen(query + self.width - 1) - key)
                    pair = _Pair(panel, query, key, keys)
                    with code.when(keys - 1), self.scored(pair):
                        if self.is_backward:
                            self.backward(pair, line=key - first)
                        else:
                            self.forward(pair)
            with code.loop(query_panels) as panel:
                self.end_panel(panel, top + panel * self.width)

    # Packing and unpacking

    def begin_panel(self, panel: Size, query: Size) -> None:
        code, parts, lanes = self.code, self.parts, self.lanes
        with code.loop(self.knobs.vectors) as vector:
            for name in ("query", "gradient")[: 1 + self.is_backward]:
                self.pack_queries(name, panel, vector, query + vector * lanes)
            with code.loop(self.chunks * lanes) as feature:
                self.transposed("total", panel)[feature, vector] = 0
            numbers: dict[str, Operand] = {"row_max": LOWEST, "sums": 0}
            if self.is_backward:
                queries = query + self.along(vector)
                numbers = {name: parts.at_scores(name, self.batch, queries) for name in _GIVEN}
            for name, value in numbers.items():
                self.local[name][panel, vector] = value

    def pack_queries(self, name: str, panel: Size, vector: Size, query: Size) -> None:
        """Queries are scaled here, which scales the scores and the gradient of the keys."""
        code, transposed = self.code, self.transposed(name, panel)
        with code.loop(self.chunks) as chunk:

            def read(n: Size) -> Value:
                value = self.parts.features(name, self.batch, query + n, self.along(chunk))
                value = code.multiply(value, self.anchor.scale) if name == "query" else value
                if self.summed:
                    self.local[name][panel * self.width + vector * self.lanes + n, chunk] = value
                return value

            self.local["square"].transpose(
                read, transposed.below(chunk * self.lanes).column(vector)
            )

    def pack_keys(self, first: Size, keys: Size) -> None:
        code, rows = self.code, self.knobs.rows
        with code.loop(ceil_divide(keys, rows) * rows) as line:
            for name, chunk in itertools.product(("key", "value"), range(self.chunks)):
                value = self.parts.features(name, self.batch, first + line, self.along(chunk))
                self.local[name][line, chunk] = value

    def end_panel(self, panel: Size, query: Size) -> None:
        code, parts, total = self.code, self.parts, self.transposed("total", panel)
        part = "query" if self.is_backward else "result"
        with code.loop(self.knobs.vectors) as vector:
            factor: Operand = self.anchor.scale
            if not self.is_backward:
                factor = parts.inverse_sum(self.local["sums"][panel, vector])
                top, queries = self.local["row_max"][panel, vector], query + self.along(vector)
                parts.store("row_max", top, self.batch, queries)
                parts.store("inverse_sum", factor, self.batch, queries)
                factor = parts.rescaled(factor)
            if part not in parts.stores:
                return
            first = query + vector * self.lanes
            with code.loop(self.chunks) as chunk:
                self.local["square"].transpose(
                    lambda n: code.multiply(total[chunk * self.lanes + n, vector], factor),
                    lambda n, x: parts.store(part, x, self.batch, first + n, self.along(chunk)),
                )

    # Products

    def dots(self, out: Matrix, name: str, transposed: Matrix, keys: Size, adds: bool) -> None:
        """Each of the block's keys or values times each query, or each query's gradient."""
        code, rows, vectors = self.code, self.knobs.rows, range(self.knobs.vectors)
        with code.loop(ceil_divide(keys, rows)) as tile:
            left, out = self.local[name].below(tile * rows), out.below(tile * rows)
            sums = transposed.times(left.scalar, rows, vectors, self.features, self.knobs.unroll)
            for row, vector, total in sums:
                total = self.masked(total, tile * rows + row, vector) if adds else total
                out[row, vector] = code.add(out[row, vector], total) if adds else total

    def masked(self, x: Value, key: Size, vector: Size) -> Value:
        mask = self.local.get("mask")
        return x if mask is None else zero_unless(self.code, mask[key, vector], x)

    def sum_over_keys(self, pair: _Pair, name: str, weights: Matrix, rescale: list[Value]) -> None:
        """Add the weighted keys or values to the panel's accumulator, after any `rescale` of it."""
        code, left, vectors = self.code, self.local[name], range(self.knobs.vectors)
        whole, rest = divmod(self.features, self.knobs.rows)

        def add(first: Size, rows: int) -> None:
            out = self.transposed("total", pair.panel).below(first)
            sums = weights.times(
                lambda row, key: left.scalar(key, first + row),
                rows,
                vectors,
                pair.keys,
                self.knobs.unroll,
            )
            for row, n, total in sums:
                old = out[row, n]
                out[row, n] = (
                    code.multiply_add(old, rescale[n], total) if rescale else code.add(old, total)
                )

        with code.loop(whole) as tile:
            add(tile * self.knobs.rows, self.knobs.rows)
        if rest:
            add(self.features - rest, rest)

    def sum_over_queries(self, out: Matrix, pair: _Pair, name: str, weights: Matrix) -> None:
        code, rows, right = (
            self.code,
            self.knobs.rows,
            self.local[name].below(pair.panel * self.width),
        )
        queries = minimum(self.width, self.anchor.query.extent - pair.query)
        with code.loop(ceil_divide(pair.keys, rows)) as tile:
            left, out = weights.below(tile * rows), out.below(tile * rows)
            passes = -(-self.chunks // self.knobs.vectors)
            for vectors in (range(n, self.chunks, passes) for n in range(passes)):
                sums = right.times(left.scalar, rows, vectors, queries, self.knobs.unroll)
                for row, vector, total in sums:
                    out[row, vector] = code.add(out[row, vector], total)

    # A block of scores

    @contextlib.contextmanager
    def scored(self, pair: _Pair) -> Iterator[None]:
        """Compute the scores, for whole tiles of keys, and run the block unless all are masked."""
        code, scores, has_bias = self.code, self.scores, "bias" in self.parts.refs
        lines = ceil_divide(pair.keys, self.knobs.rows) * self.knobs.rows
        is_open = self.pack_like_scores("bias", scores, pair, lines) if has_bias else None
        if "mask" in self.local:
            self.pack_like_scores("mask", self.local["mask"], pair, lines)
        with code.when_true(is_open) if is_open else contextlib.nullcontext():
            self.dots(scores, "key", self.transposed("query", pair.panel), pair.keys, adds=has_bias)
            for room in self.parts.sees(pair.query, pair.key):
                with code.loop(lines, start=at_least(room + 1, 0)) as line:
                    for n in range(self.knobs.vectors):
                        is_seen = code.holds([room + self.along(n) - line])
                        scores[line, n] = code.select(is_seen, scores[line, n], -math.inf)
            yield

    def pack_like_scores(self, name: str, out: Matrix, pair: _Pair, lines: Size) -> Value | None:
        """Gives whether any element is above -inf, unless the block must run for its NaNs."""
        code, parts, anchor, lanes = self.code, self.parts, self.anchor, self.lanes
        kernel, ref, is_open = parts.kernel, parts.refs[name], code.register(False, bool_, lanes)

        def read(query: Size, key: Size) -> Value:
            value = parts.at_scores(name, self.batch, pair.query + query, pair.key + key)
            is_finite = code.apply(Op.NOT_EQUAL, value, -math.inf)
            code.assign(is_open, code.apply(Op.OR, code.read(is_open), is_finite))
            return value

        by_key = [x for x in kernel.loads(ref) if is_contiguous([x], anchor.key)]
        if any(anchor.query in variables(x.offset) for x in by_key):
            with code.loop(self.knobs.vectors) as vector, code.loop(ceil_divide(lines, lanes)) as n:
                self.local["square"].transpose(
                    lambda row: read(vector * lanes + row, self.along(n)),
                    out.below(n * lanes).column(vector),
                )
        else:
            with code.loop(lines) as line:
                for n in range(self.knobs.vectors):
                    out[line, n] = read(self.along(n), line)
        return across_lanes(code, Op.OR, code.read(is_open)) if anchor.zeroes_masked_rows else None

    def dropout(self, pair: _Pair, vector: Size) -> Callable[[Value, Size], Value]:
        """What zeroes the dropped elements of that vector of queries, for a key of the block."""
        if not self.anchor.dropout:
            return lambda x, _: x
        parts, queries = self.parts, pair.query + self.along(vector)
        query_seed = parts.at_scores("query_seed", self.batch, queries)

        def dropped(x: Value, line: Size) -> Value:
            key_seed = parts.at_scores("key_seed", self.batch, 0, pair.key + line)
            return self.code.select(parts.is_kept(query_seed, key_seed), x, 0)

        return dropped

    def forward(self, pair: _Pair) -> None:
        code, scores, vectors = self.code, self.scores, range(self.knobs.vectors)
        row_max, sums = (
            self.local["row_max"].below(pair.panel),
            self.local["sums"].below(pair.panel),
        )
        before = [row_max[0, n] for n in vectors]
        largest = [code.register(top, float32, self.lanes) for top in before]
        with code.loop(pair.keys, unroll=2) as line:
            for n, top in enumerate(largest):
                code.assign(top, larger(code, code.read(top), scores[line, n]))
        totals = [code.register(0, float32, self.lanes) for _ in vectors]
        dropouts = [self.dropout(pair, n) for n in vectors]
        with code.loop(pair.keys) as line:
            for n, total in enumerate(totals):
                own = weight(code, scores[line, n], code.read(largest[n]))
                scores[line, n] = dropouts[n](own, line)
                code.assign(total, code.add(code.read(total), own))
        rescale = [weight(code, before[n], code.read(largest[n])) for n in vectors]
        for n in vectors:
            row_max[0, n] = code.read(largest[n])
            sums[0, n] = code.multiply_add(sums[0, n], rescale[n], code.read(totals[n]))
        if "result" in self.parts.stores:
            self.sum_over_keys(pair, "value", scores, rescale)

    def backward(self, pair: _Pair, line: Size) -> None:
        """The sums for the block's keys and values start at `line`."""
        code, scores, of_scores = self.code, self.scores, self.local["of scores"]
        self.dots(
            of_scores, "value", self.transposed("gradient", pair.panel), pair.keys, adds=False
        )
        with code.loop(self.knobs.vectors) as n:
            top, inverse_sum, dot = (self.local[x][pair.panel, n] for x in _GIVEN)
            dropped = self.dropout(pair, n)
            with code.loop(ceil_divide(pair.keys, self.knobs.rows) * self.knobs.rows) as key:
                own = code.multiply(weight(code, scores[key, n], top), inverse_sum)
                scores[key, n] = dropped(own, key)
                of_weight = dropped(self.parts.rescaled(of_scores[key, n]), key)
                of_score = code.multiply(own, code.subtract(of_weight, dot))
                of_scores[key, n] = self.masked(of_score, key, n)
        if "query" in self.parts.stores:
            self.sum_over_keys(pair, "key", of_scores, rescale=[])
        for part in self.summed:
            name, weights = ("query", of_scores) if part == "key" else ("gradient", scores)
            self.sum_over_queries(self.local[f"of {part}"].below(line), pair, name, weights)
