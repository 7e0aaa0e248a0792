"""Which resident blocks each work-group of `HopperAttention` takes, and in what order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from snuggrad.core.index import Size, Var, ceil_divide, divide, high
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.fusion.paging import page_size
from snuggrad.generators.attention.gpu_common import is_key_block, sums_heads
from snuggrad.generators.attention.operands import at_least
from snuggrad.generators.config import length_of
from snuggrad.generators.frame import Frame


def axes_of(kernel: Kernel) -> tuple[Var, Var]:
    """The resident one, and the streamed one."""
    anchor = kernel.anchor_as(Attention)
    return (anchor.key, anchor.query) if is_key_block(kernel) else (anchor.query, anchor.key)


def is_uneven(kernel: Kernel) -> bool:
    """Whether some resident blocks see far more than others, as under a causal mask."""
    anchor = kernel.anchor_as(Attention)
    is_limited = anchor.diagonal is not None or "stop" in dict(anchor.operands)
    return is_limited and not sums_heads(kernel)


def is_balanced(kernel: Kernel, target: Target) -> bool:
    """Whether tiles that are dealt out beforehand, to persistent work-groups, share the work well.

    Otherwise the hardware does better, since it gives each tile to the first core that is free.
    """
    refs, (row, column) = dict(kernel.anchor_as(Attention).operands), axes_of(kernel)
    has_matrix_bias = "bias" in refs and {row, column} <= kernel.varies_with[refs["bias"]]
    may_skip_much = "stop" in refs or (has_matrix_bias and length_of(column) >= 1024)
    return sums_heads(kernel) or (not may_skip_much and _section_count(kernel, target) in (None, 1))


def _section_count(kernel: Kernel, target: Target) -> int | None:
    """Sections of heads whose streamed operands stay in the L2 cache, but still fill the device."""
    if not is_uneven(kernel):
        return None
    anchor, (row, column) = kernel.anchor_as(Attention), axes_of(kernel)
    streamed = dict(anchor.operands)["key" if column is anchor.key else "query"]
    sharing = page_size([x.offset for x in kernel.loads(streamed)], anchor.batch)  # grouped heads
    heads = length_of(anchor.batch)
    nbytes = 4 * -(-heads // sharing) * length_of(column) * length_of(anchor.feature)
    waves = heads * length_of(row) // (128 * target.cores)
    return max(min(-(-nbytes // max(target.cache_bytes * 2 // 3, 1)), waves // 2, heads), 1)


class Schedule:
    """A tile is one resident block of one head.

    Uneven tiles go longest first across a whole section of heads, so that the kernel ends with
    short ones. Even tiles go head by head.
    """

    def __init__(self, frame: Frame, heads: Size, row_blocks: Size) -> None:
        self.code, self.heads, self.row_blocks = frame.code, heads, row_blocks
        self.rows = axes_of(frame.kernel)[0].extent  # if there are none, nothing may be fetched
        sections = _section_count(frame.kernel, frame.code.target)
        self.section = at_least(ceil_divide(heads, sections), 1) if sections else None
        padded = self.section * sections if self.section and sections else heads
        self.tiles = padded * row_blocks

    @contextlib.contextmanager
    def each_tile(self) -> Iterator[tuple[Size, Size]]:
        """A loop over this work-group's tiles. It gives the head, and the number of the block."""
        code, groups = self.code, self.code.group.high + 1
        turns = 1 if groups >= high(self.tiles) else ceil_divide(self.tiles, groups)
        with code.loop(turns) as turn:
            # Every other turn runs backwards, which evens out tiles that get shorter and shorter.
            tile = turn * groups + code.group + turn % 2 * (groups - 1 - 2 * code.group)
            with code.when(self.tiles - 1 - tile, self.rows - 1):
                head, block = self._place(self._bound(tile, self.tiles))
                with code.when(self.heads - 1 - head):
                    yield self._bound(head, self.heads), self._bound(block, self.row_blocks)

    def _place(self, tile: Size) -> tuple[Size, Size]:
        if self.section is None:
            # Padding hides the same blocks of many heads. They must not all go to one work-group.
            head = tile // self.row_blocks
            return head, (tile + head) % self.row_blocks
        rest, head = divide(tile, self.section)
        section, block = divide(rest, self.row_blocks)
        return section * self.section + head, block

    def _bound(self, index: Size, extent: Size) -> Size:
        return self.code.bind(self.code.position(index), extent) + 0
