"""FlashAttention on a GPU, forward and backward, whatever instructions do the products.

A work-group keeps a query block in local memory and streams key blocks past it, with an online
softmax. For the gradients of keys and values, it keeps a key block and streams the queries. So no
two work-groups write to one place, and results are deterministic.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from snuggrad.core.dtypes import bool_, float32, int16
from snuggrad.core.index import Size, Var, ceil_divide, divide, high, minimum
from snuggrad.core.operators import Op
from snuggrad.fusion.attention import BOUNDS
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.attention.bounds import Range, is_between
from snuggrad.generators.attention.gpu_skipping import (
    OpenBlocks,
    Spans,
    spans_of_key_block,
    spans_of_query_block,
)
from snuggrad.generators.attention.operands import (
    LOG2_E,
    LOWEST,
    SEEDS,
    Parts,
    at_least,
    larger,
    stores_by_part,
    weight,
    zero_unless,
)
from snuggrad.generators.attention.pages import Pages
from snuggrad.generators.config import length_of
from snuggrad.generators.frame import Frame
from snuggrad.graph.dropout import scale_of
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Register, Value, lane

# An accumulator, scores, and the streamed tile to multiply by.
Addition = tuple[Register, Value, int]


def is_key_block(kernel: Kernel) -> bool:
    return not stores_by_part(kernel).keys().isdisjoint(("key", "value"))


def sums_heads(kernel: Kernel) -> bool:
    """For the gradient of the bias, a work-group takes one block of scores of several heads."""
    return "bias" in stores_by_part(kernel)


def accumulator_count(kernel: Kernel) -> int:
    """How many matrices a work-group accumulates."""
    return max(len(stores_by_part(kernel).keys() & {"key", "value"}), 1)


class RowBlock(abc.ABC):
    """A work-group's resident block: a query block, or a key block for those gradients.

    A thread has `own_rows` rows. Its scores are one vector, and so is each of its accumulators. In
    those, a run of lanes is adjacent in one row, and the next run is in the next row.
    """

    blocks: Size  # that it streams
    own_rows: int
    score_run: int
    sum_run: int
    score_lanes: int
    sum_lanes: int

    def __init__(self, frame: Frame, height: int, block: int) -> None:
        self.frame, self.code, self.parts = frame, frame.code, Parts(frame)
        self.anchor = anchor = self.parts.anchor
        self.height, self.block, self.is_key_block = height, block, is_key_block(frame.kernel)
        refs = self.parts.refs
        sides = [(anchor.query, ("query", "gradient")), (anchor.key, ("key", "value"))]
        (self.row, resident), (self.column, streamed) = sides[::-1] if self.is_key_block else sides
        self.resident_names = [name for name in resident if name in refs]
        self.streamed_names = [name for name in streamed if name in refs]
        # With no block at all, `top` could be negative.
        self.row_blocks = at_least(ceil_divide(self.row.extent, height), 1)
        self.sums_heads = sums_heads(frame.kernel)
        self.pages, self._lefts = Pages(frame), dict[Size, Size]()
        self.open_blocks: OpenBlocks | None = None
        self.spans: Spans | None = None
        self.begin()
        # One FMA can scale a score, convert it to base 2 and subtract the row's maximum. That is
        # too inexact for float32, and overflows on a bias such as the lowest float.
        self.factor = LOG2_E * anchor.scale
        self.is_folded = (
            frame.code.target.has_mma_for(frame.kernel.values[refs["query"]].dtype)
            and anchor.scale > 0
            and not anchor.softcap
            and ("bias" not in refs or frame.kernel.values[refs["bias"]].dtype is bool_)
            and {*refs, *self.parts.stores}.isdisjoint(("row_max", "inverse_sum"))
        )

    def begin(self) -> None:
        """Launch a work-group for each resident block."""
        owners = self.owners()
        group = self.launch(high(owners * self.row_blocks))
        self.room = owners * self.row_blocks - 1 - group  # negative where it has no work
        self.take(*divide(group, self.row_blocks))

    def take(self, batch: Size, number: Size) -> None:
        """Turn to a resident block. Under a causal mask, the one that sees most is number 0."""
        self.batch = batch
        self.top = (number if self.is_key_block else self.row_blocks - 1 - number) * self.height
        if self.sums_heads:
            (self.batch, self.first), self.blocks = divide(batch, self._column_blocks()), 1
        else:
            self.spans = self.find_spans()
            self.first, self.blocks = self._blocks_seen()

    def owners(self) -> Size:
        """The heads, or the blocks of keys of each matrix of the bias's gradient."""
        anchor = self.anchor
        return (
            anchor.split.extent * self._column_blocks() if self.sums_heads else anchor.batch.extent
        )

    def heads_summed_in(self, owner: Size) -> contextlib.AbstractContextManager[Size]:
        return self.parts.heads_summed_in(owner)

    def _column_blocks(self) -> Size:
        return at_least(ceil_divide(self.column.extent, self.block), 1)

    @abc.abstractmethod
    def launch(self, groups: int) -> Size:
        """Returns the index of this work-group."""

    @abc.abstractmethod
    def own_row(self, number: Size) -> Size:
        """Counted from the first row of the resident block."""

    @abc.abstractmethod
    def own_column(self, number: Size) -> Size:
        """Counted from the start of the streamed block."""

    @abc.abstractmethod
    def rows_nearby(self) -> tuple[Size, Size]:
        """The first and last rows of the threads that must branch together with this one."""

    @abc.abstractmethod
    def products(self, step: Size) -> list[Register]:
        """Each resident tile times its streamed one, summed over the features."""

    @abc.abstractmethod
    def over_row(self, value: Value, is_maximum: bool) -> Value:
        """Combine over the threads that share these rows."""

    @abc.abstractmethod
    def accumulate(self, step: Size, additions: Sequence[Addition]) -> None:
        """Add scores times streamed tiles to the accumulators. This ends the step."""

    @abc.abstractmethod
    def store(self, part: str, sums: Value) -> None: ...

    @abc.abstractmethod
    def start(self) -> None:
        """Load the resident block, or wait for it."""

    def run(self) -> None:
        if self.sums_heads:
            self._bias_gradient()
            return
        self.start()
        if "gradient" in self.parts.refs:
            self._backward()
        else:
            self._forward()

    def skip_hidden_blocks(self, spare_bytes: int) -> None:
        """Visit no block in which the bias is all -inf, if local memory has room for their list."""
        code, parts, most = self.code, self.parts, -(-length_of(self.column) // self.block)
        may_skip = "bias" in parts.refs and self.anchor.zeroes_masked_rows and not self.sums_heads
        if not (may_skip and 1 < most <= int16.highest and OpenBlocks.nbytes(most) <= spare_bytes):
            return
        anchor, varying = self.anchor, parts.kernel.varies_with[parts.refs["bias"]]
        sizes = {self.row: self.height, self.column: self.block}
        queries, keys = (sizes[x] if x in varying else 1 for x in (anchor.query, anchor.key))

        def is_open(block: Size, element: Size) -> Value:
            corner = {self.row: self.top, self.column: (self.first + block) * self.block}
            down, across = divide(element, keys)
            query, key = corner[anchor.query] + down, corner[anchor.key] + across
            bias = parts.at_scores("bias", self.batch, query, key)
            exists = code.holds([anchor.query.top - query, anchor.key.top - key])
            return code.select(exists, code.apply(Op.NOT_EQUAL, bias, -math.inf), False)

        self.open_blocks = OpenBlocks(code, most)
        self.blocks = self.open_blocks.find(self.blocks, queries * keys, is_open)

    def left(self, step: Size) -> Size:
        """Where the streamed block of that step starts."""
        if step in self._lefts:
            return self._lefts[step]
        return (self.first + (self.open_blocks[step] if self.open_blocks else step)) * self.block

    @contextlib.contextmanager
    def _steps(self) -> Iterator[Size]:
        # Without conditional barriers, the loop must not be empty.
        may_be_empty = self.code.target.capabilities.allows_conditional_barriers
        with self.code.loop(self.blocks if may_be_empty else at_least(self.blocks, 1)) as step:
            self._lefts = {step: self.left(step)}
            yield step

    def key_room(self, axis: Var, position: Size) -> Size | None:
        """Negative at the keys that must be loaded as zeros, since they may be NaN."""
        return self.spans.keys.room(position) if self.spans and axis is self.anchor.key else None

    def combine(self, a: Value, b: Value, is_maximum: bool) -> Value:
        return larger(self.code, a, b) if is_maximum else self.code.add(a, b)

    def find_spans(self) -> Spans | None:
        find = spans_of_key_block if self.is_key_block else spans_of_query_block
        return (
            find(self.parts, self.batch, self.top, self.height) if self.parts.is_bounded else None
        )

    def _blocks_seen(self) -> tuple[Size, Size]:
        """The first streamed block that is not wholly masked, and how many there are to visit."""
        diagonal = self.anchor.diagonal
        columns = self.spans.columns if self.spans else Range(0, self.column.extent)
        first, stop = columns.first // self.block, ceil_divide(columns.stop, self.block)
        if diagonal is not None and self.is_key_block:
            first = at_least((self.top - diagonal) // self.block, first)
        elif diagonal is not None:
            stop = minimum(stop, ceil_divide(self.top + self.height + diagonal, self.block))
        return first, stop - first

    def _forward(self) -> None:
        code, rows = self.code, self.own_rows
        result = code.register(0, float32, self.sum_lanes)
        row_max = code.register(-math.inf if self.is_folded else LOWEST, float32, rows)
        total = code.register(0, float32, rows)
        with self._steps() as step:
            scores, _ = self._scores(self.products(step)[0], step)
            before = code.read(row_max)
            code.assign(
                row_max, larger(code, before, self.over_row(self._by_row(scores, True), True))
            )
            shift = code.read(row_max)
            if self.is_folded:
                is_fully_masked = code.equal(shift, -math.inf)
                shift = code.select(is_fully_masked, 0, code.multiply(shift, -self.factor))
            weights = self._weights(scores, self._along_rows(shift, scores.lanes, self.score_run))
            rescale = self._weights(before, shift)
            code.assign(
                total, code.multiply_add(code.read(total), rescale, self._by_row(weights, False))
            )
            code.assign(result, self._scaled(result, rescale))
            self.accumulate(step, [(result, self._dropped(weights, step), 1)])
        sums = self.over_row(code.read(total), False)
        self.store(
            "result", self._scaled(result, self.parts.rescaled(self.parts.inverse_sum(sums)))
        )
        numbers = {"row_max": code.read(row_max), "inverse_sum": self.parts.inverse_sum(sums)}
        if "logsumexp" in self.parts.stores:
            logs = code.multiply_add(code.read(row_max), self.factor, code.apply(Op.LOG2, sums))
            numbers["logsumexp"] = code.select(code.equal(sums, 0), math.inf, logs)
        for name, value in numbers.items():
            row = self.top + self.own_row(lane(rows) + 0)
            self.parts.store(name, value, self.batch, row, only_if=[-self.own_column(0)])

    def _backward(self) -> None:
        code = self.code
        sums = {part: code.register(0, float32, self.sum_lanes) for part in self.parts.stores}
        with self._steps() as step:
            weights, of_scores, slopes = self._score_gradients(step)
            of_scores = code.multiply(of_scores, slopes) if slopes else of_scores
            weights = self._dropped(weights, step) if "value" in sums else weights
            if "mask" in self.parts.refs:
                of_scores = self._masked(of_scores, step)
            self.accumulate(
                step,
                [(x, weights, 1) if p == "value" else (x, of_scores, 0) for p, x in sums.items()],
            )
        for part, total in sums.items():
            scale = scale_of(self.anchor.dropout) if part == "value" else self.anchor.scale
            self.store(part, code.multiply(code.read(total), scale))

    def _bias_gradient(self) -> None:
        code, owner, run = self.code, self.batch, self.score_run
        total = code.register(0, float32, self.score_lanes)
        with self.heads_summed_in(owner) as self.batch:
            self.spans = self.find_spans()
            self.start()
            of_scores = self._score_gradients(0)[1]
            if "gate" in self.parts.refs:
                of_scores = zero_unless(code, self.elements("gate", 0, total.lanes), of_scores)
            exists = code.holds([self.anchor.batch.top - self.batch])
            code.assign(total, code.add(code.read(total), code.select(exists, of_scores, 0)))
            self.accumulate(0, [])
        for first in range(0, total.lanes, run):
            own = code.shuffle([code.read(total)], range(first, first + run))
            self.parts.store_bias(own, owner, *self._places(0, first + lane(run)))

    def _score_gradients(self, step: Size) -> tuple[Value, Value, Value | None]:
        """The weights, the gradient of their scores, and the derivative of any soft-capping."""
        code, products = self.code, self.products(step)
        scores, slopes = self._scores(products[0], step)
        names = ("logsumexp", "delta") if self.is_folded else ("row_max", "inverse_sum", "delta")
        *given, delta = (self.elements(name, step, scores.lanes) for name in names)
        if self.is_folded:
            weights = self._weights(scores, code.apply(Op.NEGATIVE, given[0]))
        else:
            weights = code.multiply(self._weights(scores, given[0]), given[1])
        of_weights = code.read(products[1])
        if p := self.anchor.dropout:
            kept, minus_delta = self._dropped(of_weights, step), code.apply(Op.NEGATIVE, delta)
            centred = code.multiply_add(kept, scale_of(p), minus_delta)
        else:
            centred = code.subtract(of_weights, delta)
        return weights, code.multiply(weights, centred), slopes

    def _weights(self, scores: Value, shift: Value) -> Value:
        """`shift` is the row's maximum, or if `is_folded` what that adds to the base-2 exponent."""
        if self.is_folded:
            return intrinsics.exp2(self.code, self.code.multiply_add(scores, self.factor, shift))
        return weight(self.code, scores, shift)

    def _places(self, step: Size, lanes: Size) -> tuple[Size, Size]:
        """The query and the key of those lanes of the scores."""
        runs, along = divide(lanes, self.score_run)
        across, down = divide(runs, self.own_rows)
        row = self.top + self.own_row(down)
        column = self.left(step) + self.own_column(across * self.score_run + along)
        return (column, row) if self.is_key_block else (row, column)

    def elements(self, name: str, step: Size, lanes: int) -> Value:
        """An operand at each of this thread's scores."""
        code, run = self.code, self.score_run
        places = (self._places(step, first + lane(run)) for first in range(0, lanes, run))
        runs = [code.splat(self.parts.at_scores(name, self.batch, *x), run) for x in places]
        return code.shuffle(runs, range(lanes))

    def _masked(self, x: Value, step: Size) -> Value:
        return zero_unless(self.code, self.elements("mask", step, x.lanes), x)

    def _dropped(self, x: Value, step: Size) -> Value:
        if not self.anchor.dropout:
            return x
        is_kept = self.parts.is_kept(*(self.elements(name, step, x.lanes) for name in SEEDS))
        return self.code.select(is_kept, x, 0)

    def _scores(self, scores: Register, step: Size) -> tuple[Value, Value | None]:
        """The scores, and the derivative of any soft-capping.

        The products are masked, and unless `is_folded` also scaled, capped and biased.
        """
        code, scale, slopes = self.code, self.anchor.scale, None
        if "mask" in self.parts.refs:
            code.assign(scores, self._masked(code.read(scores), step))
        if self.anchor.softcap:
            capped, scale = self.parts.capped(code.multiply(code.read(scores), scale)), 1
            code.assign(scores, capped)
            slopes = self.parts.cap_slope(capped)
        if "bias" in self.parts.refs:
            bias = self.elements("bias", step, scores.lanes)
            scale = 1 if self.is_folded else scale  # for 0 and -inf, the order does not matter
            code.assign(scores, code.multiply_add(code.read(scores), scale, bias))
        elif not self.is_folded:
            code.assign(scores, code.multiply(code.read(scores), scale))
        rows = [self.top + row for row in self.rows_nearby()]
        columns = [self.left(step), self.left(step) + self.block - 1]
        queries, keys = (columns, rows) if self.is_key_block else (rows, columns)
        worst = [*self._exists(columns[1]), *self.parts.sees(queries[0], keys[1])]
        if is_whole := code.holds(worst):
            with code.when_true(code.apply(Op.NOT, is_whole)):
                query, key = self._places(step, lane(scores.lanes) + 0)
                exists = self._exists(query if self.is_key_block else key)
                is_seen = code.holds([*exists, *self.parts.sees(query, key)])
                code.assign(scores, code.select(is_seen, code.read(scores), -math.inf))
        if self.spans:
            self._hide_outside_bounds(scores, step, self.spans.whole)
        return code.read(scores), slopes

    def _hide_outside_bounds(self, scores: Register, step: Size, whole: Range | None) -> None:
        code, left = self.code, self.left(step)
        crosses = (
            [-1 - minimum(left - whole.first, whole.stop - left - self.block)] if whole else []
        )
        with code.when(*crosses):
            first, stop = (self.elements(name, step, scores.lanes) for name in BOUNDS)
            _, key = self._places(step, lane(scores.lanes) + 0)
            is_seen = is_between(code, first, stop, key)
            code.assign(scores, code.select(is_seen, code.read(scores), -math.inf))

    def _exists(self, column: Size) -> list[Size]:
        # Without conditional barriers, a block is visited even if there are no columns at all.
        skips_empty = self.code.target.capabilities.allows_conditional_barriers
        is_even = skips_empty and self.column.extent % self.block == 0
        # A query past the end is all zeros, which add nothing unless a bias makes them infinite.
        is_harmless = self.is_key_block and "bias" not in self.parts.refs
        return [] if is_even or is_harmless else [self.column.top - column]

    def _by_row(self, scores: Value, is_maximum: bool) -> Value:
        """This thread's scores combined into one for each of its rows."""
        code, run, size = self.code, self.score_run, self.score_run * self.own_rows
        combine = functools.partial(self.combine, is_maximum=is_maximum)
        pieces = (code.shuffle([scores], range(n, n + size)) for n in range(0, scores.lanes, size))
        runs = functools.reduce(combine, pieces)
        return functools.reduce(
            combine, [code.shuffle([runs], range(n, size, run)) for n in range(run)]
        )

    def _along_rows(self, rows: Value, lanes: int, run: int) -> Value:
        return self.code.shuffle([rows], [n // run % self.own_rows for n in range(lanes)])

    def _scaled(self, sums: Register, rows: Value) -> Value:
        factors = self._along_rows(rows, sums.lanes, self.sum_run)
        return self.code.multiply(self.code.read(sums), factors)
