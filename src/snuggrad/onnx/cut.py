"""Traces a graph as far as it goes without the values of a tensor, and cuts it there.

A node that needs such values waits, with all that depends on it. Everything else runs, so one cut
serves all the nodes that can be waiting at once.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import snuggrad as sg
from snuggrad.core.dtypes import DType
from snuggrad.core.index import high
from snuggrad.core.shapes import Shape
from snuggrad.frontend.base import pytree
from snuggrad.frontend.base.handle import node_of
from snuggrad.graph.walk import unreshaped
from snuggrad.onnx.graph import OnnxGraph, OnnxNode
from snuggrad.onnx.guards import Guards
from snuggrad.onnx.table import find_rule
from snuggrad.onnx.values import MAX_ON_HOST, Counted, ValuesNeeded, as_tensor

# The parameters of rules that are sizes. Any other that is read, such as an axis, is a constant.
_SIZES = {*"count depth ends k limit pads repeats shape sizes split start starts".split()}  # noqa: SIM905
# A size is read before these, so that its uses are seen to be related, and constants stay so.
_ON_SIZES = {*"Add Cast Concat Div Identity Mul Neg Reshape Squeeze Sub Unsqueeze".split()}  # noqa: SIM905


@dataclass(frozen=True)
class Slot:
    """In a `Remainder`, the tensor of this number among those that a call carries along."""

    number: int


@dataclass(frozen=True)
class Remainder:
    """What is left of a graph: its nodes, and the values that they start from."""

    nodes: tuple[OnnxNode, ...]
    scope: Mapping[str, Any]  # without the graph's constants
    types: tuple[tuple[Shape, DType], ...]  # of each slot

    def filled(self, graph: OnnxGraph, tensors: Sequence[sg.Tensor]) -> dict[str, Any]:
        leaves, structure = pytree.flatten(dict(self.scope))
        own = (tensors[x.number] if isinstance(x, Slot) else x for x in leaves)
        views = {name: view(graph.constants[name]) for name, view in graph.views.items()}
        return {**graph.constants, **views, **pytree.unflatten(structure, own)}


@dataclass(frozen=True)
class Read:
    """A small tensor whose values the host needs."""

    name: str
    label: str  # of the node that needs them
    is_size: bool
    most: int | None = None  # the natural bound of a size
    count: str = ""  # if it is the count of a `Counted`, the name of that size
    least: int = 1


@dataclass(frozen=True)
class Cut:
    remainder: Remainder
    reads: tuple[Read, ...]
    eager: tuple[OnnxNode, ...]  # they need values in their bodies, so they run outside `jit`


def unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "'"
    return name


class Tracer:
    def __init__(
        self, graph: OnnxGraph, start: Remainder, tensors: Sequence[sg.Tensor], half: DType | None
    ) -> None:
        self._graph, self._half, self._queue = graph, half, deque(start.nodes)
        self.scope = start.filled(graph, tensors)
        self._names = {*self.scope, *(name for node in start.nodes for name in node.outputs)}
        self._varying = {name for name, x in start.scope.items() if _holds(x, Slot)}
        self._order: list[OnnxNode] = []  # all that have been met
        self._makers: dict[str, OnnxNode] = {}  # of what has been computed
        self._again: set[str] = set()  # computed, but for a later stage to compute for itself
        self._reads: dict[str, Read] = {}
        self._eager: list[OnnxNode] = []
        self._counts: dict[Any, OnnxNode] = {}

    def run(self, guards: Guards) -> bool:
        """Whether it reached the end."""
        while self._queue:
            node = self._queue.popleft()
            if not node.reads <= self.scope.keys() or self._reads_inputs(node):
                self._order.append(node)
                continue
            try:
                results = guards.run(node, self.scope, self._half)
            except ValuesNeeded as needed:
                self._wait(node, needed)
                continue
            self._order.append(node)
            self._define(node, results)
        return not (self._reads or self._eager)

    def cut(self, given: Sequence[sg.Tensor]) -> tuple[Cut, list[sg.Tensor]]:
        """Also gives the tensor of each slot. The first are `given`, which stay alive anyway."""
        needed = {*self._reads, *(name for node in self._eager for name in node.reads)}
        wanted, nodes = {*self._graph.outputs, *needed}, []
        for node in reversed(self._order):
            made = set(node.outputs) - {""}
            is_left = made.isdisjoint(self.scope) or (made <= self._again and not made & needed)
            if is_left and made & wanted and not any(node is x for x in self._eager):
                wanted = (wanted - made) | node.reads
                nodes.append(node)
        names = sorted(wanted & self.scope.keys() - self._graph.constants.keys())
        leaves, structure = pytree.flatten({name: self.scope[name] for name in names})
        tensors = list(given)
        slots = {node_of(x): Slot(n) for n, x in enumerate(tensors)}
        for n, leaf in enumerate(leaves):
            if isinstance(leaf, sg.Tensor) and leaf._born is not None:  # not a branch's constant
                leaves[n] = slots.setdefault(node_of(leaf), Slot(len(tensors)))
                tensors += [leaf] * (leaves[n].number == len(tensors))
        types = tuple((node_of(x).shape, x.dtype) for x in tensors)
        rest = Remainder(tuple(reversed(nodes)), pytree.unflatten(structure, leaves), types)
        return Cut(rest, tuple(self._reads.values()), tuple(self._eager)), tensors

    def _define(self, node: OnnxNode, results: Mapping[str, Any]) -> None:
        self.scope |= results
        self._makers |= dict.fromkeys(results, node)
        rule = find_rule(node.op, node.opset)
        # What only weights and sizes make, such as a dequantised weight, is not worth storing.
        is_varying = not rule or rule.draws or _bodies(node) or node.reads & self._varying
        if _holds(dict(results), sg.Tensor):
            (self._varying if is_varying else self._again).update(results)

    def _reads_inputs(self, node: OnnxNode) -> bool:
        """Ask for the inputs that its rule takes on the host, if any is a tensor."""
        rule, is_waiting = find_rule(node.op, node.opset), False
        for n, name in enumerate(node.inputs):
            if rule and n in rule.on_host and name and isinstance(self.scope[name], sg.Tensor):
                is_waiting, read = True, Read(name, node.label, rule.parameters[n] in _SIZES)
                if node.op == "TopK":
                    shape = node_of(as_tensor(self.scope[node.inputs[0]])).shape
                    read = dataclasses.replace(read, most=max(map(high, shape), default=1))
                self._ask(read)
        return is_waiting

    def _ask(self, read: Read) -> None:
        maker = self._makers.get(read.name)
        if read.is_size and read.most is None and maker and maker.op in _ON_SIZES:
            tensors = [x for x in maker.inputs if isinstance(self.scope.get(x), sg.Tensor)]
            if tensors and all(_is_sizes(self.scope[x]) for x in (*tensors, read.name)):
                self._again.add(read.name)
                for name in tensors:
                    self._ask(dataclasses.replace(read, name=name))
                return
        if read.name not in self._reads or not read.is_size:
            self._reads[read.name] = read

    def _wait(self, node: OnnxNode, needed: ValuesNeeded) -> None:
        if isinstance(needed.of, Counted) and needed.node is node:
            self._queue.appendleft(self._finish(node, needed.of))
        elif node.op == "If" and not isinstance(condition := self.scope[node.inputs[0]], sg.Tensor):
            taken = "then_branch" if condition.item() else "else_branch"
            self._splice(node, node.attributes[taken])
        else:
            self._order.append(node)
            if node.op == "If":
                self._ask(Read(node.inputs[0], node.label, is_size=False))
            elif node.op == "Loop" and isinstance(self.scope.get(node.inputs[0]), sg.Tensor):
                self._ask(Read(node.inputs[0], node.label, is_size=True))  # its trip count
            elif own := [x for x in node.inputs if x and _is_same(self.scope[x], needed.of)]:
                self._ask(Read(own[0], node.label, is_size=False))
            else:
                self._eager.append(node)

    def _finish(self, node: OnnxNode, counted: Counted) -> OnnxNode:
        """The node that does the rest, once the count is read. Equal nodes share one count."""
        values = (self.scope.get(name) for name in node.inputs)
        inputs = [node_of(x) if isinstance(x, sg.Tensor) else id(x) for x in values]
        key = node.op, repr(node.attributes), *inputs
        if key not in self._counts:
            size = next(filter(None, node.outputs)) + counted.what
            names = [self._new_name(size) for _ in range(1 + len(counted.saved))]
            self.scope |= zip(names, (counted.count, *counted.saved), strict=True)
            self._reads[names[0]] = Read(
                names[0], node.label, True, counted.most, size, counted.least
            )
            self._counts[key] = OnnxNode(
                "Finish", node.opset, tuple(names), (), {"finish": counted.finish}, ""
            )
        return dataclasses.replace(self._counts[key], outputs=node.outputs, label=node.label)

    def _splice(self, node: OnnxNode, branch: OnnxGraph) -> None:
        """Put the nodes of the branch that is taken in the place of an `If`."""
        own = [*branch.constants, *(name for x in branch.nodes for name in x.outputs if name)]
        new = {name: self._new_name(name) for name in own}
        branch = _renamed(branch, lambda name: new.get(name, name))
        self.scope |= branch.constants
        exits = [
            OnnxNode("Identity", node.opset, (inner,), (outer,), {}, node.label)
            for inner, outer in zip(branch.outputs, node.outputs, strict=False)
        ]
        self._queue.extendleft(reversed([*branch.nodes, *exits]))

    def _new_name(self, name: str) -> str:
        self._names.add(name := unused(name, self._names))
        return name


def _holds(value: Any, kind: type) -> bool:
    return any(isinstance(x, kind) for x in pytree.leaves_of(value))


def _is_same(a: Any, b: Any) -> bool:
    """Whether both are one tensor, up to its shape."""
    are_tensors = isinstance(a, sg.Tensor) and isinstance(b, sg.Tensor)
    return are_tensors and unreshaped(a._node) is unreshaped(b._node)


def _is_sizes(x: sg.Tensor) -> bool:
    return x.dtype in (sg.int32, sg.int64) and isinstance(x.size, int) and x.size <= MAX_ON_HOST


def _bodies(node: OnnxNode) -> dict[str, OnnxGraph]:
    return {name: x for name, x in node.attributes.items() if isinstance(x, OnnxGraph)}


def _renamed(graph: OnnxGraph, rename: Callable[[str], str]) -> OnnxGraph:
    nodes = [
        dataclasses.replace(
            node,
            inputs=tuple(map(rename, node.inputs)),
            outputs=tuple(map(rename, node.outputs)),
            attributes={**node.attributes}
            | {name: _renamed(x, rename) for name, x in _bodies(node).items()},
        )
        for node in graph.nodes
    ]
    ports = (tuple(map(rename, names)) for names in (graph.inputs, graph.outputs))
    constants = {rename(name): x for name, x in graph.constants.items()}
    return OnnxGraph(next(ports), next(ports), tuple(nodes), constants)
