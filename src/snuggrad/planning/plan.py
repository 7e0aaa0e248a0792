"""The memory plan: a place for every value, with the temporaries packed into an arena."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from snuggrad.core.target import Target
from snuggrad.fusion.custom import is_host_step
from snuggrad.fusion.fuse import Schedule
from snuggrad.fusion.kernel import Call
from snuggrad.graph.node import Input, Node, Parameter
from snuggrad.planning.in_place import Aliases, in_place, order_calls
from snuggrad.planning.lifetime import Lifetime, lower_bound
from snuggrad.planning.liveness import needed_by
from snuggrad.planning.overlap import overlapped, with_waits
from snuggrad.planning.pack import pack_arenas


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
class Storage:
    """A range of an arena during a live range, and the values that alias it one after another."""

    lifetime: Lifetime
    place: Place
    values: tuple[Node, ...]


@dataclass(frozen=True)
class MemoryPlan:
    calls: tuple[Call, ...]
    outputs: tuple[Node, ...]
    places: Mapping[Node, Place]
    storages: tuple[Storage, ...]
    arenas: tuple[int, ...]  # the bytes of each
    lower_bound_bytes: int  # the most bytes that are live at once in this order
    unshared_bytes: int  # what the temporaries would take if none reused another's memory
    repeats: int = 0  # calls that recompute a value
    slices: int = 1  # the largest number of slices that a chain is split into

    @property
    def arena_bytes(self) -> int:
        return sum(self.arenas)


def plan_memory(
    schedule: Schedule, state: Mapping[int, int], target: Target, reuse: bool = True
) -> MemoryPlan:
    """Assign every value a place. `state` maps an output to the input slot that it overwrites."""
    calls, aliases = order_calls(replace(schedule, calls=(*overlapped(schedule.calls),)), state)
    if reuse:
        _share_with_host_steps(calls, aliases, set(schedule.outputs))
    calls = with_waits(calls, aliases)
    last_use = {node: step for step, call in enumerate(calls) for node in _used(call)}
    places = _fixed_places(schedule, state, calls, aliases)

    def aligned(node: Node) -> int:
        return -(-node.nbytes // target.alignment) * target.alignment

    temporaries = [node for node in last_use if node not in places]
    unshared = sum(aligned(node) for node in temporaries if node not in aliases)
    if reuse:
        _overwrite_dying(calls, aliases, last_use, set(temporaries))
    chains: dict[Node, list[Node]] = {}  # for each value, all that share its storage
    births: list[tuple[int, list[Node]]] = []
    for step, call in enumerate(calls):
        for node in (node for node in call.writes if node not in places):
            if node not in aliases:
                births.append((step, []))
            chains[node] = chains[aliases[node]] if node in aliases else births[-1][1]
            chains[node].append(node)
    lifetimes = [
        Lifetime(step, last_use[chain[-1]] + 1, aligned(chain[0]))
        if reuse
        else Lifetime(0, len(calls), aligned(chain[0]))
        for step, chain in births
    ]
    spots = pack_arenas(lifetimes, target.max_buffer_bytes)
    storages = tuple(
        Storage(lifetime, Place(Home.ARENA, offset, arena), tuple(chain))
        for lifetime, (arena, offset), (_, chain) in zip(lifetimes, spots, births, strict=True)
    )
    places |= {node: storage.place for storage in storages for node in storage.values}
    arenas, bound = _arena_sizes(storages), lower_bound(lifetimes)
    return MemoryPlan(tuple(calls), schedule.outputs, places, storages, arenas, bound, unshared)


def _arena_sizes(storages: tuple[Storage, ...]) -> tuple[int, ...]:
    tops: dict[int, int] = {}
    for storage in storages:
        _, offset, arena = storage.place
        tops[arena] = max(tops.get(arena, 0), offset + storage.lifetime.size)
    return tuple(tops[arena] for arena in sorted(tops))


def _used(call: Call) -> tuple[Node, ...]:
    return (*needed_by(call), *call.writes)


def _fixed_places(
    schedule: Schedule, state: Mapping[int, int], calls: list[Call], aliases: Aliases
) -> dict[Node, Place]:
    """The places of inputs, parameters and outputs, and of the values that outputs alias."""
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
            value = aliases.get(value)
    return places


def _share_with_host_steps(calls: list[Call], aliases: Aliases, outputs: set[Node]) -> None:
    """Let a host step overwrite an operand of which it is the last reader.

    This must come before the waits are inserted, since they extend the operand's live range.
    """
    last_use = {node: step for step, call in enumerate(calls) for node in _used(call)}
    for step, call in enumerate(calls):
        if is_host_step(call) and call.reads and call.writes[0] not in aliases:
            read = call.reads[0]
            is_free = read.inputs and read not in outputs and last_use[read] == step
            if is_free and (changed := in_place(call, call.writes[0], read)):
                calls[step], aliases[call.writes[0]] = changed, read


def _overwrite_dying(
    calls: list[Call], aliases: Aliases, last_use: Mapping[Node, int], temporaries: set[Node]
) -> None:
    """Let a call write a temporary over one that it is the last to read."""
    taken = set(aliases.values())
    for step, call in enumerate(calls):
        dying = [node for node in call.reads if node in temporaries and last_use[node] == step]
        for written in call.writes:
            for read in dying:
                is_open = written in temporaries and written not in aliases and read not in taken
                if is_open and (changed := in_place(calls[step], written, read)):
                    calls[step], aliases[written] = changed, read
                    taken.add(read)
