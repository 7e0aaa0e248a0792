"""Lets kernels run while a host step is in flight, and keeps its buffers alive until it ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from snuggrad.fusion.custom import is_host_step, wait_for
from snuggrad.fusion.kernel import Call
from snuggrad.graph.node import Node
from snuggrad.planning.liveness import needed_by

MAX_HELD = 2  # times a step's own bytes, that the calls which wait for it may keep in memory
MIN_HELD = 1 << 16


def overlapped(calls: Sequence[Call]) -> list[Call]:
    """The same calls. Those that need a step's result let others pass, until the next step."""
    ordered: list[Call] = []
    waiting: list[Call] = []
    late: set[Node] = set()  # what the step in flight and the waiting calls write
    made: set[Node] = set()  # what is in memory, and no waiting call has been charged for
    allowance = 0
    for call in calls:
        if is_host_step(call):
            ordered += [*waiting, call]
            waiting, late = [], set(call.writes)
            own = sum(x.nbytes for x in (*call.reads, *call.writes))
            allowance = max(MAX_HELD * own, MIN_HELD)
        elif late.isdisjoint(needed_by(call)):
            ordered.append(call)
        else:
            waiting.append(call)
            late.update(call.writes)
            allowance -= sum(x.nbytes for x in made.intersection(needed_by(call)) - late)
            if allowance < 0:
                ordered += waiting
                waiting, late = [], set()
        made.update(call.writes)
    return ordered + waiting


def with_waits(calls: Sequence[Call], aliases: Mapping[Node, Node]) -> list[Call]:
    """Each step is waited for as late as can be. The wait reads all its buffers, so they last."""
    ordered: list[Call] = []
    flying: Call | None = None
    for call in calls:
        if flying and (is_host_step(call) or _disturbs(call, flying, aliases)):
            ordered.append(wait_for(flying))
            flying = None
        ordered.append(call)
        flying = call if is_host_step(call) else flying
    return [*ordered, wait_for(flying)] if flying else ordered


def _disturbs(call: Call, step: Call, aliases: Mapping[Node, Node]) -> bool:
    overwritten = {aliases.get(node) for node in call.writes}
    return step.writes[0] in needed_by(call) or not overwritten.isdisjoint(
        (*step.reads, *step.writes)
    )
