"""Predicts a program's time, by playing its kernels and transfers against each other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from snuggrad.core.rates import Rates
from snuggrad.core.target import Target
from snuggrad.core.tiers import Tier
from snuggrad.fusion.kernel import Call, Kernel
from snuggrad.graph.node import Node
from snuggrad.planning.cost import seconds_of, work_of
from snuggrad.planning.plan import HostUpdate, MemoryPlan

TRANSFER_SECONDS = 30e-6  # for handing one to its thread
HOST_OPERATIONS_PER_BYTE = 4


class Timed(Protocol):
    @property
    def is_fetch(self) -> bool: ...
    @property
    def start(self) -> int: ...
    @property
    def wait(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def tier(self) -> Tier | None: ...


T = TypeVar("T", bound=Timed)


def events(transfers: Iterable[T]) -> Iterator[tuple[int, bool, T]]:
    """Each start and wait in the order of execution, as its step, whether it is a wait, and whose.

    At one step the stores come first, since a fetch may need their memory or their bytes.
    """
    keyed = [
        ((step, x.is_fetch, is_wait, x.wait), x)
        for x in transfers
        for is_wait, step in ((False, x.start), (True, x.wait))
    ]
    keyed.sort(key=lambda pair: pair[0])
    return ((step, is_wait, x) for (step, _, is_wait, _), x in keyed)


@dataclass(frozen=True)
class Timing:
    seconds: float
    kernels: float = 0  # the time for which each of these is busy
    fetches: float = 0
    stores: float = 0
    host_updates: float = 0


def clock_of(calls: Iterable[Call], rates: Rates) -> list[float]:
    """When each call would start, and the last one end, if none waited for a transfer."""
    known: dict[Kernel, float] = {}
    times = (known.get(x.kernel) or known.setdefault(x.kernel, seconds_of(x, rates)) for x in calls)
    return [0.0, *itertools.accumulate(times)]


def predicted(
    clock: Sequence[float],
    transfers: Iterable[Timed],
    updates: Sequence[HostUpdate],
    stores: Mapping[Node, Timed],
    rates: Rates,
    target: Target,
) -> Timing:
    """`stores` has the transfer of each temporary that the host's `updates` read."""
    bus, delay, traffic = _Bus(rates, target), 0.0, 0
    for step, is_wait, transfer in events(transfers):
        bus.advance(now := clock[step] + delay)
        if not is_wait:
            bus.queues[transfer.is_fetch][id(transfer)] = transfer, 1.0
            traffic += transfer.nbytes
        is_beside = target.capabilities.overlaps_transfers or transfer.tier is Tier.DISK
        if is_wait or not is_beside:
            bus.finish(transfer)
            delay += bus.time - now
    end = busy = 0.0
    # The host's cores share its memory's bandwidth with the transfers.
    host = max(rates.host - traffic / max(clock[-1] + delay, 1e-9), rates.host / 2)
    for call, start in updates:
        operations, moved = work_of(call)
        busy += (seconds := max(moved, operations / HOST_OPERATIONS_PER_BYTE) / host)
        ready = (bus.ends[id(stores[x])] for x in call.reads if x in stores)
        end = max(end, clock[start], *ready) + seconds
    return Timing(max(clock[-1] + delay, end), clock[-1], bus.busy[True], bus.busy[False], busy)


def timing_of(plan: MemoryPlan, rates: Rates, target: Target) -> Timing:
    stores = {x.value: x for x in plan.swaps if not x.is_fetch}
    clock = clock_of(plan.calls, rates)
    return predicted(clock, plan.swaps, plan.host_updates, stores, rates, target)


class _Bus:
    """Transfers in one direction follow one another, and are slower while the other is in use."""

    def __init__(self, rates: Rates, target: Target) -> None:
        self._rates, self._target, self.time = rates, target, 0.0
        # By `is_fetch`: the transfers with the share of each that is left, and the time in use.
        self.queues: list[dict[int, tuple[Timed, float]]] = [{}, {}]
        self.busy = [0.0, 0.0]
        self.ends: dict[int, float] = {}

    def advance(self, time: float) -> None:
        while self.time < time and any(self.queues):
            self._step(time - self.time)
        self.time = max(self.time, time)

    def finish(self, transfer: Timed) -> None:
        while id(transfer) in self.queues[transfer.is_fetch]:
            self._step(math.inf)

    def _step(self, most: float) -> None:
        """Go on until a transfer ends, or for `most` seconds."""
        firsts = [next(iter(queue.values())) for queue in self.queues if queue]
        wholes = [self._seconds(x, is_shared=len(firsts) == 2) for x, _ in firsts]
        seconds = min(
            most, *(left * whole for (_, left), whole in zip(firsts, wholes, strict=True))
        )
        for (x, left), whole in zip(firsts, wholes, strict=True):
            self.busy[x.is_fetch] += seconds
            if left * whole <= seconds:
                del self.queues[x.is_fetch][id(x)]
                self.ends[id(x)] = self.time + seconds
            else:
                self.queues[x.is_fetch][id(x)] = x, left - seconds / whole
        self.time = math.nextafter(self.time + seconds, math.inf)

    def _seconds(self, transfer: Timed, is_shared: bool) -> float:
        rates = self._rates
        rate = rates.upload if transfer.is_fetch else rates.download
        rate = min(rate, rates.duplex) if is_shared else rate
        if transfer.tier is Tier.DISK:
            disk = rates.disk_read if transfer.is_fetch else rates.disk_write
            rate = disk if self._target.capabilities.uses_thread_pool else min(rate, disk)
        return TRANSFER_SECONDS + transfer.nbytes / rate
