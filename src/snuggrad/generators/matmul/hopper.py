"""GEMM of 16-bit floats on Hopper: TMA feeds `wgmma` through a pipeline of K tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import (
    Size,
    Var,
    ceil_divide,
    divide,
    evaluate,
    high,
    minimum,
    substitute,
    terms_of,
    variables,
    within,
)
from snuggrad.core.shapes import product, unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel, Ref
from snuggrad.generators.config import Config, length_of
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu import tma_pipeline
from snuggrad.generators.gpu.mma_tiles import Epilogue, FragmentRow, streamed_loads
from snuggrad.generators.matmul.hopper_epilogue import (
    EpilogueBuffer,
    epilogue_buffer_bytes,
    rounded_product,
)
from snuggrad.loops import intrinsics

BLOCK_K = tma_pipeline.BOX  # elements in a K tile
# Consumers, row tiles and columns, the largest first.
_SHAPES = (
    *((2, 1, 256), (2, 2, 128), (2, 1, 192), (2, 1, 128), (2, 2, 64)),
    *((1, 2, 128), (1, 1, 128), (1, 2, 64), (1, 1, 64)),
)


@dataclass(frozen=True)
class HopperMatmul(Config):
    """A persistent, warp-specialised kernel: each work-group takes one tile after another.

    One producer thread issues TMA copies, and one or two consumer warpgroups multiply. With one,
    two work-groups share an SM, so that the epilogue of one overlaps the main loop of the other.
    Two consumers can hand their accumulators to dedicated epilogue warps.
    """

    consumers: int
    row_tiles: int  # of 64 rows, for each consumer
    columns: int
    stages: int
    group_m: int  # rows of tiles that are visited together, for reuse in L2 (grouped ordering)
    prefetch: int  # steps by which the epilogue's loads are issued ahead
    cluster: int  # work-groups along M that share the right operand by TMA multicast
    epilogue_warps: int

    FORMER_KNOBS: ClassVar = {
        "bands": "row_tiles",
        "swath": "group_m",
        "ahead": "prefetch",
        "finishers": "epilogue_warps",
    }
    CHOICES: ClassVar = {
        "consumers": (1, 2),
        "row_tiles": (1, 2),
        "columns": (64, 128, 192, 256),
        "stages": (2, 3, 4, 5, 6, 8),
        "group_m": (1, 2, 4, 8, 16),
        "prefetch": (0, 1, 2, 4, 8),
        "cluster": (1, 2),
        "epilogue_warps": (0, 3, 7, 11),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor
        return (
            target.has_wgmma
            and isinstance(anchor, Contraction)
            and kernel.values[anchor.left].dtype.is_half
            and max(map(length_of, kernel.axes)) < 2**31
            and all(
                tma_pipeline.box_layout(kernel, ref, axis, anchor.k)
                or tma_pipeline.patches_in(kernel, ref, axis, anchor.k)
                for ref, axis in ((anchor.left, anchor.row), (anchor.right, anchor.column))
            )
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        configs: list[Self] = []
        # Eleven warps have few registers and need narrow tiles, which only a short K repays.
        is_short = length_of(kernel.anchor_as(Contraction).k) <= 1024
        warps = (0, 3, 7, 11) if is_short and 1 <= _streams(kernel) <= 2 else (0, 3, 7)
        for shape, cluster, epilogue_warps in itertools.product(_SHAPES, (1, 2), warps):
            prefetch = (
                4 if epilogue_warps == 3 or (epilogue_warps == 7 and _streams(kernel) == 1) else 2
            )
            deepest_first = (
                cls(*shape, n, 8, prefetch, cluster, epilogue_warps) for n in (6, 5, 4, 3)
            )
            configs += itertools.islice((c for c in deepest_first if c.fits(kernel, target)), 1)
        # Dynamic sizes count at their bounds, and with the largest of them at half.
        bounds = {symbol: symbol.high for symbol in kernel.symbols}
        halved = {x: (x.high + 1) // 2 for x in sorted(bounds, key=high)[-1:]}
        cases = [bounds, bounds | halved] if bounds else [bounds]
        return min(configs, key=lambda c: math.prod(c._time(kernel, target, x) for x in cases))

    def _time(self, kernel: Kernel, target: Target, sizes: Mapping[Var, int]) -> float:
        """Microseconds on the busiest core of an H100."""
        anchor, size = kernel.anchor_as(Contraction), self.rows * self.columns / 64**2
        lines = self.rows * _spanned(kernel, anchor.left, anchor.row)
        lines += self.columns * _spanned(kernel, anchor.right, anchor.column) / self.cluster
        k_tile = max(0.06 + 0.074 * size, 0.0014 * lines) * (1.06 if self.cluster > 1 else 1)
        if self.stages * self.consumers == 6:  # too few to hide the copies' latency
            k_tile *= 1.07 * 1.07 ** (self.row_tiles - 1)
        products = k_tile * max(evaluate(ceil_divide(anchor.k.extent, BLOCK_K), sizes), 1)
        epilogue_size = len(kernel.needed_by(*(store.value for store in kernel.stores)))
        streams = _streams(kernel)
        epilogue = size * (0.3 + 0.01 * epilogue_size + 0.3 * streams * self.row_tiles**2)
        count = -(-max(evaluate(self.tiles(anchor), sizes), 1) * self.cluster // target.cores)
        if self.consumers == 1:
            alone = 1.3 * products + 1.5 * epilogue  # one consumer cannot keep a core busy
            return count // 2 * max(2.2 * products + 1.3 * epilogue, alone) + count % 2 * alone
        if not self.epilogue_warps:
            return count * (products + epilogue)
        if self.epilogue_warps == 3:
            epilogue *= 1 + epilogue_size / 20
        elif streams:  # they have few registers to load into
            stalls = max(epilogue_size - 15, 0) / (12 if self.epilogue_warps == 7 else 36)
            epilogue *= 0.9 + (stalls if count > 1 else 0)
        return (count - 1) * max(products + 0.05 * size, epilogue) + products + epilogue + 0.4

    @property
    def rows(self) -> int:
        return 64 * self.row_tiles * self.consumers

    def grid(self, anchor: Contraction) -> tuple[Size, Size, Size]:
        """Matrices, and tiles down and across. Those that a cluster takes together count as one."""
        down = ceil_divide(anchor.row.extent, self.rows * self.cluster)
        return anchor.batch.extent, down, ceil_divide(anchor.column.extent, self.columns)

    def tiles(self, anchor: Contraction) -> Size:
        return product(self.grid(anchor))

    @property
    def helpers(self) -> int:
        """Warpgroups for the producer and the epilogue warps."""
        return max((self.epilogue_warps + 1) // 4, 1)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        if self.epilogue_warps and (self.consumers == 1 or rounded_product(kernel) is None):
            return False
        nbytes = self.stages * (self.rows + self.columns) * BLOCK_K * 2
        nbytes += epilogue_buffer_bytes(self.rows, self.columns) if self.epilogue_warps else 0
        groups = tma_pipeline.RESIDENT[self.consumers] * (self.consumers + self.helpers)
        return (
            self.row_tiles * self.columns <= 256
            and self.columns // 2 + 32 <= 512 // groups  # ptxas refuses more
            and (self.helpers < 3 or self.row_tiles * self.columns <= 128)
            and tma_pipeline.has_room(
                nbytes, self.consumers, target, is_staged=not self.epilogue_warps
            )
        )

    def build(self, frame: Frame) -> None:
        pipeline = _Pipeline(self, frame)
        finish = pipeline.finish if self.epilogue_warps else None
        tma_pipeline.specialize_warps(
            frame.code, self.consumers, pipeline.produce, pipeline.consume, finish
        )


def _streams(kernel: Kernel) -> int:
    anchor = kernel.anchor_as(Contraction)
    return len(streamed_loads(kernel, kernel.stores, anchor.row, anchor.column))


def _spanned(kernel: Kernel, ref: Ref, axis: Var) -> float:
    """The cache lines that one row of a tile touches, on average."""
    layout = tma_pipeline.box_layout(kernel, ref, axis, kernel.anchor_as(Contraction).k)
    factors = [factor for _, factor in terms_of(layout.pitch)] if layout else []
    return 2 - math.gcd(*factors, layout.start, BLOCK_K) / BLOCK_K if layout else 1


class _Pipeline:
    def __init__(self, knobs: HopperMatmul, frame: Frame) -> None:
        self.knobs, self.frame, self.code = knobs, frame, frame.code
        self.anchor = anchor = frame.kernel.anchor_as(Contraction)
        most = tma_pipeline.RESIDENT[knobs.consumers] * self.code.target.cores // knobs.cluster
        self.clusters = min(high(knobs.tiles(anchor)), most)
        group = tma_pipeline.launch(
            self.code, self.clusters * knobs.cluster, knobs.consumers, knobs.cluster, knobs.helpers
        )
        self.cluster, self.member = divide(group, knobs.cluster)
        self.turns = self.once(ceil_divide(knobs.tiles(anchor) - self.cluster, self.clusters))
        self.k_tiles = self.once(ceil_divide(anchor.k.extent, BLOCK_K))
        self.left = self.tile(anchor.left, anchor.row, knobs.rows, multicast=1)
        self.right = self.tile(anchor.right, anchor.column, knobs.columns, knobs.cluster)
        threads = knobs.consumers * intrinsics.WARPGROUP, knobs.epilogue_warps * intrinsics.WARP
        self.epilogue = (
            EpilogueBuffer(frame, knobs.rows, knobs.columns, *threads)
            if knobs.epilogue_warps
            else Epilogue(frame, anchor.row, anchor.column, 4 * knobs.consumers)
        )
        self.ring = tma_pipeline.Ring(self.code, knobs.stages, knobs.consumers, knobs.cluster)

    def tile(self, ref: Ref, axis: Var, size: int, multicast: int) -> tma_pipeline.Tile:
        frame, sizes = self.frame, {axis: size, self.anchor.k: BLOCK_K}
        if tma_pipeline.box_layout(frame.kernel, ref, *sizes):
            return tma_pipeline.BoxTile(
                frame, ref, sizes, self.knobs.stages, multicast, masked=axis
            )
        return tma_pipeline.PatchTile(frame, ref, sizes, self.knobs.stages, multicast)

    def once(self, value: Size, bound: Size | None = None) -> Size:
        """If `value` has dynamic sizes, work it out here. It is not negative, and below `bound`."""
        if not any(var.is_symbol for var in variables(value)):
            return value
        return self.code.bind(self.code.position(value), high(bound or value + 1)) + 0

    def corner(self, turn: Size) -> dict[Var, Size]:
        """The tile scheduler: the batch, first row and first column of this work-group's tile."""
        knobs, anchor = self.knobs, self.anchor
        count, down, across = knobs.grid(anchor)
        tile = within(turn * self.clusters + self.cluster, high(knobs.tiles(anchor)))
        if isinstance(down, int):
            group_m = next(n for n in range(knobs.group_m, 0, -1) if down % n == 0)
            grid = count, down // group_m, across, group_m
            batch, outer, column, inner = unflatten(tile, grid)
        else:  # the last group may be lower
            group_m = knobs.group_m
            batch, tile = (0, tile) if count == 1 else divide(tile, down * across)
            outer, tile = divide(self.once(tile, down * across), group_m * across)
            column, inner = divide(tile, self.once(minimum(down - outer * group_m, group_m)))
        row = self.once(outer * group_m + inner, down) * knobs.cluster + self.member
        return {
            anchor.batch: self.once(batch, count),
            anchor.row: row * knobs.rows,
            anchor.column: self.once(column, across) * knobs.columns,
        }

    def produce(self) -> None:
        with self.code.loop(self.turns) as turn:
            corner = self.corner(turn)
            with self.code.loop(self.k_tiles) as k_tile:
                stage, barrier = self.ring.fill(
                    turn * self.k_tiles + k_tile, self.left.fetched_bytes + self.right.fetched_bytes
                )
                for tile in (self.left, self.right):
                    tile.fetch(stage, corner | {self.anchor.k: k_tile * BLOCK_K}, barrier)
        self.ring.drain(self.turns * self.k_tiles)

    def consume(self, consumer: Size) -> None:
        code, knobs, anchor = self.code, self.knobs, self.anchor
        row_tiles = [(consumer * knobs.row_tiles + n) * 64 for n in range(knobs.row_tiles)]
        sums = [code.register(0, float32, knobs.columns // 2) for _ in row_tiles]
        with code.loop(self.turns) as turn:
            with code.loop(self.k_tiles) as k_tile:
                stage = self.ring.wait(turn * self.k_tiles + k_tile)
                intrinsics.wgmma_fence(code)
                for k in range(0, BLOCK_K, 16):
                    right = self.right.descriptor(stage, anchor.k, k)
                    for row_tile, total in zip(row_tiles, sums, strict=True):
                        left = self.left.descriptor(stage, anchor.k, k, substitute(row_tile, {}))
                        intrinsics.wgmma(code, total, left, right, accumulates=1 if k else k_tile)
                intrinsics.wgmma_commit(code)
                intrinsics.wgmma_wait(code, pending=1)
                with code.when(k_tile - 1):
                    self.ring.release(turn * self.k_tiles + k_tile - 1)
            intrinsics.wgmma_wait(code, pending=0, finished=sums)
            with code.when(self.k_tiles - 1):  # an empty K leaves the sums zero
                self.ring.release((turn + 1) * self.k_tiles - 1)
            own = code.thread % intrinsics.WARPGROUP // intrinsics.WARP * 16
            done = {
                row_tile + own: code.read(total)
                for row_tile, total in zip(row_tiles, sums, strict=True)
            }
            if isinstance(self.epilogue, EpilogueBuffer):
                self.epilogue.write(turn, done)
            else:
                corner = self.corner(turn)
                fragment_rows = [
                    FragmentRow(corner | {anchor.row: corner[anchor.row] + top}, total)
                    for top, total in done.items()
                ]
                self.epilogue.run(fragment_rows, self.frame.kernel.stores, knobs.prefetch)

    def finish(self, thread: Size) -> None:
        assert isinstance(self.epilogue, EpilogueBuffer)
        with self.code.loop(self.turns) as turn:
            self.epilogue.read_and_finish(
                turn, self.corner(turn), thread, max(self.knobs.prefetch, 1)
            )
