"""Rewrites a lookup in an offloaded table, so that only the rows that it reads are fetched."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from snuggrad.core.dtypes import uint64
from snuggrad.core.index import high
from snuggrad.core.operators import Op
from snuggrad.fusion.kernel import Call, OnHost
from snuggrad.graph import build
from snuggrad.graph.host_step import HostStep
from snuggrad.graph.node import Gather, Input, Node, host_step_of
from snuggrad.graph.walk import rewrite, topological, unreshaped
from snuggrad.planning.offload.request import Offloading
from snuggrad.planning.plan import Home, Place

MAX_SHARE = 0.25  # of a table's rows, beyond which it is fetched whole
MIN_SHARE = 1 / 256  # of the room that a table must take to be worth a wait for its indices


@dataclass(frozen=True)
class FetchRows(HostStep):
    """Its operands are the table, which stays off the device, and the indices."""

    name = "fetch rows"
    is_blocking = fetches_rows = True

    def start(self, operands: Sequence[Any], result: Any) -> Callable[[], object]:
        table, indices = operands
        if indices.size:
            table.fetch_rows(indices.read(), result)
        return lambda: None


def fetches_rows(call: Call) -> bool:
    anchor = call.kernel.anchor
    return isinstance(anchor, OnHost) and anchor.step.fetches_rows


def with_row_fetches(
    outputs: Sequence[Node], offloading: Offloading, room: float
) -> Sequence[Node]:
    order = topological(outputs)
    if any(map(host_step_of, order)):  # whose order is agreed with other devices or processes
        return outputs
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in order:
        for source in node.inputs if unreshaped(node) is node else ():
            readers[unreshaped(source)].append(node)
    excess = sum(offloading.movable.values()) - room

    def leaves_device(table: Node) -> bool:
        """A table that other kernels read too leaves only if that much must leave anyway."""
        if not isinstance(table.op, Input):
            return False
        if (place := Place(Home.INPUT, table.op.slot)) not in offloading.movable:
            return place in offloading.away
        must_leave = excess >= table.nbytes or table.nbytes > room
        is_only_looked_up = all(map(_is_sparse_lookup, readers[table]))
        return table.nbytes >= MIN_SHARE * room and (is_only_looked_up or must_leave)

    def rule(node: Node) -> Node:
        is_fetched = _is_sparse_lookup(node) and leaves_device(unreshaped(node.inputs[0]))
        return _from_fetched_rows(node) if is_fetched else node

    return rewrite(outputs, rule)


def _is_sparse_lookup(node: Node) -> bool:
    if not isinstance(node.op, Gather) or len(node.inputs) != 2:
        return False
    table, indices = node.inputs
    return 0 < high(indices.size) <= MAX_SHARE * high(table.shape[0]) and indices.inputs != (table,)


def _from_fetched_rows(lookup: Node) -> Node:
    """It is still a lookup, and its index is out of range wherever the original one is."""
    table, indices = lookup.inputs
    flat, device = build.reshape(indices, (indices.size,)), lookup.device
    shape = (indices.size, *table.shape[1:])
    stored = build.optimization_barrier(flat) if unreshaped(flat).inputs else flat
    rows = build.host_step(FetchRows(), (table, stored), shape, table.dtype, device)
    length = build.cast(build.arange(1, device, start=table.shape[0]), uint64)
    is_valid = build.elementwise(Op.LESS, build.cast(flat, uint64), length)
    positions = build.arange(indices.size, device)
    places = build.elementwise(Op.WHERE, is_valid, positions, build.filled_like(positions, -1))
    return build.gather(rows, [build.reshape(places, indices.shape)])
