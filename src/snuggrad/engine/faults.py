"""Keeps a bad index to the values that it spoils.

A program that only makes new values marks those that depend on the index, and they raise when they
are read. One that changes state tests its indices first, in a small program of its own.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

from snuggrad.graph.index_checks import Lookup, any_out_of_range, fallible_lookups
from snuggrad.graph.node import Graph, Input, Node, host_step_of
from snuggrad.graph.walk import topological
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.faults import Fault, merged


class Marker:
    """For a program whose graph is not known: a fault of a run spoils all its outputs."""

    is_fallible = True

    def mark(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], own: Fault | None) -> None:
        for buffer in outputs:
            buffer.faults = (own,) if own else ()


class FaultMarker(Marker):
    """Passes the faults of a run, and those of its inputs, to the outputs that depend on them."""

    def __init__(self, graph: Graph) -> None:
        self._outputs, self._order = graph.outputs, topological(graph.outputs)
        self._fallible = fallible_lookups(self._order)
        self.is_fallible = bool(self._fallible)

    def mark(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], own: Fault | None) -> None:
        causes = [(2 << slot, x.faults) for slot, x in enumerate(inputs) if x.faults]
        if own:
            causes.append((1, (own,)))
        for buffer, mask in zip(outputs, self._masks, strict=True) if causes else ():
            buffer.faults = merged(faults for bit, faults in causes if mask & bit)

    @functools.cached_property
    def _masks(self) -> list[int]:
        """What each output depends on: bit 0 is the run's own lookups, and the rest its inputs."""
        masks: dict[Node, int] = {}
        for node in self._order:
            own = 2 << node.op.slot if isinstance(node.op, Input) else int(node in self._fallible)
            masks[node] = functools.reduce(operator.or_, map(masks.__getitem__, node.inputs), own)
        return [masks[node] for node in self._outputs]


def index_test(graph: Graph, steps: Sequence[Node]) -> tuple[Graph, list[Node]] | None:
    """A graph whose outputs are all zero if every index of `graph` and its host `steps` is valid.

    It comes with the host steps that it needs. There is none if no index can be out of range.
    """
    by_device: defaultdict[str, list[Lookup]] = defaultdict(list)
    for node, lookups in fallible_lookups(topological([*graph.outputs, *steps])).items():
        by_device[node.device] += lookups
    by_device.pop("meta", None)
    if not (verdicts := tuple(map(any_out_of_range, by_device.values()))):
        return None
    needed = {node for node in topological(verdicts) if host_step_of(node)}
    return Graph(verdicts, {}, graph.parameters), [step for step in steps if step in needed]
