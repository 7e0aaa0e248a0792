"""Lowers each distinct fusion group once. A deep model repeats the same groups in every layer."""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import NamedTuple

from snuggrad.fusion import kernel as ir
from snuggrad.fusion.group import Group, sibling_key
from snuggrad.fusion.kernel import Call
from snuggrad.graph import node as ops
from snuggrad.graph.node import Node
from snuggrad.graph.walk import unreshaped


class Inlined(NamedTuple):
    """The expression that computes a materialised node from others."""

    structure: int  # equal for expressions that differ only in the nodes that they read
    reads: tuple[Node, ...]
    nodes: int
    operations: tuple[str, ...]  # the elementwise ones, in alphabetical order


class Lowering:
    """`Group.with_member` and `Group.to_call`, memoised by the structure of the group."""

    def __init__(self, materialized: Container[Node]) -> None:
        self._materialized = materialized
        self._inlined: dict[Node, Inlined] = {}
        self._structures: dict[Hashable, int] = {}
        self._operations: list[tuple[str, ...]] = []  # of each structure
        self._grown: dict[Hashable, Group | None] = {}
        self._calls: dict[Hashable, tuple[ir.Kernel, list[int]]] = {}
        self._kernels: dict[ir.Kernel, ir.Kernel] = {}  # equal ones share their cached analyses

    def inlined(self, node: Node) -> Inlined:
        if node not in self._inlined:
            numbers, found, reads, entries = {node: 0}, [node], [], list[Hashable]()
            for x in found:  # grows as it goes
                if x is not node and (x in self._materialized or isinstance(x.op, ops.Parameter)):
                    reads.append(x)
                    kind = x.op if isinstance(x.op, ops.Constant) else type(x.op) is ops.Parameter
                    entries.append((kind, x.shape, x.dtype.name))
                    continue
                for source in x.inputs:
                    if source not in numbers:
                        numbers[source] = len(found)
                        found.append(source)
                sources = tuple(map(numbers.__getitem__, x.inputs))
                entries.append((x.op, x.shape, x.dtype.name, sources))
            structure = self._structures.setdefault(tuple(entries), len(self._structures))
            if structure == len(self._operations):
                own = (x.op for x in found if x not in reads)
                names = (x.op.value for x in own if isinstance(x, ops.Elementwise))
                self._operations.append(tuple(sorted(names)))
            count, operations = len(found) - len(reads), self._operations[structure]
            self._inlined[node] = Inlined(structure, tuple(reads), count, operations)
        return self._inlined[node]

    def with_member(self, group: Group, node: Node) -> Group | None:
        if sibling_key(group.members[0]) is not None:  # which goes by the nodes themselves
            return group.with_member(node, self._materialized)
        key, _ = self._key(group, members := (*group.members, node))
        if key not in self._grown:
            self._grown[key] = group.with_member(node, self._materialized)
        like = self._grown[key]
        return like and Group(like.anchor, members, like.is_strided)

    def to_call(self, group: Group, written: Container[Node]) -> Call:
        key, numbers = self._key(group, group.members)
        writes = tuple(x for x in group.members if x in written)
        key = key, *map(numbers.__getitem__, writes)
        if key not in self._calls:
            call = group.to_call(self._materialized, written)
            kernel = self._kernels.setdefault(call.kernel, call.kernel)
            self._calls[key] = kernel, [numbers[x] for x in call.reads]
        (kernel, reads), nodes, first = self._calls[key], [*numbers], group.members[0]
        is_update = isinstance(first.op, ops.Update | ops.Scatter)
        base = unreshaped(first.inputs[0]) if is_update else None
        return Call(kernel, tuple(nodes[n] for n in reads), writes, base)

    def _key(self, group: Group, members: tuple[Node, ...]) -> tuple[Hashable, dict[Node, int]]:
        """Also a number for each of the members and of the nodes that they read."""
        numbers = {x: n for n, x in enumerate(members)}
        parts = (
            (own.structure, *[numbers.setdefault(x, len(numbers)) for x in own.reads])
            for own in map(self.inlined, members)
        )
        return (group.anchor, group.is_strided, *parts), numbers
