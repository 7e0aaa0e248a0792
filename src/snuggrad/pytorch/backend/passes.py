"""Cuts a joint graph into a forward and a backward pass, and chooses what is saved between them.

The cut is made after layouts are chosen and attention is lowered. It saves the values that fusion
would materialise for a whole step, so the kernels are those that `jit` would give.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from snuggrad.core.errors import OutOfMemoryError
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.core.units import format_bytes
from snuggrad.engine.pipeline import plan_graph
from snuggrad.fusion.attention import kernel_of
from snuggrad.fusion.materialize import choose_materialized
from snuggrad.fusion.prepare import prepare
from snuggrad.graph import build
from snuggrad.graph.custom import Custom
from snuggrad.graph.node import Attend, Elementwise, Graph, Input, Node
from snuggrad.graph.walk import topological
from snuggrad.planning.plan import MemoryPlan
from snuggrad.pytorch.backend.joint import Joint

KEPT_SHARES = 3 / 4, 1 / 2, 1 / 4, 0  # of the forward pass that is not recomputed, tried in turn
_SCALINGS = Op.MULTIPLY, Op.DIVIDE, Op.NEGATIVE, Op.COPY, Op.WHERE


@dataclass(frozen=True)
class Pass:
    graph: Graph
    plan: MemoryPlan
    room: float  # for its temporaries

    @property
    def excess(self) -> float:
        return self.plan.arena_bytes - self.room


@dataclass(frozen=True)
class Backward:
    work: Pass
    inputs: list[int]  # those whose gradients it gives


class Passes:
    """The forward pass gives the results, and then the values that it packs for the backward pass.

    The backward pass has the joint graph's inputs, and after them the forward pass's outputs.
    """

    def __init__(self, joint: Joint, written: Collection[int], target: Target) -> None:
        """`written` has the inputs that change."""
        self.joint, self._state, self._written, self._target = joint, joint.state, written, target
        self.first_output = joint.tangent_slot(len(joint.results)) + len(joint.constants)
        roots = [*joint.results, *joint.gradients.values()]
        roots = prepare(roots, target) if joint.gradients else roots
        self._results, self._gradients = roots[: len(joint.results)], roots[len(joint.results) :]
        self._order = topological(self._gradients)
        self._storable = self._find_storable(roots) if joint.gradients else {}
        self._budget = math.inf
        self._slots: dict[Node, int] = {}  # of the backward pass
        self.packed: list[Node] = []

    def _find_storable(self, roots: list[Node]) -> dict[Node, None]:
        """The materialised values of the forward pass, in order, with attention's statistics."""
        order, own = topological(roots), topological(self._results)
        materialized = choose_materialized(order, roots, self._target)
        outputs: dict[Hashable, list[Node]] = {}
        for node in order:
            outputs.setdefault(_call_of(node), []).append(node)
        together = (x for node in own for x in outputs[_call_of(node)])
        return {x: None for x in together if x in materialized and x.inputs}

    def plan_forward(self, budget: int | None) -> Pass:
        """Saves as much as lets both passes keep to the budget."""
        self._budget = math.inf if budget is None else budget
        least = math.inf
        for kept in self._choices():
            self._keep(kept)
            graph = Graph((*self._results, *self.packed), self._state)
            is_last = not kept or budget is None
            if not is_last and self._room(graph, self._likely_tangents()) < 0:
                continue
            forward = self._planned(graph, self._room(graph))
            excess = forward.excess
            if budget is not None and self._gradients and (excess <= 0 or is_last):
                excess = max(excess, self._backward(self._likely_tangents()).work.excess)
            if excess <= 0:
                return forward
            least = min(least, self._budget + excess)
        raise self._refusal(least)

    def plan_backward(self, tangents: Collection[int]) -> Backward:
        """For a call in which only these results have a gradient."""
        backward = self._backward(tangents)
        if backward.work.excess > 0:
            raise self._refusal(self._budget + backward.work.excess)
        return backward

    @property
    def saved_slots(self) -> list[int]:
        """The inputs and results that the backward pass reads, as its slots."""
        end = self.first_output + len(self._results)
        own = (x for x in self._slots.values() if x <= self.joint.seed or self.first_output <= x)
        return sorted(x for x in own if x < end)

    def _likely_tangents(self) -> list[int]:
        """A loss is usually the only result that gets a gradient."""
        every = self.joint.differentiable
        return [n for n in every if not self.joint.results[n].shape] or every

    def _choices(self) -> Iterator[Collection[Node]]:
        yield self._storable
        if not self._storable:
            return
        nodes, spans = list(self._storable), _live_ranges(self._results, self._storable)
        ends = list(itertools.accumulate(x.nbytes for x in nodes))
        changes = [0] * (len(nodes) + 1)
        for node, span in spans.items():
            changes[span.start] += node.nbytes
            changes[span.stop] -= node.nbytes
        live = list(itertools.accumulate(changes))
        # Checkpoints and one recomputed segment together take the least at about the square root.
        count = max(math.isqrt(ends[-1] // max(sorted(live)[len(live) // 2], 1)), 1) + 1
        windows = itertools.groupby(range(len(nodes)), lambda n: ends[n] * count // (ends[-1] + 1))
        cuts = [min(list(own)[::-1], key=live.__getitem__) for _, own in windows]
        checkpoints = {x for x, span in spans.items() if any(cut in span for cut in cuts)}
        for share in KEPT_SHARES:
            start = sum(end <= (1 - share) * ends[-1] for end in ends)
            if kept := checkpoints.union(nodes[start:]):
                yield kept
        yield ()

    def _keep(self, kept: Collection[Node]) -> None:
        """The backward pass reads those of `kept` that it needs, and computes all else again."""
        needed, results = set(self._gradients), {x: n for n, x in enumerate(self._results)}
        self._slots, self.packed = {}, []
        for node in reversed(self._order):
            if node not in needed:
                continue
            if isinstance(node.op, Input) and node.op.slot not in self._written:
                self._slots[node] = node.op.slot
            elif node in results and results[node] not in self._state:
                self._slots[node] = self.first_output + results[node]
            elif node in kept or isinstance(node.op, Input):
                self._slots[node] = self.first_output + len(self._results) + len(self.packed)
                self.packed.append(node)
            else:
                needed.update(node.inputs)

    def _backward(self, tangents: Collection[int]) -> Backward:
        present = set(map(self.joint.tangent_slot, tangents))
        absent = set(map(self.joint.tangent_slot, self.joint.differentiable)) - present
        new: dict[Node, Node] = {}
        zeros: set[Node] = set()
        live: set[Node] = set()  # it depends on a tangent that is present
        for node in self._order:
            slot = self._slots.get(node)
            if slot in present or not live.isdisjoint(node.inputs):
                live.add(node)
            elif slot in absent or _stays_zero(node, zeros):
                zeros.add(node)
            if node in zeros:
                new[node] = build.filled_like(node, 0)
            elif slot is not None:
                new[node] = Node(Input(slot), (), node.shape, node.dtype, node.device)
            elif node.op == Elementwise(Op.ADD) and not zeros.isdisjoint(node.inputs):
                new[node] = new[next(x for x in node.inputs if x not in zeros)]
            else:
                new[node] = node.with_inputs(tuple(map(new.__getitem__, node.inputs)))
        pairs = zip(self.joint.gradients, self._gradients, strict=True)
        given = {n: new[x] for n, x in pairs if x not in zeros}
        graph = Graph(tuple(given.values()), {})
        forward = Graph((*self._results, *self.packed), self._state)
        return Backward(self._planned(graph, self._room(forward, tangents)), list(given))

    def _room(self, forward: Graph, tangents: Collection[int] = ()) -> float:
        """What the budget leaves for temporaries: of the backward pass, if it has `tangents`."""
        if self._budget == math.inf:
            return math.inf
        held = [x for x in topological(forward.outputs) if isinstance(x.op, Input)]
        held += [x for n, x in enumerate(forward.outputs) if n not in forward.state]
        if tangents:
            held += [*self._gradients, *(self._results[n] for n in tangents)]
        return self._budget - sum(x.nbytes for x in held)

    def _planned(self, graph: Graph, room: float) -> Pass:
        return Pass(graph, plan_graph(graph, self._target, max(room, 0)), room)

    def _refusal(self, least: float) -> OutOfMemoryError:
        error = OutOfMemoryError(
            f"A graph does not fit in a budget of {format_bytes(int(self._budget))}. The least "
            f'that was found is {format_bytes(int(least))} (options={{"memory": {int(least)}}}), '
            "with its weights, results and gradients. Allow that much, or use a smaller batch."
        )
        error.required_bytes = int(least)
        return error


def _call_of(node: Node) -> Hashable:
    """Equal for the outputs of one attention kernel, loop or branch."""
    if isinstance(node.op, Attend):
        return kernel_of(node)
    return (node.op.kernel, node.inputs) if isinstance(node.op, Custom) else node


def _stays_zero(node: Node, zeros: set[Node]) -> bool:
    """Of a node whose tangents are all absent. A gradient rule is linear in its tangents."""
    if isinstance(node.op, Elementwise) and node.op.op not in _SCALINGS:
        return node.op.op in (Op.ADD, Op.SUBTRACT) and zeros.issuperset(node.inputs)
    return node.dtype.is_float and not (
        isinstance(node.op, Custom) or zeros.isdisjoint(node.inputs)
    )


def _live_ranges(results: Sequence[Node], storable: Collection[Node]) -> dict[Node, range]:
    """After which of the `storable` values, by number, each of them is still to be read."""
    numbers = {node: n for n, node in enumerate(storable)}
    last: dict[Node, int] = {}
    for node in reversed(topological(results)):
        reader = numbers.get(node, last.get(node, 0))
        for x in node.inputs:
            last[x] = max(last.get(x, 0), reader)
    return {x: range(n, last[x]) for x, n in numbers.items() if last.get(x, 0) > n}
