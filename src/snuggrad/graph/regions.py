"""Control flow: operations that hold graphs of their own, and run them many times or not at all.

Each output of a region is a `Custom` node. They all have the region's operands as their inputs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from snuggrad.core.dtypes import DType
from snuggrad.core.index import Size, Var
from snuggrad.core.shapes import Shape
from snuggrad.graph.custom import Custom, Region, Type
from snuggrad.graph.node import Input, Node, Operation
from snuggrad.graph.walk import topological

T = TypeVar("T")
Mask = int  # a set of operands or parameters, with a bit for each


@dataclass(frozen=True)
class Body:
    """A closed graph as plain data, so that equal ones compare equal. Call it to inline it.

    The parameters are numbered first, and then the values.
    """

    parameters: tuple[Type, ...]
    values: tuple[tuple[Operation, Shape, DType, tuple[int, ...]], ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, parameters: Sequence[Node], results: Sequence[Node]) -> Body:
        """Needs `parameters` that are leaves, and no other leaf that holds data."""
        numbers, values = {x: n for n, x in enumerate(parameters)}, []
        for x in topological(results):
            if x not in numbers:
                numbers[x] = len(numbers)
                values.append((x.op, x.shape, x.dtype, tuple(map(numbers.__getitem__, x.inputs))))
        types = tuple((x.shape, x.dtype) for x in parameters)
        return cls(types, tuple(values), tuple(map(numbers.__getitem__, results)))

    def __call__(self, arguments: Sequence[Node], device: str) -> list[Node]:
        nodes = list(arguments)
        for op, shape, dtype, sources in self.values:
            nodes.append(Node(op, tuple(map(nodes.__getitem__, sources)), shape, dtype, device))
        return [nodes[n] for n in self.results]

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what its properties have cached: a hash is valid in one process only."""
        return Body, (self.parameters, self.values, self.results)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.parameters, self.values, self.results))

    @functools.cached_property
    def types(self) -> tuple[Type, ...]:
        """Of its results."""
        known = [*self.parameters, *((shape, dtype) for _, shape, dtype, _ in self.values)]
        return tuple(known[n] for n in self.results)

    @functools.cached_property
    def needs(self) -> tuple[Mask, ...]:
        """For each result, the parameters that it is made from."""
        masks = [1 << n for n in range(len(self.parameters))]
        for op, _, _, sources in self.values:
            masks.append(union(masks[x] for x in needed_among(op, sources)))
        return tuple(masks[n] for n in self.results)


@dataclass(frozen=True)
class ScanLoop(Region):
    """For operands `(*carries, *sequences, *invariants)`, a step for each row of the sequences.

    The body maps `(*carries, *rows, *invariants)` to the next carries and to rows of its own. The
    outputs are the last carries, and those rows stacked.
    """

    body: Body
    carries: int
    sequences: int
    length: Size
    reverse: bool

    @functools.cached_property
    def outputs(self) -> tuple[Type, ...]:
        rows = self.body.types[self.carries :]
        stacks = (((self.length, *shape), dtype) for shape, dtype in rows)
        return *self.body.types[: self.carries], *stacks

    @functools.cached_property
    def needs(self) -> tuple[Mask, ...]:
        return around_loop(self.body.needs, self.carries)


@dataclass(frozen=True)
class ForLoop(Region):
    """For operands `(*carries, *invariants)`, `count` steps of a body that gives the next carries.

    Only the planner makes it, from a `ScanLoop`. In the body, the symbol `step` runs over
    `range(count)`. It may be part of a position or of a count, but not of a shape.
    """

    body: Body
    count: Size
    step: Var
    reverse: bool

    @property
    def outputs(self) -> tuple[Type, ...]:
        return self.body.types

    @functools.cached_property
    def needs(self) -> tuple[Mask, ...]:
        return around_loop(self.body.needs, len(self.outputs))


@dataclass(frozen=True)
class WhileLoop(Region):
    """For operands `(*carries, *invariants)`, steps of `body` for as long as `test` gives true."""

    test: Body
    body: Body

    @property
    def outputs(self) -> tuple[Type, ...]:
        return self.body.types

    @functools.cached_property
    def needs(self) -> tuple[Mask, ...]:
        own = [mask | self.test.needs[0] for mask in self.body.needs]
        return around_loop(own, len(own))


@dataclass(frozen=True)
class Branch(Region):
    """For operands `(predicate, *others)`, the results of `bodies[predicate]` on the others."""

    bodies: tuple[Body, Body]

    @property
    def outputs(self) -> tuple[Type, ...]:
        return self.bodies[0].types

    @functools.cached_property
    def needs(self) -> tuple[Mask, ...]:
        pairs = zip(*(body.needs for body in self.bodies), strict=True)
        return tuple((one | other) << 1 | 1 for one, other in pairs)


def outputs_of(region: Region, operands: Sequence[Node], device: str) -> list[Node]:
    inputs, types = tuple(operands), enumerate(region.outputs)
    return [Node(Custom(region, n), inputs, *own, device) for n, own in types]


def region_of(node: Node) -> Region | None:
    op = node.op
    return op.kernel if type(op) is Custom and isinstance(op.kernel, Region) else None


def placeholders(types: Iterable[Type], device: str) -> list[Node]:
    return [Node(Input(n), (), shape, dtype, device) for n, (shape, dtype) in enumerate(types)]


def needed_among(op: Operation, inputs: Sequence[T]) -> Sequence[T]:
    """The inputs that a value depends on. For an output of a region, those may be few."""
    if type(op) is Custom and isinstance(op.kernel, Region):
        return [inputs[n] for n in members(op.kernel.needs[op.output])]
    return inputs


def around_loop(needs: Sequence[Mask], carries: int) -> tuple[Mask, ...]:
    """From what each result of a step needs, to what each output of the whole loop does."""
    closed = [mask | (n < carries) << n for n, mask in enumerate(needs)]
    for carry in range(carries):  # Warshall's transitive closure
        closed = [mask | closed[carry] if mask >> carry & 1 else mask for mask in closed]
    return tuple(closed)


def union(masks: Iterable[Mask]) -> Mask:
    return functools.reduce(operator.or_, masks, 0)


def members(mask: Mask) -> list[int]:
    return [n for n in range(mask.bit_length()) if mask >> n & 1]
