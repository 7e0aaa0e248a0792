"""Each kernel's workload in a program: its launches, its operations and its cache misses."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from snuggrad.core.decisions import Decisions
from snuggrad.core.index import Var, high
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import (
    Apply,
    Attention,
    Call,
    Contraction,
    Kernel,
    Operand,
    UserSource,
)
from snuggrad.planning.cost import bytes_moved, points_of, work_of
from snuggrad.planning.plan import MemoryPlan, Place


@dataclass(frozen=True)
class Workload:
    launches: int
    operations: int  # of one launch
    cold_bytes: tuple[int, ...]  # for each operand, the bytes that miss the cache


@dataclass(frozen=True)
class Tunable:
    """A planned program, and the ways in which a search may vary it."""

    plan: MemoryPlan
    launches: Callable[[MemoryPlan], MemoryPlan]  # without host steps, and with loops' bodies
    draft: Callable[[Decisions], MemoryPlan]  # its kernels under these, whatever memory they take
    # Its plan with all of these or else None, or if not all are needed, with those that have room.
    replan: Callable[[Mapping[str, int], bool], MemoryPlan | None]


def is_searchable(kernel: Kernel) -> bool:
    return not isinstance(kernel.anchor, UserSource)


def typical_sizes(kernel: Kernel) -> dict[Var, int]:
    """Every symbol halfway to its bound, so that sums of symbols stay in range too."""
    return {symbol: (symbol.low + symbol.high + 1) // 2 for symbol in kernel.symbols}


def small_sizes(kernel: Kernel) -> dict[Var, int]:
    """Every symbol at a sixteenth of its range, and odd, so that no tile divides it."""
    return {x: min(x.low + (x.high - x.low) // 16 | 1, x.high) for x in kernel.symbols}


def workloads_of(plans: Iterable[MemoryPlan], target: Target) -> dict[Kernel, Workload]:
    """Estimate cache misses by reuse distance, assuming that the programs run in a loop."""
    steps = [(n, plan, call) for n, plan in enumerate(plans) for call in plan.calls]
    calls = {call.kernel: call for _, _, call in steps}
    moved = {kernel: _bytes_moved(kernel) for kernel in calls}
    places = [[(n, plan.places[x]) for x in (*c.reads, *c.writes)] for n, plan, c in steps]
    spans: Counter[tuple[int, Place]] = Counter()
    for (_, _, call), own in zip(steps, places, strict=True):
        for place, nbytes, x in zip(own, moved[call.kernel], call.kernel.operands, strict=True):
            spans[place] = max(spans[place], min(spans[place] + nbytes, _nbytes(x)))
    footprint, clock, last_use = spans.total(), 0, dict[tuple[int, Place], int]()
    misses: defaultdict[Kernel, Counter[int]] = defaultdict(Counter)
    for is_steady in (False, True):
        for (_, _, call), own in zip(steps, places, strict=True):
            kernel = call.kernel
            clock += sum(moved[kernel])
            for number, place in enumerate(own if is_steady else ()):
                # A kernel that takes a slice is unlikely to take the one that was used last.
                is_slice = 2 * moved[kernel][number] < spans[place]
                since = footprint if is_slice else min(clock - last_use[place], footprint)
                misses[kernel][number] += since > target.cache_bytes
            last_use.update(dict.fromkeys(own, clock))
    launches = Counter[Kernel]()
    for _, _, call in steps:  # a loop is taken to run for half of its bound
        launches[call.kernel] += math.prod(step.high // 2 + 1 for step in call.counters)
    return {
        kernel: Workload(
            launches[kernel],
            _operations(calls[kernel]),
            tuple(x if 2 * misses[kernel][n] >= count else 0 for n, x in enumerate(moved[kernel])),
        )
        for kernel, count in Counter(call.kernel for _, _, call in steps).items()
        if is_searchable(kernel)
    }


def _nbytes(operand: Operand) -> int:
    return high(operand.size) * operand.dtype.itemsize


def _bytes_moved(kernel: Kernel) -> list[int]:
    pairs = zip(*bytes_moved(kernel, typical_sizes(kernel)), kernel.operands, strict=True)
    return [min(read + written, _nbytes(x)) for read, written, x in pairs]


def _operations(call: Call) -> int:
    kernel, sizes = call.kernel, typical_sizes(call.kernel)
    if isinstance(kernel.anchor, Contraction | Attention):
        return work_of(call)[0] * points_of(kernel.axes, sizes) // max(kernel.points, 1)
    pairs = zip(kernel.values, kernel.varies_with, strict=True)
    return sum(points_of(axes, sizes) for value, axes in pairs if isinstance(value, Apply))
