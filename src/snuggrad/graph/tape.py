"""The tape: how a value was made from others that require a gradient.

It lies beside the graph and not in it. A `Tracked` node only points at its value, and the inputs of
a value are never tracked. So computing a value loses none of the tape, a value keeps none of it
alive, and the compiler never sees it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snuggrad.core.errors import SnuggradError
from snuggrad.graph.node import Node, Operation, Reshape

# From the gradient of a result, the result and its inputs, to the gradient of each input.
Rule = Callable[[Node, Node, tuple[Node, ...]], Sequence[Node | None]]
# From the gradients of some outputs, the inputs and which are wanted, to each input's gradient.
JointRule = Callable[[Mapping[int, Node], tuple[Node, ...], Sequence[bool]], Sequence[Node | None]]


class GradientError(SnuggradError, RuntimeError):
    """A gradient was asked for that cannot be had."""


@dataclass(frozen=True, slots=True, eq=False)
class Leaf:
    """A gradient ends here. Every use of one tensor has the same leaf."""

    owner: Callable[[], Any]  # a weak reference to that tensor


@dataclass(frozen=True, slots=True, eq=False)
class Joint:
    """An operation with several outputs, whose gradients are taken together. It has no value."""

    rule: JointRule


@dataclass(frozen=True, slots=True)
class Output:
    """One output of the `Joint` that is its only input."""

    number: int


How = Operation | Rule | Joint | Output


@dataclass(slots=True, eq=False)
class TapeEntry:
    how: How
    inputs: tuple[Node, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Cut:
    """A gradient should flow on from here, but the rest of the tape is not available."""

    reason: str


Record = Leaf | TapeEntry | Cut
_SAME = Reshape()


class Tracked(Node):
    """A value with its place on the tape. To all else it is a reshape that changes nothing."""

    __slots__ = ("record",)

    def __init__(self, value: Node, record: Record) -> None:
        Node.__init__(self, _SAME, (value,), value.shape, value.dtype, value.device)
        self.record = record


def detached(node: Node) -> Node:
    return node.inputs[0] if type(node) is Tracked else node


def recorded(value: Node, how: How, inputs: tuple[Node, ...]) -> Node:
    """`value`, with a note that it was made from `inputs` if a gradient could reach them."""
    cut = None
    if value.dtype.is_float:
        for x in inputs:
            if type(x) is Tracked:
                if type(x.record) is not Cut:
                    return Tracked(value, TapeEntry(how, inputs))
                cut = x.record
    return value if cut is None else Tracked(value, cut)  # so `total += loss` holds no losses
