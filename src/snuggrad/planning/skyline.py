"""Packs from the bottom up, always at the lowest point, and searches for the best priorities."""

from __future__ import annotations

import itertools
import math
import operator
import random
from collections.abc import Iterator, Sequence

from snuggrad.planning.lifetime import Lifetime

BOOSTS, BOOST = 4, 4
TEMPERATURE = 0.03  # a packing this much worse, in proportion, is taken one time in e


def fill_skyline(buffers: Sequence[Lifetime], order: Sequence[int]) -> list[int]:
    """The lowest stretch takes the first buffer of `order` that lies within it, or is given up.

    Needs `renumbered` buffers. Sets of buffers are integers, with a bit for each place in `order`.
    """
    steps = max(b.upper for b in buffers)
    starting, ending = [0] * (steps + 1), [0] * (steps + 1)
    for rank, number in enumerate(order):
        starting[buffers[number].lower] |= 1 << rank
        ending[buffers[number].upper] |= 1 << rank
    start_from = list(itertools.accumulate(reversed(starting), operator.or_))[::-1]
    end_by = list(itertools.accumulate(ending, operator.or_))
    # Stretch n runs from edges[n] to edges[n + 1], and a wall stands at each end.
    wall = sum(b.size for b in buffers) + 1
    edges, levels = [0, 0, steps, steps], [wall, 0, wall]
    offsets, waiting = [0] * len(buffers), (1 << len(buffers)) - 1
    while waiting:
        level = min(levels)
        at = levels.index(level)
        if fitting := start_from[edges[at]] & end_by[edges[at + 1]] & waiting:
            first = fitting & -fitting
            waiting ^= first
            number = order[first.bit_length() - 1]
            buffer, offsets[number] = buffers[number], level
            if buffer.upper < edges[at + 1]:
                edges.insert(at + 1, buffer.upper)
                levels.insert(at, level)
            if buffer.lower > edges[at]:
                at += 1
                edges.insert(at, buffer.lower)
                levels.insert(at, level)
            levels[at] = level + buffer.size
        else:
            levels[at] = min(levels[at - 1], levels[at + 1])
        if levels[at] == levels[at + 1]:
            del levels[at + 1], edges[at + 1]
        if levels[at] == levels[at - 1]:
            del levels[at], edges[at]
    return offsets


def boost(buffers: Sequence[Lifetime], bound: int) -> Iterator[list[int]]:
    """Packings by area. What sticks out of `bound` in one counts for more in the next."""
    weights = [(b.upper - b.lower) * b.size for b in buffers]
    for _ in range(BOOSTS):
        order = sorted(range(len(buffers)), key=lambda n: (-weights[n], buffers[n].lower))
        yield (packing := fill_skyline(buffers, order))
        for number, b in enumerate(buffers):
            weights[number] *= BOOST if packing[number] + b.size > bound else 1


def anneal(buffers: Sequence[Lifetime], order: Sequence[int], bound: int) -> Iterator[list[int]]:
    """Packings without end, each from a small change of the order. The same ones every time."""
    draw, current, cost = random.Random(0), list(order), math.inf
    trial = current
    over: list[int] = []
    while True:
        packing = fill_skyline(buffers, trial)
        yield packing
        # The height alone would be flat under most changes, so all that sticks out is counted.
        excess = [offset + b.size - bound for offset, b in zip(packing, buffers, strict=True)]
        found = math.hypot(*[x for x in excess if x > 0])
        if found <= cost * (1 + TEMPERATURE * draw.expovariate(1)):
            current, cost = trial, found
            over = [number for number, x in enumerate(excess) if x > 0]
        trial = current.copy()
        if over and draw.random() < 0.3:
            source = trial.index(draw.choice(over))
            trial.insert(draw.randrange(source + 1), trial.pop(source))
        else:
            trial.insert(draw.randrange(len(trial)), trial.pop(draw.randrange(len(trial))))
