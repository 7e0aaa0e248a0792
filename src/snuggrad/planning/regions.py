"""Plans the regions of a graph. Each body is fused and planned once, like a graph with state.

A region then becomes a `Routine`, whose arenas are temporaries of the plan around it.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from snuggrad.core.dtypes import bool_, int64, uint8
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion.loop_weights import with_packed_weights
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.custom import Custom, Region, Type
from snuggrad.graph.index_checks import stopping_at_faults
from snuggrad.graph.node import Node
from snuggrad.graph.regions import (
    Branch,
    ForLoop,
    WhileLoop,
    members,
    needed_among,
    outputs_of,
    region_of,
    union,
)
from snuggrad.graph.scan_lowering import without_scans
from snuggrad.graph.simplify import simplify
from snuggrad.graph.walk import rewrite, topological, unreshaped
from snuggrad.planning.plan import Home, MemoryPlan, Place
from snuggrad.planning.routine import For, If, Routine, While, inner_plans

# From outputs with no regions but routines, the state and the room, to a plan.
Planner = Callable[[Sequence[Node], Mapping[int, int], float], MemoryPlan]


def plan_with_regions(
    outputs: Sequence[Node],
    target: Target,
    plan_outer: Callable[[Sequence[Node]], MemoryPlan],
    plan_part: Planner,
    excess: Callable[[MemoryPlan], float],
) -> MemoryPlan:
    """The first plan with no `excess`, or else the one with the least.

    The second try checkpoints the scans, and the third also gives each body its smallest plan, and
    packs no weights.
    """
    if not any(map(region_of, topological(outputs))):
        return plan_outer(outputs)
    plans: list[MemoryPlan] = []
    for checkpoints, room in (False, math.inf), (True, math.inf), (True, 0):
        plan = plan_outer(_Planning(target, plan_part, checkpoints, room).with_routines(outputs))
        plans.append(_with_counts(plan, plans[0]) if plans else plan)
        if excess(plan) <= 0:
            break
    return min(plans, key=lambda plan: max(excess(plan), 0))


def _with_counts(plan: MemoryPlan, plain: MemoryPlan) -> MemoryPlan:
    """What the bodies repeat and split to save memory counts for the whole."""
    own, others = (list(inner_plans(x.calls)) for x in (plan, plain))
    added = sum(len(x.calls) for x in own) - sum(len(x.calls) for x in others)
    slices = max(x.slices for x in (plan, *own))
    return replace(plan, repeats=plan.repeats + max(added, 1), slices=slices)


@dataclass(frozen=True)
class _Planning:
    target: Target
    plan_part: Planner
    checkpoints: bool
    room: float  # for each body
    depth: int = 0  # the loops around the graph

    def with_routines(self, outputs: Sequence[Node]) -> list[Node]:
        if not any(map(region_of, topological(outputs))):
            return list(outputs)
        outputs = rewrite(outputs, stopping_at_faults)
        if self.room:
            outputs = rewrite(outputs, lambda x: with_packed_weights(x, self.target))
        outputs = simplify(without_scans(simplify(outputs), self.depth, self.checkpoints))
        live, wanted = set(outputs), defaultdict[tuple[Region, tuple[Node, ...]], set[int]](set)
        for node in reversed(order := topological(outputs)):
            if node in live:
                live.update(needed_among(node.op, node.inputs))
                if isinstance(node.op, Custom) and (region := region_of(node)):
                    wanted[region, node.inputs].add(node.op.output)
        new, made = dict[Node, Node](), dict[object, dict[int, Node]]()
        for node in filter(live.__contains__, order):
            if not (isinstance(node.op, Custom) and (region := region_of(node))):
                new[node] = node.with_inputs(tuple(new[x] for x in node.inputs))
                continue
            if (key := (region, node.inputs)) not in made:
                needs = union(region.needs[n] for n in wanted[key])
                operands = [
                    new[x] if needs >> n & 1 else build.filled_like(x, 0)
                    for n, x in enumerate(node.inputs)
                ]
                kept = sorted(wanted[key]) if isinstance(region, Branch) else members(needs)
                kept = [n for n in kept if n < len(region.outputs)]
                inner = replace(self, depth=self.depth + 1)
                made[key] = _Draft(inner, region, kept, node).outputs(operands)
            new[node] = made[key][node.op.output]
        return [new[x] for x in outputs]

    def part(self, results: Mapping[int, Node]) -> MemoryPlan:
        """The plan that writes each of the `results` to the output with its number."""
        outputs = self.with_routines(list(results.values()))
        return self.plan_part(outputs, dict(enumerate(results)), self.room)


class _Draft:
    """A routine in the making, for the outputs of a region that are `kept`."""

    def __init__(self, planning: _Planning, region: Region, kept: list[int], like: Node) -> None:
        self.plan, self.region, self.device = planning.part, region, like.device
        self.origin = like.origin
        self.kept = [n for n in kept if self._zeros(region.outputs[n]).nbytes]
        self.control_slot = len(self.kept)  # of the counter or the flag
        self.stored: dict[Node, Node] = {}  # each operand of the routine, as its parts see it

    def outputs(self, operands: list[Node]) -> dict[int, Node]:
        """By the region's own numbers."""
        region, arguments = self.region, list(map(self._seen_inside, operands))
        types = [region.outputs[n] for n in self.kept]
        types.append(((), int64 if isinstance(region, ForLoop) else bool_))
        starts = [] if isinstance(region, Branch) else [arguments[n] for n in self.kept]
        for slot, n in enumerate(self.kept[: len(starts)]):
            arguments[n] = self._input(slot, types[slot])
        if isinstance(region, ForLoop):
            first = region.count - 1 if region.reverse else 0
            starts.append(build.reshape(build.arange(1, self.device, first), ()))
        entries = tuple(self.plan({slot: x}) for slot, x in enumerate(starts))
        routine = Routine(
            (*types,), len(self.stored), 0, entries, self._control(arguments), frozenset()
        )
        parts = [part for part, _ in routine.parts()]
        arenas = [*map(max, itertools.zip_longest(*(x.arenas for x in parts), (), fillvalue=0))]
        routine = replace(
            routine,
            types=(*types, *(((nbytes,), uint8) for nbytes in arenas)),
            arenas=len(arenas),
            donations=frozenset(self._donations(starts, parts)),
        )
        values = outputs_of(routine, list(self.stored), self.device)
        for value in values:
            value.origin = self.origin
        return dict(zip(self.kept, values, strict=False))

    def _control(self, arguments: list[Node]) -> For | While | If:
        slot = self.control_slot

        def step(body: Callable[..., list[Node]], arguments: list[Node]) -> MemoryPlan:
            results = body(arguments, self.device)
            return self.plan({slot: results[n] for slot, n in enumerate(self.kept)})

        match self.region:
            case ForLoop(body, count, symbol, reverse):
                counter = self._input(slot, ((), int64))
                after = build.elementwise(
                    Op.ADD, counter, build.filled_like(counter, 1 - 2 * reverse)
                )
                return For(
                    count, symbol, reverse, slot, step(body, arguments), self.plan({slot: after})
                )
            case WhileLoop(test, body):
                (flag,) = test(arguments, self.device)
                return While(self.plan({slot: flag}), slot, step(body, arguments))
            case Branch((if_false, if_true)):
                bodies = step(if_false, arguments[1:]), step(if_true, arguments[1:])
                return If(self.plan({slot: arguments[0]}), slot, bodies)
        raise AssertionError(f"{self.region} must be lowered first")

    def _seen_inside(self, operand: Node) -> Node:
        """Numbers and views move into the body, where they need no memory."""
        if not operand.nbytes:
            return build.filled_like(operand, 0)
        if isinstance(operand.op, ops.Fill | ops.Arange | ops.View):
            return operand.with_inputs(tuple(map(self._seen_inside, operand.inputs)))
        slot = self.control_slot + 1 + len(self.stored)
        return self.stored.setdefault(operand, self._input(slot, (operand.shape, operand.dtype)))

    def _donations(self, starts: list[Node], parts: list[MemoryPlan]) -> Iterable[tuple[int, int]]:
        """A carry may take over the operand that it starts as, if no other part reads that."""
        for output, start in enumerate(map(unreshaped, starts)):
            if isinstance(start.op, ops.Input):
                place = Place(Home.INPUT, start.op.slot)
                if sum(place in part.places.values() for part in parts) == 1:
                    yield start.op.slot - self.control_slot - 1, output

    def _input(self, slot: int, kind: Type) -> Node:
        return Node(ops.Input(slot), (), *kind, self.device)

    def _zeros(self, kind: Type) -> Node:
        return build.constant(0, *kind, self.device)
