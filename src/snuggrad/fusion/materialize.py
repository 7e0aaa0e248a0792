"""Chooses the nodes that are materialised: computed once. All others are inlined at their uses.

A materialised node still stays out of memory if all its readers are fused into its own kernel.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from snuggrad.core.decisions import Decisions, Site
from snuggrad.core.index import high
from snuggrad.core.operators import C_FUNCTIONS, Op
from snuggrad.core.target import Target
from snuggrad.fusion.attention import factors_of, has_few_queries, inlined_in, stored_for
from snuggrad.fusion.batch_gather import IN_PLACE, stored_for_gathers
from snuggrad.fusion.block_scaled import inlined_and_materialized
from snuggrad.fusion.custom import operands_of
from snuggrad.fusion.layout import copied_source, fetched_factors, image_source
from snuggrad.graph import node as ops
from snuggrad.graph.build import CONCAT_INPUTS
from snuggrad.graph.custom import Custom
from snuggrad.graph.node import Node
from snuggrad.graph.walk import unreshaped

ANCHORED = (
    Custom
    | ops.Merge
    | ops.Draw
    | ops.Attend
    | ops.Scan
    | ops.Reduce
    | ops.Contract
    | ops.Update
    | ops.Scatter
)
MAX_INLINED = 100  # nodes in one expression, views included
MAX_SHIFTS = 8  # of views within one expression, each of which evaluates its input anew
CHEAP = 2  # operations that cost less to recompute at every use than to materialise
CHEAP_IF_QUANTIZED = 8  # likewise, from quantised inputs, which are far smaller than the result
AFFORDABLE = 40  # operations that cost less to recompute in another kernel than to materialise


@dataclass(frozen=True)
class Expression:
    """What it takes to compute one element of a node from materialised ones."""

    nodes: frozenset[Node] = frozenset()
    loads: frozenset[Node] = frozenset()
    shifts: int = 0
    indices: frozenset[Node] = frozenset()  # those of `loads` that only choose whole matrices

    @functools.cached_property
    def work(self) -> int:
        return sum(map(_work, self.nodes))

    def is_worth_repeating(self, node: Node) -> bool:
        """Whether a second reader does better to compute `node` again than to load it."""
        loaded = sum(x.nbytes for x in self.loads if not isinstance(x.op, ops.Parameter))
        return self.work <= AFFORDABLE and loaded <= 1.25 * node.nbytes

    def is_cheap(self, node: Node) -> bool:
        """Whether `node` is better computed anew for every use of an element."""
        is_quantized = 4 * sum(x.nbytes for x in self.loads) < node.nbytes
        is_copy = node.op == ops.Elementwise(Op.COPY)
        return self.work <= (CHEAP_IF_QUANTIZED if is_quantized else CHEAP) and not is_copy

    @property
    def reads_tensors(self) -> bool:
        return any(not isinstance(x.op, ops.Parameter) for x in self.loads)

    @property
    def draws(self) -> bool:
        return any(x.op == ops.Elementwise(Op.THREEFRY) for x in self.nodes)

    @property
    def reads_results(self) -> bool:
        return any(
            not isinstance(x.op, ops.Parameter | ops.Input) for x in self.loads - self.indices
        )


def choose_materialized(
    order: Sequence[Node], outputs: Sequence[Node], target: Target
) -> set[Node]:
    materialized = set(outputs) | {x for x in order if isinstance(x.op, ops.Input | ANCHORED)}
    materialized |= {
        unreshaped(x.inputs[0]) for x in order if isinstance(x.op, ops.Update | ops.Scatter)
    }
    materialized |= stored_for_gathers(order)
    passed = (x for node in order if isinstance(node.op, Custom) for x in operands_of(node))
    materialized |= {x for x in passed if not isinstance(x.op, ops.Parameter)}
    sources = [copied_source(x, target) for x in fetched_factors(order, target)]
    attending = [node for node in order if isinstance(node.op, ops.Attend)]
    factors = [x for node in attending for x in factors_of(node)]
    sources += [copied_source(x, target, may_mask=False) for x in factors]
    materialized.update(*map(stored_for, attending))
    paged = set[Node]().union(*map(inlined_in, attending))
    materialized.update(filter(None, sources))
    if target.image_channel_bytes:
        factors = [x for node in order if isinstance(node.op, ops.Contract) for x in node.inputs]
        materialized |= {source for x in factors if (source := image_source(x))}
    dequantizing, codes = inlined_and_materialized(order)
    materialized |= codes
    uses, repeated = _uses(order, materialized)
    most_loads = max((target.max_operands - 8) // (2 * CONCAT_INPUTS), 1)
    inlined: dict[Node, Expression] = {}
    positions = {node: n for n, node in enumerate(order)}
    for node in order:
        if isinstance(node.op, ops.Update | ops.Scatter):
            # What is written into a value must not be read from it at the same time.
            base = unreshaped(node.inputs[0])
            materialized |= {unreshaped(x) for x in node.inputs[1:] if base in inlined[x].loads}
        for x in _finished_early(node, inlined, positions):
            materialized.add(x)
            inlined[x] = Expression(loads=frozenset({x}))
        own = _expression(node, [inlined[x] for x in _inputs_if_resident(node)])
        is_large = (
            len(own.nodes) > MAX_INLINED or len(own.loads) > most_loads or own.shifts > MAX_SHIFTS
        )
        is_wasteful = (
            _work(node)
            and node not in paged
            and (own.reads_tensors or (node in repeated and own.draws))
            and (
                (uses[node] > 1 and not own.is_worth_repeating(node))
                or (node in repeated and not own.is_cheap(node))
                # Work on a result can be done once, in the kernel that produces it.
                or (node in repeated and own.work > 0 and own.reads_results)
            )
        )
        is_open = not (is_large or node in materialized or node in paged or node in dequantizing)
        if target.decisions and is_open and _work(node) and (own.reads_tensors or own.draws):
            readers = uses[node], node in repeated
            is_wasteful = _decided(node, own, readers, bool(is_wasteful), target.decisions)
        is_stored = (is_large and not isinstance(node.op, ops.Reshape)) or is_wasteful
        if is_stored and node not in dequantizing:
            materialized.add(node)
        inlined[node] = Expression(loads=frozenset({node})) if node in materialized else own
    return materialized


def _inputs_if_resident(node: Node) -> Sequence[Node]:
    """A lookup in fetched rows is judged as the one in their table that it replaces.

    What is inlined then stays the same, and with it the products that sums take by FMA.
    """
    source = node.inputs[0] if isinstance(node.op, ops.Gather) else node
    if source is node or not (step := ops.host_step_of(source)) or not step.fetches_rows:
        return node.inputs
    _, table, stored = source.inputs
    return table, *(unreshaped(stored).inputs or [stored])


def _decided(
    node: Node, own: Expression, readers: tuple[int, bool], default: bool, decisions: Decisions
) -> bool:
    """Whether to materialise a value that would otherwise be computed more than once."""
    uses, is_repeated = readers
    if (uses < 2 and not is_repeated) or own.work > (2 if not is_repeated else 0.5) * AFFORDABLE:
        return default
    operations = sorted(x.op.op.value for x in own.nodes if isinstance(x.op, ops.Elementwise))
    loaded = sum(x.nbytes for x in own.loads)
    kind = f"{node.dtype.name} {' '.join(operations)} of {loaded} bytes, {uses} uses"
    site = Site("Materialize", kind + ", repeated" * is_repeated, (max(high(node.size), 1),))
    saved = 2 if default else own.work * (8 if is_repeated else (uses - 1) / 8)
    return decisions.decide(site, default, saved * node.nbytes)


def _finished_early(
    node: Node, inlined: Mapping[Node, Expression], positions: Mapping[Node, int]
) -> Iterator[Node]:
    """The terms of a sum that a GEMM's epilogue can finish, while the others wait for a later GEMM.

    Inlined, such a term would keep several values alive until then, as parallel residual blocks do.
    """
    if node.op != ops.Elementwise(Op.ADD):
        return
    for x, other in (node.inputs, node.inputs[::-1]):
        held = [y for y in inlined[x].loads if y.size == x.size and not isinstance(y.op, ops.Input)]
        if len(held) > 1 and isinstance(x.op, ops.Elementwise):
            last = max(held, key=positions.__getitem__)
            later = (y for y in inlined[other].loads if positions[y] > positions[last])
            if isinstance(last.op, ops.Contract) and any(
                isinstance(y.op, ops.Contract) for y in later
            ):
                yield x


def _uses(order: Sequence[Node], materialized: set[Node]) -> tuple[Counter[Node], set[Node]]:
    """How often each node would be inlined, and which would be evaluated many times an element."""
    uses: Counter[Node] = Counter()
    repeated: set[Node] = set()
    for node in reversed(order):
        is_transparent = node not in materialized and not _work(node)
        for source in set(node.inputs):
            uses[source] += uses[node] if is_transparent else 1
        is_repeating = isinstance(
            node.op, ops.Broadcast | ops.Windows | ops.Contract | ops.Attend | ops.Merge | ops.Draw
        )
        if is_repeating or (is_transparent and node in repeated):
            repeated.update(node.inputs[1:] if _is_decoding(node) else node.inputs)
    return uses, repeated


def _is_decoding(node: Node) -> bool:
    """Such attention reads a query once, before its loop over the keys."""
    is_forward = isinstance(node.op, ops.Attend) and node.op.kernel == "forward"
    return is_forward and has_few_queries(node.inputs[0].shape[1])


def _expression(node: Node, inputs: Sequence[Expression]) -> Expression:
    indices = [x.loads if n and node.op == IN_PLACE else x.indices for n, x in enumerate(inputs)]
    loads = {node} if isinstance(node.op, ops.Parameter) else set()
    is_view = isinstance(node.op, ops.Permute | ops.Slice | ops.Windows | ops.Concat | ops.Gather)
    return Expression(
        nodes=frozenset({node}.union(*(x.nodes for x in inputs))),
        loads=frozenset(loads.union(*(x.loads for x in inputs))),
        shifts=sum(x.shifts + (is_view and x.reads_tensors and x.work > 0) for x in inputs),
        indices=frozenset().union(*indices),
    )


def _work(node: Node) -> int:
    match node.op:
        case ops.Cast():
            return int(node.dtype.itemsize <= node.inputs[0].dtype.itemsize)  # widening is free
        case ops.Elementwise(op):
            return 8 if op in C_FUNCTIONS or op is Op.THREEFRY else 1
        case ops.Concat() if sum(not isinstance(x.op, ops.Fill) for x in node.inputs) == 1:
            return 0  # padding is only a condition on the load
        case ops.Gather(is_in_place=False) | ops.Concat():
            return 2
    return 0
