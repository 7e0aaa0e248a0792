"""Plans a captured function within its budget and what its device has left."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from snuggrad.core.errors import InputError, OutOfMemoryError
from snuggrad.core.target import Target
from snuggrad.core.units import format_bytes, parse_bytes
from snuggrad.engine.partition import Part
from snuggrad.engine.room import free_bytes
from snuggrad.frontend.base.handle import Handle, value_of
from snuggrad.frontend.jit.plan import Plan, temporaries_of
from snuggrad.frontend.jit.trace import Trace
from snuggrad.fusion.inspect import kernel_name
from snuggrad.graph.node import Data
from snuggrad.graph.walk import unreshaped
from snuggrad.planning.plan import MemoryPlan
from snuggrad.runtime.allocator import block_bytes
from snuggrad.runtime.registry import full_name, get_device

LEAP = 16  # a size grows by this factor until one is refused
NEARLY = 0.92  # of a guess, for a rounder size to be tried in its place
MAX_GUESSES = 6  # that are refused, before bisection takes over

Memory = int | float | str | Mapping[str, int | float | str] | None  # as users give it
Budget = int | Mapping[str, int] | None  # for every device, or for each that is named


def as_budget(memory: Memory) -> Budget:
    if isinstance(memory, Mapping):
        return {full_name(device): parse_bytes(size) for device, size in memory.items()}
    return None if memory is None else parse_bytes(memory)


@dataclass(frozen=True)
class Site:
    """Where a program would run."""

    name: str
    target: Target
    limit_bytes: int
    other_bytes: int = 0


@dataclass(frozen=True)
class Planned:
    """What a function needs on one device."""

    memory: MemoryPlan
    plan: Plan
    site: Site

    def require_fit(self) -> None:
        plan, site = self.plan, self.site
        if plan.fits:
            return
        if plan.peak_bytes + plan.other_bytes <= plan.limit_bytes:
            largest = format_bytes(site.target.max_buffer_bytes)
            raise OutOfMemoryError(
                f"The function has a tensor that is larger than the largest buffer of {site.name}, "
                f"{largest}, and cannot be split. See which with `.plan(...)`."
            )
        limit, other = format_bytes(plan.limit_bytes), format_bytes(plan.other_bytes)
        raise _refusal(plan, f"{site.name} (limit {limit}, other tensors {other})")


def plan_trace(
    trace: Trace,
    arguments: list[Handle],
    budget: Budget,
    target: Target | None = None,
    was_refused: bool = False,
) -> list[Planned]:
    """Raises if `budget` cannot be met. If only a device's limit cannot, its plan says so.

    `target` stands for `meta` if the function uses that, and otherwise for every device.
    """
    used = [part.device for part in trace.parts]
    if isinstance(budget, Mapping) and (unused := budget.keys() - used):
        raise InputError(
            f"`memory` names {', '.join(sorted(unused))}, but the function runs on "
            f"{' and '.join(used)}."
        )
    planned = []
    for part in trace.parts:
        if target and (part.device == "meta" or "meta" not in used):
            site = Site(target.name, target, target.memory_bytes)
        else:
            site = _site_of(part.device, trace.tensors_of(arguments), was_refused)
        own = budget.get(part.device) if isinstance(budget, Mapping) else budget
        planned.append(_plan_part(trace, part, len(arguments), site, own))
    return planned


def _site_of(name: str, tensors: list[Handle], was_refused: bool) -> Site:
    """A function on `meta` is planned for the default device."""
    device = next(x for x in map(get_device, (name, None, "cpu")) if x.name != "meta")
    values = (unreshaped(value_of(x)).op for x in tensors)
    own = {x.buffer for x in values if isinstance(x, Data) and x.buffer.device is device}
    available = free_bytes(device, was_refused) + sum(buffer.block.nbytes for buffer in own)
    limit = device.allocator.limit
    return Site(device.name, device.target, limit, max(limit - available, 0))


def _plan_part(trace: Trace, part: Part, arguments: int, site: Site, budget: int | None) -> Planned:
    from snuggrad.engine.pipeline import plan_graph

    graph, target = part.graph, site.target
    fresh = [node for slot, node in enumerate(graph.outputs) if slot not in graph.state]
    resident = [
        [node.nbytes for node in nodes if node.device == part.device]
        for nodes in (trace.inputs[:arguments], trace.inputs[arguments:], fresh)
    ]
    inputs, state, outputs = (sum(block_bytes(n, target.alignment) for n in x) for x in resident)
    free, taken = site.limit_bytes - site.other_bytes, inputs + state + outputs
    memory = plan_graph(graph, target, min(free, math.inf if budget is None else budget) - taken)
    largest = max(itertools.chain(memory.arenas, *resident), default=0)
    plan = Plan(
        site.name,
        tuple(kernel_name(call.kernel) for call in memory.calls),
        inputs,
        state,
        outputs,
        arena_bytes=memory.arena_bytes,
        lower_bound_bytes=memory.lower_bound_bytes,
        unshared_bytes=memory.unshared_bytes,
        other_bytes=site.other_bytes,
        limit_bytes=site.limit_bytes,
        budget_bytes=budget,
        fits=taken + memory.arena_bytes <= free and largest <= target.max_buffer_bytes,
        recomputed=memory.repeats,
        slices=memory.slices,
        _temporaries=temporaries_of(memory),
    )
    if budget is not None and plan.peak_bytes > budget:
        where = f" on {site.name}" if len(trace.parts) > 1 else ""
        raise _refusal(plan, f"a budget of {format_bytes(budget)}{where}")
    return Planned(memory, plan, site)


def _refusal(plan: Plan, what: str) -> OutOfMemoryError:
    error = OutOfMemoryError(
        f"The function does not fit in {what}. The least that was found is "
        f"{format_bytes(plan.peak_bytes)} (memory={plan.peak_bytes}), of which "
        f"{format_bytes(plan.resident_bytes)} are inputs, state and outputs. Allow that much, or "
        "use a smaller batch or dtype."
    )
    error.required_bytes = plan.peak_bytes
    return error


def largest_fitting(
    attempt: Callable[[int], object], least: int, most: int, like: Plan | None = None
) -> int:
    """A size for which `attempt` raises no OutOfMemoryError, but would for the next.

    `least` is known to fit. Plans take long, but memory is nearly linear in a size. So with `like`,
    a plan for any size, what refused sizes require says where to look. Without, it bisects.
    """
    ceiling, stride = most + 1, 0
    refused = [(0, like.state_bytes if like else 0)]
    while least + 1 < ceiling:
        size = (least + ceiling) // 2
        if ceiling > most:
            size = LEAP * max(least, 1)
        elif like and refused[-1][0] == ceiling and len(refused) <= MAX_GUESSES:
            guess = min(_crossing(refused[-2], refused[-1], like) or size, ceiling - 1)
            if stride == 0 and guess > least:  # sizes with small factors split best
                rounded = (guess - guess % unit for unit in (16, 4, 1))
                size, stride = next(x for x in rounded if x > max(least, NEARLY * guess)), 1
            elif stride > 1 and guess > least:
                size, stride = guess, 1
            else:
                size, stride = min(least + (stride or 1), size), 2 * (stride or 1)
        size = min(size, most)
        try:
            attempt(size)
            least = size
        except OutOfMemoryError as error:
            ceiling, stride = size, 0
            refused += [(size, error.required_bytes)] if error.required_bytes else []
    return least


def _crossing(first: tuple[int, int], second: tuple[int, int], like: Plan) -> int | None:
    """The size at which the line through two sizes and their bytes meets what is allowed."""
    allowed = min(like.limit_bytes - like.other_bytes, like.budget_bytes or math.inf)
    slope = (second[1] - first[1]) / (second[0] - first[0])
    return max(int(second[0] - (second[1] - allowed) / slope), 1) if slope > 0 else None
