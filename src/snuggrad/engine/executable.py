"""Makes a graph runnable on a device: compiled, or on `reference` interpreted."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from snuggrad.core.dtypes import Number
from snuggrad.core.index import Var, evaluate
from snuggrad.engine.binding import Binding
from snuggrad.engine.program import Graph, build_program, plan_graph
from snuggrad.graph.evaluate import Array, evaluate_node
from snuggrad.graph.node import Input, Node, Parameter
from snuggrad.graph.walk import topological
from snuggrad.planning.plan import MemoryPlan
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.device import Device
from snuggrad.runtime.host import MetaDevice, ReferenceDevice


class Executable(Protocol):
    def run(
        self, inputs: Sequence[Buffer], numbers: Sequence[Number], sizes: Mapping[Var, int]
    ) -> list[Buffer]:
        """Needs the device's lock. Gives a buffer for each output; for state, that of its input."""


def make_executable(
    graph: Graph, device: Device, tune: float, plan: MemoryPlan | None = None
) -> Executable:
    if isinstance(device, ReferenceDevice):
        return _Interpreter(graph, device)
    if isinstance(device, MetaDevice):
        return _Shapes(graph, device)
    plan = plan or plan_graph(graph, device.target, _room(graph, device))
    return Binding(build_program(graph, plan, device, tune), device)


def _room(graph: Graph, device: Device) -> float:
    """What the device has left for temporaries. With nothing left, no plan would help."""
    stats, outputs = device.allocator.stats(), sum(node.nbytes for node in graph.outputs)
    room = stats.limit_bytes - stats.used_bytes + device.arena_bytes - outputs
    return room if room > 0 else math.inf


@dataclass(frozen=True)
class _Shapes:
    """Gives buffers of the right sizes, and computes nothing."""

    graph: Graph
    device: Device

    def run(
        self, inputs: Sequence[Buffer], numbers: Sequence[Number], sizes: Mapping[Var, int]
    ) -> list[Buffer]:
        state = self.graph.state
        return [
            inputs[state[n]]
            if n in state
            else Buffer(self.device, evaluate(x.size, sizes), x.dtype)
            for n, x in enumerate(self.graph.outputs)
        ]


class _Interpreter(_Shapes):
    """Evaluates the graph just as it was built, so it shares no stage with the compiler."""

    def run(
        self, inputs: Sequence[Buffer], numbers: Sequence[Number], sizes: Mapping[Var, int]
    ) -> list[Buffer]:
        values: dict[Node, Array] = {}
        for node in topological(self.graph.outputs):
            shape = [evaluate(size, sizes) for size in node.shape]
            match node.op:
                case Input(slot):
                    values[node] = inputs[slot].read().reshape(shape)
                case Parameter(slot):
                    number = node.dtype.decode(node.dtype.encode(numbers[slot]))
                    values[node] = np.broadcast_to(np.array(number, node.dtype.numpy), shape)
                case _:
                    values[node] = evaluate_node(node, [values[x] for x in node.inputs], sizes)
        outputs = super().run(inputs, numbers, sizes)
        for buffer, node in zip(outputs, self.graph.outputs, strict=True):
            buffer.write(values[node])
        return outputs
