"""Makes regions from bodies that were traced, and puts them on the tape with their gradients.

A body keeps a tape of its own. The gradient of a region is another region, whose body walks that
tape, and so recomputes the forward step from the values that the step was given.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from snuggrad.core.dtypes import DType, float32
from snuggrad.core.errors import CaptureError
from snuggrad.core.index import Size
from snuggrad.core.operators import Op
from snuggrad.core.shapes import Shape
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.backward import Tape
from snuggrad.graph.node import Node, host_step_of
from snuggrad.graph.regions import (
    Body,
    Branch,
    Mask,
    ScanLoop,
    WhileLoop,
    around_loop,
    members,
    outputs_of,
    union,
)
from snuggrad.graph.tape import (
    Cut,
    GradientError,
    Joint,
    JointRule,
    Output,
    Record,
    TapeEntry,
    Tracked,
    detached,
    recorded,
)
from snuggrad.graph.walk import rewrite


def placeholder(shape: Shape, dtype: DType, device: str) -> Node:
    """A parameter of a body. For a float, the body's tape starts there."""
    node = Node(ops.Input(-1), (), shape, dtype, device)
    return Tracked(node, TapeEntry(ops.Reshape(), (node,))) if dtype.is_float else node


@dataclass(frozen=True, eq=False)
class Traced:
    """The bodies of one region while they are still on the tape. They share their parameters."""

    parameters: Sequence[Node]
    results: Sequence[Sequence[Node]]  # of each body
    device: str

    @functools.cached_property
    def closed(self) -> tuple[list[Body], list[Node]]:
        """The bodies, and the further operands that they take after their parameters.

        Those are data and floats, which `jit` must see to make them into inputs and parameters.
        """
        own, free = list(map(detached, self.parameters)), []
        known = set(own)

        def lifted(x: Node) -> Node:
            if x.device != self.device or host_step_of(x):
                raise CaptureError(
                    f"The body of a loop or a branch runs on {self.device} alone. Move tensors "
                    "between devices or ranks before or after it."
                )
            is_number = type(x.op) is ops.Scalar or (
                type(x.op) is ops.Constant and x.dtype.is_float
            )
            if x in known or not (is_number or isinstance(x.op, ops.Data | ops.Input)):
                return x
            free.append(Node(x.op, (), (), x.dtype, x.device) if is_number else x)
            own.append(Node(ops.Input(-1), (), free[-1].shape, x.dtype, x.device))
            return build.broadcast(own[-1], x.shape)

        results = iter(rewrite([detached(x) for each in self.results for x in each], lifted))
        return [Body.of(own, [next(results) for _ in each]) for each in self.results], free

    @functools.cached_property
    def flows(self) -> list[Mask]:
        """For each result, the parameters that a gradient can flow to, in any of the bodies."""
        masks: dict[Record, Mask] = {}
        for n, x in enumerate(self.parameters):
            masks |= {x.record: 1 << n} if isinstance(x, Tracked) else {}
        pending = [record for each in self.results for record in _records(each)]
        while pending:
            record = pending[-1]
            sources = _records(record.inputs) if isinstance(record, TapeEntry) else []
            if record not in masks and (missing := [x for x in sources if x not in masks]):
                pending += missing
                continue
            whole = (1 << len(self.parameters)) - 1  # so that a walk meets the cut, and says why
            own = whole if isinstance(record, Cut) else union(masks.get(x, 0) for x in sources)
            masks.setdefault(pending.pop(), own)
        return [union(masks[x] for x in _records(same)) for same in zip(*self.results, strict=True)]

    def gradients(
        self, body: int, seeds: Mapping[int, Node], wanted: Sequence[int], is_recorded: bool
    ) -> list[Node]:
        """Those of the `wanted` parameters, given `seeds` for some of the results."""
        results, found = self.results[body], {}
        parameters = [self.parameters[n] for n in wanted]
        inputs = tuple(results[n] for n in seeds)
        root = recorded(_token(self.device), lambda *_: list(seeds.values()), inputs)
        if isinstance(root, Tracked):
            ends = dict.fromkeys(_records(parameters))
            found = Tape(root, ends).gradients(root, ends, is_recorded, [])
        return [
            (isinstance(x, Tracked) and found.get(x.record)) or build.filled_like(x, 0)
            for x in parameters
        ]


def scan(
    traced: Traced,
    operands: Sequence[Node],
    carries: int,
    sequences: int,
    length: Size,
    reverse: bool,
) -> list[Node]:
    """The outputs of a `ScanLoop`."""
    (results,), device = traced.results, traced.device
    # For the gradient, each carry is also stacked as its step got it. Unless that is read, it is
    # dropped like any other output.
    whole = Traced(traced.parameters, [[*results, *traced.parameters[:carries]]], device)
    (body,), free = whole.closed
    region = ScanLoop(body, carries, sequences, length, reverse)

    def outputs(operands: Sequence[Node]) -> list[Node]:
        values = outputs_of(region, [*map(detached, operands), *free], device)
        return _on_tape(values, operands, lambda: around_loop(whole.flows, carries), rule)

    def rule(
        given: Mapping[int, Node], operands: tuple[Node, ...], wanted: Sequence[bool]
    ) -> list[Node | None]:
        goal, flows = _mask(wanted), around_loop(whole.flows, carries)
        reached = union(flows[n] for n in given)
        carried = [n for n in range(carries) if reached >> n & 1 and flows[n] & goal]
        stacked = [n for n in members(goal & reached) if carries <= n < carries + sequences]
        summed = [n for n in members(goal & reached) if n >= carries + sequences]
        rows = {n: g for n, g in given.items() if n >= carries}
        starts = [given.get(n) or build.filled_like(operands[n], 0) for n in carried]
        starts += [_wide_zeros(operands[n]) for n in summed]
        state = [placeholder(x.shape, x.dtype, device) for x in starts]
        seeds = dict(zip(carried, state, strict=False))
        seeds |= {n: placeholder(g.shape[1:], g.dtype, device) for n, g in rows.items()}
        is_recorded = bool(_records([*operands, *given.values()]))
        order = [*carried, *summed, *stacked]
        parts = whole.gradients(0, seeds, order, is_recorded)
        for n in range(len(carried), len(state)):
            parts[n] = build.elementwise(Op.ADD, state[n], build.cast(parts[n], state[n].dtype))
        step = Traced([*state, *map(seeds.__getitem__, rows), *traced.parameters], [parts], device)
        histories = outputs(operands)[len(results) :]
        inputs = [*starts, *rows.values(), *histories, *operands[carries:]]
        count = len(rows) + carries + sequences
        found = dict(
            zip(order, scan(step, inputs, len(state), count, length, not reverse), strict=True)
        )
        return [
            build.cast(found[n], x.dtype) if n in found else None for n, x in enumerate(operands)
        ]

    return outputs(operands)[: len(results)]


def while_loop(traced: Traced, operands: Sequence[Node]) -> list[Node]:
    """The outputs of a `WhileLoop`, whose bodies are the test and the step."""
    (test, body), free = traced.closed
    values = outputs_of(WhileLoop(test, body), [*map(detached, operands), *free], traced.device)
    step = Traced(traced.parameters, traced.results[1:], traced.device)

    def rule(*_: object) -> list[Node | None]:
        raise GradientError(
            "while_loop has no gradient, since nothing bounds the memory that its steps would "
            "need. Use sg.scan with sg.cond or sg.where, or sg.custom_gradient."
        )

    return _on_tape(values, operands, lambda: around_loop(step.flows, len(values)), rule)


def branch(traced: Traced, predicate: Node, operands: Sequence[Node]) -> list[Node]:
    """The outputs of a `Branch`."""
    (if_false, if_true), free = traced.closed
    inputs, device = [predicate, *map(detached, operands), *free], traced.device
    values = outputs_of(Branch((if_false, if_true)), inputs, device)

    def rule(
        given: Mapping[int, Node], operands: tuple[Node, ...], wanted: Sequence[bool]
    ) -> list[Node | None]:
        order = members(_mask(wanted) & union(traced.flows[n] for n in given))
        seeds = {n: placeholder(g.shape, g.dtype, device) for n, g in given.items()}
        is_recorded = bool(_records([*operands, *given.values()]))
        parts = [traced.gradients(body, seeds, order, is_recorded) for body in range(2)]
        backward = Traced([*seeds.values(), *traced.parameters], parts, device)
        gradients = branch(backward, predicate, [*given.values(), *operands])
        return list(map(dict(zip(order, gradients, strict=True)).get, range(len(operands))))

    return _on_tape(values, operands, lambda: traced.flows, rule)


def _on_tape(
    values: list[Node],
    operands: Sequence[Node],
    flows: Callable[[], Sequence[Mask]],
    rule: JointRule,
) -> list[Node]:
    if not (values and (tracked := _mask([isinstance(x, Tracked) for x in operands]))):
        return values
    joint = recorded(_token(values[0].device), Joint(rule), tuple(operands))
    return [
        recorded(x, Output(n), (joint,)) if mask & tracked else x
        for n, (x, mask) in enumerate(zip(values, flows(), strict=True))
    ]


def _token(device: str) -> Node:
    """A value for a place on the tape that has none."""
    return build.constant(0, (), float32, device)


def _wide_zeros(like: Node) -> Node:
    return build.constant(0, like.shape, like.dtype.computed_as, like.device)


def _records(nodes: Sequence[Node]) -> list[Record]:
    return [x.record for x in nodes if isinstance(x, Tracked)]


def _mask(flags: Sequence[bool]) -> Mask:
    return union(flag << n for n, flag in enumerate(flags))
