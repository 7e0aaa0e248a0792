"""The scatter family. It needs no atomics, so the result is the same on every run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.index import Size, ceil_divide, divide, high
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Scattering
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of, powers_of_two, round_down_power
from snuggrad.generators.points import Frame
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.ir import lane


@dataclass(frozen=True)
class OwnedScatter(Config):
    """Rows of the result are dealt out to `owners`. Each reads all indices and applies its own."""

    lanes: int
    owners: int
    threads: int

    CHOICES: ClassVar = {
        "lanes": powers_of_two(1, 16),
        "owners": powers_of_two(1, 4096),
        "threads": powers_of_two(1, 256),
    }

    @classmethod
    def applies(cls, kernel: Kernel, target: Target) -> bool:
        return isinstance(kernel.anchor, Scattering)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        anchor = kernel.anchor_as(Scattering)
        lanes = min(config.natural_lanes(kernel, target, anchor.column), 16)
        if target.is_cpu:
            return cls(
                lanes,
                min(round_down_power(target.cores), config.natural_tasks(kernel.points, target)),
                1,
            )
        room = 256 * target.cores * lanes // length_of(anchor.column)
        owners = round_down_power(min(room, length_of(anchor.step) // 8, 4096))
        return cls(lanes, owners, min(128, round_down_power(target.max_threads)))

    def fits(self, kernel: Kernel, target: Target) -> bool:
        return self.threads <= target.max_threads

    def build(self, frame: Frame) -> None:
        code = frame.code
        anchor = frame.kernel.anchor_as(Scattering)
        vectors = ceil_divide(anchor.column.extent, self.lanes)
        if code.target.is_cpu:
            owner, _ = code.launch(self.owners)
            with code.loop(anchor.step.extent) as step, code.loop(vectors) as vector:
                self._apply(frame, anchor, owner, step, vector)
            return
        group, thread = code.launch(-(-high(vectors) * self.owners // self.threads), self.threads)
        owner, vector = divide(group * self.threads + thread, vectors)
        with code.loop(anchor.step.extent) as step:
            self._apply(frame, anchor, owner, step, vector)

    def _apply(
        self, frame: Frame, anchor: Scattering, owner: Size, step: Size, vector: Size
    ) -> None:
        code, (store,) = frame.code, frame.kernel.stores
        point = frame.at({anchor.step: step})
        for ref in frame.kernel.lookups.values():  # even on an axis of one, which no offset names
            if anchor.column not in frame.kernel.varies_with[ref]:
                point.value(ref)
        row = point.index(store.offset - anchor.column) // anchor.column.extent % self.owners
        with code.when(row - owner, owner - row):
            point = point.moved({anchor.column: vector * self.lanes + lane(self.lanes)})
            memory, offset = frame.operands[store.operand], point.index(store.offset)
            value, valid = point.value(store.value), point.guards.values()
            if anchor.op is not Op.COPY:
                value = compute(code, anchor.op, code.load(memory, offset, valid), value)
            code.store(memory, offset, value, valid)
