"""What a function under `jit` will need, as users see it."""

from __future__ import annotations

import itertools
import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from snuggrad.core import files
from snuggrad.core.index import high
from snuggrad.core.units import format_bytes
from snuggrad.frontend.jit.plan_page import Section, Temporary, render_page
from snuggrad.graph.node import Node
from snuggrad.planning.plan import MemoryPlan

LARGEST_SHOWN = 8


@dataclass(frozen=True)
class Plan:
    """The memory of one call, in bytes. Dynamic sizes are counted at their bounds.

    Where a function spans devices, the figures are totals, and `parts` has those of each.
    """

    device: str
    kernels: tuple[str, ...] = field(repr=False)  # their names, in the order in which they run
    input_bytes: int  # the arguments
    state_bytes: int  # what the function reaches otherwise: weights, optimizer state, constants
    output_bytes: int
    arena_bytes: int  # all temporaries, packed
    lower_bound_bytes: int  # the least arena for this order of kernels
    unshared_bytes: int  # what the temporaries would take with no reuse
    other_bytes: int  # what else is live on the device
    limit_bytes: int  # of the device
    budget_bytes: int | None
    fits: bool  # the peak and the other bytes are within the limit, and no buffer is too large
    recomputed: int  # kernels that are run again, to meet a budget
    slices: int  # the most that a chain is split into, to meet a budget
    _temporaries: tuple[Temporary, ...] = field(repr=False)
    _parts: tuple[Plan, ...] = field(default=(), repr=False)

    @property
    def parts(self) -> tuple[Plan, ...]:
        """A plan for each device, in the order in which the function first uses them."""
        return self._parts or (self,)

    @property
    def resident_bytes(self) -> int:
        return self.input_bytes + self.state_bytes + self.output_bytes

    @property
    def peak_bytes(self) -> int:
        return self.resident_bytes + self.arena_bytes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page, with each temporary over time and address."""
        page = render_page(
            [Section(x._summary(), x._temporaries, x.kernels, x._peak_step()) for x in self.parts]
        )
        files.write_text(path, page)

    def __str__(self) -> str:
        if self._parts:
            return "\n\n".join(map(str, self._parts))
        lines, step = self._summary(), self._peak_step()
        live = [x for x in self._temporaries if x.lower <= step < x.upper]
        largest = sorted(live, key=lambda x: -x.nbytes)[:LARGEST_SHOWN]
        if largest:
            lines.append(f"Largest at the peak, in kernel {step} ({self.kernels[step]}):")
        width = max((len(x.type) for x in largest), default=0)
        for x in largest:
            where = f"{x.place}  {x.code[:60]}"
            lines.append(f"  {format_bytes(x.nbytes):>10}  {x.type:{width}}  {where}".rstrip())
        return "\n".join(lines)

    def _summary(self) -> list[str]:
        gap = self.arena_bytes / self.lower_bound_bytes - 1 if self.lower_bound_bytes else 0
        packing = (
            f"  ({gap:.1%} over its lower bound; {format_bytes(self.unshared_bytes)} with no reuse)"
        )
        budget = (
            ""
            if self.budget_bytes is None
            else f"the budget is {format_bytes(self.budget_bytes)}, "
        )
        measures = [f"{self.recomputed} of them repeats"] * (self.recomputed > 0)
        measures += [f"chains split in up to {self.slices} slices"] * (self.slices > 1)
        return [
            f"Peak {format_bytes(self.peak_bytes)} on {self.device}, "
            + ", ".join([f"in {len(self.kernels)} kernels", *measures]),
            f"  {format_bytes(self.input_bytes):>10}  inputs",
            f"  {format_bytes(self.state_bytes):>10}  state",
            f"  {format_bytes(self.output_bytes):>10}  outputs",
            f"  {format_bytes(self.arena_bytes):>10}  arena{packing}",
            f"It {'fits' if self.fits else 'does not fit'}: {budget}the device's limit is "
            f"{format_bytes(self.limit_bytes)}, and other tensors take "
            f"{format_bytes(self.other_bytes)}.",
        ]

    def _peak_step(self) -> int:
        changes = [0] * (len(self.kernels) + 1)
        for x in self._temporaries:
            changes[x.lower] += x.nbytes
            changes[x.upper] -= x.nbytes
        levels = list(itertools.accumulate(changes))
        return levels.index(max(levels))


def combined(parts: Sequence[Plan]) -> Plan:
    if len(parts) == 1:
        return parts[0]
    budgets = [x.budget_bytes for x in parts if x.budget_bytes is not None]
    summed = [x.name for x in fields(Plan) if x.type == "int" and x.name != "slices"]
    totals: dict[str, Any] = {name: sum(getattr(x, name) for x in parts) for name in summed}
    return Plan(
        " and ".join(x.device for x in parts),
        tuple(name for x in parts for name in x.kernels),
        **totals,
        budget_bytes=sum(budgets) if len(budgets) == len(parts) else None,
        fits=all(x.fits for x in parts),
        slices=max(x.slices for x in parts),
        _temporaries=(),
        _parts=tuple(parts),
    )


def temporaries_of(plan: MemoryPlan) -> tuple[Temporary, ...]:
    """Several arenas are shown one above the other."""
    return tuple(
        Temporary(
            x.lifetime.lower,
            x.lifetime.upper,
            sum(plan.arenas[: x.place.arena]) + x.place.at,
            x.lifetime.size,
            *_description(x.values[0]),
        )
        for x in plan.storages
    )


def _description(node: Node) -> tuple[str, str, str]:
    path, _, line = node.origin.rpartition(":")
    code = linecache.getline(path, int(line)).strip() if path else ""
    place = f"{os.path.basename(path)}:{line}" if path else ""
    return f"{node.dtype}{[high(size) for size in node.shape]}", place, code
