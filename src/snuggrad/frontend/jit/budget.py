"""Plans a captured function within its budget and what its device has left."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from snuggrad.core.errors import InputError, OutOfMemoryError
from snuggrad.core.rates import nominal_rates
from snuggrad.core.target import Target
from snuggrad.core.tiers import Offload, Tier, is_worth_offloading, tiers_below
from snuggrad.core.units import format_bytes, parse_bytes
from snuggrad.engine.offloading import rates_for, tier_rooms
from snuggrad.engine.partition import Part
from snuggrad.engine.realize import offload_behind
from snuggrad.engine.room import taken_bytes
from snuggrad.frontend.base.handle import Handle, value_of
from snuggrad.frontend.jit.plan import Plan, Site, described, withheld_note
from snuggrad.frontend.jit.trace import Trace
from snuggrad.graph.node import Data
from snuggrad.graph.walk import unreshaped
from snuggrad.planning.offload.request import Offloading
from snuggrad.planning.plan import Home, MemoryPlan, Place
from snuggrad.runtime.allocator import block_bytes
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.capacity import usable_bytes
from snuggrad.runtime.idle import evict_idle, idle_buffers
from snuggrad.runtime.offloaded import Offloaded
from snuggrad.runtime.registry import full_name, get_device

Memory = int | float | str | Mapping[str, int | float | str] | None  # as users give it
Budget = int | Mapping[str, int] | None  # for every device, or for each that is named

TIER_NAMES = {Tier.HOST: "cpu", Tier.DISK: "disk"}  # in a budget
UNLIMITED = 1 << 60
BATCH_SHARE = 1 / 256  # of a function's tensors, up to which its arguments are never offloaded
PINNED_PER_MOVABLE = 2  # a guess before there is a plan, which pins temporaries too
PINNED_PER_TABLE_BYTE = 512  # a GPU keeps page tables for pinned memory in its own


def as_budget(memory: Memory) -> Budget:
    if isinstance(memory, Mapping):
        if "host" in memory:
            raise InputError('In `memory`, the host is named "cpu".')
        return {x if x == "disk" else full_name(x): parse_bytes(size) for x, size in memory.items()}
    return None if memory is None else parse_bytes(memory)


@dataclass(frozen=True)
class Planned:
    """What a function needs on one device."""

    memory: MemoryPlan
    plan: Plan
    site: Site

    @property
    def may_fit(self) -> bool:
        """It lacks only withheld memory. Some of that is headroom, and some drivers can page."""
        excess = self.plan.peak_bytes + self.plan.other_bytes - self.plan.limit_bytes
        return 0 < excess <= self.site.withheld_bytes

    def require_fit(self) -> None:
        plan, site = self.plan, self.site
        if plan.fits:
            return
        if plan.peak_bytes + plan.other_bytes > plan.limit_bytes:
            limit, other = format_bytes(plan.limit_bytes), format_bytes(plan.other_bytes)
            what = f"{site.name} (limit {limit}, other tensors {other})"
            note = withheld_note(site.withheld_bytes)
            raise _refusal(plan, site, what, plan.limit_bytes - plan.other_bytes, note)
        _require_tiers(plan, site.rooms, "has left", "choose a folder on a larger one")
        largest = format_bytes(site.target.max_buffer_bytes)
        raise OutOfMemoryError(
            f"The function has a tensor that is larger than the largest buffer of {site.name}, "
            f"{largest}, and cannot be split. See which with `.plan(...)`."
        )


def allowed_offload(trace: Trace, arguments: list[Handle], offload: Offload) -> Offload:
    """A function may also offload as any of its tensors was allowed to when it was made."""
    return offload_behind([value_of(x) for x in trace.tensors_of(arguments)], offload)


def evict_for(trace: Trace, arguments: list[Handle]) -> bool:
    """Move out the tensors that may leave and that it does not use. Says if there were any."""
    own = buffers_of(trace, arguments).values()
    return sum(evict_idle(device, own) for device in trace.devices) > 0


def plan_trace(
    trace: Trace,
    arguments: list[Handle],
    budget: Budget,
    offload: Offload,
    target: Target | None = None,
    was_refused: bool = False,
) -> list[Planned]:
    """Raises if `budget` cannot be met. If only a device's limit cannot, its plan says so.

    `target` stands for `meta` if the function uses that, and otherwise for every device.
    """
    used, buffers = [part.device for part in trace.parts], buffers_of(trace, arguments)
    named = budget if isinstance(budget, Mapping) else {}
    tiers = [TIER_NAMES[x] for x in tiers_below(offload, is_host=False)]
    if "disk" in named and "disk" not in tiers:
        raise InputError("`memory` names disk, which is used only if `offload` is a folder.")
    if unused := named.keys() - {*used, *tiers}:
        raise InputError(
            f"`memory` names {', '.join(sorted(unused))}, but the function runs on "
            f"{' and '.join(used)}, and offloads to {' and '.join(tiers) or 'nothing'}."
        )
    fixed = {Place(Home.INPUT, slot) for slot, buffer in buffers.items() if buffer.is_fixed}
    planned = []
    for part in trace.parts:
        own = budget.get(part.device) if isinstance(budget, Mapping) else budget
        if target and (part.device == "meta" or "meta" not in used):
            rooms = dict.fromkeys(tiers_below(offload, target.is_cpu), UNLIMITED)
            rates = functools.partial(nominal_rates, target)
            site = Site(target.name, target, target.memory_bytes, 0, rates, rooms)
        else:
            site = _site_of(part.device, trace, buffers, offload, own, was_refused)
        allowed = {x: named.get(TIER_NAMES[x], UNLIMITED) for x in site.rooms}
        found = _plan_part(trace, part, len(arguments), fixed, site, own, allowed)
        if not found.plan.fits and site.other_bytes and not was_refused:
            idle = idle_buffers(get_device(site.name), buffers.values())
            if nbytes := sum(x.block.nbytes for x in idle):  # the call's refusal will evict them
                site = replace(site, other_bytes=max(site.other_bytes - nbytes, 0))
                found = _plan_part(trace, part, len(arguments), fixed, site, own, allowed)
        planned.append(found)
    return planned


def buffers_of(trace: Trace, arguments: list[Handle]) -> dict[int, Buffer]:
    """Of the inputs that have been computed, by slot."""
    values = (unreshaped(value_of(x)).op for x in trace.tensors_of(arguments))
    return {slot: x.buffer for slot, x in enumerate(values) if isinstance(x, Data)}


def _site_of(
    name: str,
    trace: Trace,
    buffers: Mapping[int, Buffer],
    offload: Offload,
    budget: int | None,
    was_refused: bool,
) -> Site:
    """A function on `meta` is planned for the default device."""
    device = next(x for x in map(get_device, (name, None, "cpu")) if x.name != "meta")
    own = {x for x in buffers.values() if x.device is device}
    written = {buffers[slot] for slot in trace.graph.state.values() if slot in buffers}
    resident = sum(x.block.nbytes for x in own if not isinstance(x, Offloaded))
    nbytes = sum(x.nbytes for x in trace.inputs)
    rates = functools.partial(rates_for, device, offload, budget, nbytes)
    other = taken_bytes(device, was_refused) - resident  # below 0 if other libraries lend inputs
    rooms = tier_rooms(device, offload, own, written)
    limit = min(device.allocator.limit, usable_bytes(device, bool(rooms)) + max(-other, 0))
    withheld = device.allocator.limit - limit
    return Site(device.name, device.target, limit, max(other, 0), rates, rooms, withheld)


def _plan_part(
    trace: Trace,
    part: Part,
    arguments: int,
    fixed: set[Place],
    site: Site,
    budget: int | None,
    tier_budgets: Mapping[Tier, int],
) -> Planned:
    from snuggrad.engine.pipeline import plan_graph, plan_offloaded, plan_resident

    graph, target = part.graph, site.target
    nodes = {Place(Home.INPUT, n): x for n, x in enumerate(trace.inputs) if x.device == part.device}
    nodes |= {Place(Home.OUTPUT, n): x for n, x in enumerate(graph.outputs) if n not in graph.state}
    sizes = {place: block_bytes(x.nbytes, target.alignment) for place, x in nodes.items()}
    free = site.limit_bytes - site.other_bytes
    most = int(min(free, math.inf if budget is None else budget))
    room = most - sum(sizes.values())
    if site.rooms:
        fixed = fixed | _small_arguments(sizes, arguments)
        movable = {x: n for x, n in sizes.items() if is_worth_offloading(n) and x not in fixed}
        rooms = {x: min(site.rooms[x], tier_budgets[x]) for x in site.rooms}
        pinned = min(PINNED_PER_MOVABLE * sum(movable.values()), rooms.get(Tier.HOST, 0))
        tables = max(most + pinned // PINNED_PER_TABLE_BYTE - free, 0)  # beyond what is spare
        shared = room + sum(movable.values()) - tables
        memory = plan_resident(graph, target, room) or plan_offloaded(
            graph, target, shared, Offloading(site.rates(), rooms, movable)
        )
    else:
        memory = plan_graph(graph, target, room, is_budget=budget is not None)
    plan = described(memory, sizes, arguments, site, budget)
    if budget is not None and plan.peak_bytes > budget:
        where = f" on {site.name}" if len(trace.parts) > 1 else ""
        raise _refusal(plan, site, f"a budget of {format_bytes(budget)}{where}", budget)
    _require_tiers(plan, tier_budgets, "has a budget of", "give the device or the host more")
    return Planned(memory, plan, site)


def _small_arguments(sizes: Mapping[Place, int], arguments: int) -> set[Place]:
    """A batch is new in each call, so to offload it would move it out only to fetch it again."""
    own = sorted(
        (x for x in sizes if x.home is Home.INPUT and x.at < arguments), key=sizes.__getitem__
    )
    totals, most = itertools.accumulate(sizes[x] for x in own), BATCH_SHARE * sum(sizes.values())
    return {x for x, total in zip(own, totals, strict=True) if total <= most}


def _require_tiers(plan: Plan, rooms: Mapping[Tier, int], having: str, disk_remedy: str) -> None:
    needs = {Tier.HOST: plan.host_bytes, Tier.DISK: plan.disk_bytes}
    for tier in (x for x in rooms if needs[x] > rooms[x]):
        place, remedy = "the host", "give `offload` a folder, so that it can use disk too"
        if tier is Tier.DISK:
            place, remedy = "the disk", disk_remedy
        raise OutOfMemoryError(
            f"The function offloads {format_bytes(needs[tier])} to {place}, which {having} "
            f"{format_bytes(rooms[tier])}. Allow that much, or {remedy}."
        )


def _refusal(plan: Plan, site: Site, what: str, allowed: int, note: str = "") -> OutOfMemoryError:
    remedies = ["Allow that much"]
    if not site.rooms and site.name != "reference":
        switch = "a folder as `offload=`" if site.target.is_cpu else "`offload=True`"
        remedies.append(f"pass {switch} to keep part of it off the device")
    is_state_too_large = plan.state_bytes > allowed and not site.rooms
    remedies.append("use a smaller dtype" if is_state_too_large else "use a smaller batch or dtype")
    error = OutOfMemoryError(
        f"The function does not fit in {what}.{note} The least that was found is "
        f"{format_bytes(plan.peak_bytes)} (memory={plan.peak_bytes}), of which "
        f"{format_bytes(plan.resident_bytes)} are inputs, state and outputs. "
        f"{', '.join(remedies[:-1])}, or {remedies[-1]}."
    )
    error.required_bytes = plan.peak_bytes
    return error
