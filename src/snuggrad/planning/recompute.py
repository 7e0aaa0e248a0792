"""Rematerialisation (activation checkpointing): orders in which calls repeat, for a lower peak.

Random values come out the same, since they are pure functions of a counter.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

from snuggrad.fusion.fuse import Schedule
from snuggrad.graph.node import Node
from snuggrad.planning.eviction import Lookahead, order_within
from snuggrad.planning.liveness import Liveness

PRECISION = 1.02  # of the lowest peak

Found = tuple[list[int], int]  # an order and its peak


def lowest_peaks(lookahead: Lookahead, least: float, most: float) -> Iterator[Found]:
    """Orders with falling peaks below `most`, from a bisection of the cap."""
    least, lowest = max(least, lookahead.liveness.min_peak(), 1), most
    while most > PRECISION * least:
        found = within(lookahead, cap := (least * most) ** 0.5)
        if found and found[1] < lowest:
            yield found
            most, lowest = min(cap, found[1]), found[1]
        else:
            least = cap


def within(lookahead: Lookahead, cap: float) -> Found | None:
    """An order whose peak is about `cap` or less. Small values that are kept may add to it."""
    if (order := order_within(lookahead, cap)) is None:
        return None
    order = without_dead_calls(lookahead.liveness, order)
    return order, lookahead.liveness.peak(order)


def without_dead_calls(liveness: Liveness, order: Sequence[int]) -> list[int]:
    """Dead-code elimination. Only the first run of a call has its effect."""
    first_steps = {call: step for step, call in reversed(list(enumerate(order)))}
    read: set[int] = set()
    kept = []
    for step, call in reversed(list(enumerate(order))):
        has_effect = liveness.has_effect[call] and first_steps[call] == step
        if has_effect or not read.isdisjoint(liveness.writes[call]):
            read.difference_update(liveness.writes[call])
            read.update(liveness.reads[call])
            kept.append(call)
    return kept[::-1]


def unrolled(liveness: Liveness, order: Sequence[int]) -> Schedule:
    """The calls in `order`. A repeat writes new nodes, which later calls read."""
    latest: dict[Node, Node] = {}
    seen: set[int] = set()
    calls = []
    for number in order:
        call = liveness.schedule.calls[number]
        reads = tuple([latest.get(node, node) for node in call.reads])
        writes = tuple(map(copy.copy, call.writes)) if number in seen else call.writes
        base = call.base and latest.get(call.base, call.base)
        calls.append(replace(call, reads=reads, writes=writes, base=base))
        latest |= {
            old: new
            for old, new in zip(call.writes, writes, strict=True)
            if old in liveness.numbers
        }
        seen.add(number)
    return Schedule(tuple(calls), liveness.schedule.outputs)
