"""Reverse-mode autodiff: walks the tape from a result to its leaves, and builds gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TypeVar

from snuggrad.core.operators import Op
from snuggrad.graph import build
from snuggrad.graph.buckets import refetcher
from snuggrad.graph.gradients import gradients
from snuggrad.graph.node import Node
from snuggrad.graph.origin import stamp
from snuggrad.graph.tape import (
    Cut,
    GradientError,
    Joint,
    Leaf,
    Output,
    Record,
    TapeEntry,
    Tracked,
    detached,
)

End = TypeVar("End", bound=Record)

USED = Cut(
    "backward has already run through this tensor, and let go of how it was made. Pass "
    "retain_graph=True the first time, or use .detach() on what is carried to the next step."
)


class Tape:
    """The part of the tape that leads to one result, from its leaves or from `ends`."""

    def __init__(self, result: Tracked, ends: Collection[Record] = ()) -> None:
        self.result = result
        self.order: list[Tracked] = []  # each after its inputs
        seen: set[Node] = set()
        stack = [(result, False)]
        while stack:
            node, inputs_done = stack.pop()
            if inputs_done:
                self.order.append(node)
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                if isinstance(node.record, Cut):
                    raise GradientError(node.record.reason)
                if isinstance(node.record, TapeEntry) and node.record not in ends:
                    stack += [(x, False) for x in node.record.inputs[::-1] if type(x) is Tracked]
        self.leaves = dict.fromkeys(x.record for x in self.order if isinstance(x.record, Leaf))

    def gradients(
        self, g: Node, ends: Collection[End], is_recorded: bool, steps: list[Node]
    ) -> dict[End, Node]:
        """Those at the `ends`, where the result has the gradient `g`.

        With `is_recorded` they are on the tape themselves, for a derivative of higher order.
        `steps` are the host steps so far, to which it adds the fetches that it repeats.
        """
        useful: set[Node] = set()
        for node in self.order:
            record = node.record
            if record in ends or (
                type(record) is TapeEntry and not useful.isdisjoint(record.inputs)
            ):
                useful.add(node)
        seen = (lambda x: x) if is_recorded else detached
        saved = seen if is_recorded else refetcher(self.result, steps)
        totals: dict[object, Node] = {self.result.record: seen(g)}
        of_outputs: defaultdict[object, dict[int, Node]] = defaultdict(dict)  # for each `Joint`
        for node in reversed(self.order):
            record = node.record
            if type(record) is not TapeEntry or record not in totals or record in ends:
                continue
            if isinstance(record.how, Output):
                (joint,) = record.inputs
                if isinstance(joint, Tracked) and joint in useful:
                    totals[joint.record] = joint
                    of_outputs[joint.record][record.how.number] = totals.pop(record)
                continue
            g, inputs = totals.pop(record), tuple(map(saved, record.inputs))
            wanted = [x in useful for x in record.inputs]
            if isinstance(record.how, Joint):
                parts = record.how.rule(of_outputs.pop(record), inputs, wanted)
            elif callable(record.how):
                parts = record.how(g, saved(node), inputs)
            else:
                parts = gradients(record.how, g, saved(node), inputs, wanted)
            for x, part in zip(record.inputs, parts, strict=True):
                if part is not None and isinstance(x, Tracked) and x in useful:
                    part = seen(part)
                    if x.record in totals:
                        part = build.elementwise(Op.ADD, totals[x.record], part)
                    totals[x.record] = part
                    if origin := detached(node).origin:
                        stamp(detached(part), origin)
        return {end: totals[end] for end in ends if end in totals}

    def has_other_sources(self, ends: Collection[Record]) -> bool:
        """Whether the tape starts anywhere but at `ends`, or goes on beyond them."""
        steps = (x.record for x in self.order if isinstance(x.record, TapeEntry))
        return bool(self.leaves) or any(
            (step in ends) == any(type(x) is Tracked for x in step.inputs) for step in steps
        )

    def restorer(self) -> Callable[[], None]:
        """A function that undoes a later `release`."""
        records = [(node, node.record) for node in self.order]

        def restore() -> None:
            for node, record in records:
                node.record = record

        return restore

    def release(self) -> None:
        """Release the values that only a gradient would need."""
        for node in self.order:
            if isinstance(node.record, TapeEntry):
                node.record = USED
