"""Calls the compiler's stages in order: from a graph to a plan, and from there to a program.

The stages take a third of the time that the library needs to load, so this module is imported only
when a program is first built.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from snuggrad.core.decisions import Decisions
from snuggrad.core.garbage import without_collection
from snuggrad.core.settings import settings
from snuggrad.core.target import Target, TunedTarget
from snuggrad.engine.compile_cache import remembered_plan, remembered_source
from snuggrad.engine.control import Script, spliced
from snuggrad.engine.debug import show_program
from snuggrad.engine.decided import Decider
from snuggrad.engine.host_steps import PlacedStep, without_host_steps
from snuggrad.engine.program import LaunchStep, Program
from snuggrad.fusion.displace import with_displacements
from snuggrad.fusion.fuse import fuse
from snuggrad.fusion.kernel import Kernel
from snuggrad.fusion.layout import shared_packed_weights
from snuggrad.graph.inspect import verify_graph
from snuggrad.graph.node import Graph, Node
from snuggrad.graph.simplify import simplify
from snuggrad.planning.budget import fit_to_budget
from snuggrad.planning.check import check_plan
from snuggrad.planning.cost import work_of
from snuggrad.planning.offload.request import Offloading
from snuggrad.planning.offload.search import fit_by_offloading
from snuggrad.planning.plan import Home, MemoryPlan, Place, Room, plan_memory
from snuggrad.planning.regions import plan_with_regions
from snuggrad.runtime.device import Device
from snuggrad.search.choice import choose_configs, searched
from snuggrad.search.results import stored_decisions
from snuggrad.search.workload import Tunable

if TYPE_CHECKING:
    from snuggrad.generators.config import Config


@without_collection()
def plan_graph(
    graph: Graph, target: Target, room: float = math.inf, is_budget: bool = False
) -> MemoryPlan:
    """All that can be done without a device. The arenas exceed `room` only if they must.

    Autotuning's decisions make them no larger, unless `room` is left by the user's own budget.
    """
    allowed = Room(room, is_budget)
    if target.image_channel_bytes or not (chosen := stored_decisions(target)):
        plan = _default_plan(graph, target, room)
    else:
        make = functools.partial(_decider(graph, target, allowed).with_most, chosen)
        plan = remembered_plan(graph, target, room, make, tuning=(is_budget, chosen))
    is_open = plan.slices == 1 and plan.arena_bytes <= room and not target.image_channel_bytes
    return replace(plan, room=allowed if is_open else None)


def _default_plan(graph: Graph, target: Target, room: float) -> MemoryPlan:
    return remembered_plan(graph, target, room, lambda: _plan(graph, target, room))


def _decider(graph: Graph, target: Target, room: Room) -> Decider:
    default = functools.partial(_default_plan, graph, target, room.nbytes)
    return Decider(lambda tuned: _plan(graph, tuned, room.nbytes), default, target, room)


def plan_resident(graph: Graph, target: Target, room: int) -> MemoryPlan | None:
    """The fastest plan of all, if it fits in `room`, so that there is nothing to weigh."""
    if room < 0 or (plan := plan_graph(graph, target)).arena_bytes > room:
        return None
    return plan if max(plan.arenas, default=0) <= target.max_buffer_bytes else None


@without_collection()
def plan_offloaded(graph: Graph, target: Target, room: int, offloading: Offloading) -> MemoryPlan:
    """Like `plan_graph`, but `room` also holds those of `offloading.movable` that stay resident."""

    def excess(plan: MemoryPlan) -> int:
        kept = (nbytes for x, nbytes in offloading.movable.items() if x not in plan.offloaded)
        return plan.arena_bytes - room + sum(kept)

    def fit(outputs: Sequence[Node], target: Target) -> MemoryPlan:
        return fit_by_offloading(outputs, graph.state, target, room, offloading)

    def make() -> MemoryPlan:
        verify_graph(graph.outputs)
        plan = plan_with_regions(
            graph.outputs,
            target,
            lambda outputs: _leanest(fit, outputs, target, excess),
            functools.partial(_plan_part, target=target),
            excess,
        )
        check_plan(plan, graph.state.values())
        return replace(plan, calls=with_displacements(plan.calls, target))

    return remembered_plan(graph, target, room, make, offloading)


def _plan(graph: Graph, target: Target, room: float) -> MemoryPlan:
    from snuggrad.planning.opencl_images import with_images  # which imports the generators

    verify_graph(graph.outputs)
    plan = plan_with_regions(
        graph.outputs,
        target,
        lambda outputs: _fitted(outputs, graph.state, target, room),
        functools.partial(_plan_part, target=target),
        lambda plan: plan.arena_bytes - room,
    )
    check_plan(plan, graph.state.values())
    plan = with_images(plan, graph.state.values(), target, room)
    return replace(plan, calls=with_displacements(plan.calls, target))


def _plan_part(
    outputs: Sequence[Node], state: Mapping[int, int], room: float, target: Target
) -> MemoryPlan:
    """Of a loop or a branch."""
    verify_graph(outputs)
    plan = _fitted(outputs, state, target, room)
    return replace(plan, calls=with_displacements(plan.calls, target))


def _fitted(
    outputs: Sequence[Node], state: Mapping[int, int], target: Target, room: float
) -> MemoryPlan:
    if settings().plan_memory:
        return _leanest(
            lambda outputs, target: fit_to_budget(outputs, state, target, room),
            outputs,
            target,
            lambda plan: plan.arena_bytes - room,
        )
    return plan_memory(fuse(outputs, target), state, target, reuse=False)


def _leanest(
    fit: Callable[[Sequence[Node], Target], MemoryPlan],
    outputs: Sequence[Node],
    target: Target,
    excess: Callable[[MemoryPlan], float],
) -> MemoryPlan:
    """If dequantised temporaries do not fit, products dequantise as they read."""
    plan = fit(outputs, target)
    if excess(plan) <= 0 or not target.capabilities.has_float16_mma:
        return plan
    if not shared_packed_weights(simplify(outputs), target):
        return plan
    frugal = replace(target.decisions or Decisions({}), saves_memory=True)
    return min(plan, fit(outputs, TunedTarget.of(target, frugal)), key=excess)


def _tunable(graph: Graph, plan: MemoryPlan, target: Target) -> Tunable:
    @without_collection()
    def draft(decisions: Decisions) -> MemoryPlan:
        tuned = TunedTarget.of(target, decisions)

        def part(outputs: Sequence[Node], state: Mapping[int, int], _: float = 0) -> MemoryPlan:
            own = plan_memory(fuse(outputs, tuned), state, tuned, reuse=False)
            return replace(own, calls=with_displacements(own.calls, target))

        return plan_with_regions(
            graph.outputs, tuned, lambda outputs: part(outputs, graph.state), part, lambda _: 0
        )

    @without_collection()
    def replan(chosen: Mapping[str, int], needs_all: bool) -> MemoryPlan | None:
        """The caller knows the peak of `plan`, and only a budget allows more than that."""
        if not (room := plan.room):
            return None
        decider = _decider(graph, target, room)
        found = decider.with_all(Decisions(chosen)) if needs_all else decider.with_most(chosen)
        if not found or not (room.is_budget or found.arena_bytes <= plan.arena_bytes):
            return None
        return replace(found, room=room)

    return Tunable(plan, lambda x: without_host_steps(spliced(x)[0])[0], draft, replan)


def lowered(
    graph: Graph, plan: MemoryPlan, device: Device, tune: float
) -> tuple[Program, list[PlacedStep], MemoryPlan]:
    """The program of a plan's kernels, its host steps, and the plan in the order of both.

    It searches for up to `tune` seconds, and may find a faster plan in the same room.
    """
    plan, found = searched(_tunable(graph, plan, device.target), device, tune)
    copies = 0
    if device.target.image_channel_bytes:
        from snuggrad.planning.opencl_images import with_copies_first

        plan, copies = with_copies_first(plan, graph.state.values())
    plan, script = spliced(plan)
    kernels, host_steps = without_host_steps(plan)
    program = build_program(graph, kernels, script, device, found)
    return replace(program, copies=copies), host_steps, plan


def build_program(
    graph: Graph,
    plan: MemoryPlan,
    script: Script,
    device: Device,
    found: Mapping[Kernel, Config | None],
) -> Program:
    """Generate each kernel, with the config that was `found`, its stored winner or its default."""
    kernels = [call.kernel for call in plan.calls]
    chosen = choose_configs(plan, device, found)
    built = {k: remembered_source(k, config, device.target) for k, config in chosen.items()}
    pairs = [built[kernel] for kernel in kernels]
    configs, sources = [config for config, _ in pairs], [source for _, source in pairs]
    show_program(graph.outputs, plan, configs, sources, device)
    given = [
        [call.counters.get(x) or call.skews.get(x, x) for x in call.kernel.symbols]
        for call in plan.calls
    ]
    symbols = tuple(dict.fromkeys(x for own in given for x in own if not isinstance(x, Place)))
    slots = {
        symbol: Place(Home.PARAMETER, n) for n, symbol in enumerate(symbols, len(graph.parameters))
    }
    steps = tuple(
        LaunchStep(
            source,
            call.kernel,
            (
                *(plan.places[x] for x in (*call.reads, *call.writes)),
                *(x if isinstance(x, Place) else slots[x] for x in own),
            ),
            {n: x * call.kernel.operands[n].dtype.itemsize for n, x in call.displacements.items()},
            bool(call.kernel.lookups),
            *work_of(call),
        )
        for call, source, own in zip(plan.calls, sources, given, strict=True)
    )
    outputs = tuple((node.size, node.dtype) for node in graph.outputs)
    return Program(steps, script, outputs, graph.state, graph.parameters, symbols, plan.arenas)
