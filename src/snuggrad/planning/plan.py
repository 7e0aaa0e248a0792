"""The memory plan: a place for every value, with the temporaries packed into an arena."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from snuggrad.core.target import Target
from snuggrad.core.tiers import Tier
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
    SPILL = enum.auto()  # like an arena, but off the device


class Place(NamedTuple):
    home: Home
    at: int  # a byte offset in an arena or a spill area, and otherwise a slot
    arena: int = 0  # which arena, where a device's largest buffer makes several; a spill's tier


@dataclass(frozen=True)
class Storage:
    """A range of an arena during a live range, and the values that alias it one after another."""

    lifetime: Lifetime
    place: Place
    values: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Swap:
    """A fetch of an offloaded value into an arena, or a store of one back to its place."""

    is_fetch: bool
    value: Node  # whose place is off the device
    copy: Node  # in the arena: the whole value, or the part of it from the byte `offset` on
    offset: int
    start: int  # it may start once the calls before this one have finished
    wait: int  # it must have finished before this call
    tier: Tier

    @property
    def nbytes(self) -> int:
        return self.copy.nbytes


class HostUpdate(NamedTuple):
    """A call that the host's cores run on offloaded operands. Only the end waits for it."""

    call: Call
    start: int  # it may start once the stores of its operands have, which is before this call


class Room(NamedTuple):
    """The bytes that a plan's arenas were allowed."""

    nbytes: float
    is_budget: bool = False  # the user gave it, so autotuning may use all of it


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
    swaps: tuple[Swap, ...] = ()
    host_updates: tuple[HostUpdate, ...] = ()
    # The inputs and outputs that are off the device. With no tier, the caller chooses it.
    offloaded: Mapping[Place, Tier | None] = field(default_factory=dict)
    spill_bytes: Mapping[Tier, int] = field(default_factory=dict)
    room: Room | None = None  # if autotuning may plan it again, with other decisions
    # For each site that it met, the key, the default and what the stored decisions said.
    answers: frozenset[tuple[str, int, int]] = frozenset()
    rejected: frozenset[str] = frozenset()  # the sites whose stored options it had no room for

    @property
    def arena_bytes(self) -> int:
        return sum(self.arenas)


class Ordered(NamedTuple):
    calls: list[Call]
    aliases: Aliases
    places: dict[Node, Place]  # of all but the temporaries
    last_use: dict[Node, int]
    unshared: list[Node]  # the temporaries that would need their own memory, with no reuse


def in_order(schedule: Schedule, state: Mapping[int, int], reuse: bool = True) -> Ordered:
    """The final order of the calls, and the values that overwrite others."""
    calls, aliases = order_calls(replace(schedule, calls=(*overlapped(schedule.calls),)), state)
    if reuse:
        _share_with_host_steps(calls, aliases, set(schedule.outputs))
    calls = with_waits(calls, aliases)
    last_use = {node: step for step, call in enumerate(calls) for node in _used(call)}
    places = _fixed_places(schedule, state, calls, aliases)
    temporaries = [node for node in last_use if node not in places]
    unshared = [node for node in temporaries if node not in aliases]
    if reuse:
        _overwrite_dying(calls, aliases, last_use, set(temporaries))
    return Ordered(calls, aliases, places, last_use, unshared)


def plan_memory(
    schedule: Schedule, state: Mapping[int, int], target: Target, reuse: bool = True
) -> MemoryPlan:
    """Assign every value a place. `state` maps an output to the input slot that it overwrites."""
    calls, aliases, places, last_use, unshared = in_order(schedule, state, reuse)

    def aligned(node: Node) -> int:
        return -(-node.nbytes // target.alignment) * target.alignment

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
    arenas, bound, total = (
        arena_sizes(storages),
        lower_bound(lifetimes),
        sum(map(aligned, unshared)),
    )
    return MemoryPlan(tuple(calls), schedule.outputs, places, storages, arenas, bound, total)


def arena_sizes(storages: Sequence[Storage]) -> tuple[int, ...]:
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
