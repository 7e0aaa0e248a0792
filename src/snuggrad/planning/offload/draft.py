"""Drafts an offloading plan for one order of calls, which is quick, and then packs it."""

from __future__ import annotations

import copy
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from snuggrad.core.target import Target
from snuggrad.core.tiers import Tier
from snuggrad.fusion.custom import is_host_step
from snuggrad.fusion.fuse import Schedule
from snuggrad.fusion.kernel import Call
from snuggrad.graph.node import Node
from snuggrad.planning.lifetime import Lifetime, height, lower_bound
from snuggrad.planning.offload.host_updates import with_host_updates
from snuggrad.planning.offload.prefetch import Move, Stay, timed_stays
from snuggrad.planning.offload.request import Offloading
from snuggrad.planning.offload.residency import Gaps
from snuggrad.planning.offload.rows import fetches_rows
from snuggrad.planning.offload.slices import sliced
from snuggrad.planning.offload.uses import Value, values_of
from snuggrad.planning.pack import pack, pack_arenas
from snuggrad.planning.plan import (
    Home,
    HostUpdate,
    MemoryPlan,
    Ordered,
    Place,
    Storage,
    Swap,
    arena_sizes,
)
from snuggrad.planning.timeline import clock_of, predicted

SPILL_ALIGNMENT = 4096


@dataclass(eq=False)
class Problem:
    """An order of calls, in which those whose offloadable operands exceed `limit` are sliced.

    The host's cores take `host_share` of the updates that they can.
    """

    schedule: Schedule
    ordered: Ordered
    offloading: Offloading
    target: Target
    limit: float
    host_share: float = 0

    def __post_init__(self) -> None:
        ordered, offloading, self.places = self.ordered, self.offloading, self.ordered.places
        homes, rates = {*offloading.movable, *offloading.away}, offloading.rates
        for call in ordered.calls:  # a host step needs its buffers whole, while kernels run
            if is_host_step(call) and not fetches_rows(call):
                homes -= {self.places.get(x) for x in (*call.reads, *call.writes)}
        calls, updates = ordered.calls, list[tuple[Call, int]]()
        if self.host_share:
            calls, updates = with_host_updates(ordered, offloading.movable, self.host_share)
        parts = [
            sliced(call, lambda node: self.places.get(node) in homes, self.limit) for call in calls
        ]
        self.steps = [step for steps in parts for step in steps]
        starts = [0, *itertools.accumulate(map(len, parts))]
        self.updates = [HostUpdate(call, starts[count]) for call, count in updates]
        self.clock = clock_of((step.call for step in self.steps), rates)
        self.values = values_of(
            self.steps,
            self.updates,
            ordered.aliases,
            self.places,
            offloading,
            self.target.alignment,
        )
        rate = rates.upload if Tier.HOST in offloading.rooms else rates.disk_read
        self.gaps = Gaps(self.values, self.clock, rate)


class Draft:
    def __init__(self, problem: Problem, capacity: float, reserve: float) -> None:
        """Of `capacity` bytes on the device, about `reserve` are for transfers in flight."""
        self.problem, self.capacity, self.reserve = problem, capacity, reserve
        offloading, residency = problem.offloading, problem.gaps.filled(capacity, reserve)
        self.stays = timed_stays(problem.values, residency, capacity, reserve)
        self.moves = [x for stay in self.stays for x in (stay.fetch, stay.store) if x]
        resident = {value.home for value in residency.resident}
        self.homes = {x: size for x, size in offloading.movable.items() if x not in resident}
        self.tiers, self.overflow = self._assign_tiers()
        for move in self.moves:
            move.tier = self.tiers.get(move.value.home or move.value, next(iter(offloading.rooms)))
        sent = {
            use.written: x.store
            for x in self.stays
            if x.store and x.value.is_sent
            for use in x.uses
            if use.written
        }
        self.timing = predicted(
            problem.clock, self.moves, problem.updates, sent, offloading.rates, problem.target
        )

    @property
    def rank(self) -> tuple[float, float]:
        return self.overflow, self.timing.seconds

    @property
    def is_possible(self) -> bool:
        """The host's cores cannot update what is on disk."""
        return not (self.problem.updates and Tier.DISK in self.tiers.values())

    @functools.cached_property
    def spills(self) -> dict[Value, Lifetime]:
        """When each temporary that leaves the device takes room in a tier."""
        moves: defaultdict[Value, list[Move]] = defaultdict(list)
        for move in self.moves:
            if move.value.home is None:
                moves[move.value].append(move)
        end = len(self.problem.steps)
        return {
            x: Lifetime(
                own[0].start,
                1 + (end if x.is_sent else own[-1].wait),
                x.nbytes + -x.nbytes % SPILL_ALIGNMENT,
            )
            for x, own in moves.items()
        }

    def _assign_tiers(self) -> tuple[dict[Place | Value, Tier], int]:
        """What moves most often gets the fastest tier. Also gives the bytes that find no room."""
        rooms, traffic = dict(self.problem.offloading.rooms), Counter[object]()
        for move in self.moves:
            traffic[move.value.home] += move.nbytes
        wanted: list[tuple[float, int, Sequence[Place | Value]]] = [
            (traffic[home] / nbytes, nbytes, [home]) for home, nbytes in self.homes.items()
        ]
        if self.spills:  # which share their room, so that they go to one tier together
            nbytes = lower_bound(list(self.spills.values())) * 9 // 8
            wanted.append((traffic[None] / nbytes, nbytes, list(self.spills)))
        tiers: dict[Place | Value, Tier] = {}
        for _, nbytes, keys in sorted(wanted, key=lambda x: -x[0]):
            tier = next((x for x in rooms if rooms[x] >= nbytes), max(rooms))
            rooms[tier] -= nbytes
            tiers |= dict.fromkeys(keys, tier)
        return tiers, max(-min(rooms.values()), 0)

    def packed(self) -> MemoryPlan:
        """A value that moves keeps its nodes for its home, and gets new ones for each stay."""
        problem, places = self.problem, dict(self.problem.places)
        lifetimes = [Lifetime(x.lower, x.upper, x.value.nbytes) for x in self.stays]
        spots = pack_arenas(lifetimes, problem.target.max_buffer_bytes)
        renamed: list[dict[Node, Node]] = [{} for _ in problem.steps]
        storages, swaps = [], list[Swap]()
        for stay, lifetime, (arena, offset) in zip(self.stays, lifetimes, spots, strict=True):
            used = (x for use in stay.uses for x in (use.read, use.written) if x)
            is_moved = stay.value.home or stay.value in self.spills
            copies = {x: _copy(x, stay.value) if is_moved else x for x in dict.fromkeys(used)}
            for use in stay.uses if is_moved else ():
                renamed[use.step] |= {x: copies[x] for x in (use.read, use.written) if x}
            storages.append(
                Storage(lifetime, Place(Home.ARENA, offset, arena), (*copies.values(),))
            )
            places |= dict.fromkeys(copies.values(), storages[-1].place)
            swaps += self._swaps(stay, copies)
        spill_bytes = self._place_spills(places)
        calls = tuple(
            replace(
                call,
                reads=tuple(own.get(x, x) for x in call.reads),
                writes=tuple(own.get(x, x) for x in call.writes),
                base=call.base and own.get(call.base, call.base),
            )
            for (call, _), own in zip(problem.steps, renamed, strict=True)
        )
        return MemoryPlan(
            calls,
            problem.schedule.outputs,
            places,
            tuple(storages),
            arena_sizes(storages),
            lower_bound(lifetimes),
            sum(x.size for x in lifetimes),
            swaps=tuple(swaps),
            host_updates=tuple(problem.updates),
            offloaded=dict.fromkeys(problem.offloading.away)
            | {x: self.tiers[x] for x in self.homes},
            spill_bytes=spill_bytes,
        )

    def _swaps(self, stay: Stay, copies: Mapping[Node, Node]) -> list[Swap]:
        newest = next((x.written for x in stay.uses[::-1] if x.written), None)
        first = stay.value.window[0] if stay.value.window else 0
        return [
            Swap(
                x.is_fetch, node, copies[node], first * node.dtype.itemsize, x.start, x.wait, x.tier
            )
            for x, node in ((stay.fetch, stay.uses[0].read), (stay.store, newest))
            if x and node
        ]

    def _place_spills(self, places: dict[Node, Place]) -> dict[Tier, int]:
        if not self.spills:
            return {}
        lifetimes, tier = list(self.spills.values()), self.tiers[next(iter(self.spills))]
        offsets = pack(lifetimes)
        for value, offset in zip(self.spills, offsets, strict=True):
            nodes = (x for use in value.uses for x in (use.read, use.written) if x)
            places |= dict.fromkeys(nodes, Place(Home.SPILL, offset, tier))
        return {tier: height(lifetimes, offsets)}


def _copy(node: Node, value: Value) -> Node:
    twin = copy.copy(node)
    if value.window:
        twin.shape = (value.window[1],)
    return twin
