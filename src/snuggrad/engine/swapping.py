"""Runs a program that offloads: its fetches and stores run on threads, beside its kernels."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from snuggrad.core.background import Workers
from snuggrad.core.dtypes import DType, Number
from snuggrad.core.errors import OutOfMemoryError
from snuggrad.core.forks import at_fork
from snuggrad.core.index import Var, evaluate
from snuggrad.core.signals import LongWork, uninterrupted
from snuggrad.core.tiers import Offload, Tier
from snuggrad.engine.binding import Binding
from snuggrad.engine.faults import FaultMarker
from snuggrad.engine.host_steps import PlacedStep, Stages, finish, under_way
from snuggrad.engine.profile import recordings
from snuggrad.engine.program import Program
from snuggrad.fusion.custom import is_host_step
from snuggrad.fusion.kernel import Call
from snuggrad.graph.node import Node
from snuggrad.planning.plan import Home, HostUpdate, MemoryPlan, Place, Swap
from snuggrad.planning.timeline import events
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device
from snuggrad.runtime.extents import Extent, reserve_relays
from snuggrad.runtime.idle import allow_offloading
from snuggrad.runtime.offloaded import Offloaded, move_out, new_extent, spill_area

THREADS = 2  # each way, so that one transfer is queued while the other runs

Events = list[tuple[bool, Swap | HostUpdate]]  # at one step: whether each is a wait, and whose


@functools.cache
def _threads(device: Device, job: str) -> Workers:
    return Workers(1 if job == "update" else THREADS, f"snuggrad-{job}")


at_fork(after_in_child=_threads.cache_clear)


@dataclass
class _CallUnderWay:
    extents: Mapping[Place, Extent] = field(default_factory=dict)
    spills: Mapping[Tier, Extent] = field(default_factory=dict)
    sizes: Mapping[Var, int] = field(default_factory=dict)
    work: LongWork = field(default_factory=lambda: LongWork(lambda: None))
    in_flight: dict[Swap | HostUpdate, Future[None]] = field(default_factory=dict)
    has_written: bool = False


class SwappingBinding(Binding):
    """Each call first moves its inputs to where the plan has them. All have finished on return."""

    def __init__(
        self,
        program: Program,
        device: Device,
        host_steps: Sequence[PlacedStep],
        marker: FaultMarker | None,
        plan: MemoryPlan,
        offload: Offload,
    ) -> None:
        self._offload, self._offloaded = offload, plan.offloaded
        self._spill_bytes = plan.spill_bytes
        self._places = {x: plan.places[x] for swap in plan.swaps for x in (swap.value, swap.copy)}
        self._launchers = {}
        for call, _ in plan.host_updates:
            from snuggrad.engine.host_updates import host_launcher  # which loads LLVM

            self._launchers[call] = host_launcher(call.kernel, device)
            self._places |= {x: plan.places[x] for x in (*call.reads, *call.writes)}
        segments, self._scripts = _cut(plan)
        super().__init__(program, device, host_steps, marker, segments, plan.offloaded)
        self._first_write = _first_write(plan, segments)
        self._uses_disk = any(swap.tier is Tier.DISK for swap in plan.swaps)
        self._call = _CallUnderWay()

    def run(
        self,
        inputs: Sequence[Buffer],
        numbers: Sequence[Number],
        sizes: Mapping[Var, int],
        last_check: Callable[[], None] | None = None,
    ) -> list[Buffer]:
        outputs, stages = self.commit(inputs, numbers, sizes)
        if last_check:
            last_check()
        return finish(outputs, stages)

    def commit(
        self, inputs: Sequence[Buffer], numbers: Sequence[Number], sizes: Mapping[Var, int]
    ) -> tuple[list[Buffer], Stages]:
        extents = self._settle(inputs)
        spills = {
            tier: spill_area(self.device, nbytes, self._offload, tier)
            for tier, nbytes in self._spill_bytes.items()
        }
        reserve_relays(self.device, 2 * THREADS * self._uses_disk)
        outputs, stages = super().commit(inputs, numbers, sizes)
        for place in self._offloaded.keys() - extents.keys():
            extents[place] = _extent_of(outputs[place.at])
        allow_offloading(outputs, self._offload)
        state = [inputs[slot] for slot in self.program.state.values()]
        return outputs, self._guarded(stages, extents, spills, sizes, state)

    def _settle(self, inputs: Sequence[Buffer]) -> dict[Place, Extent]:
        """Move inputs out, to disk first. `Binding` then brings in the others, by using them."""
        leaving = {x: tier for x, tier in self._offloaded.items() if x.home is Home.INPUT}
        written, moved = set(self.program.state.values()), 0
        for place, tier in sorted(leaving.items(), key=lambda x: x[1] is not Tier.DISK):
            if (buffer := inputs[place.at]).is_fixed:  # the caller plans again
                raise OutOfMemoryError(
                    "A tensor that is shared through DLPack cannot be offloaded."
                )
            moved += buffer.nbytes * (type(buffer) is not Offloaded)
            move_out(buffer, tier, self._offload, is_written=place.at in written)
        returns = any(type(inputs[slot]) is Offloaded for slot in self._input_slots)
        if returns or not self._replays or moved > sum(self.program.arenas):  # more than a batch
            self.device.release_arenas()
            self.device.allocator.trim()
        return {place: _extent_of(inputs[place.at]) for place in leaving}

    def _new_output(self, slot: int, size: int, dtype: DType) -> Buffer:
        if (place := Place(Home.OUTPUT, slot)) not in self._offloaded:
            return super()._new_output(slot, size, dtype)
        nbytes, tier = size * dtype.itemsize, self._offloaded[place]
        extent = new_extent(self.device, nbytes, self._offload, tier)
        return Offloaded(self.device, size, dtype, extent, self._offload)

    def _guarded(
        self,
        stages: Stages,
        extents: dict[Place, Extent],
        spills: dict[Tier, Extent],
        sizes: Mapping[Var, int],
        state: Sequence[Buffer],
    ) -> Stages:
        """If the run stops after it has begun to write, its state raises from then on."""

        def spoil(cause: str) -> None:
            if self._call.has_written:
                self._spoil(state, cause)

        work = LongWork(lambda: spoil("a repeated signal"))
        self._call = _CallUnderWay(extents, spills, sizes, work)
        try:
            with work, under_way("A transfer"):
                yield from stages
        except BaseException as error:
            spoil(str(error) or type(error).__name__)
            raise
        finally:
            uninterrupted(self._drain)

    def _drain(self) -> None:
        """The arenas are about to be reused, so nothing may stay in flight."""
        futures.wait([x for x in self._call.in_flight.values() if not x.cancel()])
        self._call = _CallUnderWay()  # the last one holds the state

    def _run_span(self, number: int) -> None:
        for item in self._scripts[number]:
            if isinstance(item, int):
                self._call.has_written |= item >= self._first_write
                self._run_segment(item)
            else:
                uninterrupted(self._swap, item)
            self._call.work.advance()

    def _swap(self, due: Events) -> None:
        mark = functools.cache(self.device.mark)
        for is_wait, job in due:
            if is_wait:
                self._call.in_flight[job].result()
                del self._call.in_flight[job]
            elif isinstance(job, Swap):
                self._call.has_written |= (
                    not job.is_fetch and self._places[job.value].home is Home.INPUT
                )
                self._call.in_flight[job] = self._start(job, mark())
            else:
                self._call.has_written = True
                self._call.in_flight[job] = self._start_update(job.call)

    def _home_of(self, value: Node) -> tuple[Any, int]:
        """Its extent, and where it starts there."""
        if (home := self._places[value]).home is Home.SPILL:
            return self._call.spills[Tier(home.arena)], home.at
        return self._call.extents[home], 0

    def _start_update(self, call: Call) -> Future[None]:
        jobs = self._call.in_flight.items()
        stores = [x for job, x in jobs if isinstance(job, Swap) and job.value in call.reads]
        homes = map(self._home_of, (*call.reads, *call.writes))
        addresses = [extent.address + start for extent, start in homes]

        def update() -> None:
            for store in stores:
                store.result()
            self._launchers[call](addresses)

        return _threads(self.device, "update").submit(update)

    def _start(self, swap: Swap, wait_for_kernels: Callable[[], object]) -> Future[None]:
        (extent, start), device = self._home_of(swap.value), self.device
        nbytes = evaluate(swap.copy.size, self._call.sizes) * swap.copy.dtype.itemsize
        block = Block(self._handle(self._places[swap.copy]), nbytes)

        def transfer() -> None:
            wait_for_kernels()
            began, move = time.perf_counter(), extent.fetch if swap.is_fetch else extent.store
            if nbytes:
                move(start + swap.offset, device, block)
            self._call.work.advance()
            for recording in recordings[:]:
                recording.add_transfer(device, job, time.perf_counter() - began, nbytes)

        return _threads(device, job := "fetch" if swap.is_fetch else "store").submit(transfer)

    def _view(self, place: Place, size: int, dtype: DType) -> Buffer:
        if place in self._offloaded:  # a table whose rows are fetched
            return Offloaded(self.device, size, dtype, self._call.extents[place], self._offload)
        return super()._view(place, size, dtype)


def _extent_of(buffer: Buffer) -> Extent:
    assert isinstance(buffer, Offloaded)
    return buffer.extent


def _cut(plan: MemoryPlan) -> tuple[list[range], list[list[int | Events]]]:
    """The segments of launches, and for each span between host steps its segments and events."""
    due: defaultdict[int, Events] = defaultdict(list)
    for step, is_wait, swap in events(plan.swaps):
        due[step].append((is_wait, swap))
    for update in plan.host_updates:
        due[update.start].append((False, update))
    due[len(plan.calls)] += [(True, update) for update in plan.host_updates]
    segments, launches = list[range](), 0
    scripts: list[list[int | Events]] = [[]]
    for step, call in enumerate([*plan.calls, None]):
        is_kernel = call is not None and not is_host_step(call)
        if (step in due or not is_kernel) and launches > (start := _end(segments)):
            scripts[-1].append(len(segments))
            segments.append(range(start, launches))
        if step in due:
            scripts[-1].append(due[step])
        if call and not is_kernel:
            scripts.append([])
        launches += is_kernel
    return segments, scripts


def _end(segments: Sequence[range]) -> int:
    return segments[-1].stop if segments else 0


def _first_write(plan: MemoryPlan, segments: Sequence[range]) -> int:
    """The first segment that may change resident state."""
    launch = 0
    for call in plan.calls:
        if any(plan.places[x].home is Home.INPUT for x in call.writes):
            break
        launch += not is_host_step(call)
    return next((n for n, x in enumerate(segments) if x.stop > launch), len(segments))
