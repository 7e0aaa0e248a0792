"""Chooses the nodes that are computed once and named. All others are inlined where they are used.

A chosen node still stays out of memory if all its readers end up in its own kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.core.operators import C_FUNCTIONS, Op
from snuggrad.core.target import Target
from snuggrad.fusion.attention import factors_of
from snuggrad.fusion.layout import plain_source, uses_tensor_cores
from snuggrad.graph import node as ops
from snuggrad.graph.build import CONCAT_INPUTS
from snuggrad.graph.node import Node
from snuggrad.graph.walk import unreshaped

ANCHORED = ops.Merge | ops.Attend | ops.Scan | ops.Reduce | ops.Contract | ops.Update | ops.Scatter
MOST_INLINED = 40  # nodes in one expression, views included
CHEAP = 2  # operations that cost less to repeat than to store and load


@dataclass(frozen=True)
class Expression:
    """What it takes to compute one element of a node from stored ones."""

    nodes: int = 0
    work: int = 0
    loads: frozenset[Node] = frozenset()

    @property
    def reads_tensors(self) -> bool:
        return any(not isinstance(x.op, ops.Parameter) for x in self.loads)

    @property
    def reads_results(self) -> bool:
        return any(not isinstance(x.op, ops.Parameter | ops.Input) for x in self.loads)


def choose_stored(order: Sequence[Node], outputs: Sequence[Node], target: Target) -> set[Node]:
    stored = set(outputs) | {x for x in order if isinstance(x.op, ops.Input | ANCHORED)}
    stored |= {unreshaped(x.inputs[0]) for x in order if isinstance(x.op, ops.Update | ops.Scatter)}
    factors = [x for node in order if uses_tensor_cores(node, target) for x in node.inputs]
    factors += [x for node in order if isinstance(node.op, ops.Attend) for x in factors_of(node)]
    stored |= {source for x in factors if (source := plain_source(x))}  # which can only be copied
    uses, repeated = _uses(order, stored)
    most_loads = max((target.max_operands - 8) // (2 * CONCAT_INPUTS), 1)
    inlined: dict[Node, Expression] = {}
    for node in order:
        if isinstance(node.op, ops.Update | ops.Scatter):
            # What is written into a value must not be read from it at the same time.
            base = unreshaped(node.inputs[0])
            stored |= {unreshaped(x) for x in node.inputs[1:] if base in inlined[x].loads}
        own = _expression(node, [inlined[x] for x in node.inputs])
        is_large = own.nodes > MOST_INLINED or len(own.loads) > most_loads
        is_wasteful = own.reads_tensors and (
            (uses[node] > 1 and own.work > 0)
            or (node in repeated and own.work > CHEAP)
            # Work on a result can be done once, in the kernel that produces it.
            or (node in repeated and own.work > 0 and own.reads_results)
        )
        if (is_large and not isinstance(node.op, ops.Reshape)) or (is_wasteful and _work(node)):
            stored.add(node)
        inlined[node] = Expression(loads=frozenset({node})) if node in stored else own
    return stored


def _uses(order: Sequence[Node], stored: set[Node]) -> tuple[Counter[Node], set[Node]]:
    """How often each node would be inlined, and which would be evaluated many times an element."""
    uses: Counter[Node] = Counter()
    repeated: set[Node] = set()
    for node in reversed(order):
        is_transparent = node not in stored and not _work(node)
        for source in set(node.inputs):
            uses[source] += uses[node] if is_transparent else 1
        is_repeating = isinstance(node.op, ops.Broadcast | ops.Windows | ops.Contract | ops.Attend | ops.Merge)
        if is_repeating or (is_transparent and node in repeated):
            repeated.update(node.inputs)
    return uses, repeated


def _expression(node: Node, inputs: Sequence[Expression]) -> Expression:
    loads = {node} if isinstance(node.op, ops.Parameter) else set()
    return Expression(
        nodes=1 + sum(x.nodes for x in inputs),
        work=_work(node) + sum(x.work for x in inputs),
        loads=frozenset(loads.union(*(x.loads for x in inputs))),
    )


def _work(node: Node) -> int:
    match node.op:
        case ops.Cast():
            return int(node.dtype.itemsize <= node.inputs[0].dtype.itemsize)  # widening is free
        case ops.Elementwise(op):
            return 8 if op in C_FUNCTIONS or op is Op.THREEFRY else 1
        case ops.Concat() if sum(not isinstance(x.op, ops.Fill) for x in node.inputs) == 1:
            return 0  # padding is only a condition on the load
        case ops.Gather() | ops.Concat():
            return 2
    return 0
