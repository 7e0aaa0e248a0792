"""Finds the fastest plan whose temporaries fit: by order, then recomputing, then splitting."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from snuggrad.core.index import high
from snuggrad.core.target import Target
from snuggrad.fusion.fuse import Schedule, fuse
from snuggrad.graph.node import Node
from snuggrad.planning.flow import Flow
from snuggrad.planning.hasten import low_peak_order
from snuggrad.planning.plan import MemoryPlan, plan_memory
from snuggrad.planning.recompute import lower_peaks, unrolled
from snuggrad.planning.split import split

# What is cut, as a fraction of the largest temporary's elements, and into how many slices at most.
SPLITS = ((2, 8), (8, 16))


def fit_to_budget(
    outputs: Sequence[Node], state: Mapping[int, int], target: Target, room: float = math.inf
) -> MemoryPlan:
    """The first plan whose arenas fit in `room` bytes, or else the smallest that was found.

    Asked again for the size of that one, it finds a plan.
    """
    best: MemoryPlan | None = None
    for flow, slices in _flows(fuse(outputs, target), target):
        for plan in _plans(flow, state, target, room):
            if best is None or _demand(plan, target) < _demand(best, target):
                best = replace(plan, slices=slices)
            if _demand(best, target) <= (False, room):
                return best
    assert best is not None
    return best


def _demand(plan: MemoryPlan, target: Target) -> tuple[bool, int]:
    return max(plan.arenas, default=0) > target.max_buffer_bytes, plan.arena_bytes


def _flows(schedule: Schedule, target: Target) -> Iterator[tuple[Flow, int]]:
    yield (whole := Flow(schedule)), 1
    largest = max((high(node.size) for node in whole.nodes), default=0)
    for fraction, most_slices in SPLITS if largest else ():
        if parts := split(schedule.outputs, largest // fraction + 1, most_slices):
            fused = fuse([*parts.outputs, *parts.stored], target)
            yield Flow(Schedule(fused.calls, fused.outputs[: len(parts.outputs)])), parts.slices


def _plans(
    flow: Flow, state: Mapping[int, int], target: Target, room: float
) -> Iterator[MemoryPlan]:
    """Packing takes long, so only orders that seem to fit are packed, and the last one."""

    def planned(order: list[int]) -> MemoryPlan:
        plan = plan_memory(unrolled(flow, order), state, target)
        return replace(plan, repeats=len(order) - len(flow.reads))

    first = low_peak_order(flow, state)
    yield planned(min(first, list(range(len(first))), key=lambda x: max(flow.play(x)[1])))
    if max(flow.sizes, default=0) > target.max_buffer_bytes:
        return
    goal, untried = room, None
    for order, estimate in lower_peaks(flow, first, target):
        untried = order
        if estimate <= goal:
            yield (plan := planned(order))
            goal, untried = estimate - (plan.arena_bytes - room), None
    if untried:
        yield planned(untried)
