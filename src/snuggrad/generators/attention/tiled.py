"""FlashAttention on any GPU, forward and backward, in float32 with no tensor cores (SIMT)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import float32
from snuggrad.core.index import Size, Var, divide
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Attention, Kernel
from snuggrad.generators.attention.gpu_common import (
    Addition,
    RowBlock,
    accumulator_count,
    is_key_block,
)
from snuggrad.generators.attention.operands import is_backward, is_whole
from snuggrad.generators.attention.warp import WarpAttention
from snuggrad.generators.config import Config, first_fitting, length_of, round_up_power, unless_idle
from snuggrad.generators.frame import Frame
from snuggrad.generators.gpu.group_reduce import GroupReducer
from snuggrad.loops.ir import Memory, Register, Value, lane

RUN = 4  # floats in one access, and the padding after each row against bank conflicts


def _wastes_little(tile: int, length: int) -> bool:
    return tile <= max(round_up_power(length), 16) and (tile <= 32 or -length % tile <= length / 4)


@dataclass(frozen=True)
class TiledAttention(Config):
    """Threads form a grid. Each has a few rows, and in those a few scores and a few features."""

    down: int
    across: int
    thread_rows: int
    thread_columns: int

    ALLOWS_DEPENDENT_LAUNCH: ClassVar = False
    CHOICES: ClassVar = {
        "down": (4, 8, 16, 32),
        "across": (4, 8, 16, 32),
        "thread_rows": (1, 2, 4, 8),
        "thread_columns": (1, 2, 4, 8),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return (
            not target.capabilities.uses_thread_pool
            and is_whole(kernel)
            and not WarpAttention.applies(kernel, target)
        )

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        """The largest tile that wastes little, and leaves every core enough threads."""
        anchor = kernel.anchor_as(Attention)
        sides = length_of(anchor.query), length_of(anchor.key)
        rows, columns = sides[::-1] if is_key_block(kernel) else sides

        def is_good(c: TiledAttention) -> bool:
            height, block = c.down * c.thread_rows, c.across * c.thread_columns
            groups = length_of(anchor.batch) * -(-rows // height)
            # OpenCL tells only what one work-group may take, and not what a core has.
            resident = max(target.local_bytes, 96 << 10) // c.local_bytes(kernel, target)
            return (
                _wastes_little(height, rows)
                and _wastes_little(block, columns)
                and c.width(kernel) < length_of(anchor.feature) + 32
                and (groups >= target.cores or height <= 16)
                and (resident >= 2 or resident * c.down * c.across >= min(256, target.max_threads))
            )

        shapes = [(16, 8, 4, 8), (16, 16, 4, 4), (16, 8, 4, 4), (16, 16, 4, 2), (8, 8, 4, 4)]
        shapes += [(16, 8, 2, 4), (16, 16, 2, 2), (8, 8, 4, 2)]
        if length_of(anchor.batch) * -(-rows // 16) <= target.cores and not is_backward(kernel):
            shapes += [(8, 16, 2, 8), (8, 16, 2, 4)]  # a work-group has a core to itself
        shapes += [(8, 8, 2, 2), (8, 16, 2, 1), (4, 8, 2, 1)]
        fitting = [c for shape in shapes if (c := cls(*shape)).fits(kernel, target)]
        smallish = (c for c in fitting if c.down * c.thread_rows <= 16)
        return first_fitting(itertools.chain(filter(is_good, fitting), smallish), kernel, target)

    def width(self, kernel: Kernel) -> int:
        step = RUN * self.across
        return -(-length_of(kernel.anchor_as(Attention).feature) // step) * step

    def local_bytes(self, kernel: Kernel, target: Target) -> int:
        height, block = self.down * self.thread_rows, self.across * self.thread_columns
        floats = ((1 + is_backward(kernel)) * height + 2 * block) * (self.width(kernel) + RUN)
        floats += accumulator_count(kernel) * height * (block + RUN)
        floats += height * self.across if self.across > target.subgroup else 0
        return 4 * floats + 512

    def fits(self, kernel: Kernel, target: Target) -> bool:
        threads = self.down * self.across
        sums = accumulator_count(kernel) * self.width(kernel) // self.across
        scores = (1 + is_backward(kernel)) * self.thread_columns
        registers = self.thread_rows * (sums + scores + RUN + 2) + 40
        return (
            target.subgroup <= threads <= target.max_threads
            and registers <= min(224, 65536 // threads)
            and self.local_bytes(kernel, target) <= target.local_bytes
        )

    def build(self, frame: Frame) -> None:
        row_block = _TiledRowBlock(self, frame)
        with unless_idle(frame.code, row_block.room):
            target = frame.code.target
            row_block.skip_hidden_blocks(
                target.local_bytes - self.local_bytes(frame.kernel, target)
            )
            row_block.run()


class _TiledRowBlock(RowBlock):
    score_run, sum_run = 1, RUN

    def __init__(self, knobs: TiledAttention, frame: Frame) -> None:
        self.knobs, self.width, self.own_rows = knobs, knobs.width(frame.kernel), knobs.thread_rows
        super().__init__(frame, knobs.down * self.own_rows, knobs.across * knobs.thread_columns)
        code, self.pitch = self.code, self.width + RUN
        self.score_lanes = self.own_rows * knobs.thread_columns
        self.sum_lanes = self.own_rows * self.width // knobs.across
        self.y, self.x = divide(code.thread + 0, knobs.across)
        self.resident = {
            x: code.local(float32, self.height * self.pitch) for x in self.resident_names
        }
        self.streamed = {
            x: code.local(float32, self.block * self.pitch) for x in self.streamed_names
        }
        size = self.height * (self.block + RUN)
        self.weights = [code.local(float32, size) for _ in range(accumulator_count(frame.kernel))]
        self.reducer = GroupReducer(code, knobs.across, 1)

    def launch(self, groups: int) -> Size:
        return self.code.launch(groups, self.knobs.down * self.knobs.across)[0]

    def own_row(self, number: Size) -> Size:
        return number * self.knobs.down + self.y

    def own_column(self, number: Size) -> Size:
        return number * self.knobs.across + self.x

    def own_features(self) -> list[Size]:
        step = RUN * self.knobs.across
        return [first + self.x * RUN + lane(RUN) for first in range(0, self.width, step)]

    def rows_nearby(self) -> tuple[Size, Size]:
        return 0, self.height - 1

    def over_row(self, value: Value, is_maximum: bool) -> Value:
        return self.reducer.combine(Op.MAXIMUM if is_maximum else Op.ADD, value)

    def start(self) -> None:
        self.fill(self.resident, self.row, self.top, self.height)

    def fill(self, tiles: dict[str, Memory], axis: Var, first: Size, lines: int) -> None:
        code, down = self.code, self.knobs.down
        steps, is_keys = -(-lines // down), axis is self.anchor.key
        # The lines that a thread takes from one page share a look at the table.
        shared = math.gcd(self.pages.size, lines) if is_keys else 1
        run = shared // down if shared % down == 0 else 1
        with code.loop(steps // run, unroll=max(min(steps, 4) // run, 1)) as outer:
            top = outer * run * down + self.y
            page = self.pages.of(self.batch, first + top) if is_keys else None
            with code.loop(run, unroll=min(run, 4)) as step:
                line = top + step * down
                place, room = (self.batch, first + line), self.key_room(axis, first + line)
                values = [
                    (memory, feature, self.parts.features(name, *place, feature, page, room))
                    for name, memory in tiles.items()
                    for feature in self.own_features()
                ]
                for memory, feature, value in values:
                    code.store(memory, line * self.pitch + feature, value, [lines - 1 - line])

    def products(self, step: Size) -> list[Register]:
        code, rows, columns = self.code, self.own_rows, self.knobs.thread_columns
        self.fill(self.streamed, self.column, self.left(step), self.block)
        code.barrier()
        products = [code.register(0, float32, rows * columns) for _ in self.resident]
        with code.loop(-(-length_of(self.anchor.feature) // RUN), unroll=2) as run:
            feature = run * RUN + lane(RUN)
            for total, resident, streamed in zip(
                products, self.resident.values(), self.streamed.values(), strict=False
            ):
                lefts = [
                    code.load(resident, self.own_row(n) * self.pitch + feature) for n in range(rows)
                ]
                rights = [
                    code.load(streamed, self.own_column(n) * self.pitch + feature)
                    for n in range(columns)
                ]
                for k in range(RUN):
                    left = code.shuffle(lefts, [n % rows * RUN + k for n in range(total.lanes)])
                    right = code.shuffle(rights, [n // rows * RUN + k for n in range(total.lanes)])
                    code.assign(total, code.multiply_add(left, right, code.read(total)))
        return products

    def accumulate(self, step: Size, additions: Sequence[Addition]) -> None:
        """Scores pass through local memory, since a thread's features need its whole rows."""
        code, rows, pitch = self.code, self.own_rows, self.block + RUN
        if not additions:
            code.barrier()
            return
        for (_, scores, _), memory in zip(additions, self.weights, strict=True):
            across, down = divide(lane(scores.lanes) + 0, rows)
            code.store(memory, self.own_row(down) * pitch + self.own_column(across), scores)
        code.barrier()
        with code.loop(self.block // RUN, unroll=2) as run:
            for (total, _, tile), memory in zip(additions, self.weights, strict=True):
                streamed, lanes = list(self.streamed.values())[tile], range(total.lanes)
                column = run * RUN + lane(RUN)
                lefts = [code.load(memory, self.own_row(n) * pitch + column) for n in range(rows)]
                for k in range(RUN):
                    line = (run * RUN + k) * self.pitch
                    rights = [code.load(streamed, line + x) for x in self.own_features()]
                    left = code.shuffle(lefts, [n // RUN % rows * RUN + k for n in lanes])
                    right = code.shuffle(rights, [n // (RUN * rows) * RUN + n % RUN for n in lanes])
                    code.assign(total, code.multiply_add(left, right, code.read(total)))
        code.barrier()

    def store(self, part: str, sums: Value) -> None:
        places = itertools.product(self.own_features(), range(self.own_rows))
        for number, (feature, row) in enumerate(places):
            value = self.code.shuffle([sums], range(number * RUN, (number + 1) * RUN))
            self.parts.store(part, value, self.batch, self.top + self.own_row(row), feature)
