"""The local memory of a `BlockedAttention` task: packing panels and blocks, and their products."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, ceil_divide, minimum
from snuggrad.generators.attention.bounds import Range
from snuggrad.generators.attention.cpu_scratch import Matrix
from snuggrad.generators.attention.operands import (
    LOWEST,
    Parts,
    is_backward,
)
from snuggrad.generators.attention.pages import CACHED, Pages
from snuggrad.generators.config import length_of
from snuggrad.loops.builder import Operand
from snuggrad.loops.ir import Value, lane

GIVEN = ("row_max", "inverse_sum", "delta")  # for each query, to the backward pass


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int
    unroll: int


@dataclass(frozen=True)
class Pair:
    """A panel of queries, and the keys of one block that it may attend to."""

    panel: Size
    query: Size
    line: Size  # where its keys start in the packed block
    key: Size
    keys: Size


class Panels:
    """One head's packed queries, keys and values, and the sums that it accumulates."""

    def __init__(
        self, parts: Parts, batch: Size, tile: RegisterTile, sizes: Mapping[str, tuple[int, int]]
    ) -> None:
        self.parts, self.batch, self.tile, self.code = parts, batch, tile, parts.code
        self.anchor, self.lanes = parts.anchor, parts.code.target.vector_bytes // 4
        self.width, self.pages = tile.vectors * self.lanes, Pages(parts.frame)
        self.features = length_of(self.anchor.feature)
        self.chunks = -(-self.features // self.lanes)  # vectors that hold a row of features
        self.local = {
            name: Matrix(self.code, self.code.local(float32, lines * pitch), pitch)
            for name, (lines, pitch) in sizes.items()
        }
        self.score_lines = sizes["scores"][0]
        self.is_backward = is_backward(parts.kernel)
        self.summed = [part for part in CACHED if part in parts.stores]

    def along(self, vector: Size) -> Size:
        return vector * self.lanes + lane(self.lanes)

    def transposed(self, name: str, panel: Size) -> Matrix:
        return self.local[f"{name}.T"].below(panel * self.chunks * self.lanes)

    def of_bias(self, panel: Size) -> Matrix:
        """The sums for a panel's scores."""
        return self.local["of bias"].below(panel * self.score_lines)

    def in_tiles(self, keys: Size) -> Size:
        return ceil_divide(keys, self.tile.rows) * self.tile.rows

    # Packing and unpacking

    def begin_panel(self, panel: Size, query: Size) -> None:
        code, parts, lanes = self.code, self.parts, self.lanes
        with code.loop(self.tile.vectors) as vector:
            for name in ("query", "gradient")[: 1 + self.is_backward]:
                self.pack_queries(name, panel, vector, query + vector * lanes)
            with code.loop(self.chunks * lanes) as feature:
                self.transposed("total", panel)[feature, vector] = 0
            numbers: dict[str, Operand] = {"row_max": LOWEST, "sums": 0}
            if self.is_backward:
                queries = query + self.along(vector)
                numbers = {name: parts.at_scores(name, self.batch, queries) for name in GIVEN}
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

    def pack_keys(self, start: Size, keys: Range) -> None:
        """Those `keys` of the block at `start`, with zeros up to whole tiles on each side."""
        code, rows = self.code, self.tile.rows
        places = [*itertools.product(CACHED, range(self.chunks))]
        first, stop = keys.first - start, keys.stop - start
        for margin in (first // rows * rows, first), (stop, self.in_tiles(stop)):
            with code.loop(margin[1], start=margin[0]) as line:
                for name, chunk in places:
                    self.local[name][line, chunk] = 0
        with self.pages.each_key(self.batch, keys, CACHED) as (key, page):
            for name, chunk in places:
                value = self.parts.features(name, self.batch, key, self.along(chunk), page)
                self.local[name][key - start, chunk] = value

    def end_panel(self, panel: Size, query: Size) -> None:
        code, parts, total = self.code, self.parts, self.transposed("total", panel)
        part = "query" if self.is_backward else "result"
        with code.loop(self.tile.vectors) as vector:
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

    @contextlib.contextmanager
    def dots(self, pair: Pair, name: str, other: str) -> Iterator[list[tuple[Size, int, Value]]]:
        """A loop over tiles of keys or values times queries or gradients: line, vector and sum."""
        code, rows, vectors = self.code, self.tile.rows, range(self.tile.vectors)
        right = self.transposed(other, pair.panel)
        with code.loop(ceil_divide(pair.keys, rows)) as tile:
            left = self.local[name].below(pair.line + tile * rows)
            sums = right.times(left.scalar, rows, vectors, self.features, self.tile.unroll)
            yield [(tile * rows + row, vector, total) for row, vector, total in sums]

    def sum_over_keys(self, pair: Pair, name: str, weights: Matrix, rescale: list[Value]) -> None:
        """Add the weighted keys or values to the panel's accumulator, after any `rescale` of it."""
        code, left, vectors = self.code, self.local[name].below(pair.line), range(self.tile.vectors)
        whole, rest = divmod(self.features, self.tile.rows)

        def add(first: Size, rows: int) -> None:
            out = self.transposed("total", pair.panel).below(first)
            sums = weights.times(
                lambda row, key: left.scalar(key, first + row),
                rows,
                vectors,
                pair.keys,
                self.tile.unroll,
            )
            for row, n, total in sums:
                old = out[row, n]
                out[row, n] = (
                    code.multiply_add(old, rescale[n], total) if rescale else code.add(old, total)
                )

        with code.loop(whole) as tile:
            add(tile * self.tile.rows, self.tile.rows)
        if rest:
            add(self.features - rest, rest)

    def sum_over_queries(self, out: Matrix, pair: Pair, name: str, weights: Matrix) -> None:
        code, rows, right = (
            self.code,
            self.tile.rows,
            self.local[name].below(pair.panel * self.width),
        )
        queries = minimum(self.width, self.anchor.query.extent - pair.query)
        with code.loop(ceil_divide(pair.keys, rows)) as tile:
            left, out = weights.below(tile * rows), out.below(tile * rows)
            passes = -(-self.chunks // self.tile.vectors)
            for vectors in (range(n, self.chunks, passes) for n in range(passes)):
                sums = right.times(left.scalar, rows, vectors, queries, self.tile.unroll)
                for row, vector, total in sums:
                    out[row, vector] = code.add(out[row, vector], total)
