"""Finds when each storage of an ordered program is used. Between two uses it may be offloaded."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from snuggrad.core.tiers import is_worth_offloading
from snuggrad.fusion.kernel import OnHost
from snuggrad.graph.node import Node
from snuggrad.planning.offload.request import Offloading
from snuggrad.planning.offload.rows import fetches_rows
from snuggrad.planning.offload.slices import Step
from snuggrad.planning.plan import HostUpdate, Place


@dataclass(slots=True)
class Use:
    step: int
    read: Node | None = None
    written: Node | None = None
    # How it is joined to the use before it, where the planner has no choice.
    must_stay: bool = False
    must_leave: bool = False


@dataclass(eq=False, slots=True)
class Value:
    """The nodes that share one storage, or the part of an input or output that one slice uses."""

    nbytes: int  # in an arena
    home: Place | None  # None for a temporary
    window: tuple[int, int] | None = None  # of a part: its first element, and its size
    may_reside: bool = False  # whether its home may be on the device
    sent_by: int | None = None  # the step at which the first host update that reads it starts
    uses: list[Use] = field(default_factory=list)

    @property
    def is_sent(self) -> bool:
        return self.sent_by is not None


def values_of(
    steps: Sequence[Step],
    updates: Sequence[HostUpdate],
    aliases: Mapping[Node, Node],
    places: Mapping[Node, Place],
    offloading: Offloading,
    alignment: int,
) -> list[Value]:
    """The temporaries, and the inputs and outputs that may be off the device."""
    homes = {*offloading.movable, *offloading.away}
    values: dict[object, Value] = {}
    roots: dict[Node, Node] = {}
    used_at_home: defaultdict[Place, list[int]] = defaultdict(list)
    in_flight: set[Value] = set()  # the buffers of a host step

    def use(key: object, nbytes: int, home: Place | None, step: int) -> tuple[Value, Use]:
        if (value := values.get(key)) is None:
            value = values[key] = Value(nbytes + -nbytes % alignment, home)
        if not value.uses or value.uses[-1].step != step:
            stays = value in in_flight or not is_worth_offloading(value.nbytes)
            value.uses.append(Use(step, must_stay=stays))
        return value, value.uses[-1]

    for step, (call, windows) in enumerate(steps):
        nodes = [*call.reads, *call.writes, *([call.base] if call.base else [])]
        own = []
        for number, node in enumerate(nodes):
            is_write = len(call.reads) <= number < len(call.kernel.operands)
            if (home := places.get(node)) is None:
                root = roots.get(node) or roots.setdefault(
                    node, roots[aliases[node]] if node in aliases else node
                )
                value, found = use(root, root.nbytes, None, step)
            elif home not in homes:
                continue
            elif number in windows:
                size = call.kernel.operands[number].size
                assert isinstance(size, int)
                value, found = use((home, step), size * node.dtype.itemsize, home, step)
                value.window = windows[number], size
                used_at_home[home].append(step)
            elif number == 0 and fetches_rows(call):
                used_at_home[home].append(step)
                continue
            else:
                value, found = use(home, node.nbytes, home, step)
            own.append(value)
            if is_write:
                found.written = node
            else:
                found.read = node
        if isinstance(anchor := call.kernel.anchor, OnHost):
            in_flight = set() if anchor.is_wait else set(own)
    for call, start in reversed(updates):
        for node in (*call.reads, *call.writes):
            if node in places:
                used_at_home[places[node]].append(len(steps))
            else:
                values[roots[node]].sent_by = start
    for home, nbytes in offloading.movable.items():
        value = values.setdefault(home, Value(nbytes, home))
        value.may_reside = home not in used_at_home
    for home, at in used_at_home.items():
        uses = values[home].uses if home in values else []
        for before, after in itertools.pairwise(uses):
            after.must_leave = bisect.bisect(at, before.step) != bisect.bisect_left(at, after.step)
    return list(values.values())
