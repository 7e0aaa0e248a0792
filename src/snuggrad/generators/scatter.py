"""The scatter family. It needs no atomics, so the result is the same on every run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import uint32
from snuggrad.core.index import Size, ceil_divide, divide, high
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Scatter
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of, powers_of_two, round_down_power
from snuggrad.generators.frame import Frame, Point
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.ir import Value, lane


@dataclass(frozen=True)
class OwnedScatter(Config):
    """Rows of the result are divided among `owners`. Each reads all indices and applies its own."""

    lanes: int
    owners: int
    threads: int
    unroll: int = 1
    ballot: bool = False  # a subgroup tests one index per thread, and shares the hits as a mask

    FORMER_KNOBS: ClassVar = {"scouts": "ballot"}
    CHOICES: ClassVar = {
        "lanes": powers_of_two(1, 16),
        "owners": powers_of_two(1, 4096),
        "threads": powers_of_two(1, 256),
        "unroll": powers_of_two(1, 16),
        "ballot": (False, True),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return isinstance(kernel.anchor, Scatter)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Scatter)
        lanes = min(config.natural_lanes(kernel, target, anchor.column), 16)
        if target.capabilities.uses_thread_pool:
            return cls(
                lanes,
                min(round_down_power(target.cores), config.natural_tasks(kernel.points, target)),
                1,
            )
        room = 256 * target.cores * lanes // length_of(anchor.column)
        owners = round_down_power(min(room, length_of(anchor.step) // 8, 4096))
        threads = min(128, round_down_power(target.max_threads))
        with_ballot = cls(lanes, owners, threads, ballot=True)
        if owners >= 16 and with_ballot.fits(kernel, target):
            return with_ballot
        return cls(lanes, owners, threads, 16 if owners >= 16 else 1)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        if self.ballot and not (1 < target.subgroup <= min(self.threads, 32) and self.unroll == 1):
            return False
        return self.threads <= target.max_threads

    def build(self, frame: Frame) -> None:
        code, anchor = frame.code, frame.kernel.anchor_as(Scatter)
        together = code.target.subgroup if self.ballot else 1
        vectors = ceil_divide(anchor.column.extent, self.lanes * together) * together
        if code.target.capabilities.uses_thread_pool:
            owner, vector = code.launch(self.owners)[0], None
        else:
            groups = -(-high(vectors) * self.owners // self.threads)
            group, thread = code.launch(groups, self.threads)
            owner, vector = divide(group * self.threads + thread, vectors)
        steps = self._by_ballot(frame, owner) if self.ballot else self._serially(frame)
        for point in steps:
            with (
                code.when(*self._is_own(point, owner)),
                code.loop(vectors if vector is None else 1) as n,
            ):
                column = (n if vector is None else vector) * self.lanes + lane(self.lanes)
                _combine(point.moved({anchor.column: column}), anchor.op)

    def _is_own(self, point: Point, owner: Size) -> tuple[Size, Size]:
        column = point.kernel.anchor_as(Scatter).column
        row = point.index(point.kernel.stores[0].offset - column) // column.extent % self.owners
        return row - owner, owner - row

    def _serially(self, frame: Frame) -> Iterator[Point]:
        kernel, anchor = frame.kernel, frame.kernel.anchor_as(Scatter)
        with frame.code.loop(ceil_divide(anchor.step.extent, self.unroll)) as turn:
            # Most steps belong to another owner, so the time goes into the latency of their
            # indices.
            points = [frame.at({anchor.step: turn * self.unroll + n}) for n in range(self.unroll)]
            checked = [
                x for x in kernel.lookups.values() if anchor.column not in kernel.varies_with[x]
            ]
            for ref in (*(source for x in checked for source in kernel.sources[x]), *checked):
                for point in points:
                    point.value(ref)
            yield from points

    def _by_ballot(self, frame: Frame, owner: Size) -> Iterator[Point]:
        """The steps that belong to `owner`, in order, found with a subgroup-wide ballot."""
        code, step = frame.code, frame.kernel.anchor_as(Scatter).step
        width, own = code.target.subgroup, code.thread % code.target.subgroup

        def bit(number: Size) -> Value:
            return code.apply(Op.SHIFT_LEFT, 1, code.convert(code.position(number), uint32))

        with code.loop(ceil_divide(step.extent, width)) as turn:
            is_own = code.holds(self._is_own(frame.at({step: turn * width + own}), owner))
            found = code.select(is_own, bit(own), 0)
            for distance in powers_of_two(1, width // 2):
                found = code.apply(Op.OR, found, code.exchange(found, distance))
            with (
                code.when_true(code.less(0, found)),
                code.loop(width) as n,
                code.when_true(code.less(0, code.apply(Op.AND, found, bit(n)))),
            ):
                yield frame.at({step: turn * width + n})


def _combine(point: Point, op: Op) -> None:
    code, (store,) = point.code, point.kernel.stores
    memory, offset = point.frame.operands[store.operand], point.index(store.offset)
    value, valid = point.value(store.value), point.guards.values()
    if op is not Op.COPY:
        value = compute(code, op, code.load(memory, offset, valid), value)
    code.store(memory, offset, value, valid)
