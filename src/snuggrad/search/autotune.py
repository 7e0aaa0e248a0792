"""Autotunes planned programs within one budget: first their decisions, and then their kernels."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from snuggrad.planning.plan import MemoryPlan
from snuggrad.runtime.device import Device
from snuggrad.search import results
from snuggrad.search import tune as kernels
from snuggrad.search.decisions import Change, DecisionSearch
from snuggrad.search.testbed import Testbed
from snuggrad.search.workload import Tunable

DECISIONS_SHARE = 0.4  # of the budget. What they leave goes to the kernels.
MIN_SECONDS = 5  # a smaller budget goes to the kernels alone


@dataclass(frozen=True)
class Tuned:
    plans: list[MemoryPlan]
    changes: list[Change]
    outcomes: list[kernels.Outcome]


def is_due(program: Tunable, device: Device, seconds: float) -> bool:
    has_new_kernels = kernels.is_due([program.launches(program.plan)], device, seconds)
    return has_new_kernels or _has_open_decisions(program.plan, device, seconds)


def autotune(
    programs: Sequence[Tunable], testbed: Testbed, seconds: float, used: float = 0
) -> Tuned:
    """Search with a budget of `seconds`, of which the caller has `used` some for other work."""
    start, left, device = time.monotonic(), seconds - used, testbed.device
    plans, changes = [x.plan for x in programs], list[Change]()
    for number, program in enumerate(programs):
        if _has_open_decisions(plans[number], device, seconds):
            until = start + DECISIONS_SHARE * left * (number + 1) / len(programs)
            plans[number], own = _decided(program, plans[number], testbed, until, until + left / 10)
            results.store_seconds_spent(_described(plans[number]), device, seconds)
            changes += own
    launches = [x.launches(plan) for x, plan in zip(programs, plans, strict=True)]
    outcomes = kernels.tune(launches, testbed, seconds, used + time.monotonic() - start)
    return Tuned(plans, changes, outcomes)


def _decided(
    program: Tunable, plan: MemoryPlan, testbed: Testbed, until: float, deadline: float
) -> tuple[MemoryPlan, list[Change]]:
    def fits(chosen: Mapping[str, int]) -> bool:
        nonlocal plan
        found = program.replan(chosen, True)
        plan = found or plan
        return found is not None

    search = DecisionSearch(
        lambda x: program.launches(program.draft(x)), fits, plan.rejected, testbed
    )
    search.run(until, deadline, DECISIONS_SHARE)
    return plan, search.changes


def _has_open_decisions(plan: MemoryPlan, device: Device, seconds: float) -> bool:
    is_possible = seconds >= MIN_SECONDS and plan.room is not None
    return is_possible and results.seconds_spent(_described(plan), device) < seconds


def _described(plan: MemoryPlan) -> object:
    """A larger budget of memory may have room for what a smaller one had not."""
    budget = plan.room.nbytes if plan.room and plan.room.is_budget else None
    return "decisions", dict(Counter(call.kernel for call in plan.calls)), budget
