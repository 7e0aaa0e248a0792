"""Attention and its gradients on Hopper, a block of scores at a time, in memory linear in length.

A work-group keeps a band of queries in local memory and streams the keys past it, or for the
gradients of keys and values the reverse. So no two write one place, and runs repeat exactly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32, uint32
from snuggrad.core.index import Size, Var, ceil_divide, divide, minimum
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attending, Kernel, Product, Store
from snuggrad.generators import ring
from snuggrad.generators.config import Config, length_of
from snuggrad.generators.fragments import Epilogue, Strip
from snuggrad.generators.points import Frame
from snuggrad.loops import ptx
from snuggrad.loops.ir import Register, Value, lane


def _stores_by_part(kernel: Kernel) -> dict[str, Store]:
    products = ((kernel.values[kernel.needed_by(store.value)[0]], store) for store in kernel.stores)
    return {product.part: store for product, store in products if isinstance(product, Product)}


def _width(kernel: Kernel) -> int:
    """The features, rounded up to whole boxes. The copy engine fills the rest with zeros."""
    return -(-length_of(kernel.anchor_as(Attending).feature) // ring.BOX) * ring.BOX


@dataclass(frozen=True)
class HopperAttention(Config):
    consumers: int  # each keeps 64 rows
    block: int  # rows that are streamed at a time
    stages: int

    CHOICES: ClassVar = {"consumers": (1, 2, 3), "block": (64, 128), "stages": (2, 3, 4)}

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return target.has_wgmma and isinstance(kernel.anchor, Attending)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        shapes = ((1, 128, 2), (2, 128, 2), (1, 64, 2), (2, 64, 2))
        return next(c for shape in shapes if (c := cls(*shape)).fits(kernel, target))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        parts, width = _stores_by_part(kernel).keys(), _width(kernel)
        kept = 2 if parts & {"query", "key", "value"} else 1  # tiles, and blocks of scores too
        sums = width // 2 * max(len(parts - {"log_sums"}), 1)
        nbytes = (kept * 64 * self.consumers + 2 * self.stages * self.block) * width * 2
        by_column = self.block // 4 if parts & {"key", "value"} else 0  # its log sums and dots
        registers = sums + kept * self.block // 2 + by_column + 24
        return registers <= ring.REGISTERS[self.consumers] and ring.has_room(
            nbytes, self.consumers, target
        )

    def build(self, frame: Frame) -> None:
        band = _Band(self, frame)
        consume = band.backward if "gradient" in band.refs else band.forward
        ring.take_roles(frame.code, self.consumers, band.produce, consume)


class _Band:
    """Scores are a vector for each thread: lane `4j + 2h + e` is in its row `h`, fragment `j`."""

    def __init__(self, knobs: HopperAttention, frame: Frame) -> None:
        self.knobs, self.frame, self.code = knobs, frame, frame.code
        self.anchor = anchor = frame.kernel.anchor_as(Attending)
        self.refs, self.stores = dict(anchor.operands), _stores_by_part(frame.kernel)
        self.keeps_keys = bool(self.stores.keys() & {"key", "value"})
        sides = [(anchor.query, ("query", "gradient")), (anchor.key, ("key", "value"))]
        (self.row, kept), (self.column, streamed) = sides[::-1] if self.keeps_keys else sides
        self.height, self.width = 64 * knobs.consumers, _width(frame.kernel)
        bands = -(-length_of(self.row) // self.height)
        group = ring.launch(self.code, length_of(anchor.batch) * bands, knobs.consumers)
        self.batch, band = divide(group, bands)
        self.top = (band if self.keeps_keys else bands - 1 - band) * self.height  # longest first
        self.first, self.blocks = self._blocks_seen()
        self.kept = self._tiles(kept, self.row, self.height, copies=1)
        self.streamed = self._tiles(streamed, self.column, knobs.block, knobs.stages)
        self.once = ring.Ring(self.code, 1, knobs.consumers)
        self.ring = ring.Ring(self.code, knobs.stages, knobs.consumers)
        self.epilogue = Epilogue(frame, self.row, anchor.feature, 4 * knobs.consumers)
        # Scores times this are exponents of two. With a bias, they are scaled before it is added.
        self.factor = math.log2(math.e) * (1 if "bias" in self.refs else anchor.scale)

    def _tiles(self, names: Sequence[str], axis: Var, size: int, copies: int) -> list[ring.BoxTile]:
        sizes = {axis: size, self.anchor.feature: self.width}
        return [
            ring.BoxTile(self.frame, self.refs[x], sizes, copies) for x in names if x in self.refs
        ]

    def _blocks_seen(self) -> tuple[Size, Size]:
        """The first block that is not wholly hidden from this band, and how many there are."""
        block, diagonal = self.knobs.block, self.anchor.diagonal
        count = ceil_divide(self.column.extent, block)
        if diagonal is None:
            return 0, count
        if self.keeps_keys:
            first = -minimum(-((self.top - diagonal) // block), 0)
            return first, count - first
        return 0, minimum(count, ceil_divide(self.top + self.height + diagonal, block))

    def produce(self) -> None:
        corner: dict[Var, Size] = {self.anchor.batch: self.batch, self.anchor.feature: 0}
        _, barrier = self.once.fill(0, sum(tile.nbytes for tile in self.kept))
        for tile in self.kept:
            tile.fetch(0, corner | {self.row: self.top}, barrier)
        with self.code.loop(self.blocks) as step:
            stage, barrier = self.ring.fill(step, sum(tile.nbytes for tile in self.streamed))
            for tile in self.streamed:
                tile.fetch(stage, corner | {self.column: self._left(step)}, barrier)

    def forward(self, consumer: Size) -> None:
        code = self.code
        result = code.register(0, float32, self.width // 2)
        top, total = code.register(-math.inf, float32, 2), code.register(0, float32, 2)
        self.once.wait(0)
        with code.loop(self.blocks) as step:
            stage = self.ring.wait(step)
            (scores,) = self._pairs(consumer, stage, step)
            before = code.read(top)
            code.assign(
                top, ptx.larger(code, before, self._over_quad(self._by_row(scores, True), True))
            )
            is_blind = code.equal(code.read(top), -math.inf)
            shift = code.select(is_blind, 0, code.multiply(code.read(top), -self.factor))
            weights = self._powers(scores, self._along_rows(shift, scores.lanes))
            fading = self._powers(before, shift)
            code.assign(
                total, code.multiply_add(code.read(total), fading, self._by_row(weights, False))
            )
            code.assign(
                result, code.multiply(code.read(result), self._along_rows(fading, result.lanes))
            )
            self._accumulate(stage, step, [(result, weights, self.streamed[1])])
        sums = self._over_quad(code.read(total), False)
        is_blind = code.equal(sums, 0)
        share = code.select(is_blind, 0, code.apply(Op.DIVIDE, 1, sums))
        self._store(
            "result",
            consumer,
            code.multiply(code.read(result), self._along_rows(share, result.lanes)),
        )
        if store := self.stores.get("log_sums"):
            logs = code.multiply_add(code.read(top), self.factor, code.apply(Op.LOG2, sums))
            axes = {self.anchor.batch: self.batch, self.row: self._own_rows(consumer, lane(2))}
            point = self.frame.at(axes, {store.value: code.select(is_blind, math.inf, logs)})
            point.store([store], only_if=[-(code.thread % 4)])

    def backward(self, consumer: Size) -> None:
        code, lanes = self.code, self.knobs.block // 2
        sums = {part: code.register(0, float32, self.width // 2) for part in self.stores}
        self.once.wait(0)
        with code.loop(self.blocks) as step:
            stage = self.ring.wait(step)
            scores, of_weights = self._pairs(consumer, stage, step)
            log_sums, dots = (
                self._elements(x, consumer, step, lanes) for x in ("log_sums", "dots")
            )
            weights = self._powers(scores, code.apply(Op.NEGATIVE, log_sums))
            of_scores = code.multiply(weights, code.subtract(of_weights, dots))
            terms = {"value": (weights, self.streamed[1])}
            products = [
                (x, *terms.get(part, (of_scores, self.streamed[0]))) for part, x in sums.items()
            ]
            self._accumulate(stage, step, products)
        for part, total in sums.items():
            scale = 1 if part == "value" else self.anchor.scale
            self._store(part, consumer, code.multiply(code.read(total), scale))

    def _left(self, step: Size) -> Size:
        return (self.first + step) * self.knobs.block

    def _own_rows(self, consumer: Size, half: Size) -> Size:
        warp, own = divide(self.code.thread % ptx.WARPGROUP, ptx.WARP)
        return self.top + consumer * 64 + warp * 16 + own // 4 + 8 * half

    def _places(self, consumer: Size, step: Size, lanes: Size) -> dict[Var, Size]:
        column = self._left(step) + lanes // 4 * 8 + self.code.thread % 4 * 2 + lanes % 2
        row = self._own_rows(consumer, lanes // 2 % 2)
        return {self.anchor.batch: self.batch, self.row: row, self.column: column}

    def _elements(self, name: str, consumer: Size, step: Size, lanes: int) -> Value:
        """An operand at each of this thread's scores, two neighbouring columns at a time."""
        code, pairs = self.code, []
        for first in range(0, lanes, 2):
            value = self.frame.at(self._places(consumer, step, first + lane(2))).value(
                self.refs[name]
            )
            pairs.append(code.splat(code.convert(value, float32), 2))
        return code.shuffle(pairs, range(lanes))

    def _pairs(self, consumer: Size, stage: Size, step: Size) -> list[Value]:
        """Each kept tile times its streamed one. The first gives the scores, which are masked."""
        code, anchor, lanes = self.code, self.anchor, self.knobs.block // 2
        products = [code.register(0, float32, lanes) for _ in self.kept]
        ptx.begin_products(code, products)
        for total, kept, streamed in zip(products, self.kept, self.streamed, strict=False):
            for term in range(0, self.width, 16):
                own = kept.factor(0, anchor.feature, term, consumer * 64)
                ptx.wgmma(
                    code, total, own, streamed.factor(stage, anchor.feature, term), keeps=term
                )
        ptx.commit_products(code)
        ptx.wait_for_products(code, pending=0, finished=products)
        scores = products[0]
        if "bias" in self.refs:
            bias = self._elements("bias", consumer, step, lanes)
            code.assign(scores, code.multiply_add(code.read(scores), anchor.scale, bias))
        top, left, right = self.top + consumer * 64, self._left(step), self._left(step + 1) - 1
        worst = (
            {self.row: top + 63, self.column: left}
            if self.keeps_keys
            else {self.row: top, self.column: right}
        )
        if is_whole := code.holds(self._seen(worst)):
            with code.when_true(code.apply(Op.NOT, is_whole)):
                is_seen = code.holds(self._seen(self._places(consumer, step, lane(lanes) + 0)))
                code.assign(scores, code.select(is_seen, code.read(scores), -math.inf))
        return [code.read(total) for total in products]

    def _seen(self, at: dict[Var, Size]) -> list[Size]:
        query, key, diagonal = self.anchor.query, self.anchor.key, self.anchor.diagonal
        exists = [key.top - at[key]] * (
            length_of(key) % self.knobs.block != 0 and not self.keeps_keys
        )
        return exists if diagonal is None else [*exists, at[query] + diagonal - at[key]]

    def _powers(self, scores: Value, shift: Value) -> Value:
        return ptx.exp2(self.code, self.code.multiply_add(scores, self.factor, shift))

    def _combine(self, a: Value, b: Value, is_maximum: bool) -> Value:
        return ptx.larger(self.code, a, b) if is_maximum else self.code.add(a, b)

    def _by_row(self, scores: Value, is_maximum: bool) -> Value:
        """This thread's scores combined into one for each of its two rows."""
        fragments = [
            self.code.shuffle([scores], range(n, n + 4)) for n in range(0, scores.lanes, 4)
        ]
        four = functools.reduce(lambda a, b: self._combine(a, b, is_maximum), fragments)
        even, odd = (self.code.shuffle([four], picks) for picks in ((0, 2), (1, 3)))
        return self._combine(even, odd, is_maximum)

    def _over_quad(self, value: Value, is_maximum: bool) -> Value:
        for distance in (1, 2):  # four neighbouring threads share each row
            value = self._combine(value, self.code.exchange(value, distance), is_maximum)
        return value

    def _along_rows(self, rows: Value, lanes: int) -> Value:
        return self.code.shuffle([rows], [n // 2 % 2 for n in range(lanes)])

    def _accumulate(
        self, stage: Size, step: Size, products: Sequence[tuple[Register, Value, ring.BoxTile]]
    ) -> None:
        """Add blocks of scores, each times a streamed tile, to sums. Then release the stage."""
        code, totals = self.code, [total for total, _, _ in products]
        pairs = (ptx.paired(code, scores, tile.memory.dtype) for _, scores, tile in products)
        factors = [code.register(value, uint32, value.lanes) for value in pairs]
        ptx.begin_products(code, [*totals, *factors])
        for (total, _, tile), factor in zip(products, map(code.read, factors), strict=True):
            for n in range(0, factor.lanes, 4):
                left = code.shuffle([factor], range(n, n + 4))
                ptx.wgmma(code, total, left, tile.factor(stage, self.column, 4 * n), keeps=1)
        ptx.commit_products(code)
        ptx.wait_for_products(code, pending=0, finished=totals)
        self.ring.release(step)

    def _store(self, part: str, consumer: Size, sums: Value) -> None:
        if store := self.stores.get(part):
            row = self.top + consumer * 64 + self.code.thread % ptx.WARPGROUP // ptx.WARP * 16
            corner = {self.anchor.batch: self.batch, self.row: row, self.anchor.feature: 0}
            self.epilogue.run([Strip(corner, sums)], [store], ahead=0)
