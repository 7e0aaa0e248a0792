"""What a function under `jit` will need, as users see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.core.units import format_bytes
from snuggrad.fusion.inspect import kernel_name
from snuggrad.graph.node import Node
from snuggrad.planning.plan import MemoryPlan


@dataclass(frozen=True)
class Plan:
    """Dynamic sizes are counted at their bounds."""

    kernels: tuple[str, ...]  # their names, in the order in which they run
    resident_bytes: int  # inputs, state and outputs
    arena_bytes: int  # all temporaries, packed
    lower_bound_bytes: int  # the least arena for this order of kernels
    unshared_bytes: int  # what the temporaries would take with no reuse

    @property
    def peak_bytes(self) -> int:
        return self.resident_bytes + self.arena_bytes

    def __str__(self) -> str:
        peak, resident, arena, bound, unshared = map(
            format_bytes,
            (
                self.peak_bytes,
                self.resident_bytes,
                self.arena_bytes,
                self.lower_bound_bytes,
                self.unshared_bytes,
            ),
        )
        return (
            f"{len(self.kernels)} kernels, peak {peak}: {resident} resident "
            f"and an arena of {arena} (lower bound {bound}, unshared {unshared})"
        )


def describe(plan: MemoryPlan, resident: Sequence[Node]) -> Plan:
    return Plan(
        tuple(kernel_name(call.kernel) for call in plan.calls),
        sum(node.nbytes for node in resident),
        plan.arena_bytes,
        plan.lower_bound_bytes,
        plan.unshared_bytes,
    )
