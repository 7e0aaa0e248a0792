"""Makes a graph runnable on a device: compiled, or on `reference` interpreted."""

from __future__ import annotations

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
from snuggrad.runtime.host import ReferenceDevice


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
    plan = plan or plan_graph(graph, device.target)
    return Binding(build_program(graph, plan, device, tune), device)


@dataclass(frozen=True)
class _Interpreter:
    """Evaluates the graph just as it was built, so it shares no stage with the compiler."""

    graph: Graph
    device: Device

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
        state = self.graph.state
        outputs = [
            inputs[state[slot]] if slot in state else Buffer(self.device, values[x].size, x.dtype)
            for slot, x in enumerate(self.graph.outputs)
        ]
        for buffer, node in zip(outputs, self.graph.outputs, strict=True):
            buffer.write(values[node])
        return outputs
