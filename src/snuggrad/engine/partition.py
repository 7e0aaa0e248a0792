"""Cuts a graph into one for each device, whose host steps are chained so that they keep order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import uint8
from snuggrad.engine.transfer import Receive, Send
from snuggrad.graph import build
from snuggrad.graph.host_step import HostStep
from snuggrad.graph.node import Graph, Node, Transfer, host_step_of
from snuggrad.graph.walk import topological
from snuggrad.runtime.buffer import Buffer


@dataclass(frozen=True)
class Part:
    """What one device computes. Its inputs have the slots that they have in the whole graph."""

    device: str
    graph: Graph
    outputs: tuple[int, ...]  # which of the whole graph's its first ones are
    turns: tuple[int, ...] = ()  # for each of its host steps, the place among those of all devices


@dataclass(frozen=True)
class _End(HostStep):
    """It follows a device's last step and is an output, so that no step is ever dead."""

    name = "end of host steps"

    def start(self, operands: Sequence[Buffer], result: Buffer) -> Callable[[], None]:
        return lambda: None


def parts_of(graph: Graph, steps: Sequence[Node], usual: str) -> list[Part]:
    """`steps` are the graph's host steps, in order. With one device, that is `usual`."""
    order = topological([*steps, *graph.outputs])
    if not steps and len({node.device for node in order}) < 2:
        return [Part(usual, graph, (*range(len(graph.outputs)),))]
    chains, local = _Chains(), dict[Node, Node]()
    for node in order:
        inputs = tuple(local[x] for x in node.inputs)
        if isinstance(node.op, Transfer):
            (source,) = inputs
            chains.add(build.host_step(Send(node.device), inputs, (), uint8, source.device))
            arrival = Receive(source.device)
            arrived = build.host_step(arrival, (), node.shape, node.dtype, node.device)
            arrived.origin = node.origin
            local[node] = chains.add(arrived, is_same_turn=True)
        else:
            local[node] = node.with_inputs(inputs)
            if host_step_of(node):
                local[node] = chains.add(local[node])
    parts = []
    for device in dict.fromkeys(node.device for node in order):
        slots = [slot for slot, node in enumerate(graph.outputs) if node.device == device]
        outputs = [local[graph.outputs[slot]] for slot in slots]
        if device in chains.last:
            outputs.append(chains.add(build.host_step(_End(), (), (), uint8, device)))
        state = {own: graph.state[slot] for own, slot in enumerate(slots) if slot in graph.state}
        turns = tuple(chains.turns[device])
        parts.append(
            Part(device, Graph(tuple(outputs), state, graph.parameters), tuple(slots), turns)
        )
    return parts


class _Chains:
    def __init__(self) -> None:
        self.last: dict[str, Node] = {}
        self.turns: defaultdict[str, list[int]] = defaultdict(list)
        self._turn = 0

    def add(self, step: Node, is_same_turn: bool = False) -> Node:
        """`step`, made to follow the last one on its device."""
        self._turn += not is_same_turn
        self.turns[step.device].append(self._turn)
        before = self.last.get(step.device, step.inputs[0])
        self.last[step.device] = step.with_inputs((before, *step.inputs[1:]))
        return self.last[step.device]
