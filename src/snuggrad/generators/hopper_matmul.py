"""Half-precision matmul on Hopper: the copy engine feeds `wgmma` through a ring of slabs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32, uint64
from snuggrad.core.index import Size, Var, ceil_divide, divide, high, substitute, within
from snuggrad.core.shapes import unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel, Load, Ref
from snuggrad.generators.config import Config, length_of
from snuggrad.generators.fragments import STAGING_BYTES, Epilogue, Strip, plain_layout
from snuggrad.generators.points import Frame
from snuggrad.loops import ptx
from snuggrad.loops.ir import Address

DEPTH = 64  # terms in a slab: the 128 bytes that the copy engine swizzles


@dataclass(frozen=True)
class HopperMatmul(Config):
    """Work-groups stay on their cores and take tile after tile.

    One thread copies. One or two consumers, of four warps each, multiply. With one, two work-groups
    share a core, so that one's epilogue overlaps the other's products.
    """

    consumers: int
    bands: int  # of 64 rows, for each consumer
    columns: int
    stages: int
    swath: int  # rows of tiles that are taken side by side, so that they meet in the cache
    ahead: int  # steps by which the epilogue's loads come early

    CHOICES: ClassVar = {
        "consumers": (1, 2),
        "bands": (1, 2),
        "columns": (64, 128, 192, 256),
        "stages": (2, 3, 4, 5, 6, 8),
        "swath": (1, 2, 4, 8, 16),
        "ahead": (0, 1, 2, 4, 8),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor
        return (
            target.has_wgmma
            and isinstance(anchor, Contraction)
            and kernel.values[anchor.left].dtype.is_half
            and not kernel.symbols
            and max(map(length_of, kernel.axes)) < 2**31
            and plain_layout(kernel, anchor.left, anchor.row, anchor.depth) is not None
            and plain_layout(kernel, anchor.right, anchor.column, anchor.depth) is not None
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Contraction)
        slabs = -(-length_of(anchor.depth) // DEPTH)
        finishing = len(kernel.needed_by(*(store.value for store in kernel.stores)))

        def time(c: HopperMatmul) -> float:
            """In the time of 64 x 64 x 64 products, on the busiest core."""
            size = c.rows * c.columns / 4096
            products = slabs * max(size, (c.rows + c.columns) / 56)  # or the copies take longer
            epilogue = size * (2 + finishing / 4)
            one = (
                products + epilogue
                if c.consumers == 2
                else max(products, (products + epilogue) / 2) * 1.05
            )
            return -(-c.tiles(anchor) // target.cores) * one

        shapes = [
            (2, 1, 256),
            (2, 1, 192),
            (1, 2, 128),
            (2, 1, 128),
            (1, 1, 128),
            (1, 2, 64),
            (1, 1, 64),
        ]
        deepest = [
            next(
                c
                for stages in (6, 5, 4, 3, 2)
                if (c := cls(*shape, stages, 8, 2)).fits(kernel, target)
            )
            for shape in shapes
        ]
        return min(deepest, key=time)

    @property
    def rows(self) -> int:
        return 64 * self.bands * self.consumers

    @property
    def resident(self) -> int:
        return 2 if self.consumers == 1 else 1

    def tiles(self, anchor: Contraction) -> int:
        down = -(-length_of(anchor.row) // self.rows)
        return length_of(anchor.batch) * down * -(-length_of(anchor.column) // self.columns)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        nbytes = self.stages * (self.rows + self.columns) * DEPTH * 2 + 128
        nbytes += 4 * self.consumers * STAGING_BYTES
        # The driver keeps a kilobyte for each work-group, of which the target has counted one.
        return (
            self.bands * self.columns <= 256
            and self.columns * self.resident <= 384  # one product's sums fit the registers at entry
            and self.resident * (nbytes + 1024) <= target.local_bytes + 1024
        )

    def build(self, frame: Frame) -> None:
        _Pipeline(self, frame).run()


class _Operand:
    """One operand's ring of slabs, and how the copy engine finds them."""

    def __init__(self, frame: Frame, ref: Ref, outer: Var, size: int, stages: int) -> None:
        code, anchor = frame.code, frame.kernel.anchor_as(Contraction)
        load, layout = (
            frame.kernel.values[ref],
            plain_layout(frame.kernel, ref, outer, anchor.depth),
        )
        assert isinstance(load, Load) and layout
        self.code, self.size, self.layout, self.batch = code, size, layout, anchor.batch
        self.is_turned = layout.inner is outer
        axes = (outer, anchor.depth) if self.is_turned else (anchor.depth, outer)
        sizes = (*map(length_of, axes), *(part.high + 1 for part, _ in layout.batches))
        strides = (layout.pitch, *(stride for _, stride in layout.batches))
        box = (64, DEPTH if self.is_turned else size, *[1] * len(layout.batches))
        self.array = code.tensor_map(
            frame.operands[load.operand], layout.start, sizes, strides, box
        )
        self.ring = code.local(load.dtype, stages * size * DEPTH)

    def fetch(self, stage: Size, batch: Size, first: Size, term: Size, barrier: Address) -> None:
        batches = [substitute(part, {self.batch: batch}) for part, _ in self.layout.batches]
        for along in range(0, self.size, 64 if self.is_turned else self.size):
            corner = (first + along, term) if self.is_turned else (term, first)
            ptx.copy_box(
                self.code, self.at(stage, along, 0), self.array, (*corner, *batches), barrier
            )

    def at(self, stage: Size, outer: Size, term: int) -> Address:
        """Needs a multiple of 64 for `outer`."""
        offset = (stage * self.size + outer) * DEPTH + term * (64 if self.is_turned else 1)
        return self.code.address(self.ring, offset)


class _Pipeline:
    def __init__(self, knobs: HopperMatmul, frame: Frame) -> None:
        self.knobs, self.frame, self.code = knobs, frame, frame.code
        self.anchor = anchor = frame.kernel.anchor_as(Contraction)
        self.groups = min(knobs.tiles(anchor), knobs.resident * self.code.target.cores)
        self.code.launch(self.groups, (knobs.consumers + 1) * ptx.WARPGROUP, knobs.resident)
        self.turns = ceil_divide(knobs.tiles(anchor) - self.code.group, self.groups)
        self.slabs = ceil_divide(anchor.depth.extent, DEPTH)
        # The rings come first, since swizzling needs them to start on a kilobyte.
        self.left = _Operand(frame, anchor.left, anchor.row, knobs.rows, knobs.stages)
        self.right = _Operand(frame, anchor.right, anchor.column, knobs.columns, knobs.stages)
        self.barriers = self.code.local(uint64, 2 * knobs.stages)

    def run(self) -> None:
        code, knobs = self.code, self.knobs
        with code.when(-code.thread):
            for stage in range(knobs.stages):
                ptx.init_barrier(code, self.full(stage), 1)
                ptx.init_barrier(code, self.empty(stage), knobs.consumers)
            ptx.publish_to_copy_engine(code)
        code.barrier()
        with code.when(code.thread // ptx.WARPGROUP - knobs.consumers):
            ptx.set_register_limit(code, 40, is_raised=False)
            with code.when(-(code.thread % ptx.WARPGROUP)), code.loop(self.turns) as turn:
                self.produce(turn)
        with code.otherwise():
            ptx.set_register_limit(code, 232 if knobs.consumers == 2 else 216, is_raised=True)
            self.consume()

    def full(self, stage: Size) -> Address:
        return self.code.address(self.barriers, stage)

    def empty(self, stage: Size) -> Address:
        return self.code.address(self.barriers, self.knobs.stages + stage)

    def corner(self, turn: Size) -> tuple[Size, Size, Size]:
        """The batch, and the first row and column, of this work-group's tile in a turn."""
        knobs, anchor = self.knobs, self.anchor
        down = high(ceil_divide(anchor.row.extent, knobs.rows))
        swath = next(n for n in range(knobs.swath, 0, -1) if down % n == 0)
        grid = (
            anchor.batch.extent,
            down // swath,
            ceil_divide(anchor.column.extent, knobs.columns),
            swath,
        )
        tile = within(turn * self.groups + self.code.group, knobs.tiles(anchor))
        batch, outer, across, inner = unflatten(tile, grid)
        return batch, (outer * swath + inner) * knobs.rows, across * knobs.columns

    def produce(self, turn: Size) -> None:
        code, knobs, (batch, row, column) = self.code, self.knobs, self.corner(turn)
        with code.loop(self.slabs) as slab:
            lap, stage = divide(turn * self.slabs + slab, knobs.stages)
            ptx.wait_for_phase(code, self.empty(stage), (lap + 1) % 2)
            ptx.arrive_expecting(code, self.full(stage), (knobs.rows + knobs.columns) * DEPTH * 2)
            self.left.fetch(stage, batch, row, slab * DEPTH, self.full(stage))
            self.right.fetch(stage, batch, column, slab * DEPTH, self.full(stage))

    def consume(self) -> None:
        code, knobs, anchor = self.code, self.knobs, self.anchor
        consumer, own = divide(code.thread, ptx.WARPGROUP)
        consumer = within(consumer, knobs.consumers)
        bands = [(consumer * knobs.bands + n) * 64 for n in range(knobs.bands)]
        sums = [code.register(0, float32, knobs.columns // 2) for _ in bands]
        is_turned = self.left.is_turned, self.right.is_turned
        epilogue = Epilogue(self.frame, anchor.row, anchor.column, 4 * knobs.consumers)
        with code.loop(self.turns) as turn:
            with code.loop(self.slabs) as slab:
                lap, stage = divide(turn * self.slabs + slab, knobs.stages)
                ptx.wait_for_phase(code, self.full(stage), lap % 2)
                ptx.begin_products(code)
                for term in range(0, DEPTH, 16):
                    for band, total in zip(bands, sums, strict=True):
                        tiles = self.left.at(stage, band, term), self.right.at(stage, 0, term)
                        ptx.wgmma(code, total, tiles, is_turned, keeps=1 if term else slab)
                ptx.commit_products(code)
                ptx.wait_for_products(code, pending=1)
                with code.when(slab - 1, -own):
                    ptx.arrive(code, self.empty((turn * self.slabs + slab - 1) % knobs.stages))
            ptx.wait_for_products(code, pending=0, finished=sums)
            with code.when(-own):
                ptx.arrive(code, self.empty(((turn + 1) * self.slabs - 1) % knobs.stages))
            batch, row, column = self.corner(turn)
            strips = []
            for band, done in zip(bands, map(code.read, sums), strict=True):
                corner = {
                    anchor.batch: batch,
                    anchor.row: row + band + own // ptx.WARP * 16,
                    anchor.column: column,
                }
                fragments = [code.shuffle([done], range(n, n + 4)) for n in range(0, done.lanes, 4)]
                strips.append(Strip(corner, fragments))
            epilogue.run(strips, knobs.ahead)
