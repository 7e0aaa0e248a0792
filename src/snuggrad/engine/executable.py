"""Makes a graph runnable on a device: compiled, or on `reference` interpreted."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from snuggrad.core.dtypes import Number
from snuggrad.core.errors import IndexingError
from snuggrad.core.index import Var, evaluate
from snuggrad.core.tiers import Offload
from snuggrad.engine.binding import Binding
from snuggrad.engine.faults import FaultMarker
from snuggrad.engine.host_steps import Stages, finish, take_step
from snuggrad.engine.offloading import in_place
from snuggrad.engine.room import free_bytes
from snuggrad.graph.custom import Custom
from snuggrad.graph.evaluate import Array
from snuggrad.graph.evaluate_regions import Evaluator
from snuggrad.graph.host_step import HostStep
from snuggrad.graph.node import Graph, Input, Node, Parameter
from snuggrad.graph.walk import topological
from snuggrad.planning.plan import Home, MemoryPlan, Place
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device
from snuggrad.runtime.host import MetaDevice, ReferenceDevice


class Executable(Protocol):
    def run(
        self,
        inputs: Sequence[Buffer],
        numbers: Sequence[Number],
        sizes: Mapping[Var, int],
        last_check: Callable[[], None] | None = None,
    ) -> list[Buffer]:
        """Needs the device's lock. Gives a buffer for each output; for state, that of its input.

        `last_check` is called when all memory is taken. It may raise, and then nothing has run.
        """


class Staged(Executable, Protocol):
    def commit(
        self, inputs: Sequence[Buffer], numbers: Sequence[Number], sizes: Mapping[Var, int]
    ) -> tuple[list[Buffer], Stages]:
        """Like `run`, but it only takes the memory. The work is done by the stages."""


def make_executable(
    graph: Graph,
    device: Device,
    tune: float,
    plan: MemoryPlan | None = None,
    is_checked: bool = False,
    offload: Offload = False,
) -> Staged:
    """With `is_checked`, the caller makes sure before each run that no index or input is bad."""
    if isinstance(device, ReferenceDevice):
        return _Interpreter(graph, device)
    if isinstance(device, MetaDevice):
        return _Shapes(graph, device)
    from snuggrad.engine.pipeline import lowered, plan_graph

    plan = plan or plan_graph(graph, device.target, _room(graph, device))
    program, host_steps, plan = lowered(graph, plan, device, tune)
    marker = None if is_checked else FaultMarker(graph)
    if not (plan.swaps or plan.offloaded):
        return Binding(program, device, host_steps, marker)
    from snuggrad.engine.swapping import SwappingBinding

    return SwappingBinding(program, device, host_steps, marker, plan, offload)


def make_tighter(graph: Graph, device: Device, tune: float) -> Executable | None:
    """After a refusal: one that fits in what the device really has left, if there is one."""
    if isinstance(device, ReferenceDevice | MetaDevice):
        return None
    room = _room(graph, device, was_refused=True)
    if room == math.inf:
        return None
    from snuggrad.engine.pipeline import plan_graph

    plan = plan_graph(graph, device.target, room)
    return make_executable(graph, device, tune, plan) if plan.arena_bytes <= room else None


def make_offloading(
    graph: Graph, device: Device, tune: float, offload: Offload, away: tuple[Place, ...]
) -> Executable:
    """One that finds the inputs and outputs in `away` off the device, and may spill temporaries."""
    from snuggrad.engine.pipeline import plan_offloaded

    kept = (x for n, x in enumerate(graph.outputs) if Place(Home.OUTPUT, n) not in away)
    free = free_bytes(device, was_refused=True, is_offloading=True)
    room = max(free - sum(x.nbytes for x in kept), 0)
    plan = plan_offloaded(graph, device.target, room, in_place(device, offload, away))
    return make_executable(graph, device, tune, plan, offload=offload)


def _room(graph: Graph, device: Device, was_refused: bool = False) -> float:
    """What the device has left for temporaries. With nothing left, no plan would help."""
    room = free_bytes(device, was_refused) - sum(node.nbytes for node in graph.outputs)
    return room if room > 0 else math.inf


@dataclass(frozen=True)
class _Shapes:
    """Gives buffers of the right sizes, and computes nothing."""

    graph: Graph
    device: Device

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
        state = self.graph.state
        outputs = [
            inputs[state[n]]
            if n in state
            else Buffer(self.device, evaluate(x.size, sizes), x.dtype)
            for n, x in enumerate(self.graph.outputs)
        ]
        return outputs, self._stages(inputs, numbers, sizes, outputs)

    def _stages(
        self,
        inputs: Sequence[Buffer],
        numbers: Sequence[Number],
        sizes: Mapping[Var, int],
        outputs: Sequence[Buffer],
    ) -> Stages:
        yield from ()


class _Interpreter(_Shapes):
    """Evaluates the graph just as it was built, so it shares no stage with the compiler."""

    def _stages(
        self,
        inputs: Sequence[Buffer],
        numbers: Sequence[Number],
        sizes: Mapping[Var, int],
        outputs: Sequence[Buffer],
    ) -> Stages:
        values: dict[Node, Array] = {}  # without those that a bad index has spoiled
        compute = Evaluator(sizes)
        for node in topological(self.graph.outputs):
            shape = [evaluate(size, sizes) for size in node.shape]
            match node.op:
                case _ if not all(x in values for x in node.inputs):
                    pass
                case Input(slot):
                    if not inputs[slot].is_faulty():
                        values[node] = inputs[slot].read().reshape(shape)
                case Parameter(slot):
                    number = node.dtype.decode(node.dtype.encode(numbers[slot]))
                    values[node] = np.broadcast_to(np.array(number, node.dtype.numpy), shape)
                case Custom(HostStep() as step):
                    *operands, result = [
                        Buffer(self.device, evaluate(x.size, sizes), x.dtype)
                        for x in (*node.inputs[1:], node)
                    ]
                    for buffer, x in zip(operands, node.inputs[1:], strict=True):
                        buffer.write(values[x])
                    yield from take_step(step, [*operands, result], lambda: None)
                    values[node] = result.read().reshape(shape)
                case _:
                    with contextlib.suppress(IndexingError):
                        values[node] = compute(node, [values[x] for x in node.inputs])
        for buffer, node in zip(outputs, self.graph.outputs, strict=True):
            if node in values:
                buffer.write(values[node])
            else:
                buffer.faults = self.device.faults.certain()
