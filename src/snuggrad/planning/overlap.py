"""Overlaps kernels with host steps (transfers and collectives), and keeps their buffers live."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from snuggrad.fusion.custom import is_host_step, wait_for
from snuggrad.fusion.kernel import Call, OnHost
from snuggrad.graph.buckets import is_fetch
from snuggrad.graph.node import Node
from snuggrad.planning.liveness import needed_by

MAX_HELD = 2  # delayed calls may keep this many times a host step's own bytes live
MIN_HELD = 1 << 16


def overlapped(calls: Sequence[Call]) -> list[Call]:
    """Delay the calls that need a host step's result, at most until the next host step."""
    ordered: list[Call] = []
    waiting: list[Call] = []
    late: set[Node] = set()  # what the step in flight and the waiting calls write
    made: set[Node] = set()  # values that have been written so far
    allowance = 0
    for call in calls:
        if is_host_step(call):
            ordered += [*waiting, call]
            is_blocking = call.kernel.anchor_as(OnHost).step.is_blocking
            waiting, late = [], set(() if is_blocking else call.writes)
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
    return _prefetched(ordered + waiting)


def _prefetched(calls: list[Call]) -> list[Call]:
    """Start a fetch as soon as the one before it is needed, beside the kernels that read that."""
    ordered: list[Call] = []
    last: Call | None = None  # the latest host step
    needed_at = None  # where its result is first read
    for call in calls:
        if not is_host_step(call):
            if last and needed_at is None and last.writes[0] in needed_by(call):
                needed_at = len(ordered)
            ordered.append(call)
            continue
        at = len(ordered)
        if last and needed_at and is_fetch(last.writes[0]) and is_fetch(call.writes[0]):
            at = at if any(x.inputs for x in call.reads) else needed_at
        ordered.insert(at, call)
        last, needed_at = call, None
    return ordered


def with_waits(calls: Sequence[Call], aliases: Mapping[Node, Node]) -> list[Call]:
    """Insert each host step's wait as late as possible.

    The wait reads all the step's buffers, which keeps them live.
    """
    ordered: list[Call] = []
    in_flight: Call | None = None
    for call in calls:
        if in_flight and (is_host_step(call) or _conflicts(call, in_flight, aliases)):
            ordered.append(wait_for(in_flight))
            in_flight = None
        ordered.append(call)
        in_flight = call if is_host_step(call) else in_flight
    return [*ordered, wait_for(in_flight)] if in_flight else ordered


def _conflicts(call: Call, step: Call, aliases: Mapping[Node, Node]) -> bool:
    overwritten = {aliases.get(node) for node in call.writes}
    return step.writes[0] in needed_by(call) or not overwritten.isdisjoint(
        (*step.reads, *step.writes)
    )
