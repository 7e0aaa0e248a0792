"""GEMM of 16-bit floats on Hopper: TMA feeds `wgmma` through a pipeline of K tiles."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, Var, ceil_divide, divide, high, substitute, terms_of, within
from snuggrad.core.shapes import unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel, Ref
from snuggrad.generators.config import Config, length_of
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu import tma_pipeline
from snuggrad.generators.gpu.mma_tiles import Epilogue, FragmentRow, plain_layout, streamed_loads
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
        "epilogue_warps": (0, 3, 7),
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
            and all(
                plain_layout(kernel, ref, axis, anchor.k)
                or tma_pipeline.patches_in(kernel, ref, axis, anchor.k)
                for ref, axis in ((anchor.left, anchor.row), (anchor.right, anchor.column))
            )
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        configs: list[Self] = []
        for shape, cluster, epilogue_warps in itertools.product(_SHAPES, (1, 2), (0, 3, 7)):
            prefetch = 4 if epilogue_warps == 3 or (epilogue_warps and _streams(kernel) == 1) else 2
            deepest_first = (
                cls(*shape, n, 8, prefetch, cluster, epilogue_warps) for n in (6, 5, 4, 3)
            )
            configs += itertools.islice((c for c in deepest_first if c.fits(kernel, target)), 1)
        return min(configs, key=lambda config: config._time(kernel, target))

    def _time(self, kernel: Kernel, target: Target) -> float:
        """Microseconds on the busiest core of an H100."""
        anchor, size = kernel.anchor_as(Contraction), self.rows * self.columns / 64**2
        lines = self.rows * _spanned(kernel, anchor.left, anchor.row)
        lines += self.columns * _spanned(kernel, anchor.right, anchor.column) / self.cluster
        k_tile = max(0.06 + 0.074 * size, 0.0014 * lines) * (1.06 if self.cluster > 1 else 1)
        if self.stages * self.consumers == 6:  # too few to hide the copies' latency
            k_tile *= 1.07 * 1.07 ** (self.row_tiles - 1)
        products = k_tile * -(-length_of(anchor.k) // BLOCK_K)
        epilogue_size = len(kernel.needed_by(*(store.value for store in kernel.stores)))
        streams = _streams(kernel)
        epilogue = size * (0.3 + 0.01 * epilogue_size + 0.3 * streams * self.row_tiles**2)
        count = -(-self.tiles(anchor) * self.cluster // target.cores)
        if self.consumers == 1:
            alone = 1.3 * products + 1.5 * epilogue  # one consumer cannot keep a core busy
            return count // 2 * max(2.2 * products + 1.3 * epilogue, alone) + count % 2 * alone
        if not self.epilogue_warps:
            return count * (products + epilogue)
        if self.epilogue_warps == 3:
            epilogue *= 1 + epilogue_size / 20
        elif streams:  # they have few registers to load into
            epilogue *= 0.9 + (max(epilogue_size - 15, 0) / 12 if count > 1 else 0)
        return (count - 1) * max(products + 0.05 * size, epilogue) + products + epilogue + 0.4

    @property
    def rows(self) -> int:
        return 64 * self.row_tiles * self.consumers

    def tiles(self, anchor: Contraction) -> int:
        """The number of tiles, counting as one those that a cluster takes together."""
        down = -(-length_of(anchor.row) // (self.rows * self.cluster))
        return length_of(anchor.batch) * down * -(-length_of(anchor.column) // self.columns)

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
            and (self.columns < 256 or groups < 4)  # ptxas refuses more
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
    layout = plain_layout(kernel, ref, axis, kernel.anchor_as(Contraction).k)
    factors = [factor for _, factor in terms_of(layout.pitch)] if layout else []
    return 2 - math.gcd(*factors, layout.start, BLOCK_K) / BLOCK_K if layout else 1


class _Pipeline:
    def __init__(self, knobs: HopperMatmul, frame: Frame) -> None:
        self.knobs, self.frame, self.code = knobs, frame, frame.code
        self.anchor = anchor = frame.kernel.anchor_as(Contraction)
        most = tma_pipeline.RESIDENT[knobs.consumers] * self.code.target.cores // knobs.cluster
        self.clusters = min(knobs.tiles(anchor), most)
        group = tma_pipeline.launch(
            self.code, self.clusters * knobs.cluster, knobs.consumers, knobs.cluster, knobs.helpers
        )
        self.cluster, self.member = divide(group, knobs.cluster)
        self.turns = ceil_divide(knobs.tiles(anchor) - self.cluster, self.clusters)
        self.k_tiles = ceil_divide(anchor.k.extent, BLOCK_K)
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
        sizes = {axis: size, self.anchor.k: BLOCK_K}
        kind = (
            tma_pipeline.BoxTile
            if plain_layout(self.frame.kernel, ref, *sizes)
            else tma_pipeline.PatchTile
        )
        return kind(self.frame, ref, sizes, self.knobs.stages, multicast)

    def corner(self, turn: Size) -> dict[Var, Size]:
        """The tile scheduler: the batch, first row and first column of this work-group's tile."""
        knobs, anchor = self.knobs, self.anchor
        down = high(ceil_divide(anchor.row.extent, knobs.rows * knobs.cluster))
        group_m = next(n for n in range(knobs.group_m, 0, -1) if down % n == 0)
        grid = (
            anchor.batch.extent,
            down // group_m,
            ceil_divide(anchor.column.extent, knobs.columns),
            group_m,
        )
        tile = within(turn * self.clusters + self.cluster, knobs.tiles(anchor))
        batch, outer, across, inner = unflatten(tile, grid)
        row = ((outer * group_m + inner) * knobs.cluster + self.member) * knobs.rows
        return {anchor.batch: batch, anchor.row: row, anchor.column: across * knobs.columns}

    def produce(self) -> None:
        with self.code.loop(self.turns) as turn, self.code.loop(self.k_tiles) as k_tile:
            stage, barrier = self.ring.fill(
                turn * self.k_tiles + k_tile, self.left.nbytes + self.right.nbytes
            )
            for tile in (self.left, self.right):
                tile.fetch(stage, self.corner(turn) | {self.anchor.k: k_tile * BLOCK_K}, barrier)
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
