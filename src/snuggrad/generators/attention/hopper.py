"""FlashAttention of 16-bit floats on Hopper, forward and backward, with TMA and `wgmma`.

A producer warpgroup fills two pipelines: the outer one with resident blocks, and the inner one with
the blocks that stream past each. The consumers touch global memory only for the span of any bounds,
for a bias that is a whole matrix, and for their results.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32, int32, uint32
from snuggrad.core.index import Size, Var, ceil_divide, high, minimum
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.bounds import Range
from snuggrad.generators.attention.gpu_common import (
    Addition,
    accumulator_count,
    is_key_block,
    sums_heads,
)
from snuggrad.generators.attention.gpu_fragments import FragmentRowBlock
from snuggrad.generators.attention.gpu_skipping import open_keys
from snuggrad.generators.attention.hopper_loads import (
    RunTile,
    Vectors,
    WarpRing,
    runs_of,
    vector_names,
)
from snuggrad.generators.attention.hopper_schedule import Schedule, axes_of, is_balanced, is_uneven
from snuggrad.generators.attention.operands import at_least, is_backward, is_whole
from snuggrad.generators.config import Config, first_fitting, length_of
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu import tma_pipeline
from snuggrad.generators.gpu.mma_tiles import Epilogue, plain_layout
from snuggrad.loops import intrinsics
from snuggrad.loops.ir import Register, Value

_LIST_BYTES = 2048  # for the list of the blocks that a bias leaves open


def _width(kernel: Kernel) -> int:
    """The features, rounded up to whole boxes. TMA fills the rest with zeros."""
    return -(-length_of(kernel.anchor_as(Attention).feature) // tma_pipeline.BOX) * tma_pipeline.BOX


def _goes_by_runs(kernel: Kernel, name: str) -> bool:
    refs = dict(kernel.anchor_as(Attention).operands)
    is_gathered = not set(kernel.lookups.values()).isdisjoint(kernel.needed_by(refs[name]))
    return name in ("key", "value") and (is_gathered or "stop" in refs)


def _has_bias_matrix(kernel: Kernel) -> bool:
    """The consumers load it themselves, which takes a register for each score."""
    anchor = kernel.anchor_as(Attention)
    bias = dict(anchor.operands).get("bias")
    return bias is not None and kernel.varies_with[bias] >= {anchor.query, anchor.key}


@dataclass(frozen=True)
class HopperAttention(Config):
    consumers: int  # warpgroups, each with 64 resident rows
    block: int  # rows that are streamed at a time
    stages: int
    is_persistent: bool = False  # a work-group fetches its next tile while it finishes this one

    CHOICES: ClassVar = {
        "consumers": (1, 2, 3),
        "block": (64, 80, 96, 112, 128),
        "stages": (2, 3, 4),
        "is_persistent": (False, True),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        if not (target.has_wgmma and is_whole(kernel)):
            return False
        anchor = kernel.anchor_as(Attention)
        rows = {"query": anchor.query, "gradient": anchor.query, "key": anchor.key}
        rows["value"] = anchor.key

        def can_fetch(name: str, ref: int) -> bool:
            if _goes_by_runs(kernel, name):
                return runs_of(kernel, ref) is not None
            layout = plain_layout(kernel, ref, rows[name], anchor.feature)
            return layout is not None and layout.inner is anchor.feature

        matrices = [(name, ref) for name, ref in anchor.operands if name in rows]
        return (
            cls(2, 64, 2).fits(kernel, target)
            and min(length_of(anchor.query), length_of(anchor.key)) >= 16
            and all(kernel.values[x].dtype.is_half and can_fetch(name, x) for name, x in matrices)
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        row, column = axes_of(kernel)
        blocks: Sequence[int] = (64,) if is_key_block(kernel) else (128, 64)
        if sums_heads(kernel) or (is_backward(kernel) and _has_bias_matrix(kernel)):
            blocks = (64,)
        elif isinstance(length := column.extent, int) and length < 512 and not is_uneven(kernel):
            # The last block is padded, and each step costs about as much as eight more columns.
            sizes = (x for x in cls.CHOICES["block"] if x < 128 or x in blocks)
            blocks = sorted(sizes, key=lambda x: -(-length // x) * (x + 8))
        heads = length_of(kernel.anchor_as(Attention).batch)
        shapes = list(itertools.product(blocks, (1, 2)))
        if 2 * heads * -(-length_of(row) // 128) <= target.cores:  # tall tiles leave cores idle
            shapes.sort(key=lambda shape: shape[1])
        modes = (True, False) if is_balanced(kernel, target) else (False,)
        configs = (cls(consumers, block, 2, mode) for mode in modes for block, consumers in shapes)
        return first_fitting(configs, kernel, target)

    def local_bytes(self, kernel: Kernel) -> int:
        (row, column), vectors = axes_of(kernel), vector_names(kernel)
        line = 2 * _width(kernel)
        rows = (1 + is_backward(kernel)) * line + 4 * len(vectors[row])
        columns = 2 * line + 4 * len(vectors[column])
        resident = (1 + self.is_persistent) * 64 * self.consumers * rows
        return resident + self.stages * self.block * columns + 256

    def fits(self, kernel: Kernel, target: Target) -> bool:
        scores = (1 + is_backward(kernel)) * self.block // 2
        per_column = 4 if kernel.anchor_as(Attention).dropout else 8
        by_column = self.block // per_column if is_key_block(kernel) else 0  # statistics and seeds
        sums = self.block if sums_heads(kernel) else _width(kernel) // 2 * accumulator_count(kernel)
        registers = sums + scores + by_column + 24
        return registers <= tma_pipeline.REGISTERS[self.consumers] and tma_pipeline.has_room(
            self.local_bytes(kernel), self.consumers, target
        )

    def build(self, frame: Frame) -> None:
        _HopperRowBlock(self, frame).build()


class _HopperRowBlock(FragmentRowBlock):
    consumer: Size
    copy: Size  # the stage of the resident tiles
    stage: Size  # and that of the streamed ones
    of_rows: dict[str, Value]

    def __init__(self, knobs: HopperAttention, frame: Frame) -> None:
        self.knobs, self.width = knobs, _width(frame.kernel)
        super().__init__(frame, 64 * knobs.consumers, knobs.block)
        code, copies = self.code, 1 + knobs.is_persistent
        self.score_lanes, self.sum_lanes = knobs.block // 2, self.width // 2
        self.resident = self._tiles(self.resident_names, self.row, self.height, copies)
        self.streamed = self._tiles(self.streamed_names, self.column, knobs.block, knobs.stages)
        self.row_vectors = Vectors(self.parts, self.row, self.height, copies)
        self.column_vectors = Vectors(self.parts, self.column, knobs.block, knobs.stages)
        # Under a padding mask, the producers find the blocks to visit and pass them on here.
        is_padded = "bias" in vector_names(frame.kernel)[self.anchor.key]
        is_trimmed = is_padded and self.anchor.zeroes_masked_rows and not self.sums_heads
        self.trimmed = code.local(int32, 2 * copies) if is_trimmed else None
        has_stores = bool(self.row_vectors.memories or self.trimmed)
        self.outer_ring = WarpRing(code, copies, knobs.consumers, has_stores)
        has_stores = bool(self.column_vectors.memories)
        self.ring = WarpRing(code, knobs.stages, knobs.consumers, has_stores)
        self.epilogue = Epilogue(frame, self.row, self.anchor.feature, 4 * knobs.consumers)

    def _tiles(
        self, names: Sequence[str], axis: Var, size: int, copies: int
    ) -> list[tma_pipeline.Tile]:
        sizes, frame = {axis: size, self.anchor.feature: self.width}, self.frame
        kinds = [RunTile if _goes_by_runs(frame.kernel, x) else tma_pipeline.BoxTile for x in names]
        refs = (self.parts.refs[name] for name in names)
        return [kind(frame, ref, sizes, copies) for kind, ref in zip(kinds, refs, strict=True)]

    def begin(self) -> None:
        self.schedule = Schedule(self.frame, self.owners(), self.row_blocks)
        slots = self.code.target.cores * tma_pipeline.RESIDENT[self.knobs.consumers]
        tiles = high(self.schedule.tiles)
        self.launch(min(tiles, slots) if self.knobs.is_persistent else tiles)

    def launch(self, groups: int) -> Size:
        return tma_pipeline.launch(self.code, groups, self.knobs.consumers)

    def build(self) -> None:
        if self.knobs.is_persistent:
            self._specialize(self._for_each_tile)
            return
        with self.schedule.each_tile() as place:
            self.take(*place)
            nbytes = self.knobs.local_bytes(self.frame.kernel) + _LIST_BYTES
            has_room = tma_pipeline.has_room(nbytes, self.knobs.consumers, self.code.target)
            if has_room and not self.trimmed:
                self.skip_hidden_blocks(_LIST_BYTES)
            self._specialize(lambda role: role())

    def _for_each_tile(self, role: Callable[[], None]) -> None:
        with self.schedule.each_tile() as place:
            self.take(*place)
            role()

    def _specialize(self, repeat: Callable[[Callable[[], None]], None]) -> None:
        def consume(consumer: Size) -> None:
            self.consumer = consumer
            repeat(self._consume)

        tma_pipeline.specialize_warps(
            self.code,
            self.knobs.consumers,
            lambda: repeat(self._produce),
            consume,
            producers=intrinsics.WARPGROUP,
        )

    def _most_blocks(self) -> int:
        return -(-length_of(self.column) // self.block)

    @contextlib.contextmanager
    def heads_summed_in(self, owner: Size) -> Iterator[Size]:
        """Only the heads that exist, since TMA must fetch no others."""
        heads, owners = self.anchor.batch.extent, self.anchor.split.extent
        has_keys = minimum(self.column.extent, 1)
        with self.code.loop(ceil_divide(heads - owner, owners) * has_keys) as step:
            yield self.code.bind(self.code.position(step * owners + owner), heads) + 0

    # The producers

    def _produce(self) -> None:
        if not self.sums_heads:
            self._produce_head()
            return
        owner = self.batch
        with self.heads_summed_in(owner) as self.batch:
            self.spans = self.find_spans()
            self._produce_head()
        self.batch = owner

    def _produce_head(self) -> None:
        code = self.code
        first, blocks = self._blocks_open() if self.trimmed else (self.first, self.blocks)
        copy = self._fill(self.outer_ring, self.resident, self.row_vectors, self.top)
        if self.trimmed:
            only_one = [-(code.thread % intrinsics.WARPGROUP)]
            for n, x in enumerate((first, blocks)):
                value = code.position(minimum(at_least(x, 0), self._most_blocks()))
                code.store(self.trimmed, 2 * copy + n, code.convert(value, int32), only_one)
        self.outer_ring.commit(copy, sum(tile.nbytes for tile in self.resident))
        with code.loop(blocks) as step:
            left = (first + step) * self.block if self.trimmed else self.left(step)
            stage = self._fill(self.ring, self.streamed, self.column_vectors, left)
            self.ring.commit(stage, sum(tile.nbytes for tile in self.streamed))

    def _blocks_open(self) -> tuple[Size, Size]:
        """The first streamed block and their number, without what the bias hides at either end."""
        if self.is_key_block:
            keys = open_keys(self.parts, self.batch, self.top, self.height)
            return self.first, minimum(at_least(keys.stop - keys.first, 0), 1) * self.blocks
        keys = open_keys(self.parts, self.batch, 0, self.column.extent)
        blocks = Range(keys.first // self.block, ceil_divide(keys.stop, self.block))
        blocks = blocks.cut_to(self.first, self.first + self.blocks)
        return blocks.first, blocks.stop - blocks.first

    def _fill(
        self, ring: WarpRing, tiles: Sequence[tma_pipeline.Tile], vectors: Vectors, first: Size
    ) -> Size:
        """Loads from global memory start before the wait for a free stage."""
        store_vectors = vectors.load(self.batch, first)
        starts = {x: x.look_up(self.batch, first) for x in tiles if isinstance(x, RunTile)}
        seen = self.spans.keys if self.spans else Range(0, self.anchor.key.extent)
        stage, barrier = ring.acquire()
        for warp, tile in enumerate(tiles):
            if isinstance(tile, RunTile):
                tile.fetch_run(stage, starts[tile], seen, barrier)
                continue
            own = self.code.thread % intrinsics.WARPGROUP - warp * intrinsics.WARP
            with self.code.when(own, -own):
                tile.fetch(stage, self.corner(vectors.axis, first), barrier)
        store_vectors(stage)
        return stage

    # The consumers

    def _consume(self) -> None:
        self.run()
        if self.knobs.is_persistent and not self.sums_heads:
            self.outer_ring.release(self.copy)

    def start(self) -> None:
        code, self.copy = self.code, self.outer_ring.take()
        if self.trimmed:
            found = (code.load(self.trimmed, 2 * self.copy + n) for n in range(2))
            self.first, self.blocks = (code.bind(x, self._most_blocks() + 1) + 0 for x in found)
        rows, vectors = [self.own_row(n) for n in range(2)], self.row_vectors
        self.of_rows = {name: vectors.at(name, self.copy, rows) for name in vectors.memories}

    def elements(self, name: str, step: Size, lanes: int) -> Value:
        if name in self.of_rows:
            return self.code.shuffle([self.of_rows[name]], [n // 2 % 2 for n in range(lanes)])
        if name in self.column_vectors.memories:
            columns = self.column_vectors.columns(name, self.stage)
            return self.code.shuffle([columns], [n // 4 * 2 + n % 2 for n in range(lanes)])
        return super().elements(name, step, lanes)

    def warp_top(self) -> Size:
        return self.consumer * 64 + self.code.thread % intrinsics.WARPGROUP // intrinsics.WARP * 16

    def rows_nearby(self) -> tuple[Size, Size]:
        return self.consumer * 64, self.consumer * 64 + 63

    def products(self, step: Size) -> list[Register]:
        code, feature, self.stage = (
            self.code,
            self.anchor.feature,
            self.ring.take(),
        )
        products = [code.register(0, float32, self.block // 2) for _ in self.resident]
        intrinsics.wgmma_fence(code, products)
        for total, resident, streamed in zip(products, self.resident, self.streamed, strict=False):
            for k in range(0, length_of(feature), 16):
                own = resident.descriptor(self.copy, feature, k, self.consumer * 64)
                other = streamed.descriptor(self.stage, feature, k)
                intrinsics.wgmma(code, total, own, other, accumulates=k)
        intrinsics.wgmma_commit(code)
        intrinsics.wgmma_wait(code, pending=0, finished=products)
        return products

    def accumulate(self, step: Size, additions: Sequence[Addition]) -> None:
        if self.sums_heads:
            self.ring.release(self.stage)
            self.outer_ring.release(self.copy)
            return
        code, dtype = self.code, self.streamed[0].memory.dtype
        totals = [total for total, _, _ in additions]
        pairs = (intrinsics.pack_pairs(code, scores, dtype) for _, scores, _ in additions)
        factors = [code.register(value, uint32, value.lanes) for value in pairs]
        intrinsics.wgmma_fence(code, [*totals, *factors])
        for (total, _, tile), factor in zip(additions, map(code.read, factors), strict=True):
            for n in range(0, factor.lanes, 4):
                left = code.shuffle([factor], range(n, n + 4))
                right = self.streamed[tile].descriptor(self.stage, self.column, 4 * n)
                intrinsics.wgmma(code, total, left, right, accumulates=1)
        intrinsics.wgmma_commit(code)
        intrinsics.wgmma_wait(code, pending=0, finished=totals)
        self.ring.release(self.stage)
