"""Plans a graph with those of autotuning's decisions that it has room for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from snuggrad.core.decisions import Decisions
from snuggrad.core.target import Target, TunedTarget
from snuggrad.planning.plan import MemoryPlan, Room

MAX_RETRIES = 8  # decisions that are tried one by one, if all together do not fit


class Decider:
    """`plan_for` plans the graph in `room`, and `default` gives its plan with no decisions."""

    def __init__(
        self,
        plan_for: Callable[[Target], MemoryPlan],
        default: Callable[[], MemoryPlan],
        target: Target,
        room: Room,
    ) -> None:
        self._plan_for, self._default = plan_for, functools.cache(default)
        self._target, self._room = target, room

    def with_all(self, decisions: Decisions) -> MemoryPlan | None:
        """None if they take more memory, or more recomputation, than they may."""
        target, room = self._target, self._room
        plan = self._plan_for(TunedTarget.of(target, decisions))
        if not decisions.overruled:
            return plan
        if plan.arena_bytes > room.nbytes or max(plan.arenas, default=0) > target.max_buffer_bytes:
            return None
        if (default := self._default()).arena_bytes > room.nbytes:
            return plan
        is_small = room.is_budget or plan.arena_bytes <= default.arena_bytes
        is_direct = plan.slices <= default.slices and plan.repeats <= default.repeats
        return plan if is_small and is_direct else None

    def with_most(self, chosen: Mapping[str, int]) -> MemoryPlan:
        plan, taken = self.with_all(first := Decisions(chosen)), dict(first.overruled)
        if not plan:
            plan, taken = self._default(), {}
            options = [*first.overruled.items()][:MAX_RETRIES]
            for key, option in options if len(options) > 1 else ():
                if found := self.with_all(Decisions(taken | {key: option}, met=first.met)):
                    plan, taken = found, taken | {key: option}
        answers = frozenset((key, x, chosen.get(key, x)) for key, x in first.met)
        rejected = frozenset(first.overruled.keys() - taken.keys())
        return replace(plan, room=self._room, answers=answers, rejected=rejected)


def is_current(plan: MemoryPlan, chosen: Mapping[str, int]) -> bool:
    """Whether these decisions say at the plan's own sites what it was made with."""
    return all(chosen.get(key, default) == answer for key, default, answer in plan.answers)
