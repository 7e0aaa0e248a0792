"""FlashAttention on a CPU, forward and backward: one block of scores at a time, in cache.

A vector holds adjacent queries. So the online softmax needs no horizontal reduction, keys and
values are never transposed, and only the number of queries has to be padded to whole vectors.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.index import Size, ceil_divide, divide, minimum, within
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.bounds import Range, Span, bounds_of
from snuggrad.generators.attention.cpu_decode import CpuDecoding, DecodingTask
from snuggrad.generators.attention.cpu_panels import GIVEN, Pair, Panels, RegisterTile
from snuggrad.generators.attention.cpu_scores import Scores
from snuggrad.generators.attention.operands import (
    Parts,
    is_backward,
    is_whole,
    stores_by_part,
)
from snuggrad.generators.attention.pages import CACHED
from snuggrad.generators.config import Config, length_of, spread
from snuggrad.generators.cpu.register_tile import registers_for, step_cost
from snuggrad.generators.frame import Frame, across_lanes

_SPARE_BYTES = 64 << 10  # of local memory, for a `DecodingTask`


@dataclass(frozen=True)
class BlockedAttention(Config):
    """A query block is packed once. Each key block is packed, and multiplied with all its panels.

    A task takes one query block, or for the gradients of keys and values one key block, or for all
    three gradients a whole head, or for that of the bias one of each block in several heads. So no
    two write to one place, and results are deterministic.
    """

    rows: int  # of the register tile: keys or features
    vectors: int  # across the register tile, which is as wide as a panel of queries
    query_panels: int  # in a query block
    tiles: int  # register tiles down a key block
    unroll: int

    FORMER_KNOBS: ClassVar = {"strips": "query_panels"}
    CHOICES: ClassVar = {
        "rows": (2, 3, 4, 5, 6, 8, 12),
        "vectors": (1, 2, 3, 4),
        "query_panels": (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32),
        "tiles": (2, 4, 6, 8, 11, 16, 22, 32, 43, 64),
        "unroll": (1, 2, 4),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return target.capabilities.uses_thread_pool and is_whole(kernel)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor, lanes = kernel.anchor_as(Attention), target.vector_bytes // 4
        heads, queries, keys = map(length_of, (anchor.batch, anchor.query, anchor.key))
        if "stop" in dict(anchor.operands):  # keys that nobody sees must not change the rounding
            keys = 3 << 10

        def tile_cost(tile: tuple[int, int]) -> float:
            rows, vectors = tile
            return -(-queries // (vectors * lanes)) * -(-keys // rows) * step_cost(rows, vectors)

        shapes = itertools.product((4, 6, 8, 12), cls.CHOICES["vectors"])
        rows, vectors = min(
            (t for t in shapes if registers_for(*t) <= target.vector_registers), key=tile_cost
        )
        width = vectors * lanes

        def cost(c: Self) -> float:
            """The busiest core's panels, with the overhead of each query block and key block."""
            query_panels = -(-queries // width)
            query_blocks = -(-query_panels // c.query_panels)
            one = (min(c.query_panels, query_panels) * width + 24) * (1 + 8 / (c.tiles * rows))
            return (-(-heads * query_blocks // target.cores) + 0.5) * one

        heights = (n for n in cls.CHOICES["query_panels"] if n * width <= 512)
        depths = (n for n in cls.CHOICES["tiles"] if n * rows <= 264)
        configs = (cls(rows, vectors, *x, 2) for x in itertools.product(heights, depths))
        return next(c for c in sorted(configs, key=cost) if c.fits(kernel, target))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        sizes = self.local_sizes(kernel, target.vector_bytes // 4).values()
        nbytes = sum(4 * lines * pitch + 64 for lines, pitch in sizes) + _SPARE_BYTES
        return (
            registers_for(self.rows, self.vectors) <= target.vector_registers
            and nbytes <= target.local_bytes
        )

    def local_sizes(self, kernel: Kernel, lanes: int) -> dict[str, tuple[int, int]]:
        """For each matrix in local memory, its rows and their pitch. `.T` means transposed."""
        anchor, parts = kernel.anchor_as(Attention), stores_by_part(kernel).keys()
        width, block = self.vectors * lanes, self.tiles * self.rows
        padded = -(-length_of(anchor.feature) // lanes) * lanes
        pitch = padded + lanes  # padding against conflicts in the cache
        transposed, scores = (self.query_panels * padded, width), (block + lanes, width)
        sizes = {"query.T": transposed, "total.T": transposed, "scores": scores}
        sizes |= dict.fromkeys(("key", "value"), (block, pitch)) | {"square": (lanes, lanes)}
        sizes |= dict.fromkeys(("sums", *GIVEN), (self.query_panels, width))
        sizes |= {name: scores for name, _ in anchor.operands if name in ("mask", "gate")}
        if is_backward(kernel):
            sizes |= {"gradient.T": transposed, "of scores": scores}
            sizes |= {"slopes": scores} if anchor.softcap else {}
        if "bias" in parts:
            sizes["of bias"] = self.query_panels * (block + lanes), width
        if parts & {"key", "value"}:
            owned = -(-length_of(anchor.key) // block) * block if "query" in parts else block
            sizes |= dict.fromkeys(("query", "gradient"), (self.query_panels * width, pitch))
            sizes |= dict.fromkeys(("of key", "of value"), (owned, padded))
        return sizes

    def build(self, frame: Frame) -> None:
        code, anchor = frame.code, frame.kernel.anchor_as(Attention)
        parts, width = (
            stores_by_part(frame.kernel).keys(),
            self.vectors * code.target.vector_bytes // 4,
        )
        query_blocks = ceil_divide(anchor.query.extent, self.query_panels * width)
        key_blocks = ceil_divide(anchor.key.extent, self.tiles * self.rows)
        owners: Size = anchor.batch.extent
        pieces = query_blocks
        if "bias" in parts:
            owners, pieces = anchor.split.extent, query_blocks * key_blocks
        elif not parts.isdisjoint(CACHED):
            pieces = 1 if "query" in parts else key_blocks
        tasks = 1 if frame.kernel.points < 1 << 16 else 32 * code.target.cores
        with spread(code, owners * pieces, tasks) as item:
            owner, piece = divide(item, pieces)
            task = _Task(self, frame, within(owner, owners))
            if "bias" in parts:
                task.sum_bias_gradient(*divide(piece, key_blocks))
            else:
                task.run(piece)


class _Task:
    """Key blocks start at multiples of their size, so no query's result depends on another's."""

    def __init__(self, knobs: BlockedAttention, frame: Frame, batch: Size) -> None:
        self.knobs, self.code, self.parts = knobs, frame.code, Parts(frame)
        sizes = knobs.local_sizes(frame.kernel, frame.code.target.vector_bytes // 4)
        tile = RegisterTile(knobs.rows, knobs.vectors, knobs.unroll)
        self.panels, self.anchor = Panels(self.parts, batch, tile, sizes), self.parts.anchor
        self.width, self.block = self.panels.width, knobs.tiles * knobs.rows

    def run(self, piece: Size) -> None:
        code, anchor, panels = self.code, self.anchor, self.panels
        height, owned = self.knobs.query_panels * self.width, Range(0, anchor.key.extent)
        query_blocks = ceil_divide(anchor.query.extent, height)
        if not panels.summed:
            with self.unless_few_queries():  # the query blocks with the most keys go first
                self.take_query_block((query_blocks - 1 - piece) * height, owned)
            return
        if "query" not in self.parts.stores:
            owned = owned.cut_to(piece * self.block, (piece + 1) * self.block)
        count = owned.stop - owned.first
        with code.loop(panels.in_tiles(count)) as line, code.loop(panels.chunks) as chunk:
            for part in panels.summed:
                panels.local[f"of {part}"][line, chunk] = 0
        with code.loop(query_blocks) as query_block:
            self.take_query_block(query_block * height, owned)
        with code.loop(count) as line, code.loop(panels.chunks) as chunk:
            for part in panels.summed:
                total = panels.local[f"of {part}"][line, chunk]
                total = self.parts.rescaled(total) if part == "value" else total
                key = within(owned.first + line, anchor.key.extent)
                self.parts.store(part, total, panels.batch, key, panels.along(chunk))

    def sum_bias_gradient(self, query_block: Size, key_block: Size) -> None:
        code, panels, lanes, owner = self.code, self.panels, self.panels.lanes, self.panels.batch
        top, start = query_block * self.knobs.query_panels * self.width, key_block * self.block
        owned = Range(0, self.anchor.key.extent).cut_to(start, start + self.block)
        query_panels, squares = self.panels_from(top), ceil_divide(owned.stop - start, lanes)
        with code.loop(query_panels) as panel, code.loop(squares * lanes) as line:
            for column in range(self.knobs.vectors):
                panels.of_bias(panel)[line, column] = 0
        with self.parts.heads_summed_in(owner) as head, code.when(self.anchor.batch.top - head):
            panels.batch = within(head, self.anchor.batch.extent)
            self.take_query_block(top, owned)
        with code.loop(query_panels * self.knobs.vectors) as n, code.loop(squares) as square:
            panel, vector = divide(n, self.knobs.vectors)
            key, total = start + panels.along(square), panels.of_bias(panel).below(square * lanes)
            panels.local["square"].transpose(
                lambda line: total[line, vector],
                lambda row, x: self.parts.store_bias(
                    x, owner, top + n * lanes + row, key, only_if=[owned.stop - 1 - key]
                ),
            )

    def panels_from(self, top: Size) -> Size:
        """How many panels the query block at `top` has."""
        left = ceil_divide(self.anchor.query.extent - top, self.width)
        return minimum(self.knobs.query_panels, left)

    def unless_few_queries(self) -> contextlib.AbstractContextManager[None]:
        """A dynamic length may leave most of a panel empty. Then the queries go one at a time."""
        code, queries, few = self.code, self.anchor.query.extent, self.width // 4
        if self.panels.is_backward or self.anchor.dropout or isinstance(queries, int):
            return contextlib.nullcontext()
        task = DecodingTask(CpuDecoding(heads=1, block=64), self.parts.frame, few)
        with code.when(few - queries):
            task.run(self.panels.batch, split=0)
        return code.when(queries - few - 1)

    def keys_seen(self, top: Size, query_panels: Size) -> Range:
        """From the first key that any query of those panels sees, to the last."""
        code, parts, panels = self.code, self.parts, self.panels
        stop = parts.keys_seen(top + query_panels * self.width - 1)
        if not parts.is_bounded:
            return Range(0, stop)
        span = Span(code, panels.lanes)
        with code.loop(query_panels * self.knobs.vectors) as vector:
            span.add(*bounds_of(parts, panels.batch, top + panels.along(vector)))
        keys = span.total(functools.partial(across_lanes, code), self.anchor.key.extent)
        return keys.cut_to(0, stop)

    def take_query_block(self, top: Size, owned: Range) -> None:
        """Attend from the query block at `top` to the `owned` keys."""
        code, panels, query_panels = self.code, self.panels, self.panels_from(top)
        keys = self.keys_seen(top, query_panels).cut_to(owned.first, owned.stop)
        has_total = not self.parts.stores.keys().isdisjoint(("result", "query"))
        with code.when(
            *([keys.stop - keys.first - 1] if panels.is_backward and not has_total else [])
        ):
            with code.loop(query_panels) as panel:
                panels.begin_panel(panel, top + panel * self.width)
            with code.loop(ceil_divide(keys.stop, self.block), keys.first // self.block) as block:
                start = block * self.block
                packed = keys.cut_to(start, start + self.block)
                with code.when(packed.stop - packed.first - 1):
                    panels.pack_keys(start, packed)
                    with code.loop(query_panels) as panel:
                        self.take_pair(panel, top + panel * self.width, start, packed, owned)
            with code.loop(query_panels) as panel:
                panels.end_panel(panel, top + panel * self.width)

    def take_pair(self, panel: Size, query: Size, start: Size, packed: Range, owned: Range) -> None:
        """A panel, and the keys that it sees of those that are `packed` in the block at `start`."""
        keys, rows = self.keys_seen(query, 1).cut_to(packed.first, packed.stop), self.knobs.rows
        line = (keys.first - start) // rows * rows if self.parts.is_bounded else 0
        pair = Pair(panel, query, line, start + line, keys.stop - start - line)
        scores = Scores(self.panels, pair)
        with self.code.when(keys.stop - keys.first - 1), scores.computed():
            if self.panels.is_backward:
                scores.backward(pair.key - owned.first)
            else:
                scores.forward()
