"""Kernel fusion: groups a graph's materialised nodes into kernels that share an iteration space."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from snuggrad.core.decisions import Decisions, Site
from snuggrad.core.index import Size, high
from snuggrad.core.operators import Op
from snuggrad.core.target import Target
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.block_scaled import dequantizing
from snuggrad.fusion.custom import CustomGroup, operands_of, with_late_fetches
from snuggrad.fusion.group import Group, sibling_key
from snuggrad.fusion.kernel import Call
from snuggrad.fusion.materialize import ANCHORED, choose_materialized
from snuggrad.fusion.memo import Inlined, Lowering
from snuggrad.fusion.prepare import prepare
from snuggrad.fusion.vector_norms import with_norms_in_products
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.custom import Custom
from snuggrad.graph.node import Node
from snuggrad.graph.walk import topological, unreshaped

MAX_NODES = 512  # in one kernel
SMALL = 8192  # elements
RESERVED_OPERANDS = 4  # for symbols and the fault flag


@dataclass(frozen=True)
class Schedule:
    """Calls in a topological order, and the values among their writes that the caller wants."""

    calls: tuple[Call, ...]
    outputs: tuple[Node, ...]


@dataclass
class _Draft:
    group: Group | CustomGroup
    reads: set[Node]
    nodes: int

    @classmethod
    def of(cls, node: Node, lowering: Lowering) -> _Draft:
        inlined = lowering.inlined(node)
        return cls(Group.of(node), set(inlined.reads), inlined.nodes)

    def take(self, node: Node, lowering: Lowering, target: Target) -> bool:
        inlined = lowering.inlined(node)
        operands = len(self.reads.union(inlined.reads, self.group.members, [node]))
        if (
            isinstance(self.group, CustomGroup)
            or operands > target.max_operands - RESERVED_OPERANDS
            or self.nodes + inlined.nodes > MAX_NODES
        ):
            return False
        if not (grown := lowering.with_member(self.group, node)):
            return False
        if target.decisions and not _is_fused(node, self.group, inlined, target.decisions):
            return False
        self.group, self.reads = grown, self.reads.union(inlined.reads)
        self.nodes += inlined.nodes
        return True


def _is_fused(node: Node, group: Group, inlined: Inlined, decisions: Decisions) -> bool:
    """An epilogue saves a trip through memory, but it may slow its kernel by more than that."""
    match group.anchor:
        case ir.Contraction(batch, row, column, k):
            name, axes = "product", [batch, row, column, k]
        case ir.Rows(outer, row, column):
            name, axes = "columns" if group.is_strided else "rows", [outer, row, column]
        case _:
            return True
    if high(node.size) <= SMALL or not (inlined.operations or len(inlined.reads) > 1):
        return True
    work = f"{node.dtype.name} {' '.join(inlined.operations)} of {len(inlined.reads)} operands"
    kind = f"{work} after {name} of {len(group.members)}"
    site = Site("Fuse", kind, tuple(max(x.high + 1, 1) for x in axes))
    return decisions.decide(site, True, node.nbytes * len(inlined.operations) / 16)


def fuse(outputs: Sequence[Node], target: Target) -> Schedule:
    """Fuse each materialised node into its latest producer, or into a kernel with the same inputs.

    Everything else that it needs comes from earlier kernels, so fusing never makes a cycle.
    """
    outputs = prepare(outputs, target)
    order = topological(outputs)
    early = _small_input_work(order)
    order = [*early, *_vectors_first([node for node in order if node not in early])]
    materialized = choose_materialized(order, outputs, target)
    customs = [node for node in order if isinstance(node.op, Custom)]
    lowering = Lowering(materialized)
    drafts: list[_Draft] = []
    writer: dict[Node, int] = {}
    last_reader: dict[Node, int] = {}
    last_of_size: dict[Size, int] = {}  # unrelated small values share kernels too
    by_sibling_key: dict[Hashable, int] = {}
    for node in order:
        if node not in materialized or isinstance(node.op, ops.Input) or not node.nbytes:
            continue
        if isinstance(node.op, Custom):
            if node not in writer:
                launch = CustomGroup.of(node, (x for x in customs if x not in writer))
                writer.update(dict.fromkeys(launch.members, len(drafts)))
                drafts.append(_Draft(launch, set(operands_of(node)), 1))
            continue
        own = _Draft.of(node, lowering)
        producer = max((writer[x] for x in own.reads if x in writer), default=-1)
        size = node.inputs[0].size if isinstance(node.op, ops.Reduce) else node.size
        unpadded = _unpadded_size(node) if isinstance(node.op, ops.Reduce) else size
        siblings = {last_reader.get(x, -1) for x in own.reads if x.size in (size, unpadded)}
        if siblings and dequantizing(node):
            siblings = set()  # it is made just before its own product
        if producer >= 0 and isinstance(node.op, ops.Reduce) and high(node.size) <= SMALL:
            # Sums that began in one kernel, as a norm's two gradients do, also end in one.
            begun = drafts[producer].group.members
            siblings |= {last_reader.get(x, -1) for x in begun if x.size == size}
        if isinstance(node.op, ops.Reduce) and not target.capabilities.uses_thread_pool:
            siblings |= _sharing_vector(node, own, drafts, last_reader)
        is_small = size == 1 or node in early
        siblings |= {last_of_size.get(size, -1)} if is_small else set()
        candidates = ([producer] if producer >= 0 else []) + [
            number
            for number in sorted(siblings, reverse=True)
            if number > producer and not isinstance(drafts[number].group.anchor, ir.Contraction)
        ]
        if (key := sibling_key(node)) is not None:
            sibling = by_sibling_key.setdefault(key, len(drafts))
            candidates = [sibling] if producer < sibling < len(drafts) else []
        home = next((n for n in candidates if drafts[n].take(node, lowering, target)), len(drafts))
        if home == len(drafts):
            drafts.append(own)
        writer[node] = home
        last_of_size.update({size: home} if is_small else {})
        last_reader.update(dict.fromkeys(own.reads, home))
    drafts = _sunk(drafts, set(outputs), lowering, target)
    written = set(outputs).union(*(draft.reads.difference(draft.group.members) for draft in drafts))
    calls = [
        lowering.to_call(x.group, written)
        if isinstance(x.group, Group)
        else x.group.to_call(materialized, written)
        for x in drafts
    ]
    calls = with_norms_in_products(calls, set(outputs), target)
    return Schedule(tuple(with_late_fetches(calls)), tuple(outputs))


def _unpadded_size(reduction: Node) -> Size:
    """What it reads, without the padding by which a long sum is cut into even parts."""
    source = unreshaped(reduction.inputs[0])
    is_padded = isinstance(source.op, ops.Concat) and isinstance(source.inputs[-1].op, ops.Fill)
    return (source.inputs[0] if is_padded else source).size


def _sharing_vector(
    node: Node, own: _Draft, drafts: Sequence[_Draft], last_reader: Mapping[Node, int]
) -> set[int]:
    """The kernels that multiply other matrices by a GEMV's vector, as a gated MLP's two do."""
    anchor = own.group.anchor
    assert isinstance(anchor, ir.Rows)
    vectors = (x for x in own.reads if x.size == anchor.column.extent and x in last_reader)
    is_product = node.inputs[0].op == ops.Elementwise(Op.MULTIPLY)
    return {n for x in vectors if is_product and drafts[n := last_reader[x]].group.anchor == anchor}


def _sunk(
    drafts: list[_Draft], outputs: set[Node], lowering: Lowering, target: Target
) -> list[_Draft]:
    """Move elementwise work on the inputs into its only reader, if that has a later producer.

    Such is a 16-bit weight plus its residual, which the update reads beside the gradient.
    """
    readers: defaultdict[Node, set[int]] = defaultdict(set)
    for number, draft in enumerate(drafts):
        for node in draft.reads:
            readers[node].add(number)
    kept = []
    for number, draft in enumerate(drafts):
        own = draft.group.members
        held = (x for x in draft.reads.difference(own) if not isinstance(x.op, ops.Input))
        homes = {n for x in own for n in readers[x]} - {number}
        if (
            len(homes) == 1
            and outputs.isdisjoint(own)
            and not any(isinstance(x.op, ANCHORED) for x in own)
            and high(own[0].size) > SMALL
            and all(high(x.size) <= SMALL for x in held)
            and isinstance(drafts[home := homes.pop()].group, Group)
        ):
            first, *others = drafts[home].group.members
            is_product = isinstance(first.op, ops.Contract)
            if not is_product or set(own).isdisjoint(lowering.inlined(first).reads):
                first, *others = (first, *own, *others) if is_product else (*own, first, *others)
                merged = _Draft.of(first, lowering)
                if all(merged.take(x, lowering, target) for x in others):
                    drafts[home] = merged
                    continue
        kept.append(draft)
    return kept


def _small_input_work(order: Sequence[Node]) -> dict[Node, None]:
    """Small computations on the inputs alone, such as an optimizer's rates or a norm's factors.

    They go first, so that they keep no later node from being fused into its producer.
    """
    early: dict[Node, None] = {}
    for node in order:
        is_small = node.size == 1 or (
            high(node.size) <= SMALL and not isinstance(node.op, ANCHORED)
        )
        if is_small and all(source in early for source in node.inputs):
            early[node] = None
    return early


def _vectors_first(order: list[Node]) -> list[Node]:
    """Move the small operands of a product's epilogue, such as its scales, before the product.

    Otherwise one of them would be the epilogue's latest producer.
    """
    places: dict[Node, tuple[int, int]] = {}
    last, columns = -1, 0  # of the latest product
    for number, node in enumerate(order):
        places[node] = number, 0
        if isinstance(node.op, ops.Contract):
            last, columns = number, high(node.shape[2])
        elif high(node.size) <= columns and not isinstance(node.op, ANCHORED):
            is_ready = all(places.get(x, (-1, 0)) < (last, 0) for x in node.inputs)
            places[node] = (last, -1) if is_ready else places[node]
    return sorted(order, key=places.__getitem__)


def copy_call(source: Node) -> Call:
    """A call that writes a new value equal to `source`."""
    copy = build.elementwise(Op.COPY, source)
    return Group.of(copy).to_call(materialized={source}, written={copy})
