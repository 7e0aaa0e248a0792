"""Compiles a captured function: a program for each device, and the test of its indices."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.core.tiers import Offload
from snuggrad.engine.executable import Executable, make_executable
from snuggrad.engine.faults import index_test
from snuggrad.engine.multi_device import MultiDevice
from snuggrad.engine.offloading import in_place
from snuggrad.engine.partition import Part, parts_of
from snuggrad.frontend.base.handle import Handle
from snuggrad.frontend.jit.budget import Budget, buffers_of, plan_trace
from snuggrad.frontend.jit.trace import Trace
from snuggrad.graph.node import Input
from snuggrad.graph.walk import topological
from snuggrad.planning.plan import Home, MemoryPlan, Place
from snuggrad.runtime.idle import allow_offloading
from snuggrad.runtime.registry import get_device


def compile_trace(
    trace: Trace,
    arguments: list[Handle],
    budget: Budget,
    offload: Offload,
    seconds: float,
    was_refused: bool,
) -> None:
    """Needs the lock of each device. Raises if the function does not fit."""
    plans: dict[str, MemoryPlan] = {}
    if budget is not None or any(x.device not in ("reference", "meta") for x in trace.parts):
        planned = plan_trace(trace, arguments, budget, offload, was_refused=was_refused)
        for part, own in zip(trace.parts, planned, strict=True):
            if was_refused or offload or not own.may_fit:
                own.require_fit()
            plans[part.device] = own.memory
    executable = _joined(trace.parts, plans, seconds, trace.has_effects, offload)
    away = {x: tier for plan in plans.values() for x, tier in plan.offloaded.items()}
    is_tested = trace.has_effects and not trace.has_valid_indices
    if is_tested and (test := index_test(trace.graph, trace.host_steps)):
        parts = parts_of(*test, test[0].outputs[0].device)
        plans = {
            x.device: _plan_within(x, plans[x.device], offload)
            for x in parts
            if x.device in plans and x.device != "reference"
        }
        trace.index_test = _joined(parts, plans, 0, True, offload)
    if offload:
        state = buffers_of(trace, arguments).items()
        allow_offloading((x for slot, x in state if slot >= len(arguments) and x.offload), offload)
    trace.offload = offload
    trace.offloaded = {x.at: tier for x, tier in away.items() if x.home is Home.INPUT}
    trace.executable = executable


def _plan_within(test: Part, function: MemoryPlan, offload: Offload) -> MemoryPlan:
    """The test runs in the function's own arenas, so that it adds nothing to the peak."""
    from snuggrad.engine.pipeline import plan_graph, plan_offloaded

    device, room = get_device(test.device), function.arena_bytes
    inputs = (x.op for x in topological(test.graph.outputs) if isinstance(x.op, Input))
    if away := tuple(x for op in inputs if (x := Place(Home.INPUT, op.slot)) in function.offloaded):
        return plan_offloaded(test.graph, device.target, room, in_place(device, offload, away))
    return plan_graph(test.graph, device.target, room)


def _joined(
    parts: Sequence[Part],
    plans: dict[str, MemoryPlan],
    seconds: float,
    is_checked: bool,
    offload: Offload,
) -> Executable:
    share = seconds / len(parts)
    each = [
        make_executable(
            x.graph, get_device(x.device), share, plans.get(x.device), is_checked, offload
        )
        for x in parts
    ]
    return each[0] if len(each) == 1 else MultiDevice(parts, each)
