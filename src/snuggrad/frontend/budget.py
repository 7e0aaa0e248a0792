"""Plans a captured function within its budget and what its device has left."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from snuggrad.core.errors import OutOfMemoryError
from snuggrad.core.target import Target
from snuggrad.core.units import format_bytes
from snuggrad.engine.program import plan_graph
from snuggrad.frontend.handle import Handle, value_of
from snuggrad.frontend.plan import Plan, temporaries_of
from snuggrad.frontend.trace import Trace
from snuggrad.fusion.inspect import kernel_name
from snuggrad.graph.node import Data, Node
from snuggrad.graph.walk import unreshaped
from snuggrad.planning.plan import MemoryPlan
from snuggrad.runtime.allocator import block_bytes
from snuggrad.runtime.device import Device
from snuggrad.runtime.registry import get_device


@dataclass(frozen=True)
class Site:
    """Where a program would run."""

    name: str
    target: Target
    limit_bytes: int
    other_bytes: int = 0


def site_of(trace: Trace, arguments: list[Handle], target: Target | None = None) -> Site:
    """A function on `meta` is planned for the default device, unless it is given a target."""
    if target:
        return Site(target.name, target, target.memory_bytes)
    device = next(x for x in _candidates(trace.device) if x.name != "meta")
    values = (unreshaped(value_of(x)).op for x in trace.tensors_of(arguments))
    own = {x.buffer for x in values if isinstance(x, Data) and x.buffer.device is device}
    stats = device.allocator.stats()
    other = stats.used_bytes - device.arena_bytes - sum(buffer.block.nbytes for buffer in own)
    return Site(device.name, device.target, stats.limit_bytes, max(other, 0))


def _candidates(own: Device) -> Iterator[Device]:
    yield own
    yield get_device()
    yield get_device("cpu")


def plan_trace(
    trace: Trace, arguments: int, site: Site, budget: int | None
) -> tuple[MemoryPlan, Plan]:
    """Raises if `budget` cannot be met. If only the device's limit cannot, the plan says so."""
    graph, target = trace.graph, site.target

    def total(nodes: Sequence[Node]) -> int:
        return sum(block_bytes(node.nbytes, target.alignment) for node in nodes)

    fresh = [node for slot, node in enumerate(graph.outputs) if slot not in graph.state]
    parts = total(trace.inputs[:arguments]), total(trace.inputs[arguments:]), total(fresh)
    free = site.limit_bytes - site.other_bytes
    memory = plan_graph(
        graph, target, min(free, math.inf if budget is None else budget) - sum(parts)
    )
    buffers = (*memory.arenas, *(node.nbytes for node in (*trace.inputs, *fresh)))
    plan = Plan(
        site.name,
        tuple(kernel_name(call.kernel) for call in memory.calls),
        *parts,
        arena_bytes=memory.arena_bytes,
        lower_bound_bytes=memory.lower_bound_bytes,
        unshared_bytes=memory.unshared_bytes,
        other_bytes=site.other_bytes,
        limit_bytes=site.limit_bytes,
        budget_bytes=budget,
        fits=sum(parts) + memory.arena_bytes <= free
        and max(buffers, default=0) <= target.max_buffer_bytes,
        recomputed=memory.repeats,
        slices=memory.slices,
        _temporaries=temporaries_of(memory),
    )
    if budget is not None and plan.peak_bytes > budget:
        raise _refusal(plan, f"a budget of {format_bytes(budget)}")
    return memory, plan


def require_fit(plan: Plan, site: Site) -> None:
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


def _refusal(plan: Plan, what: str) -> OutOfMemoryError:
    error = OutOfMemoryError(
        f"The function does not fit in {what}. The least that was found is "
        f"{format_bytes(plan.peak_bytes)} (memory={plan.peak_bytes}), of which "
        f"{format_bytes(plan.resident_bytes)} are inputs, state and outputs. Allow that much, or "
        "use a smaller batch or dtype."
    )
    error.required_bytes = plan.peak_bytes
    return error


def largest_fitting(attempt: Callable[[int], object], least: int, most: int) -> int:
    """The largest size for which `attempt` raises no OutOfMemoryError, given that `least` fits."""
    ceiling = most + 1
    while least + 1 < ceiling:  # sizes that fail take longest, so it comes from below
        size = min(max(2 * least, 1), (least + ceiling) // 2)
        try:
            attempt(size)
            least = size
        except OutOfMemoryError:
            ceiling = size
    return least
