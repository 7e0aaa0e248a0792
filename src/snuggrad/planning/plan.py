"""The memory plan: a place for every value, with the temporaries packed into an arena."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from snuggrad.core.target import Target
from snuggrad.fusion.fuse import Schedule
from snuggrad.fusion.kernel import Call
from snuggrad.graph.node import Input, Node, Parameter
from snuggrad.planning.order import Successions, in_place, order_calls
from snuggrad.planning.pack import Lifetime, height, lower_bound, pack


class Home(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    ARENA = enum.auto()
    PARAMETER = enum.auto()


class Place(NamedTuple):
    home: Home
    at: int  # a byte offset in the arena, and otherwise a slot
    arena: int = 0  # which arena, where a device's largest buffer makes several necessary


@dataclass(frozen=True)
class MemoryPlan:
    calls: tuple[Call, ...]
    outputs: tuple[Node, ...]
    places: Mapping[Node, Place]
    arena_bytes: int
    lower_bound_bytes: int  # the least arena for this order
    unshared_bytes: int  # what the temporaries would take if none reused another's memory


def plan_memory(
    schedule: Schedule, state: Mapping[int, int], target: Target, reuse: bool = True
) -> MemoryPlan:
    """`state` names, for some outputs, the input that each overwrites."""
    calls, takes_over = order_calls(schedule, state)
    last_use = {node: step for step, call in enumerate(calls) for node in _used(call)}
    places = _fixed_places(schedule, state, calls, takes_over)

    def aligned(node: Node) -> int:
        return -(-node.nbytes // target.alignment) * target.alignment

    temporaries = [node for node in last_use if node not in places]
    unshared = sum(aligned(node) for node in temporaries if node not in takes_over)
    if reuse:
        _overwrite_dying(calls, takes_over, last_use, set(temporaries))
    storage: dict[Node, int] = {}
    lifetimes: list[Lifetime] = []
    for step, call in enumerate(calls):
        for node in (node for node in call.writes if node not in places):
            storage[node] = storage[takes_over[node]] if node in takes_over else len(lifetimes)
            if node not in takes_over:
                lifetimes.append(Lifetime(step if reuse else 0, step, aligned(node)))
            born, end = lifetimes[storage[node]].lower, last_use[node] + 1 if reuse else len(calls)
            lifetimes[storage[node]] = Lifetime(born, end, aligned(node))
    offsets = pack(lifetimes)
    places |= {node: Place(Home.ARENA, offsets[number]) for node, number in storage.items()}
    sizes = height(lifetimes, offsets), lower_bound(lifetimes), unshared
    return MemoryPlan(tuple(calls), schedule.outputs, places, *sizes)


def _used(call: Call) -> tuple[Node, ...]:
    return (*call.reads, *([call.base] if call.base else []), *call.writes)


def _fixed_places(
    schedule: Schedule, state: Mapping[int, int], calls: list[Call], takes_over: Successions
) -> dict[Node, Place]:
    """The places of all that the caller sees, and of the values that they grow out of."""
    places: dict[Node, Place] = {}
    for node in (node for call in calls for node in _used(call)):
        if isinstance(node.op, Input | Parameter):
            places[node] = Place(
                Home.INPUT if isinstance(node.op, Input) else Home.PARAMETER, node.op.slot
            )
    for slot, output in enumerate(schedule.outputs):
        value: Node | None = output
        while value is not None:
            places[value] = (
                Place(Home.INPUT, state[slot]) if slot in state else Place(Home.OUTPUT, slot)
            )
            value = takes_over.get(value)
    return places


def _overwrite_dying(
    calls: list[Call], takes_over: Successions, last_use: Mapping[Node, int], temporaries: set[Node]
) -> None:
    """Let a call write a temporary over one that it is the last to read."""
    taken = set(takes_over.values())
    for step, call in enumerate(calls):
        dying = [node for node in call.reads if node in temporaries and last_use[node] == step]
        for written in call.writes:
            for read in dying:
                is_open = written in temporaries and written not in takes_over and read not in taken
                if is_open and (changed := in_place(calls[step], written, read)):
                    calls[step], takes_over[written] = changed, read
                    taken.add(read)
