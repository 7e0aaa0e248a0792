"""Buffer assignment: gives buffers offsets in an arena, so that no two live ones overlap.

Several heuristics are tried in a fixed order, and the smallest arena wins. Every offset is a sum of
sizes, so offsets share their alignment.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from snuggrad.core.tlsf import Tlsf
from snuggrad.planning.lifetime import Lifetime, height, lower_bound, renumbered
from snuggrad.planning.skyline import anneal, boost, fill_skyline

# Their time grows with the square of the count or faster, so these methods have caps.
MAX_FOR_EVERY_ORDER = 7
MAX_FOR_ALL_GREEDY = 5_000
MAX_FOR_SKYLINE = 25_000
MAX_FOR_ONE_GREEDY = 100_000

SEARCH_PLACEMENTS = 60_000  # the compiler limits the search by count, so plans are repeatable
MAX_FOR_THOROUGH = 1_000  # with more buffers, the compiler tries only the `_likely` methods
SLACK = 0.002  # the compiler accepts a packing this far above the lower bound
MIN_SLACK = 1024  # bytes

_KEYS: tuple[Callable[[Lifetime], tuple[int, int]], ...] = (
    lambda b: (-b.size, b.lower),
    lambda b: (b.lower - b.upper, -b.size),
    lambda b: ((b.lower - b.upper) * b.size, b.lower),
    lambda b: (b.lower, -b.size),
    lambda b: (-b.upper, -b.size),
)


def pack(buffers: Sequence[Lifetime], seconds: float | None = None) -> list[int]:
    """With `seconds`, the search ends only at the lower bound or when that time has passed."""
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    real = [number for number, b in enumerate(buffers) if b.size and b.lower < b.upper]
    offsets = [0] * len(buffers)
    if not real:
        return offsets
    problem = renumbered([buffers[number] for number in real])
    bound = lower_bound(problem)
    enough = bound + (max(SLACK * bound, MIN_SLACK) if seconds is None else 0)
    search = itertools.islice(
        _search(problem, bound), SEARCH_PLACEMENTS // len(problem) if seconds is None else None
    )
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, search)
    best, lowest = [], math.inf
    is_thorough = seconds is not None or len(problem) <= MAX_FOR_THOROUGH
    methods = itertools.chain(portfolio(problem), in_time) if is_thorough else _likely(problem)
    for packing in methods:
        if (top := height(problem, packing)) < lowest:
            best, lowest = packing, top
        if lowest <= enough:
            break
    for number, offset in zip(real, best, strict=True):
        offsets[number] = offset
    return offsets


def pack_arenas(buffers: Sequence[Lifetime], max_bytes: int) -> list[tuple[int, int]]:
    """An arena and an offset for each buffer. Only a single buffer may exceed `max_bytes`."""
    places: dict[int, tuple[int, int]] = {}
    waiting, arena = list(range(len(buffers))), 0
    while waiting:
        for number, offset in zip(waiting, pack([buffers[n] for n in waiting]), strict=True):
            if offset == 0 or offset + buffers[number].size <= max_bytes:
                places[number] = arena, offset
        waiting, arena = [number for number in waiting if number not in places], arena + 1
    return [places[number] for number in range(len(buffers))]


def portfolio(buffers: Sequence[Lifetime]) -> Iterator[list[int]]:
    """Each quick method's packing, the likeliest winners first. Needs `renumbered` buffers."""
    count = len(buffers)
    yield from _likely(buffers)
    if count <= MAX_FOR_SKYLINE:
        yield from (fill_skyline(buffers, _order(buffers, key)) for key in _KEYS[1:])
    if count <= MAX_FOR_ALL_GREEDY:
        yield from (_greedy(buffers, _order(buffers, key)) for key in _KEYS[1:])
        yield from (_greedy(buffers, _order(buffers, key), best_fit=True) for key in _KEYS)


def _likely(buffers: Sequence[Lifetime]) -> Iterator[list[int]]:
    if len(buffers) <= MAX_FOR_ONE_GREEDY:
        yield _greedy(buffers, _order(buffers, _KEYS[0]))
    if len(buffers) <= MAX_FOR_SKYLINE:
        yield from boost(buffers, lower_bound(buffers))
        yield fill_skyline(buffers, _order(buffers, _KEYS[0]))
    yield _in_time_order(buffers)


def _search(buffers: Sequence[Lifetime], bound: int) -> Iterator[list[int]]:
    if len(buffers) <= MAX_FOR_EVERY_ORDER:  # first fit is optimal for some order
        yield from (_greedy(buffers, x) for x in itertools.permutations(range(len(buffers))))
    elif len(buffers) <= MAX_FOR_SKYLINE:
        orders = (_order(buffers, key) for key in _KEYS)
        start = min(orders, key=lambda order: height(buffers, fill_skyline(buffers, order)))
        yield from anneal(buffers, start, bound)


def _order(buffers: Sequence[Lifetime], key: Callable[[Lifetime], tuple[int, int]]) -> list[int]:
    return sorted(range(len(buffers)), key=lambda number: key(buffers[number]))


def _greedy(buffers: Sequence[Lifetime], order: Sequence[int], best_fit: bool = False) -> list[int]:
    """Each buffer takes the lowest gap that is large enough, or with `best_fit` the smallest."""
    # What is placed stays sorted by offset, since that is cheaper than sorting for each buffer.
    lowers, uppers = np.zeros((2, len(buffers)), np.int32)
    starts, ends = np.zeros((2, len(buffers)), np.int64)
    columns: list[Any] = [lowers, uppers, starts, ends]
    offsets = [0] * len(buffers)
    for placed, number in enumerate(order):
        buffer, offset = buffers[number], 0
        (clashing,) = (
            (lowers[:placed] < buffer.upper) & (uppers[:placed] > buffer.lower)
        ).nonzero()
        if len(clashing):
            floors, gaps = np.maximum.accumulate(ends[clashing]), starts[clashing]
            gaps[1:] -= floors[:-1]
            (fitting,) = (gaps >= buffer.size).nonzero()
            gap = fitting[gaps[fitting].argmin() if best_fit else 0] if len(fitting) else len(gaps)
            offset = int(floors[gap - 1]) if gap else 0
        offsets[number] = offset
        at = starts[:placed].searchsorted(offset, "right")
        row = buffer.lower, buffer.upper, offset, offset + buffer.size
        for column, value in zip(columns, row, strict=True):
            column[at + 1 : placed + 1] = column[at:placed]
            column[at] = value
    return offsets


def _in_time_order(buffers: Sequence[Lifetime]) -> list[int]:
    """What an online allocator (TLSF) would do, with no knowledge of later requests."""
    heap, offsets = Tlsf(2 * sum(b.size for b in buffers)), [0] * len(buffers)
    deaths = ((b.upper, False, number) for number, b in enumerate(buffers))
    births = ((b.lower, True, number) for number, b in enumerate(buffers))
    for _, is_birth, number in sorted([*deaths, *births]):
        if is_birth:
            offset = heap.allocate(buffers[number].size)
            assert offset is not None
            offsets[number] = offset
        else:
            heap.free(offsets[number])
    return offsets
