"""What a function under `jit` will need, as users see it."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, astuple, dataclass, field, fields, replace
from typing import Any

from snuggrad.core import files
from snuggrad.core.index import high
from snuggrad.core.rates import Rates
from snuggrad.core.target import Target
from snuggrad.core.tiers import Tier
from snuggrad.core.units import format_bytes
from snuggrad.frontend.jit.plan_page import Section, Temporary, Transfer, render_page
from snuggrad.fusion.inspect import kernel_name
from snuggrad.graph.node import Node
from snuggrad.planning.plan import Home, MemoryPlan, Place
from snuggrad.planning.timeline import Timing, timing_of

LARGEST_SHOWN = 8
_OF_ALL_PROGRAMS = (
    "kernels", "fits", "recomputed", "slices", "fetched_bytes", "stored_bytes", "_prediction"
)  # fmt: skip


@dataclass(frozen=True)
class Site:
    """Where a program would run."""

    name: str
    target: Target
    limit_bytes: int
    other_bytes: int
    rates: Callable[[], Rates]
    rooms: Mapping[Tier, int]  # what is left in each tier that it may offload to
    withheld_bytes: int = 0  # by which the driver and other programs have lowered the limit


@dataclass(frozen=True)
class Plan:
    """The memory of one call, in bytes. Dynamic sizes are counted at their bounds.

    Inputs, state and outputs that are offloaded count only in `host_bytes` and `disk_bytes`.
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
    limit_bytes: int  # of the device, or what its driver and other programs leave, if that is less
    budget_bytes: int | None
    fits: bool  # the peak and the other bytes are within the limit, and no buffer is too large
    recomputed: int  # kernels that are run again, to meet a budget
    slices: int  # the most that a chain is split into, to meet a budget
    _temporaries: tuple[Temporary, ...] = field(repr=False)
    _parts: tuple[Plan, ...] = field(default=(), repr=False)
    _: KW_ONLY
    host_bytes: int = 0  # offloaded to the host's memory
    disk_bytes: int = 0
    fetched_bytes: int = 0  # moved to the device in each call
    stored_bytes: int = 0  # and moved off it
    host_updates: int = 0  # kernels that update offloaded state on the host's cores
    _withheld_bytes: int = field(default=0, repr=False)
    _transfers: tuple[Transfer, ...] = field(default=(), repr=False)
    _prediction: Callable[[], Timing] | None = field(default=None, repr=False, compare=False)

    @property
    def seconds(self) -> float:
        """The predicted time of a call. The first prediction for a device measures its rates."""
        return self._timing().seconds

    @property
    def limited_by(self) -> str:
        """Which of `"kernels"`, `"fetches"`, `"stores"` and `"host updates"` takes the longest."""
        return max(busy := self._busy(), key=busy.__getitem__, default="kernels")

    def _busy(self) -> dict[str, float]:
        times = asdict(self._timing()).items()
        return {name.replace("_", " "): x for name, x in times if x and name != "seconds"}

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
            [
                Section(x._summary(), x._temporaries, x.kernels, x._peak_step(), x._transfers)
                for x in self.parts
            ]
        )
        files.write_text(path, page)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prediction": functools.partial(Timing, *astuple(self._timing()))}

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
        measures += [f"{self.host_updates} more on the host"] * (self.host_updates > 0)
        measures += [f"chains split in up to {self.slices} slices"] * (self.slices > 1)
        return [
            f"Peak {format_bytes(self.peak_bytes)} on {self.device}, "
            + ", ".join([f"in {len(self.kernels)} kernels", *measures]),
            f"  {format_bytes(self.input_bytes):>10}  inputs",
            f"  {format_bytes(self.state_bytes):>10}  state",
            f"  {format_bytes(self.output_bytes):>10}  outputs",
            f"  {format_bytes(self.arena_bytes):>10}  arena{packing}",
            *self._costs(),
            f"It {'fits' if self.fits else 'does not fit'}: {budget}the device's limit is "
            f"{format_bytes(self.limit_bytes)}, and other tensors take "
            f"{format_bytes(self.other_bytes)}.{withheld_note(self._withheld_bytes)}",
        ]

    def _timing(self) -> Timing:
        return self._prediction() if self._prediction else Timing(0)

    def _costs(self) -> list[str]:
        timing, lines = self._timing(), []
        tiers = (self.host_bytes, "on the host"), (self.disk_bytes, "on disk")
        if where := [f"{format_bytes(nbytes)} {tier}" for nbytes, tier in tiers if nbytes]:
            lines.append(
                f"Offloaded: {' and '.join(where)}. A call fetches "
                f"{format_bytes(self.fetched_bytes)} and stores {format_bytes(self.stored_bytes)}."
            )
        busy = (f"{name} {_duration(x)}" for name, x in self._busy().items())
        cause = f", limited by its {self.limited_by} ({', '.join(busy)})" if where else ""
        return [*lines, f"A call should take {_duration(timing.seconds)}{cause}."]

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
        _prediction=lambda: Timing(
            *map(sum, zip(*(astuple(x._timing()) for x in parts), strict=True))
        ),
    )


def in_sequence(plans: Sequence[Plan], keeps_arena: bool) -> Plan:
    """For programs that run in turn on one device: all their kernels, and the highest peak.

    With `keeps_arena`, the largest arena stays allocated while the other programs run.
    """
    if len(plans) == 1:
        return plans[0]
    fullest = max(plans, key=lambda x: x.resident_bytes if keeps_arena else x.peak_bytes)
    top = max(plans, key=lambda x: x.arena_bytes) if keeps_arena else fullest
    start = sum(len(x.kernels) for x in itertools.takewhile(lambda x: x is not top, plans))
    whole = combined(plans)
    return replace(
        fullest,
        **{x: getattr(top, x) for x in ("arena_bytes", "lower_bound_bytes", "unshared_bytes")},
        **{x: getattr(whole, x) for x in _OF_ALL_PROGRAMS},
        _temporaries=tuple(
            x._replace(lower=x.lower + start, upper=x.upper + start) for x in top._temporaries
        ),
        _transfers=(),
    )


def described(
    memory: MemoryPlan, sizes: Mapping[Place, int], arguments: int, site: Site, budget: int | None
) -> Plan:
    """`sizes` has the bytes of each input and output. The first inputs are the `arguments`."""
    totals = Counter[object](memory.spill_bytes)
    for place, nbytes in sizes.items():
        kind = "outputs" if place.home is Home.OUTPUT else "state"
        kind = "inputs" if place.home is Home.INPUT and place.at < arguments else kind
        totals[memory.offloaded.get(place, kind)] += nbytes
    resident = [nbytes for place, nbytes in sizes.items() if place not in memory.offloaded]

    @functools.cache
    def timing() -> Timing:
        return timing_of(memory, site.rates(), site.target)

    return Plan(
        site.name,
        tuple(kernel_name(call.kernel) for call in memory.calls),
        totals["inputs"],
        totals["state"],
        totals["outputs"],
        arena_bytes=memory.arena_bytes,
        lower_bound_bytes=memory.lower_bound_bytes,
        unshared_bytes=memory.unshared_bytes,
        other_bytes=site.other_bytes,
        limit_bytes=site.limit_bytes,
        budget_bytes=budget,
        fits=sum(resident) + memory.arena_bytes <= site.limit_bytes - site.other_bytes
        and max((*memory.arenas, *resident), default=0) <= site.target.max_buffer_bytes
        and all(totals[tier] <= room for tier, room in site.rooms.items()),
        recomputed=memory.repeats,
        slices=memory.slices,
        _temporaries=_temporaries_of(memory),
        host_bytes=totals[Tier.HOST],
        disk_bytes=totals[Tier.DISK],
        fetched_bytes=sum(x.nbytes for x in memory.swaps if x.is_fetch),
        stored_bytes=sum(x.nbytes for x in memory.swaps if not x.is_fetch),
        host_updates=len(memory.host_updates),
        _transfers=tuple(
            Transfer(
                x.is_fetch, x.start, x.wait, x.nbytes, x.tier.name.lower(), *_description(x.value)
            )
            for x in memory.swaps
        ),
        _prediction=timing,
        _withheld_bytes=site.withheld_bytes,
    )


def withheld_note(nbytes: int) -> str:
    note = f" The limit leaves out {format_bytes(nbytes)} for the driver and other programs."
    return note if nbytes else ""


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 0}f} {unit}"


def _temporaries_of(plan: MemoryPlan) -> tuple[Temporary, ...]:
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
