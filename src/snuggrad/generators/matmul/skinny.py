"""GEMM of a few rows on Hopper, which streams its weights at the memory's rate."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, divide, high, minimum
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Kernel
from snuggrad.fusion.layout import MAX_CLUSTER, is_skinny
from snuggrad.generators.config import (
    Config,
    first_fitting,
    length_of,
    powers_of_two,
    round_down_power,
)
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu.tma_pipeline import BOX, BoxTile, Ring, box_layout
from snuggrad.generators.matmul.operands import finish
from snuggrad.loops import intrinsics
from snuggrad.loops.intrinsics import WARP, WARPGROUP
from snuggrad.loops.ir import Register, lane

VECTOR = 4  # columns that a thread finishes


@dataclass(frozen=True)
class SkinnyMatmul(Config):
    """The operands are swapped: `wgmma` takes 64 columns of weights on its left, and all rows.

    The work-groups of a cluster split K, and add their sums in distributed shared memory.
    """

    columns: int
    block_k: int
    stages: int
    splits: int

    CHOICES: ClassVar = {
        "columns": (64, 128, 256),
        "block_k": (64, 128, 256),
        "stages": (2, 3, 4, 6, 8, 12),
        "splits": powers_of_two(1, MAX_CLUSTER),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor
        if not (target.has_wgmma and isinstance(anchor, Contraction)):
            return False
        left = box_layout(kernel, anchor.left, anchor.row, anchor.k)
        return (
            kernel.values[anchor.left].dtype.is_half
            and is_skinny([axis.extent for axis in kernel.axes])
            and max(map(length_of, kernel.axes)) < 2**31
            and left is not None
            and left.inner is anchor.k
            and box_layout(kernel, anchor.right, anchor.column, anchor.k) is not None
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Contraction)
        tiles = length_of(anchor.batch) * -(-length_of(anchor.column) // 64)
        # One work-group on a core is enough. Large clusters only find room if two fit on a core.
        most = min(target.cores // tiles, length_of(anchor.k) // 256, 4 if tiles >= 16 else 8)
        splits = round_down_power(most)
        columns = 128 if tiles > target.cores else 64
        depths = (6, 4, 2) if splits <= 2 or 2 * tiles * splits <= target.cores else (3, 2)
        configs = (cls(columns, k, n, splits) for k in (128, 64) for n in depths)
        return first_fitting(configs, kernel, target)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        anchor = kernel.anchor_as(Contraction)
        rows = _rows(anchor)
        nbytes = self.stages * (rows + self.columns) * self.block_k * 2
        nbytes += rows * (self.columns + VECTOR) * 4 + 256
        # TMA cannot cut a tile short where the next matrix of a split K follows.
        sides = (anchor.left, anchor.row), (anchor.right, anchor.column)
        layouts = [box_layout(kernel, ref, axis, anchor.k) for ref, axis in sides]
        is_followed = any(x and x.spans[anchor.k].shift != 0 for x in layouts)
        return (
            nbytes <= target.local_bytes
            and self.splits * self.block_k <= length_of(anchor.k)
            and not (is_followed and length_of(anchor.k) % self.block_k)
        )

    def build(self, frame: Frame) -> None:
        code, block = frame.code, _Block(self, frame)
        if self.splits > 1:
            intrinsics.cluster_arrive(code)  # local memory can be written once all have started
        with code.when(code.thread - WARPGROUP):
            with code.when(WARPGROUP - code.thread):
                block.produce()
            block.wait_for_cluster()
        with code.otherwise():
            sums = block.consume()
            block.wait_for_cluster()
            block.share(sums)
        if self.splits > 1:
            intrinsics.cluster_sync(code)
        else:
            code.barrier()
        block.finish()


def _rows(anchor: Contraction) -> int:
    return -(-length_of(anchor.row) // 8) * 8


class _Block:
    def __init__(self, knobs: SkinnyMatmul, frame: Frame) -> None:
        self.knobs, self.frame, self.code = knobs, frame, frame.code
        self.anchor = anchor = frame.kernel.anchor_as(Contraction)
        self.rows, across = _rows(anchor), -(-length_of(anchor.column) // knobs.columns)
        groups = length_of(anchor.batch) * across * knobs.splits
        group, _ = self.code.launch(groups, WARPGROUP + WARP, 1, knobs.splits)
        tile, self.member = divide(group, knobs.splits)
        self.batch, self.column = tile // across, tile % across * knobs.columns
        k_tiles = -(-length_of(anchor.k) // knobs.block_k)
        self.first = self.member * k_tiles // knobs.splits
        self.steps = (self.member + 1) * k_tiles // knobs.splits - self.first
        self.steps *= minimum(anchor.row.extent, 1)  # no rows have no tensor map
        self.weights, self.inputs = (
            BoxTile(frame, ref, {axis: size, anchor.k: knobs.block_k}, knobs.stages, masked=axis)
            for ref, axis, size in (
                (anchor.right, anchor.column, knobs.columns),
                (anchor.left, anchor.row, self.rows),
            )
        )
        self.pitch = knobs.columns + VECTOR  # padding against bank conflicts
        self.partial = self.code.local(float32, self.rows * self.pitch)
        self.ring = Ring(self.code, knobs.stages, consumers=1)

    def produce(self) -> None:
        anchor = self.anchor
        corner = {anchor.batch: self.batch, anchor.row: 0, anchor.column: self.column}
        with self.code.loop(self.steps) as step:
            stage, barrier = self.ring.fill(
                step, self.weights.fetched_bytes + self.inputs.fetched_bytes
            )
            k = (self.first + step) * self.knobs.block_k
            for tile in (self.weights, self.inputs):
                tile.fetch(stage, corner | {anchor.k: k}, barrier)

    def consume(self) -> list[Register]:
        code, k_axis = self.code, self.anchor.k
        sums = [code.register(0, float32, self.rows // 2) for _ in range(self.knobs.columns // BOX)]
        with code.loop(self.steps) as step:
            stage = self.ring.wait(step)
            intrinsics.wgmma_fence(code, sums)
            for k in range(0, self.knobs.block_k, 16):
                inputs = self.inputs.descriptor(stage, k_axis, k)
                for n, total in enumerate(sums):
                    weights = self.weights.descriptor(stage, k_axis, k, n * BOX)
                    intrinsics.wgmma(code, total, weights, inputs, accumulates=1)
            intrinsics.wgmma_commit(code)
            intrinsics.wgmma_wait(code, pending=0, finished=sums)
            self.ring.release(step)
        return sums

    def wait_for_cluster(self) -> None:
        if self.knobs.splits > 1:
            intrinsics.cluster_wait(self.code)

    def share(self, sums: list[Register]) -> None:
        """The rows are dealt to the members in turn. Each gets every member's sums for its own."""
        code, splits = self.code, self.knobs.splits
        warp, own = divide(code.thread % WARPGROUP, WARP)
        for n, total in enumerate(map(code.read, sums)):
            for number in range(total.lanes):
                row = number // 4 * 8 + own % 4 * 2 + number % 2
                column = n * BOX + warp * 16 + number // 2 % 2 * 8 + own // 4
                offset = (row // splits * splits + self.member) * self.pitch + column
                value = code.shuffle([total], [number])
                if splits == 1:
                    code.store(self.partial, offset, value)
                else:
                    place = code.address(self.partial, offset)
                    intrinsics.cluster_store(code, place, row % splits, value)

    def finish(self) -> None:
        code, splits, across = self.code, self.knobs.splits, self.knobs.columns // VECTOR
        vectors = self.rows // splits * across
        for first in range(0, vectors, high(code.thread) + 1):
            with code.when(vectors - 1 - first - code.thread):
                turn, vector = divide(first + code.thread, across)
                column: Size = vector * VECTOR + lane(VECTOR)
                offsets = ((turn * splits + n) * self.pitch + column for n in range(splits))
                total = functools.reduce(code.add, (code.load(self.partial, x) for x in offsets))
                row = turn * splits + self.member
                finish(self.frame, self.batch, row, self.column + column, total)
