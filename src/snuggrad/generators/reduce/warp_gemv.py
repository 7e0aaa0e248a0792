"""Products of a 16-bit vector and quantised matrices, with `mma.sync` for the sums of each group.

The left operand is the codes, which are exact in 16 bits, so no weight is rounded. Each lane loads
runs of codes with scales of their own, which a product would mix. So the right operand is block
diagonal: the piece of the vector for each lane's run lies in a column that only this lane receives.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32, uint16, uint32
from snuggrad.core.index import (
    Size,
    Var,
    ceil_divide,
    counter,
    divide,
    high,
    minimum,
    substitute,
    variables,
    within,
)
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Convert, Kernel, Ref, Rows, indices_of
from snuggrad.generators.config import Config, first_fitting, length_of, unless_idle
from snuggrad.generators.frame import Frame, Point
from snuggrad.generators.gpu.group_reduce import GroupReducer
from snuggrad.generators.reduce.dequantize import Dequantization, dequantization_of
from snuggrad.generators.reduce.packed_codes import Codes, as_pairs, codes_of, load_words
from snuggrad.generators.reduce.passes import sweeps_of
from snuggrad.loops import intrinsics
from snuggrad.loops.intrinsics import WARP
from snuggrad.loops.ir import Value, lane

STRIP = 8  # rows, with four lanes for each. An `mma` takes two strips.
MAX_STRIPS = 8  # that a lane holds codes of at once


@dataclass(frozen=True)
class WarpGemv(Config):
    """A work-group takes `height` rows of each matrix, and its warps share their columns."""

    height: int
    warps: int
    unroll: int  # steps along the columns whose loads are in flight together
    resident: int  # work-groups on a core. With few, the compiler keeps more loads in flight

    CHOICES: ClassVar = {
        "height": (8, 16, 32),
        "warps": tuple(range(1, 17)),
        "unroll": (1, 2, 4),
        "resident": (0, 1, 2, 3, 4, 8),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return (
            isinstance(kernel.anchor, Rows)
            and target.capabilities.has_mma
            and any(cls(n, 1, 1, 0).fits(kernel, target) for n in (8, 16))
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        """Where all work-groups fit at once, each core gets an even share and 32 warps at most."""
        anchor, products = kernel.anchor_as(Rows), _products_of(kernel)
        assert products
        height = next(n for n in (8, 16) if cls(n, 1, 1, 0).fits(kernel, target))
        groups = length_of(anchor.outer) * -(-length_of(anchor.row) // height)
        resident = -(-groups // target.cores)
        most, unroll, resident = (
            (min(16, 32 // resident), 32 // products.run, resident) if resident <= 4 else (4, 2, 0)
        )
        turns = -(-products.steps // (most * unroll))
        warps = range(-(-products.steps // (turns * unroll)), 0, -1)
        configs = (cls(height, n, u, resident) for n in warps for u in (unroll, 1))
        return first_fitting(configs, kernel, target)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        if not (products := _products_of(kernel)):
            return False
        anchor, strips = kernel.anchor_as(Rows), self.height // STRIP * len(products.sums)
        return (
            not strips % 2
            and strips * self.unroll <= MAX_STRIPS
            and self.warps * WARP <= target.max_threads
            and self.warps * self.resident <= 32
            and self.warps * self.unroll <= products.steps
            and _is_shared(kernel, anchor.row, self.height, [products.vector])
        )

    def build(self, frame: Frame) -> None:
        code, anchor = frame.code, frame.kernel.anchor_as(Rows)
        blocks = ceil_divide(anchor.row.extent, self.height)
        group, _ = code.launch(high(anchor.outer.extent * blocks), self.warps * WARP, self.resident)
        with unless_idle(code, anchor.outer.extent * blocks - 1 - group):
            outer, block = divide(group, blocks)
            _Group(self, frame.at({anchor.outer: outer}), block * self.height).run()


@dataclass(frozen=True)
class _Products:
    sums: dict[Ref, tuple[Dequantization, Codes]]
    vector: Ref  # in 16 bits
    run: int  # the codes in 16 bytes. A lane takes two runs in each step
    group: int  # those of a run that share a scale
    steps: int  # of one warp along a whole row


@functools.lru_cache(maxsize=256)
def _products_of(kernel: Kernel) -> _Products | None:
    """If all of a kernel's reductions multiply packed rows by the same 16-bit vector."""
    column, (sweep, *later) = kernel.anchor_as(Rows).column, sweeps_of(kernel, "nothing")
    length = column.extent
    found = {ref: x for ref, r in sweep.reductions.items() if (x := dequantization_of(kernel, r))}
    vectors = [kernel.values[x.other] for x in found.values()]
    vector = vectors[0] if len(set(vectors)) == 1 else None
    if (
        later
        or len(found) < len(sweep.reductions)
        or not (isinstance(vector, Convert) and kernel.values[vector.argument].dtype.is_half)
        or not (isinstance(length, int) and length and not length % 64)
        or any(column in kernel.varies_with[ref] for ref in kernel.lookups.values())
    ):
        return None
    run = 16 if all(kernel.values[x.integer].dtype.itemsize == 1 for x in found.values()) else 32
    sums = {ref: (x, own) for ref, x in found.items() if (own := codes_of(kernel, x.integer, run))}
    factors = [ref for x in found.values() for ref in (x.scale, x.minimum) if ref is not None]
    group = next((n for n in (run, 16) if _is_shared(kernel, column, n, factors)), None)
    if not group or len(sums) < len(found):
        return None
    return _Products(sums, vector.argument, run, group, -(-length // (8 * run)))


def _is_shared(kernel: Kernel, axis: Var, size: int, refs: Iterable[Ref]) -> bool:
    """Whether these values are the same over each aligned `size` positions of the axis."""
    step = counter("step", size)
    at = {axis: counter("part", ceil_divide(axis.extent, size)) * size + step}
    indices = (x for ref in kernel.needed_by(*refs) for x in indices_of(kernel.values[ref]))
    return not any(step in variables(substitute(x, at)) for x in indices)


@dataclass(frozen=True)
class _Piece:
    """What a lane has loaded of one row in one step."""

    codes: Codes
    words: list[dict[Ref, Value]]  # of each run
    scales: Value  # a lane for each group
    minimums: Value | None


class _Group:
    def __init__(self, knobs: WarpGemv, start: Point, first: Size) -> None:
        self.knobs, self.start, self.first = knobs, start, first
        self.code, self.kernel, self.anchor = start.code, start.kernel, start.kernel.anchor_as(Rows)
        products = _products_of(self.kernel)
        assert products
        self.products, self.dtype = products, self.kernel.values[products.vector].dtype
        self.warp, own = divide(self.code.thread, WARP)
        self.row, self.member = divide(own, 4)

    def run(self) -> None:
        code, knobs, anchor = self.code, self.knobs, self.anchor
        rows = [self.at_row(n + self.row) for n in range(0, knobs.height, STRIP)]
        strips, top = list(itertools.product(self.products.sums, rows)), self.at_row(0)
        totals = [code.register(0, float32) for _ in strips]
        with code.loop(-(-self.products.steps // (knobs.warps * knobs.unroll))) as turn:
            steps = [
                (turn * knobs.unroll + n) * knobs.warps + self.warp for n in range(knobs.unroll)
            ]
            spans = [4 * step + self.member for step in steps]
            pieces = [[self.piece(*strip, span) for strip in strips] for span in spans]
            vectors = [self.vector(top, span) for span in spans]
            for own, vector in zip(pieces, vectors, strict=True):
                sums = self.products_of(own, vector, [code.read(x) for x in totals])
                for total, value in zip(totals, sums, strict=True):
                    code.assign(total, value)
        count, members = len(strips) * STRIP, GroupReducer(code, 4, 1)
        partials = code.local(float32, knobs.warps * count)
        for n, total in enumerate(totals):
            value = members.combine(Op.ADD, code.read(total))
            code.store(partials, self.warp * count + n * STRIP + self.row, value, [-self.member])
        code.barrier()
        with code.when(knobs.height - 1 - code.thread):
            row = code.thread % knobs.height
            point = self.start.moved({anchor.row: self.first + row})
            for n, ref in enumerate(self.products.sums):
                places = (warp * count + n * knobs.height + row for warp in range(knobs.warps))
                parts = [code.load(partials, place) for place in places]
                point.values[ref] = functools.reduce(code.add, parts)
            point.store(self.kernel.stores)

    def at_row(self, number: Size) -> Point:
        """Past the end, sweeping the last row again is cheaper than masking every load."""
        row = self.anchor.row
        point = self.start.moved({row: within(minimum(self.first + number, row.top), row.extent)})
        for ref in self.kernel.needed_by(*(self.kernel.sources[x][0] for x in self.products.sums)):
            if self.anchor.column not in self.kernel.varies_with[ref]:
                point.value(ref)
        return point

    def at_span(self, row: Point, span: Size, offset: Size) -> Point:
        """A span is two runs. Past the end it is the last one again, which `vector` cancels."""
        column, size = self.anchor.column, 2 * self.products.run
        count = length_of(column) // size
        return row.moved({column: within(minimum(span, count - 1), count) * size + offset})

    def piece(self, ref: Ref, row: Point, span: Size) -> _Piece:
        (sum_, codes), run, group = self.products.sums[ref], self.products.run, self.products.group
        words = [load_words(codes, self.at_span(row, span, n * run)) for n in range(2)]
        groups = self.at_span(row, span, lane(2 * run // group) * group)
        minimums = None if sum_.minimum is None else groups.value(sum_.minimum)
        return _Piece(codes, words, groups.value(sum_.scale), minimums)

    def vector(self, row: Point, span: Size) -> Value:
        """The right operands, in the order of `as_pairs`. Column `2 * member + n` has run `n`."""
        code, run = self.code, self.products.run
        point = self.at_span(row, span, self.row % 2 * run + lane(run))
        halves = code.reinterpret(code.splat(point.value(self.products.vector), run), uint16)
        low, top = (
            code.convert(code.shuffle([halves], (n for n in range(run) if n // 2 % 2 == k)), uint32)
            for k in range(2)
        )
        pairs = code.apply(Op.OR, low, code.apply(Op.SHIFT_LEFT, top, 16))
        room = length_of(self.anchor.column) // (2 * run) - 1 - span
        away = self.row // 2 - self.member
        return code.select(code.holds([away, -away, room]), pairs, 0)

    def products_of(self, pieces: list[_Piece], vector: Value, totals: list[Value]) -> list[Value]:
        """The `totals` of the strips, plus this step's share."""
        code, quads = self.code, self.products.group // 4
        parts = self.products.run // self.products.group
        for part in range(parts):
            own = range(part * quads, (part + 1) * quads)
            rights = [code.shuffle([vector], (2 * n, 2 * n + 1)) for n in own]
            ones = code.literal(self.dtype.encode(1) * 0x10001, uint32, 4)
            has_minimums = any(x.minimums for x in pieces)
            sums = self.dots([ones] * quads, rights) if has_minimums else None
            for first, run in itertools.product(range(0, len(pieces), 2), range(2)):
                two = pieces[first : first + 2]
                pairs = (
                    [as_pairs(code, x.codes, x.words[run], n, self.dtype) for x in two] for n in own
                )
                dots = self.dots((code.shuffle(x, (0, 2, 1, 3)) for x in pairs), rights)
                for n, piece in enumerate(two):
                    terms = (dots, 2 * n + run, piece.scales), (sums, run, piece.minimums)
                    for values, place, factors in terms:
                        if values and factors:
                            factor = code.shuffle([factors], [(run * parts + part) % factors.lanes])
                            value = code.shuffle([values], [place])
                            totals[first + n] = code.multiply_add(value, factor, totals[first + n])
        return totals

    def dots(self, lefts: Iterable[Value], rights: list[Value]) -> Value:
        fragment = self.code.register(0, float32, 4)
        for left, right in zip(lefts, rights, strict=True):
            intrinsics.mma_fragment(self.code, fragment, left, right, self.dtype)
        return self.code.read(fragment)
