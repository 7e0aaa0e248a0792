"""The scatter family. It needs no atomics, so the result is the same on every run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.dtypes import bool_, int64, uint32
from snuggrad.core.index import Size, ceil_divide, divide, high
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Apply, Kernel, Literal, Ref, Scatter
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of, powers_of_two, round_down_power
from snuggrad.generators.frame import Frame, Point
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.builder import Builder
from snuggrad.loops.ir import Value, lane

GOLDEN = 2654435761  # 2**32 over the golden ratio, for Fibonacci hashing
BALLOTS = 4  # whose indices are loaded at once

Batch = list[tuple[Point, Value]]  # steps in order, each with whether it is this owner's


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
        room = 1024 * target.cores * lanes // length_of(anchor.column)
        owners = round_down_power(min(room, length_of(anchor.step) // 2, 4096))
        threads = min(128, round_down_power(target.max_threads))
        with_ballot = cls(lanes, owners, threads, 1 if anchor.op is Op.COPY else 8, ballot=True)
        if owners >= 16 and with_ballot.fits(kernel, target):
            return with_ballot
        return cls(lanes, owners, threads, 16 if owners >= 16 else 1)

    def fits(self, kernel: Kernel, target: Target) -> bool:
        if self.ballot and not self.unroll <= target.subgroup <= min(self.threads, 32):
            return False
        return self.threads <= target.max_threads and (target.subgroup > 1 or not self.ballot)

    def build(self, frame: Frame) -> None:
        if frame.code.target.capabilities.uses_thread_pool:
            self._by_rows(frame)
        else:
            self._by_vectors(frame)

    def _by_rows(self, frame: Frame) -> None:
        """An owner is one task, which applies whole rows."""
        code, column = frame.code, frame.kernel.anchor_as(Scatter).column
        for batch in self._serially(frame, code.launch(self.owners)[0]):
            for point, is_own in batch:
                with code.when_true(is_own), code.loop(ceil_divide(column.extent, self.lanes)) as n:
                    _combine(point.moved({column: n * self.lanes + lane(self.lanes)}))

    def _by_vectors(self, frame: Frame) -> None:
        """An owner has a thread for each vector of a row.

        A row that many steps hit, such as a common token's, is a serial chain. So its values are
        loaded a batch at a time, and its total stays in registers.
        """
        code, anchor = frame.code, frame.kernel.anchor_as(Scatter)
        (store,), together = frame.kernel.stores, code.target.subgroup if self.ballot else 1
        vectors = ceil_divide(anchor.column.extent, self.lanes * together) * together
        group, thread = code.launch(-(-high(vectors) * self.owners // self.threads), self.threads)
        owner, vector = divide(group * self.threads + thread, vectors)
        last_row = code.register(-1, int64)
        total = code.register(0, frame.operands[store.operand].dtype, self.lanes)
        for batch in (self._by_ballot if self.ballot else self._serially)(frame, owner):
            points = []
            for step, is_own in batch:
                points.append(step.moved({anchor.column: vector * self.lanes + lane(self.lanes)}))
                points[-1].guards[anchor.step] = _as_guard(code, is_own)
                points[-1].index(store.offset), points[-1].value(store.value)
            for point, (_, is_own) in zip(points, batch, strict=True):
                with code.when_true(is_own):
                    del point.guards[anchor.step]
                    row = code.position(_row(point))
                    is_held = code.equal(row, code.read(last_row))
                    code.assign(total, _combine(point, (is_held, code.read(total))))
                    code.assign(last_row, row)

    def _is_own(self, point: Point, owner: Size) -> Value:
        """Rows are hashed, since those of one call often differ by a multiple of a power of two."""
        mixed = _row(point) % (1 << 31) * GOLDEN % (1 << 32) // ((1 << 32) // self.owners)
        is_own = point.code.holds((mixed - owner, owner - mixed, *point.guards.values()))
        is_own = is_own or point.code.literal(True, bool_)
        if (adds_zero := _adds_zero(point.kernel)) is None:
            return is_own
        return point.code.select(point.value(adds_zero), False, is_own)

    def _serially(self, frame: Frame, owner: Size) -> Iterator[Batch]:
        kernel, anchor = frame.kernel, frame.kernel.anchor_as(Scatter)
        with frame.code.loop(ceil_divide(anchor.step.extent, self.unroll)) as turn:
            points = [frame.at({anchor.step: turn * self.unroll + n}) for n in range(self.unroll)]
            _look_up_together(kernel, points)
            yield [(point, self._is_own(point, owner)) for point in points]

    def _by_ballot(self, frame: Frame, owner: Size) -> Iterator[Batch]:
        """The steps that belong to `owner`, in order, found with subgroup-wide ballots."""
        code, step = frame.code, frame.kernel.anchor_as(Scatter).step
        width, own = code.target.subgroup, code.thread % code.target.subgroup
        count = min(BALLOTS, -(-high(step.extent) // width))

        def shifted(op: Op, bits: Value | int, distance: Size) -> Value:
            return code.apply(op, bits, code.convert(code.position(distance), uint32))

        with code.loop(ceil_divide(step.extent, width * count)) as turn:
            points = [frame.at({step: (turn * count + n) * width + own}) for n in range(count)]
            _look_up_together(frame.kernel, points)
            bit = shifted(Op.SHIFT_LEFT, 1, own)
            masks = [code.select(self._is_own(point, owner), bit, 0) for point in points]
            for distance in powers_of_two(1, width // 2):
                masks = [code.apply(Op.OR, x, code.exchange(x, distance)) for x in masks]
            with code.loop(count) as part:
                found = masks[0]
                for n, mask in enumerate(masks[1:], 1):
                    found = code.select(code.holds([part - n]), mask, found)
                with code.when_true(code.less(0, found)), code.loop(width // self.unroll) as run:
                    bits = shifted(Op.SHIFT_RIGHT, found, run * self.unroll)
                    first = (turn * count + part) * width + run * self.unroll

                    def has(wanted: int) -> Value:
                        return code.less(0, code.apply(Op.AND, bits, wanted))

                    with code.when_true(has((1 << self.unroll) - 1)):
                        yield [
                            (frame.at({step: first + n}), has(1 << n)) for n in range(self.unroll)
                        ]


def _row(point: Point) -> Size:
    column = point.kernel.anchor_as(Scatter).column
    return point.index(point.kernel.stores[0].offset - column) // column.extent


def _adds_zero(kernel: Kernel) -> Ref | None:
    """A condition under which a whole step adds zero, as a padding token's gradient does."""
    anchor = kernel.anchor_as(Scatter)
    match kernel.values[kernel.unchecked(kernel.stores[0].value)]:
        case Apply(op=Op.WHERE, arguments=(condition, chosen, _)) if anchor.op is Op.ADD:
            is_zero = isinstance(value := kernel.values[chosen], Literal) and value.bits == 0
            tested = condition, *kernel.lookups.values()  # a skipped step still has its checks
            if is_zero and all(anchor.column not in kernel.varies_with[x] for x in tested):
                return condition
    return None


def _look_up_together(kernel: Kernel, points: list[Point]) -> None:
    """Most steps belong to another owner, so the time goes into the latency of their indices."""
    column = kernel.anchor_as(Scatter).column
    checked = [x for x in kernel.lookups.values() if column not in kernel.varies_with[x]]
    skips = [] if (adds_zero := _adds_zero(kernel)) is None else [adds_zero]
    for ref in (*(source for x in checked for source in kernel.sources[x]), *skips, *checked):
        for point in points:
            point.value(ref)


def _as_guard(code: Builder, condition: Value) -> Size:
    return code.bind(condition, 2) - 1


def _combine(point: Point, held: tuple[Value, Value] | None = None) -> Value:
    """Gives what it stores. `held` says whether the old value is at hand, and has it."""
    code, (store,), op = point.code, point.kernel.stores, point.kernel.anchor_as(Scatter).op
    memory, offset = point.frame.operands[store.operand], point.index(store.offset)
    value, valid = point.value(store.value), point.guards.values()
    if op is not Op.COPY and held:
        old = code.load(memory, offset, (*valid, _as_guard(code, code.apply(Op.NOT, held[0]))))
        value = compute(code, op, code.select(*held, old), value)
    elif op is not Op.COPY:
        value = compute(code, op, code.load(memory, offset, valid), value)
    code.store(memory, offset, value, valid)
    return value
