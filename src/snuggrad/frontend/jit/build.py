"""Compiles a captured function: a program for each device, and the test of its indices."""

from __future__ import annotations

from collections.abc import Sequence

from snuggrad.engine.executable import Executable, make_executable
from snuggrad.engine.faults import index_test
from snuggrad.engine.multi_device import MultiDevice
from snuggrad.engine.partition import Part, parts_of
from snuggrad.frontend.base.handle import Handle
from snuggrad.frontend.jit.budget import Budget, plan_trace
from snuggrad.frontend.jit.trace import Trace
from snuggrad.planning.plan import MemoryPlan
from snuggrad.runtime.registry import get_device


def compile_trace(
    trace: Trace, arguments: list[Handle], budget: Budget, seconds: float, was_refused: bool
) -> None:
    """Needs the lock of each device. Raises if the function does not fit."""
    from snuggrad.engine.pipeline import plan_graph

    plans: dict[str, MemoryPlan] = {}
    if budget is not None or any(x.device not in ("reference", "meta") for x in trace.parts):
        planned = plan_trace(trace, arguments, budget, was_refused=was_refused)
        for part, own in zip(trace.parts, planned, strict=True):
            own.require_fit()
            plans[part.device] = own.memory
    executable = _joined(trace.parts, plans, seconds, trace.has_effects)
    is_tested = trace.has_effects and not trace.has_valid_indices
    if is_tested and (test := index_test(trace.graph, trace.host_steps)):
        parts = parts_of(*test, test[0].outputs[0].device)
        # It runs in the function's own arenas, so that it adds nothing to the peak.
        plans = {
            x.device: plan_graph(x.graph, get_device(x.device).target, plans[x.device].arena_bytes)
            for x in parts
            if x.device in plans and x.device != "reference"
        }
        trace.index_test = _joined(parts, plans, 0, is_checked=True)
    trace.executable = executable


def _joined(
    parts: Sequence[Part], plans: dict[str, MemoryPlan], seconds: float, is_checked: bool
) -> Executable:
    each = [
        make_executable(
            x.graph, get_device(x.device), seconds / len(parts), plans.get(x.device), is_checked
        )
        for x in parts
    ]
    return each[0] if len(each) == 1 else MultiDevice(parts, each)
