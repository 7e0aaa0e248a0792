"""GEMM on a CPU, as in BLIS: cache blocking, packed operands and a register tile."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from snuggrad.core.index import Size, ceil_divide, high, minimum
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Contraction, Convert, Kernel
from snuggrad.fusion.weight_packing import is_sse, panel_width, sum_lanes, tile_rows
from snuggrad.generators.config import Config, is_contiguous, length_of, powers_of_two
from snuggrad.generators.cpu.register_tile import registers_for
from snuggrad.generators.cpu.strides import plain_load, runs_of, step_within
from snuggrad.generators.frame import Frame
from snuggrad.generators.matmul import cpu_packing as operands
from snuggrad.generators.matmul.cpu_loops import Blocks, kept_tiles
from snuggrad.generators.matmul.cpu_packing import Reader, Sizes
from snuggrad.generators.matmul.cpu_words import (
    PrepackedWords,
    is_prepacked,
    space_of,
    word_factors,
)
from snuggrad.generators.matmul.operands import sum_dtype

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_FEW_ROWS = 32  # a dynamic number of rows should suit this as well as its bound


@dataclass(frozen=True)
class PackedMatmul(Config):
    """A task computes blocks of the result, one K tile of at most `block_k` elements at a time.

    The block's part of the right operand is a few column panels, which stay in the core's cache.
    Each row panel of the left operand is multiplied with every one of them. Either operand is
    packed, or read in place.
    """

    rows: int  # of the register tile
    vectors: int  # across the register tile
    row_blocks: int  # that the result is cut into
    panels: int  # register tiles across a block
    block_k: int
    unroll: int
    packs_left: bool = True
    packs_right: bool = True
    prefetches: bool = False  # what the epilogue will touch, while the tile is computed

    FORMER_KNOBS: ClassVar = {"depth": "block_k"}
    CHOICES: ClassVar = {
        "rows": (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14),
        "vectors": (1, 2, 3, 4, 6),
        "row_blocks": (*_COUNTS, *powers_of_two(2048, 1 << 30)),
        "panels": _COUNTS[:12],
        "block_k": _COUNTS[_COUNTS.index(8) :],
        "unroll": (1, 2, 4),
        "packs_left": (False, True),
        "packs_right": (False, True),
        "prefetches": (False, True),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        # Local memory must hold one panel of each operand, as a thread pool's scratch always does.
        has_room = target.capabilities.uses_thread_pool or target.local_bytes >= 30 << 10
        has_registers = target.capabilities.has_simd_registers
        return has_registers and has_room and isinstance(kernel.anchor, Contraction)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor, dtype = kernel.anchor_as(Contraction), sum_dtype(kernel)
        m, n = length_of(anchor.row), length_of(anchor.column)
        lanes, width = sum_lanes(n, dtype, target), panel_width(n, dtype, target)
        assert width is not None
        vectors = width // lanes
        rows = min(tile_rows(vectors, target), 8)
        block_k, packs_right = 32 * lanes, not _is_in_panels(kernel, width)
        if word_factors(kernel, target):
            packs_right = not is_prepacked(kernel, target, width)
        elif packs_right and m <= 6 * rows and _is_right_streamed(kernel, width):
            # So few row panels cannot repay packing. Memory is read fastest as a few long streams.
            block_k, packs_right = 16, False
        is_plain = target.capabilities.uses_thread_pool and not word_factors(kernel, target)
        if is_plain and vectors == 1 and n > lanes and target.vector_bytes == 32:
            # A tile of one vector loads for each multiply-add, so it spans several such panels.
            vectors = min((2, 3), key=lambda x: (-n % (x * lanes), x))
            rows, width = tile_rows(vectors, target), vectors * lanes
        is_large = length_of(anchor.batch) * m * n * dtype.itemsize > target.core_cache_bytes // 4
        first = cls(
            rows,
            vectors,
            1,
            1,
            block_k,
            1 if is_sse(target) else 2,
            _packs_left(kernel, lanes, target),
            packs_right,
            is_large,
        )
        cuts = [c for c in cls.CHOICES["row_blocks"] if c == 1 or m // 4096 <= c <= -(-m // rows)]
        shapes = itertools.product(
            cuts, (p for p in cls.CHOICES["panels"] if p < 2 * -(-n // width))
        )
        configs = (replace(first, row_blocks=down, panels=across) for down, across in shapes)
        counts = {m} if isinstance(anchor.row.extent, int) else {m, min(m, _FEW_ROWS)}
        return min(
            (c for c in configs if c.fits(kernel, target)),
            key=lambda c: math.prod(c._cost(kernel, target, count) for count in counts),
        )

    def _cost(self, kernel: Kernel, target: Target, rows: int) -> float:
        """The time that the busiest core takes for each element along K, in vector operations."""
        anchor, sizes = space_of(kernel, target), self.sizes(kernel, target)
        n, row_panels = length_of(anchor.column), -(-rows // self.rows)
        cuts = high(self.cuts(row_panels, sizes))
        height = -(-row_panels // cuts) * self.rows
        width = min(self.panels, -(-n // sizes.width)) * sizes.width
        blocks = length_of(anchor.batch) * cuts * -(-n // width)
        fill = width * sizes.block_k * sum_dtype(kernel).itemsize / max(target.core_cache_bytes, 1)
        reading = (12.0 if self.packs_left else 3.0) * height
        reading += width * (12 + 6 * fill if self.packs_right else 6)
        # Short runs through memory are much slower, in a large result as in a streamed operand.
        reading += 512 if sizes.block_k <= 16 else 0
        writing = (16 if self.prefetches and width < n else 0) / length_of(anchor.k)
        one = (height * width * (1 + writing) + reading) / sizes.lanes
        # Cores are not equally fast, so the last block tends to end late.
        return (-(-blocks // target.cores) + 0.1) * one * (1 if fill <= 0.5 else 1.2)

    def cuts(self, row_panels: Size, sizes: Sizes) -> Size:
        """Fewer row blocks, where a dynamic size would leave them too short to be worthwhile."""
        least = min(sizes.row_panels, 16 if self.packs_right else 2)
        return minimum(self.row_blocks, ceil_divide(row_panels, least))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        anchor = space_of(kernel, target)
        if not self.packs_left and not _is_left_plain(kernel):
            return False
        sizes = self.sizes(kernel, target)
        local = [reader.elements(sizes) for reader in self.readers(kernel, target, sizes)]
        local.append(kept_tiles(anchor, sizes) * self.rows * sizes.width)
        return (
            registers_for(self.rows, self.vectors) <= target.vector_registers
            and self.row_blocks <= -(-length_of(anchor.row) // self.rows)
            and sum(size * sum_dtype(kernel).itemsize + 64 for size in local) <= target.local_bytes
        )

    def sizes(self, kernel: Kernel, target: Target) -> Sizes:
        """K tiles are of equal size, and made of pieces that lie within the left operand's runs."""
        anchor = space_of(kernel, target)
        lanes = sum_lanes(length_of(anchor.column), sum_dtype(kernel), target)
        load = None if self.packs_left else plain_load(kernel, anchor.left)
        run = runs_of(load, anchor.k).length if load else anchor.k.extent
        is_whole, unit = run == anchor.k.extent, min(lanes, self.block_k)
        if not is_whole:
            unit = next(n for n in range(min(self.block_k, high(run)), 0, -1) if run % n == 0)
        units = -(-length_of(anchor.k) // unit)
        block_k = -(-units // -(-units // (self.block_k // unit))) * unit
        row_panels = -(-length_of(anchor.row) // (self.rows * self.row_blocks))
        piece = block_k if is_whole else unit
        return Sizes(lanes, self.rows, self.vectors, row_panels, self.panels, block_k, piece)

    def readers(
        self, kernel: Kernel, target: Target, sizes: Sizes
    ) -> tuple[type[Reader], type[Reader]]:
        left: type[Reader] = operands.LeftInPlace
        if self.packs_left:
            left = (
                operands.LeftBlock
                if _is_left_transposed(kernel, sizes.lanes)
                else operands.LeftRowPanel
            )
        if self.packs_right:
            return left, operands.RightPanels
        if is_prepacked(kernel, target, sizes.width):
            return left, PrepackedWords
        if target.capabilities.uses_thread_pool and _is_in_panels(kernel, sizes.width):
            return left, operands.RightPrepacked
        return left, operands.RightInPlace

    def build(self, frame: Frame) -> None:
        Blocks(self, frame).run()


def _is_left_plain(kernel: Kernel) -> bool:
    load = plain_load(kernel, kernel.anchor_as(Contraction).left)
    return load is not None and load.dtype is sum_dtype(kernel) and load.dtype.itemsize > 1


def _is_left_transposed(kernel: Kernel, lanes: int) -> bool:
    """Whether it is contiguous along M, for whole vectors of rows, and not along K."""
    anchor = kernel.anchor_as(Contraction)
    loads = kernel.loads(anchor.left)
    is_transposed = any(step_within(load.offset, anchor.row, lanes) == 1 for load in loads)
    return is_transposed and not is_contiguous(loads, anchor.k)


def _packs_left(kernel: Kernel, lanes: int, target: Target) -> bool:
    """Without indirect GEMM, padding that is read in place costs a test for each element."""
    load = plain_load(kernel, kernel.anchor_as(Contraction).left)
    is_tested = not target.capabilities.has_indirect_gemm and bool(load and load.valid)
    return is_tested or not _is_left_plain(kernel) or _is_left_transposed(kernel, lanes)


def _is_in_panels(kernel: Kernel, width: int) -> bool:
    anchor = kernel.anchor_as(Contraction)
    load = plain_load(kernel, anchor.right)
    if not load or load.valid or load.dtype is not sum_dtype(kernel):
        return False
    step = step_within(load.offset, anchor.k, anchor.k.extent)
    return step == width and step_within(load.offset, anchor.column, width) == 1


def _is_right_streamed(kernel: Kernel, width: int) -> bool:
    """Whether it is contiguous along N, and needs at most a conversion."""
    anchor = kernel.anchor_as(Contraction)
    value = kernel.values[anchor.right]
    load = plain_load(kernel, value.argument if isinstance(value, Convert) else anchor.right)
    return bool(load and not load.valid and step_within(load.offset, anchor.column, width) == 1)
