"""Applies the batching rules to a graph, and to the tape beside it.

An operation on the tape is made again from batched operands, so it has its usual gradient, and the
gradient of a shared weight is one product. A gradient rule of its own is batched when it is called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from snuggrad.core.errors import CaptureError
from snuggrad.core.index import Size
from snuggrad.core.operators import Op
from snuggrad.graph import build
from snuggrad.graph.batching.regions import RegionRules
from snuggrad.graph.batching.rules import batched, repeated
from snuggrad.graph.custom import Custom, Region
from snuggrad.graph.node import Input, Node, Operation, Reshape, Transfer
from snuggrad.graph.origin import stamp
from snuggrad.graph.regions import Body, placeholders
from snuggrad.graph.tape import (
    Cut,
    Joint,
    JointRule,
    Output,
    Rule,
    TapeEntry,
    Tracked,
    detached,
    recorded,
)


class Batch:
    """What one call of `vmap` knows: its size, and the values that its function started from."""

    def __init__(self, size: Size, may_transfer: bool = True) -> None:
        self.size, self.may_transfer = size, may_transfer
        self.sources: dict[Node, Node] = {}  # for a placeholder its batch; a shared value is itself

    def tracing(self) -> AbstractContextManager[object]:
        """The block in which code runs for one example."""
        return nullcontext()

    def example(self, whole: Node) -> Node:
        """A placeholder for one row of `whole`."""
        node = Node(Input(-1), (), whole.shape[1:], whole.dtype, whole.device)
        self.sources[node] = detached(whole)
        if isinstance(whole, Tracked):
            self.sources[node := Tracked(node, TapeEntry(Reshape(), (node,)))] = whole
        return node

    def shared(self, node: Node) -> Node:
        """Note that `node` is the same for all examples, so that no walk goes beyond it."""
        self.sources |= {x: x for x in (node, detached(node))}
        return node

    def rewritten(self, outputs: Sequence[Node]) -> list[Node]:
        """Each has the batch as a further first axis, unless it is shared."""
        return _Walk(self).run(outputs)

    def inline(self, body: Body, arguments: Sequence[Node], device: str) -> list[Node]:
        inner, own = Batch(self.size), placeholders(body.parameters, device)
        inner.sources = dict(zip(own, arguments, strict=True))
        return inner.rewritten(body(own, device))

    def batched_gradients(
        self,
        rule: Callable[[list[Node], tuple[Node, ...]], Sequence[Node | None]],
        given: Iterable[Node],
        inputs: Sequence[Node],
        mapped: Sequence[bool],
    ) -> list[Node | None]:
        """Call `rule` on one example of `given` and of `inputs`. A shared input gets the sum."""
        sources, self.sources = self.sources, self.sources.copy()
        try:
            own = (
                self.example(x) if m else self.shared(x)
                for x, m in zip(inputs, mapped, strict=True)
            )
            with self.tracing():
                parts = rule([*map(self.example, given)], tuple(own))
            found = iter(self.rewritten([x for x in parts if x]))
        finally:
            self.sources = sources
        wholes = [x and self.for_each(next(found), x) for x in parts]
        return [
            g if is_mapped or not g else build.reshape(build.reduce(Op.ADD, g, [0]), g.shape[1:])
            for g, is_mapped in zip(wholes, mapped, strict=True)
        ]

    def for_each(self, new: Node, old: Node) -> Node:
        """`new`, which `old` was rewritten to, with the batch's axis even if it is shared."""
        return new if is_batched(new, old) else repeated(new, self.size)


def is_batched(new: Node, old: Node) -> bool:
    return len(new.shape) > len(old.shape)


class _Walk:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.new = batch, batch.sources.copy()
        self._joints: dict[Node, Node] = {}
        self._regions: dict[tuple[Region, tuple[Node, ...]], list[Node]] = {}

    def run(self, outputs: Sequence[Node]) -> list[Node]:
        new, pending = self.new, list(outputs)
        while pending:
            if (node := pending[-1]) in new:
                pending.pop()
            elif missing := [x for x in _sources(node) if x not in new]:
                pending += missing
            else:
                new[node] = self._rewritten(node)
                stamp(detached(new[node]), detached(node).origin)
        return [new[x] for x in outputs]

    def _rewritten(self, node: Node) -> Node:
        self._check(node)
        if all(self.new[x] is x for x in _sources(node)):
            return node
        if not isinstance(node, Tracked):
            return self._applied(node.op, node, node.inputs)
        record, value = node.record, detached(node)
        if isinstance(record, Cut):
            return Tracked(self.new[value], record)
        if not isinstance(record, TapeEntry):  # a leaf of one example, which nothing else can name
            return self.new[value]
        if isinstance(record.how, Operation):
            result = self._applied(record.how, node, record.inputs)
            self.new.setdefault(value, detached(result))
            return result
        whole = self.batch.for_each(self.new[value], value)
        if isinstance(record.how, Output):
            return recorded(whole, record.how, (self._joint(record.inputs[0]),))
        assert not isinstance(record.how, Joint), "only its outputs are walked"
        inputs, mapped = self._operands(record.inputs)
        return recorded(whole, _batched_rule(self.batch, record.how, mapped), inputs)

    def _check(self, node: Node) -> None:
        op = node.op
        if isinstance(op, Custom) and not isinstance(op.kernel, Region):
            raise CaptureError(
                f"The kernel {op.kernel.name} cannot run inside vmap, which does not know how to "
                "batch it. Launch it outside, on the whole batch."
            )
        if isinstance(op, Transfer) and not self.batch.may_transfer:
            raise CaptureError(
                f"Outside jit, a function under vmap cannot move a tensor to {node.device}. Move "
                "it before or after the call, or put jit around vmap."
            )

    def _operands(self, old: Sequence[Node]) -> tuple[tuple[Node, ...], list[bool]]:
        inputs = tuple(self.new[x] for x in old)
        return inputs, list(map(is_batched, inputs, old))

    def _applied(self, op: Operation, node: Node, old: Sequence[Node]) -> Node:
        (inputs, mapped), device = self._operands(old), node.device
        if isinstance(op, Custom) and isinstance(region := op.kernel, Region) and any(mapped):
            if (key := (region, inputs)) not in self._regions:
                rules = RegionRules(self.batch.size, device, self.batch.inline)
                self._regions[key] = rules.outputs(region, inputs, mapped)
            return self._regions[key][op.output]
        if any(mapped):
            return batched(op, node, inputs, mapped, self.batch.size)
        value = Node(op, tuple(map(detached, inputs)), node.shape, node.dtype, device)
        return recorded(value, op, inputs)

    def _joint(self, joint: Node) -> Node:
        if joint not in self._joints:
            entry = _entry(joint)
            assert isinstance(entry.how, Joint)
            inputs, mapped = self._operands(entry.inputs)
            how = Joint(_batched_joint_rule(self.batch, entry.how.rule, mapped))
            self._joints[joint] = recorded(detached(joint), how, inputs)
        return self._joints[joint]


def _sources(node: Node) -> Sequence[Node]:
    """What must be rewritten before `node`."""
    if not (isinstance(node, Tracked) and isinstance(entry := node.record, TapeEntry)):
        return node.inputs
    if isinstance(entry.how, Output):
        return *_entry(entry.inputs[0]).inputs, *node.inputs
    return entry.inputs if isinstance(entry.how, Operation) else (*entry.inputs, *node.inputs)


def _entry(joint: Any) -> TapeEntry:
    entry: TapeEntry = joint.record
    return entry


def _batched_rule(batch: Batch, rule: Rule, mapped: Sequence[bool]) -> Rule:
    def of_one(given: list[Node], inputs: tuple[Node, ...]) -> Sequence[Node | None]:
        return rule(given[0], given[1], inputs)

    return lambda g, result, inputs: batch.batched_gradients(of_one, (g, result), inputs, mapped)


def _batched_joint_rule(batch: Batch, rule: JointRule, mapped: Sequence[bool]) -> JointRule:
    def of_all(
        given: Mapping[int, Node], inputs: tuple[Node, ...], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        def of_one(rows: list[Node], own: tuple[Node, ...]) -> Sequence[Node | None]:
            return rule(dict(zip(given, rows, strict=True)), own, wanted)

        return batch.batched_gradients(of_one, given.values(), inputs, mapped)

    return of_all
