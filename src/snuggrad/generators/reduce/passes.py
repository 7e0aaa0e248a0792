"""The passes that a multi-pass reduction makes along a row, and what one caches for the next."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Literal

from snuggrad.core.index import high, variables
from snuggrad.core.operators import C_FUNCTIONS, Op
from snuggrad.fusion.kernel import Apply, Kernel, Load, Reduction, Ref, Rows, Store
from snuggrad.generators.reduce.common import reads_across, rounds_of

Keeps = Literal["nothing", "costly", "loads"]
COSTLY = 8  # operations that take a CPU longer than a store and a load in its L1 cache


@dataclass(frozen=True)
class Sweep:
    """One pass: a round of reductions, or the stores of whole rows."""

    reductions: dict[Ref, Reduction]
    stores: tuple[Store, ...]
    computed: frozenset[Ref]  # those that vary along the row
    recalled: frozenset[Ref]  # those that an earlier pass has cached

    @property
    def wanted(self) -> list[Ref]:
        return [x.argument for x in self.reductions.values()] + [x.value for x in self.stores]


@functools.lru_cache(maxsize=256)
def sweeps_of(kernel: Kernel, keeps: Keeps) -> tuple[Sweep, ...]:
    column = kernel.anchor_as(Rows).column
    whole = tuple(store for store in kernel.stores if column in variables(store.offset))
    passes = [Sweep(round_, (), frozenset(), frozenset()) for round_ in rounds_of(kernel)]
    passes += [Sweep({}, whole, frozenset(), frozenset())] if whole else []
    worth_keeping: set[Ref] = set()
    sweeps = []
    for sweep in passes:
        computed, recalled = _traced(kernel, sweep.wanted, worth_keeping)
        sweeps.append(Sweep(sweep.reductions, sweep.stores, computed, recalled))
        if sweep is not passes[-1]:
            worth_keeping |= {ref for ref in computed if _is_kept(kernel, ref, keeps)}
    return tuple(sweeps)


def is_gemv(kernel: Kernel) -> bool:
    """Whether it is one pass along contiguous rows, which share a vector."""
    return (
        isinstance(anchor := kernel.anchor, Rows)
        and any(variables(x.offset) == {anchor.column} for x in kernel.loads())
        and not reads_across(kernel, anchor)
        and len(sweeps_of(kernel, "nothing")) == 1
    )


def _is_kept(kernel: Kernel, ref: Ref, keeps: Keeps) -> bool:
    value = kernel.values[ref]
    if keeps == "costly":
        return value.dtype.is_float and work_of(kernel, _traced(kernel, [ref], ())[0]) >= COSTLY
    return keeps == "loads" and value in streamed_loads(kernel) and value.dtype.is_float


def _traced(
    kernel: Kernel, wanted: Iterable[Ref], known: Container[Ref]
) -> tuple[frozenset[Ref], frozenset[Ref]]:
    """What `wanted` takes at each column: the values to compute, and those that are `known`."""
    column, pending = kernel.anchor_as(Rows).column, list(wanted)
    reached: set[Ref] = set()
    while pending:
        if (ref := pending.pop()) not in reached and column in kernel.varies_with[ref]:
            reached.add(ref)
            pending += () if ref in known else kernel.sources[ref]
    recalled = frozenset(ref for ref in reached if ref in known)
    return frozenset(reached - recalled), recalled


def work_of(kernel: Kernel, refs: Iterable[Ref]) -> int:
    operations = (x.op for ref in refs if isinstance(x := kernel.values[ref], Apply))
    return sum(2 * COSTLY if op in C_FUNCTIONS or op is Op.THREEFRY else 1 for op in operations)


def streamed_loads(kernel: Kernel) -> list[Load]:
    """The loads that stream through the largest operands, at addresses that are not gathered."""
    anchor = kernel.anchor_as(Rows)
    sizes = {
        load: high(kernel.operands[load.operand].size)
        for load in kernel.loads()
        if {anchor.row, anchor.column} <= variables(load.offset)
        and not kernel.lookups_in(load.offset)
    }
    return [load for load, size in sizes.items() if 4 * size > max(sizes.values())]


def common_values(kernel: Kernel) -> list[Ref]:
    """Computed values that are the same in all rows, such as a GEMV's vector once it is widened."""
    alone = {kernel.anchor_as(Rows).column}
    used = {
        source
        for axes, sources in zip(kernel.varies_with, kernel.sources, strict=True)
        if axes > alone
        for source in sources
    }
    return [
        ref
        for ref in sorted(used)
        if kernel.varies_with[ref] == alone
        and kernel.values[ref].dtype.is_float
        and not isinstance(kernel.values[ref], Load)
    ]
