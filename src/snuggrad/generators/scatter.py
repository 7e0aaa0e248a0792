"""The scatter family. It needs no atomics, so the result is the same on every run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

from snuggrad.core.index import ceil_divide, divide, high
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Kernel, Scattering
from snuggrad.generators import config
from snuggrad.generators.config import Config, length_of, powers_of_two, round_down_power
from snuggrad.generators.points import Frame, Point
from snuggrad.loops.arithmetic import compute
from snuggrad.loops.ir import lane


@dataclass(frozen=True)
class OwnedScatter(Config):
    """Rows of the result are dealt out to `owners`. Each reads all indices and applies its own."""

    lanes: int
    owners: int
    threads: int
    unroll: int = 1

    CHOICES: ClassVar = {
        "lanes": powers_of_two(1, 16),
        "owners": powers_of_two(1, 4096),
        "threads": powers_of_two(1, 256),
        "unroll": powers_of_two(1, 16),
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
        return cls(
            lanes, owners, min(128, round_down_power(target.max_threads)), 16 if owners >= 16 else 1
        )

    def fits(self, kernel: Kernel, target: Target) -> bool:
        return self.threads <= target.max_threads

    def build(self, frame: Frame) -> None:
        code, kernel = frame.code, frame.kernel
        anchor = frame.kernel.anchor_as(Scattering)
        vectors = ceil_divide(anchor.column.extent, self.lanes)
        if code.target.is_cpu:
            owner, vector = code.launch(self.owners)[0], None
        else:
            groups = -(-high(vectors) * self.owners // self.threads)
            group, thread = code.launch(groups, self.threads)
            owner, vector = divide(group * self.threads + thread, vectors)
        with code.loop(ceil_divide(anchor.step.extent, self.unroll)) as turn:
            # Most steps are another's, so the time goes into waiting for their indices.
            points = [frame.at({anchor.step: turn * self.unroll + n}) for n in range(self.unroll)]
            checked = [
                x for x in kernel.lookups.values() if anchor.column not in kernel.varies_with[x]
            ]
            for ref in (*(source for x in checked for source in kernel.sources[x]), *checked):
                for point in points:
                    point.value(ref)
            for point in points:
                start = point.index(kernel.stores[0].offset - anchor.column)
                row = start // anchor.column.extent % self.owners
                with (
                    code.when(row - owner, owner - row),
                    code.loop(vectors if vector is None else 1) as n,
                ):
                    column = (n if vector is None else vector) * self.lanes + lane(self.lanes)
                    _combine(point.moved({anchor.column: column}), anchor.op)


def _combine(point: Point, op: Op) -> None:
    code, (store,) = point.code, point.kernel.stores
    memory, offset = point.frame.operands[store.operand], point.index(store.offset)
    value, valid = point.value(store.value), point.guards.values()
    if op is not Op.COPY:
        value = compute(code, op, code.load(memory, offset, valid), value)
    code.store(memory, offset, value, valid)
