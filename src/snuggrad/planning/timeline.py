"""Predicts a program's time, by playing its kernels and transfers against each other."""

from __future__ import annotations

import itertools
import math
from collections import deque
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
HOST_HEADROOM = 1.25  # what the host's memory gives its cores and the bus, over its cores alone
_UPDATES = 2  # their queue. A transfer's is `is_fetch`.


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
    bus, delay = _Bus(rates, target), 0.0
    waiting = deque(updates)

    def start_updates(step: float) -> None:
        while waiting and waiting[0].start < step:
            call, start = waiting.popleft()
            bus.advance(clock[start] + delay)
            bus.add_update(call, [stores[x] for x in call.reads if x in stores])

    for step, is_wait, transfer in events(transfers):
        start_updates(step)
        bus.advance(now := clock[step] + delay)
        if not is_wait:
            bus.add(transfer)
        is_beside = target.capabilities.overlaps_transfers or transfer.tier is Tier.DISK
        if is_wait or not is_beside:
            bus.finish(transfer)
            delay += bus.time - now
    start_updates(math.inf)
    bus.drain()
    stored, fetched, updated = bus.busy
    return Timing(max(clock[-1] + delay, bus.time), clock[-1], fetched, stored, updated)


def timing_of(plan: MemoryPlan, rates: Rates, target: Target) -> Timing:
    stores = {x.value: x for x in plan.swaps if not x.is_fetch}
    clock = clock_of(plan.calls, rates)
    return predicted(clock, plan.swaps, plan.host_updates, stores, rates, target)


@dataclass(slots=True)
class _Job:
    nbytes: float  # that it moves in the host's memory
    transfer: Timed | None = None  # None for an update
    needs: Sequence[Timed] = ()  # the stores that an update waits for
    left: float = 1  # as a share of the whole


class _Bus:
    """Stores, fetches and the host's updates, each in a queue of their own.

    A transfer is slower while the other direction is in use, and all three share the host's memory.
    """

    def __init__(self, rates: Rates, target: Target) -> None:
        self._rates, self._target, self.time = rates, target, 0.0
        self._queues: list[dict[int, _Job]] = [{}, {}, {}]
        self.busy = [0.0, 0.0, 0.0]

    def add(self, transfer: Timed) -> None:
        self._queues[transfer.is_fetch][id(transfer)] = _Job(transfer.nbytes, transfer)

    def add_update(self, call: Call, needs: Sequence[Timed]) -> None:
        operations, moved = work_of(call)
        nbytes = max(moved, operations / HOST_OPERATIONS_PER_BYTE)
        self._queues[_UPDATES][id(call)] = _Job(nbytes, needs=needs)

    def advance(self, time: float) -> None:
        while self.time < time and any(self._queues):
            self._step(time - self.time)
        self.time = max(self.time, time)

    def finish(self, transfer: Timed) -> None:
        while id(transfer) in self._queues[transfer.is_fetch]:
            self._step(math.inf)

    def drain(self) -> None:
        while any(self._queues):
            self._step(math.inf)

    def _step(self, most: float) -> None:
        """Go on until a job ends, or for `most` seconds."""
        stores, fetches, _ = self._queues
        firsts = [(n, *next(iter(queue.items()))) for n, queue in enumerate(self._queues) if queue]
        firsts = [x for x in firsts if not any(id(store) in stores for store in x[2].needs)]
        wholes = [self._seconds(job, is_shared=bool(stores and fetches)) for _, _, job in firsts]
        if firsts[-1][0] == _UPDATES:
            wanted = sum(x[2].nbytes / whole for x, whole in zip(firsts, wholes, strict=True))
            slowdown = max(wanted / (HOST_HEADROOM * self._rates.host), 1)
            wholes = [whole * slowdown for whole in wholes]
        lefts = [x[2].left * whole for x, whole in zip(firsts, wholes, strict=True)]
        seconds = min(most, *lefts)
        for (queue, key, job), whole, left in zip(firsts, wholes, lefts, strict=True):
            self.busy[queue] += seconds
            job.left -= seconds / whole
            if left <= seconds:
                del self._queues[queue][key]
        self.time = math.nextafter(self.time + seconds, math.inf)

    def _seconds(self, job: _Job, is_shared: bool) -> float:
        rates = self._rates
        if not (transfer := job.transfer):
            return TRANSFER_SECONDS + job.nbytes / rates.host
        rate = rates.upload if transfer.is_fetch else rates.download
        rate = min(rate, rates.duplex) if is_shared else rate
        if transfer.tier is Tier.DISK:
            disk = rates.disk_read if transfer.is_fetch else rates.disk_write
            rate = disk if self._target.capabilities.uses_thread_pool else min(rate, disk)
        return TRANSFER_SECONDS + transfer.nbytes / rate
