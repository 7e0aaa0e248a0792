"""Skyline packing: fills the lowest segment first, and searches for the best buffer priorities."""

from __future__ import annotations

import itertools
import math
import operator
import random
from collections.abc import Iterator, Sequence

from snuggrad.planning.lifetime import Lifetime

BOOSTS, BOOST = 4, 4
TEMPERATURE = 0.03  # a packing that is worse by this fraction is accepted with probability 1/e


def fill_skyline(buffers: Sequence[Lifetime], order: Sequence[int]) -> list[int]:
    """Place the first buffer of `order` that fits the lowest segment, or else raise the segment.

    Needs `renumbered` buffers. A set of buffers is a bit mask, with a bit for each place in
    `order`.
    """
    steps = max(b.upper for b in buffers)
    starting, ending = [0] * (steps + 1), [0] * (steps + 1)
    for rank, number in enumerate(order):
        starting[buffers[number].lower] |= 1 << rank
        ending[buffers[number].upper] |= 1 << rank
    start_from = list(itertools.accumulate(reversed(starting), operator.or_))[::-1]
    end_by = list(itertools.accumulate(ending, operator.or_))
    # Segment n runs from edges[n] to edges[n + 1], with a sentinel wall at each end.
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
    """Packings by area. Each round raises the priority of buffers that ended above `bound`."""
    weights = [(b.upper - b.lower) * b.size for b in buffers]
    for _ in range(BOOSTS):
        order = sorted(range(len(buffers)), key=lambda n: (-weights[n], buffers[n].lower))
        yield (packing := fill_skyline(buffers, order))
        for number, b in enumerate(buffers):
            weights[number] *= BOOST if packing[number] + b.size > bound else 1


def anneal(buffers: Sequence[Lifetime], order: Sequence[int], bound: int) -> Iterator[list[int]]:
    """Simulated annealing of the order: an endless, deterministic sequence of packings."""
    draw, current, cost = random.Random(0), list(order), math.inf
    trial = current
    over: list[int] = []
    while True:
        packing = fill_skyline(buffers, trial)
        yield packing
        # Most moves leave the height unchanged, so the cost counts all excess over the bound.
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
