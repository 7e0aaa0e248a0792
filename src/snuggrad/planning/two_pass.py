"""Orders that compute the gradients twice: first for their norm, and again for the updates.

Clipping and loss scaling make every update wait for one number, which needs every gradient. So all
gradients are live at once in any order without repeats. Nothing here knows of gradients: it looks
for a barrier, a call with a scalar result that large values both lead to and wait for.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from snuggrad.planning.in_place import TINY_BYTES
from snuggrad.planning.liveness import Liveness, needed_by
from snuggrad.planning.recompute import unrolled, without_dead_calls
from snuggrad.planning.schedule import low_peak_order

NEGLIGIBLE = 50  # a barrier that holds this many times less than the peak is ignored
DROPPED = (0.25, 0.5, 0.75, 1.0)  # shares of the held bytes that are computed again


class TwoPass(NamedTuple):
    order: list[int]
    kept_bytes: int  # of the values that still wait for the barrier


def two_pass_orders(liveness: Liveness, state: Mapping[int, int], peak: int) -> list[TwoPass]:
    """Orders that keep less and less across the barrier, or none if there is no barrier.

    The values that are made first are dropped first, so that the second pass can end early.
    """
    graph = _Dependencies(liveness)
    barrier, held = graph.last_barrier(peak // NEGLIGIBLE)
    if not held:
        return []
    count, sizes, producers = len(liveness.reads), liveness.sizes, liveness.producers
    later = graph.descendants[barrier] ^ 1 << barrier
    effects = (n for n in range(count) if liveness.has_effect[n] and not later >> n & 1)
    early = functools.reduce(operator.or_, (graph.ancestors[n] for n in (barrier, *effects)))
    first, again = [*_bits(early)], _repeatable_ancestors(liveness, held)
    calls = [*first, *again, *_bits(early ^ (1 << count) - 1)]
    order = low_peak_order(Liveness(unrolled(liveness, calls)), state)
    repeats = range(len(first), len(first) + len(again))
    made_at = {calls[n]: step for step, n in enumerate(order) if n in repeats}
    held = sorted((x for x in held if producers[x] in made_at), key=lambda x: made_at[producers[x]])
    total, found = sum(sizes[x] for x in held), dict[int, TwoPass]()
    for share in DROPPED if held else ():
        kept, kept_bytes = set[int](), 0
        for value in reversed(held):
            if kept_bytes + sizes[value] > (1 - share) * total:
                break
            kept.add(producers[value])
            kept_bytes += sizes[value]
        # What comes before the first of them, the forward pass, serves both passes. But an update
        # uses up its base.
        start = made_at[producers[held[0]]]
        chosen = [
            calls[n]
            for step, n in enumerate(order)
            if n not in repeats
            or (step >= start and calls[n] not in kept)
            or not liveness.bases.isdisjoint(liveness.writes[calls[n]])
        ]
        found[kept_bytes] = TwoPass(without_dead_calls(liveness, chosen), kept_bytes)
    return list(found.values())


def _repeatable_ancestors(liveness: Liveness, values: list[int]) -> list[int]:
    found: set[int] = set()
    pending = list(values)
    while pending:
        call = liveness.producers[pending.pop()]
        if call not in found and liveness.can_repeat(call) and not liveness.has_effect[call]:
            found.add(call)
            pending += liveness.reads[call]
    return sorted(found)


class _Dependencies:
    """For each call, its ancestors and its descendants as bit masks, which include the call."""

    def __init__(self, liveness: Liveness) -> None:
        self.liveness, calls = liveness, liveness.schedule.calls
        writer = liveness.writer
        sources = [[writer[x] for x in needed_by(call) if x in writer] for call in calls]
        self.ancestors = [1 << n for n in range(len(calls))]
        self.descendants = self.ancestors.copy()
        for call, own in enumerate(sources):
            for source in own:
                self.ancestors[call] |= self.ancestors[source]
        for call, own in reversed(list(enumerate(sources))):
            for source in own:
                self.descendants[source] |= self.descendants[call]

    def last_barrier(self, least: int) -> tuple[int, list[int]]:
        """The last call with a scalar result across which `least` bytes are live in every order."""
        liveness, calls = self.liveness, self.liveness.schedule.calls
        scalar = sum(
            1 << n for n, call in enumerate(calls) if all(x.size == 1 for x in call.writes)
        )
        crossed: dict[int, int] = {}  # for each value, such calls between two of its readers
        for value, readers in enumerate(liveness.readers):
            if len(readers) > 1 and liveness.sizes[value] > TINY_BYTES:
                after = before = 0
                for reader in readers:
                    after |= self.descendants[reader]
                    before |= self.ancestors[reader] ^ 1 << reader
                if mask := scalar & after & before:
                    crossed[value] = mask
        for call in reversed([*_bits(functools.reduce(operator.or_, crossed.values(), 0))]):
            held = [value for value, mask in crossed.items() if mask >> call & 1]
            if sum(liveness.sizes[x] for x in held) >= least:
                return call, held
        return -1, []


def _bits(mask: int) -> Iterator[int]:
    return (n for n, bit in enumerate(reversed(f"{mask:b}")) if bit == "1")
