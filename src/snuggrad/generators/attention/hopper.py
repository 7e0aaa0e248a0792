"""FlashAttention of 16-bit floats on Hopper, forward and backward, with TMA and `wgmma`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32, uint32
from snuggrad.core.index import Size, Var, low
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.gpu_common import (
    Addition,
    accumulator_count,
    is_key_block,
)
from snuggrad.generators.attention.gpu_fragments import FragmentRowBlock
from snuggrad.generators.attention.operands import is_backward, is_whole, stores_by_part
from snuggrad.generators.config import Config, length_of
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu import tma_pipeline
from snuggrad.generators.gpu.mma_tiles import Epilogue, plain_layout
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Register


def _width(kernel: Kernel) -> int:
    """The features, rounded up to whole boxes. TMA fills the rest with zeros."""
    return -(-length_of(kernel.anchor_as(Attention).feature) // tma_pipeline.BOX) * tma_pipeline.BOX


@dataclass(frozen=True)
class HopperAttention(Config):
    consumers: int  # warpgroups, each with 64 resident rows
    block: int  # rows that are streamed at a time
    stages: int

    CHOICES: ClassVar = {"consumers": (1, 2, 3), "block": (64, 128), "stages": (2, 3, 4)}

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        if not (target.has_wgmma and is_whole(kernel)) or kernel.symbols:
            return False
        anchor = kernel.anchor_as(Attention)
        rows = {"query": anchor.query, "gradient": anchor.query, "key": anchor.key}
        rows["value"] = anchor.key

        def can_fetch(name: str, ref: int) -> bool:
            layout = plain_layout(kernel, ref, rows[name], anchor.feature)
            is_half = kernel.values[ref].dtype.is_half
            return is_half and layout is not None and layout.inner is anchor.feature

        return (
            _width(kernel) <= 128
            and "bias" not in stores_by_part(kernel)
            and min(low(anchor.query.extent), low(anchor.key.extent)) >= 16
            and all(can_fetch(name, ref) for name, ref in anchor.operands if name in rows)
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        shapes = ((1, 128, 2), (2, 128, 2), (1, 64, 2), (2, 64, 2))
        return next(c for shape in shapes if (c := cls(*shape)).fits(kernel, target))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        width, resident = _width(kernel), 1 + is_backward(kernel)  # tiles, and blocks of scores too
        nbytes = (resident * 64 * self.consumers + 2 * self.stages * self.block) * width * 2
        by_column = self.block // 4 if is_key_block(kernel) else 0  # for logsumexp and delta
        registers = (
            width // 2 * accumulator_count(kernel) + resident * self.block // 2 + by_column + 24
        )
        return registers <= tma_pipeline.REGISTERS[self.consumers] and tma_pipeline.has_room(
            nbytes, self.consumers, target
        )

    def build(self, frame: Frame) -> None:
        row_block = _HopperRowBlock(self, frame)
        tma_pipeline.specialize_warps(
            frame.code, self.consumers, row_block.produce, row_block.consume
        )


class _HopperRowBlock(FragmentRowBlock):
    consumer: Size

    def __init__(self, knobs: HopperAttention, frame: Frame) -> None:
        self.knobs, self.width = knobs, _width(frame.kernel)
        super().__init__(frame, 64 * knobs.consumers, knobs.block)
        self.sum_lanes = self.width // 2
        self.resident = self._tiles(self.resident_names, self.row, self.height, copies=1)
        self.streamed = self._tiles(self.streamed_names, self.column, knobs.block, knobs.stages)
        self.once = tma_pipeline.Ring(self.code, 1, knobs.consumers)
        self.ring = tma_pipeline.Ring(self.code, knobs.stages, knobs.consumers)
        self.epilogue = Epilogue(frame, self.row, self.anchor.feature, 4 * knobs.consumers)

    def _tiles(
        self, names: Sequence[str], axis: Var, size: int, copies: int
    ) -> list[tma_pipeline.BoxTile]:
        sizes = {axis: size, self.anchor.feature: self.width}
        return [tma_pipeline.BoxTile(self.frame, self.parts.refs[x], sizes, copies) for x in names]

    def launch(self, groups: int) -> Size:
        return tma_pipeline.launch(self.code, groups, self.knobs.consumers)

    def produce(self) -> None:
        _, barrier = self.once.fill(0, sum(tile.nbytes for tile in self.resident))
        for tile in self.resident:
            tile.fetch(0, self.corner(self.row, self.top), barrier)
        with self.code.loop(self.blocks) as step:
            stage, barrier = self.ring.fill(step, sum(tile.nbytes for tile in self.streamed))
            for tile in self.streamed:
                tile.fetch(stage, self.corner(self.column, self.left(step)), barrier)

    def consume(self, consumer: Size) -> None:
        self.consumer = consumer
        self.once.wait(0)
        self.run()

    def warp_top(self) -> Size:
        return self.consumer * 64 + self.code.thread % intrinsics.WARPGROUP // intrinsics.WARP * 16

    def rows_nearby(self) -> tuple[Size, Size]:
        return self.consumer * 64, self.consumer * 64 + 63

    def products(self, step: Size) -> list[Register]:
        code, feature, stage = self.code, self.anchor.feature, self.ring.wait(step)
        products = [code.register(0, float32, self.block // 2) for _ in self.resident]
        intrinsics.wgmma_fence(code, products)
        for total, resident, streamed in zip(products, self.resident, self.streamed, strict=False):
            for k in range(0, length_of(feature), 16):
                own = resident.descriptor(0, feature, k, self.consumer * 64)
                intrinsics.wgmma(
                    code, total, own, streamed.descriptor(stage, feature, k), accumulates=k
                )
        intrinsics.wgmma_commit(code)
        intrinsics.wgmma_wait(code, pending=0, finished=products)
        return products

    def accumulate(self, step: Size, additions: Sequence[Addition]) -> None:
        code, stage, dtype = self.code, step % self.knobs.stages, self.streamed[0].memory.dtype
        totals = [total for total, _, _ in additions]
        pairs = (intrinsics.pack_pairs(code, scores, dtype) for _, scores, _ in additions)
        factors = [code.register(value, uint32, value.lanes) for value in pairs]
        intrinsics.wgmma_fence(code, [*totals, *factors])
        for (total, _, tile), factor in zip(additions, map(code.read, factors), strict=True):
            for n in range(0, factor.lanes, 4):
                left = code.shuffle([factor], range(n, n + 4))
                right = self.streamed[tile].descriptor(stage, self.column, 4 * n)
                intrinsics.wgmma(code, total, left, right, accumulates=1)
        intrinsics.wgmma_commit(code)
        intrinsics.wgmma_wait(code, pending=0, finished=totals)
        self.ring.release(step)
