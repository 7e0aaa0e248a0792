"""One block of scores in `BlockedAttention`: its masks, and a step forward or backward."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

from snuggrad.core.dtypes import bool_, float32
from snuggrad.core.index import Size, ceil_divide, minimum, variables
from snuggrad.core.operators import Op
from snuggrad.generators.attention.bounds import Span, bounds_of, is_between
from snuggrad.generators.attention.cpu_panels import GIVEN, Pair, Panels
from snuggrad.generators.attention.cpu_scratch import Matrix
from snuggrad.generators.attention.operands import (
    at_least,
    larger,
    weight,
    zero_unless,
)
from snuggrad.generators.config import is_contiguous
from snuggrad.generators.frame import across_lanes
from snuggrad.loops.ir import Value


class Scores:
    """A line for each key of the `pair`, with a lane for each query."""

    def __init__(self, panels: Panels, pair: Pair) -> None:
        self.panels, self.pair, self.parts, self.code = panels, pair, panels.parts, panels.code
        self.local, self.along, self.batch = panels.local, panels.along, panels.batch
        self.scores, self.vectors = self.local["scores"], range(panels.tile.vectors)
        self.lines = panels.in_tiles(pair.keys)

    @contextlib.contextmanager
    def computed(self) -> Iterator[None]:
        """Compute the scores, for whole tiles of keys, and run the block unless all are masked."""
        code, parts, scores = self.code, self.parts, self.scores
        has_bias = "bias" in parts.refs
        is_open = self.pack("bias", scores) if has_bias else None
        for name in filter(self.local.__contains__, ("mask", "gate")):
            self.pack(name, self.local[name])
        with code.when_true(is_open) if is_open else contextlib.nullcontext():
            with self.panels.dots(self.pair, "key", "query") as sums:
                for line, n, total in sums:
                    score = self.masked(parts.capped(total), line, n)
                    if "slopes" in self.local:
                        self.local["slopes"][line, n] = parts.cap_slope(score)
                    scores[line, n] = code.add(scores[line, n], score) if has_bias else score
            self.hide_future()
            if parts.is_bounded:
                self.hide_outside_bounds()
            yield

    def masked(self, x: Value, line: Size, vector: Size, name: str = "mask") -> Value:
        mask = self.local.get(name)
        return x if mask is None else zero_unless(self.code, mask[line, vector], x)

    def hide_future(self) -> None:
        code, scores = self.code, self.scores
        for room in self.parts.sees(self.pair.query, self.pair.key):
            with code.loop(self.lines, start=at_least(room + 1, 0)) as line:
                for n in self.vectors:
                    is_seen = code.holds([room + self.along(n) - line])
                    scores[line, n] = code.select(is_seen, scores[line, n], -math.inf)

    def hide_outside_bounds(self) -> None:
        """Only the lines before and after the keys that all queries see need a test."""
        code, pair, scores = self.code, self.pair, self.scores
        bounds = [
            bounds_of(self.parts, self.batch, pair.query + self.along(n)) for n in self.vectors
        ]
        common = Span(code, self.panels.lanes, is_union=False)
        for limits in bounds:
            common.add(*limits)
        keys = common.total(functools.partial(across_lanes, code), self.parts.anchor.key.extent)
        before, after = minimum(keys.first - pair.key, self.lines), keys.stop - pair.key
        for start, stop in (0, before), (at_least(after, 0), self.lines):
            with code.loop(stop, start) as line:
                for n, limits in enumerate(bounds):
                    is_seen = is_between(code, *limits, pair.key + line)
                    scores[line, n] = code.select(is_seen, scores[line, n], -math.inf)

    def pack(self, name: str, out: Matrix) -> Value | None:
        """Gives whether any element is above -inf, unless the block must run for its NaNs."""
        code, parts, anchor, lanes = self.code, self.parts, self.parts.anchor, self.panels.lanes
        pair, lines = self.pair, self.lines
        kernel, ref, is_open = parts.kernel, parts.refs[name], code.register(False, bool_, lanes)

        def read(query: Size, key: Size) -> Value:
            value = parts.at_scores(name, self.batch, pair.query + query, pair.key + key)
            is_finite = code.apply(Op.NOT_EQUAL, value, -math.inf)
            code.assign(is_open, code.apply(Op.OR, code.read(is_open), is_finite))
            return value

        by_key = [x for x in kernel.loads(ref) if is_contiguous([x], anchor.key)]
        if any(anchor.query in variables(x.offset) for x in by_key):
            with code.loop(len(self.vectors)) as vector, code.loop(ceil_divide(lines, lanes)) as n:
                self.local["square"].transpose(
                    lambda row: read(vector * lanes + row, self.along(n)),
                    out.below(n * lanes).column(vector),
                )
        else:
            with code.loop(lines) as line:
                for n in self.vectors:
                    out[line, n] = read(self.along(n), line)
        return across_lanes(code, Op.OR, code.read(is_open)) if anchor.zeroes_masked_rows else None

    def dropout(self, vector: Size) -> Callable[[Value, Size], Value]:
        """What zeroes the dropped elements of that vector of queries, for a key of the block."""
        if not self.parts.anchor.dropout:
            return lambda x, _: x
        parts, pair, queries = self.parts, self.pair, self.pair.query + self.along(vector)
        query_seed = parts.at_scores("query_seed", self.batch, queries)

        def dropped(x: Value, line: Size) -> Value:
            key_seed = parts.at_scores("key_seed", self.batch, 0, pair.key + line)
            return self.code.select(parts.is_kept(query_seed, key_seed), x, 0)

        return dropped

    def forward(self) -> None:
        code, scores, pair, vectors = self.code, self.scores, self.pair, self.vectors
        lanes = self.panels.lanes
        row_max, sums = (
            self.local["row_max"].below(pair.panel),
            self.local["sums"].below(pair.panel),
        )
        before = [row_max[0, n] for n in vectors]
        largest = [code.register(top, float32, lanes) for top in before]
        with code.loop(pair.keys, unroll=2) as line:
            for n, top in enumerate(largest):
                code.assign(top, larger(code, code.read(top), scores[line, n]))
        totals = [code.register(0, float32, lanes) for _ in vectors]
        dropouts = [self.dropout(n) for n in vectors]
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
            self.panels.sum_over_keys(pair, "value", scores, rescale)

    def backward(self, owned: Size) -> None:
        """The sums for the pair's keys and values start at line `owned`."""
        code, panels, pair = self.code, self.panels, self.pair
        scores, of_scores = self.scores, self.local["of scores"]
        with panels.dots(pair, "value", "gradient") as sums:
            for line, vector, total in sums:
                of_scores[line, vector] = total
        with code.loop(len(self.vectors)) as n:
            top, inverse_sum, dot = (self.local[x][pair.panel, n] for x in GIVEN)
            dropped = self.dropout(n)
            with code.loop(self.lines) as key:
                own = code.multiply(weight(code, scores[key, n], top), inverse_sum)
                scores[key, n] = dropped(own, key)
                of_weight = dropped(self.parts.rescaled(of_scores[key, n]), key)
                of_score = code.multiply(own, code.subtract(of_weight, dot))
                if "of bias" in self.local:
                    of_bias = panels.of_bias(pair.panel).below(owned)
                    of_bias[key, n] = code.add(
                        of_bias[key, n], self.masked(of_score, key, n, "gate")
                    )
                if "slopes" in self.local:
                    of_score = code.multiply(of_score, self.local["slopes"][key, n])
                of_scores[key, n] = self.masked(of_score, key, n)
        if "query" in self.parts.stores:
            panels.sum_over_keys(pair, "key", of_scores, rescale=[])
        for part in panels.summed:
            name, weights = ("query", of_scores) if part == "key" else ("gradient", scores)
            panels.sum_over_queries(self.local[f"of {part}"].below(owned), pair, name, weights)
