"""A region once it is planned: a memory plan for each of its parts, and the order of those."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from snuggrad.core.index import Size, Var, high
from snuggrad.fusion.kernel import Call, Nested, is_deterministic
from snuggrad.graph.custom import Region, Type
from snuggrad.planning.plan import MemoryPlan


@dataclass(frozen=True)
class For:
    """`body` runs `count` times. Its kernels read the symbol `step` from the output `counter`."""

    count: Size
    step: Var
    reverse: bool
    counter: int
    body: MemoryPlan
    advance: MemoryPlan  # of the counter, after each step


@dataclass(frozen=True)
class While:
    """`body` runs for as long as `test` sets the output `flag`."""

    test: MemoryPlan
    flag: int
    body: MemoryPlan


@dataclass(frozen=True)
class If:
    """`test` sets the output `flag`, which says which of the `bodies` runs."""

    test: MemoryPlan
    flag: int
    bodies: tuple[MemoryPlan, MemoryPlan]


@dataclass(frozen=True, eq=False)
class Routine(Region):
    """To the outer plan it is one call. Its last outputs are the arenas that its parts share.

    The input slots of each part are the routine's outputs, and then its operands. A part writes
    only to outputs and arenas, so a loop updates its carries in place.
    """

    types: tuple[Type, ...]
    operands: int
    arenas: int
    entries: tuple[MemoryPlan, ...]  # each gives one output its first value, in their order
    control: For | While | If
    # Pairs of an operand and an output that may be one buffer, whose entry is then left out.
    donations: frozenset[tuple[int, int]]

    @property
    def outputs(self) -> tuple[Type, ...]:
        return self.types

    @property
    def needs(self) -> tuple[int, ...]:
        return ((1 << self.operands) - 1,) * len(self.types)

    @functools.cached_property
    def is_deterministic(self) -> bool:
        return all(is_deterministic(call) for part, _ in self.parts() for call in part.calls)

    def __str__(self) -> str:
        kernels = sum(len(part.calls) for part, _ in self.parts())
        return f"{type(self.control).__name__.lower()} with {kernels} kernels"

    def can_donate(self, operand: int, output: int) -> bool:
        return (operand, output) in self.donations

    def parts(self) -> Iterator[tuple[MemoryPlan, int]]:
        """Each with the most times that it runs. A `While` has no bound, and counts as one step."""
        yield from ((entry, 1) for entry in self.entries)
        match self.control:
            case For(count=count, body=body, advance=advance):
                yield from ((body, high(count)), (advance, high(count)))
            case While(test=test, body=body):
                yield from ((test, 1), (body, 1))
            case If(test=test, bodies=bodies):
                yield from ((part, 1) for part in (test, *bodies))


def routine_of(call: Call) -> Routine | None:
    anchor = call.kernel.anchor
    return anchor.region if type(anchor) is Nested and isinstance(anchor.region, Routine) else None


def inner_plans(calls: Sequence[Call]) -> Iterator[MemoryPlan]:
    """The parts of the routines among `calls`, and the parts within those."""
    for routine in filter(None, map(routine_of, calls)):
        for part, _ in routine.parts():
            yield part
            yield from inner_plans(part.calls)
