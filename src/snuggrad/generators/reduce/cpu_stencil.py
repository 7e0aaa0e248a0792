"""Direct convolution and pooling on a CPU: a register tile whose outputs share their loads.

The tile runs along one digit of `outer`: pixels, or the output channels of a group. With the taps
along that digit unrolled, the builder's elimination of common subexpressions finds those loads.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from snuggrad.core.index import (
    Size,
    Var,
    ceil_divide,
    high,
    minimum,
    stride_along,
    variables,
)
from snuggrad.core.operators import identity
from snuggrad.core.shapes import product, unflatten
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Rows
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of, powers_of_two
from snuggrad.generators.cpu.strides import plain_load
from snuggrad.generators.frame import Frame
from snuggrad.generators.reduce.common import reduced, rounds_of
from snuggrad.generators.reduce.windows import Digits, digits_of, first_divisors, joined
from snuggrad.loops.ir import lane

MAX_UNROLLED = 192  # steps of all accumulators in the loop's body, which bounds the time to compile
_CHAINS = 8  # accumulators that it takes to hide the latency of an FMA


@dataclass(frozen=True)
class TiledStencil(Config):
    """A tile is `height` steps along one digit of `outer`, by `vectors` of rows."""

    lanes: int
    digit: int  # counted from the fastest
    height: int
    vectors: int
    tasks: int

    CHOICES: ClassVar = {
        "lanes": powers_of_two(2, 16),
        "digit": (0, 1, 2, 3),
        "height": (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14),
        "vectors": (1, 2, 3, 4),
        "tasks": config.TASKS,
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return target.capabilities.uses_thread_pool and digits_of(kernel) is not None

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        lanes = min(config.natural_lanes(kernel, target, kernel.anchor_as(Rows).row), 16)
        tasks = config.natural_tasks(kernel.points // 4, target)
        tiles = itertools.product(*(cls.CHOICES[x] for x in ("digit", "height", "vectors")))
        configs = (cls(lanes, digit, height, vectors, tasks) for digit, height, vectors in tiles)
        legal = (x for x in configs if x.fits(kernel, target))
        return min(legal, key=lambda x: x._cost(kernel, _digits(kernel)))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        digits, rows = _digits(kernel), length_of(kernel.anchor_as(Rows).row)
        if self.digit >= len(digits.outer):
            return False
        along, sums = digits.outer[~self.digit], self.height * self.vectors
        return (
            self.lanes * 4 <= max(target.vector_bytes, 8)
            and self.height <= length_of(along)
            and (self.height == 1 or along is digits.outer[0] or isinstance(along.extent, int))
            and (self.vectors - 1) * self.lanes < rows
            and sums <= target.vector_registers * 9 // 16
            and (sums == 1 or self._body(kernel, digits) <= MAX_UNROLLED)
        )

    def _unrolled(self, kernel: Kernel, digits: Digits) -> list[Var]:
        """Those that share loads: a sliding tap, and the channel in a group, which is a shuffle."""
        offset, row = digits.loads[0].offset, kernel.anchor_as(Rows).row
        sliding = digits.slides(digits.outer[~self.digit], self.height)
        taps = [sliding[0]] if sliding else []
        if 1 < next(first_divisors(offset, row), 1) < self.lanes:
            channels = (x for x in digits.column if stride_along(offset, x) == 1)
            taps += [x for x in channels if x not in taps and length_of(x) < self.lanes]
        return taps

    def _body(self, kernel: Kernel, digits: Digits) -> int:
        return (
            self.height * self.vectors * math.prod(map(length_of, self._unrolled(kernel, digits)))
        )

    def _cost(self, kernel: Kernel, digits: Digits) -> float:
        """In FMAs. A load costs about as much, and a tile at the end of an axis a whole one."""
        row, along, loaded = kernel.anchor_as(Rows).row, digits.outer[~self.digit], 0.0
        blocks = -(-length_of(row) // (self.lanes * self.vectors))
        sliding = digits.slides(along, self.height)
        for load in digits.loads:
            used, down = variables(load.offset), float(self.height)
            if sliding and load is digits.loads[0]:
                down = sliding[1] / length_of(sliding[0])
            loaded += (down if along in used else 1) * (2 * self.vectors if row in used else 1)
        step = max(self.height * self.vectors, _CHAINS) + loaded / 2
        if blocks > 1 and row in digits.tested:  # parts of lines, with masks that are not constant
            step += 2 * self.height
        tiles = -(-length_of(along) // self.height) / length_of(along)
        return step * tiles * blocks * (1 + self._body(kernel, digits) / 1024)

    def build(self, frame: Frame) -> None:
        frame = _with_plain_loads(frame)
        code, anchor, digits = frame.code, frame.kernel.anchor_as(Rows), _digits(frame.kernel)
        along, blocks = (
            digits.outer[~self.digit],
            ceil_divide(anchor.row.extent, self.lanes * self.vectors),
        )
        grid = [ceil_divide(x.extent, self.height if x is along else 1) for x in digits.outer]
        # A long row, such as one channel of a sound, is shared among tasks.
        cuts = 1 if high(product(grid)) >= self.tasks else min(self.tasks, high(blocks))

        def bound(position: Size, extent: Size) -> Size:
            return 0 if extent == 1 else code.bind(code.position(position), extent) + 0

        with config.spread(code, product(grid) * cuts, self.tasks) as item:
            *places, cut = unflatten(item, (*grid, cuts))
            at = dict(zip(digits.outer, map(bound, places, grid), strict=True))
            start = at[along] = at[along] * self.height
            if isinstance(along.extent, int):  # the last tile overlaps the one before it
                at[along] = minimum(start, along.extent - self.height)

            def tiles(at: dict[Var, Size]) -> None:
                first, stop = cut * blocks // cuts, (cut + 1) * blocks // cuts
                with code.loop(start=first, stop=stop) as block:
                    self._tile(frame, at, bound(block, blocks), overlap=start - at[along])

            # Most tiles meet no padding across them, and bounds then drop those tests.
            inner = {x: span for x in digits.outer if x is not along and (span := digits.inner(x))}
            ends = ((at[x] - span[0], span[-1] - at[x]) for x, span in inner.items())
            with code.when(*itertools.chain(*ends)):
                tiles(at | {x: bound(at[x] - y[0], len(y)) + y[0] for x, y in inner.items()})
            if inner:
                with code.otherwise():
                    tiles(at)

    def _tile(self, frame: Frame, at: dict[Var, Size], block: Size, overlap: Size) -> None:
        code, kernel, digits = frame.code, frame.kernel, _digits(frame.kernel)
        anchor, ((ref, reduction),) = kernel.anchor_as(Rows), rounds_of(kernel)[0].items()
        along, width = digits.outer[~self.digit], self.vectors * self.lanes
        across = [start + lane(self.lanes) for start in range(0, width, self.lanes)]

        def position(down: Size, row: Size) -> dict[Var, Size]:
            outer = joined(digits.outer, at | {along: at[along] + down})
            return {anchor.outer: outer, anchor.row: block * width + row}

        zero = identity(reduction.op, reduction.dtype)
        tile = itertools.product(range(self.height), across)
        sums = {place: code.register(zero, reduction.dtype, self.lanes) for place in tile}
        for column in self._columns(frame, digits):
            for place, total in sums.items():
                point = frame.at(position(*place) | {anchor.column: column})
                code.assign(total, reduced(point, reduction, code.read(total)))
        finished = code.local(reduction.dtype, self.height * width)  # so the epilogue is a loop
        for (down, row), total in sums.items():
            code.store(finished, down * width + row, code.read(total))
        with code.loop(start=overlap, stop=self.height) as step:
            for row in across:
                known = {ref: code.load(finished, step * width + row)}
                frame.at(position(step, row), known).store(kernel.stores)

    def _columns(self, frame: Frame, digits: Digits) -> Iterator[Size]:
        """The columns of one turn of the loops. Digits that padding depends on change slowest."""
        unrolled = self._unrolled(frame.kernel, digits)[::-1]
        looped = sorted(
            set(digits.column) - set(unrolled), key=lambda x: (x not in digits.tested, x.name)
        )
        with contextlib.ExitStack() as loops:
            at = {x: loops.enter_context(frame.code.loop(x.extent)) for x in looped}
            for steps in itertools.product(*(range(length_of(x)) for x in unrolled)):
                yield joined(digits.column, at | dict(zip(unrolled, steps, strict=True)))


def _digits(kernel: Kernel) -> Digits:
    digits = digits_of(kernel)
    assert digits is not None
    return digits


def _with_plain_loads(frame: Frame) -> Frame:
    """Zero padding becomes the mask of a load, and takes no select after it."""
    kernel, frame = frame.kernel, copy.copy(frame)
    values = tuple(plain_load(kernel, ref) or x for ref, x in enumerate(kernel.values))
    frame.kernel = replace(kernel, values=values)
    return frame
