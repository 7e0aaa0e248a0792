"""Makes a call of a user's custom kernel, a host step or a region. Nothing is fused into it."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from snuggrad.core.operators import Op
from snuggrad.fusion import kernel as ir
from snuggrad.graph import build
from snuggrad.graph import node as ops
from snuggrad.graph.buckets import is_fetch
from snuggrad.graph.custom import Custom, Region, Role, UserKernel
from snuggrad.graph.host_step import HostStep
from snuggrad.graph.node import Node
from snuggrad.graph.walk import unreshaped


def operands_of(node: Node) -> list[Node]:
    """The inputs of a `Custom` node that must be in memory, once each."""
    assert isinstance(node.op, Custom)
    if isinstance(node.op.kernel, Region):
        return list(dict.fromkeys(map(unreshaped, node.inputs)))
    if isinstance(node.op.kernel, HostStep):
        return list(dict.fromkeys(map(unreshaped, node.inputs[1:])))
    roles = (role for role in node.op.kernel.roles if role is not Role.WRITE)
    pairs = zip(roles, map(unreshaped, node.inputs), strict=True)
    kept = (x for role, x in pairs if role is Role.READ or not isinstance(x.op, ops.Constant))
    return list(dict.fromkeys(kept))


def with_real_operands(node: Node) -> Node:
    """A parameter is one number, so it is filled in where a `Custom` node reads a whole tensor."""
    assert isinstance(node.op, Custom)
    user, inputs = node.op.kernel, list(node.inputs)
    roles = [Role.READ] * len(inputs)
    if isinstance(user, HostStep):
        roles[0] = Role.NUMBER
    elif isinstance(user, UserKernel):
        roles = [role for role in user.roles if role is not Role.WRITE]
    for n, role in enumerate(roles):
        if role is Role.READ and isinstance(unreshaped(inputs[n]).op, ops.Parameter):
            inputs[n] = build.elementwise(Op.COPY, inputs[n])
    return node.with_inputs(tuple(inputs))


@dataclass(frozen=True)
class CustomGroup:
    """Like a `Group`. Its members are all outputs of one launch, even those that nothing reads."""

    anchor: ir.Opaque
    members: tuple[Node, ...]

    @classmethod
    def of(cls, node: Node, pending: Iterable[Node]) -> CustomGroup:
        """The other outputs are taken from `pending`, where they are among it."""
        assert isinstance(node.op, Custom)
        user, reads = node.op.kernel, operands_of(node)
        if isinstance(user, HostStep):
            given = tuple(reads.index(unreshaped(x)) for x in node.inputs[1:])
            return cls(ir.OnHost(user, given), (node,))
        found = {x.op: x for x in (*pending, node) if x.inputs == node.inputs}
        members = tuple(
            found.get(op := Custom(user, n)) or Node(op, node.inputs, shape, dtype, node.device)
            for n, (shape, dtype) in enumerate(user.outputs)
        )
        for member in members:
            member.origin = member.origin or node.origin
        if isinstance(user, Region):
            given = tuple(reads.index(unreshaped(x)) for x in node.inputs)
            return cls(ir.Nested(user, given), members)
        inputs, outputs = map(unreshaped, node.inputs), iter(range(len(members)))

        def argument(role: Role) -> int | ir.Literal | ir.Load:
            if role is Role.WRITE:
                return len(reads) + next(outputs)
            x = next(inputs)
            if role is Role.READ:
                return reads.index(x)
            if isinstance(x.op, ops.Constant):
                return ir.Literal(x.dtype, x.op.bits)
            return ir.Load(x.dtype, reads.index(x), 0, ())

        return cls(ir.UserSource(user, tuple(map(argument, user.roles))), members)

    def to_call(self, materialized: Container[Node], written: Container[Node]) -> ir.Call:
        reads = tuple(operands_of(self.members[0]))
        operands = tuple(ir.Operand(x.dtype, x.size) for x in (*reads, *self.members))
        stores = tuple(ir.Store(operand, 0, -1) for operand in range(len(reads), len(operands)))
        return ir.Call(ir.Kernel(self.anchor, operands, (), stores), reads, self.members)


def is_host_step(call: ir.Call) -> bool:
    return isinstance(call.kernel.anchor, ir.OnHost)


def with_late_fetches(calls: Sequence[ir.Call]) -> list[ir.Call]:
    """Let the calls that one fetch allows run before the next fetch.

    A depth-first order of `w2 @ (w1 @ x)` would fetch both weights before it multiplies by either.
    """
    if not any(is_fetch(call.writes[0]) for call in calls if is_host_step(call)):
        return list(calls)
    runs = itertools.groupby(calls, lambda x: is_host_step(x) and not is_fetch(x.writes[0]))
    return [call for _, run in runs for call in _by_last_fetch(list(run))]


def _by_last_fetch(calls: list[ir.Call]) -> list[ir.Call]:
    writers = {node: number for number, call in enumerate(calls) for node in call.writes}
    sources = [[writers[x] for x in (*call.reads, call.base) if x in writers] for call in calls]
    turns: dict[int, int] = {}  # for each call, the last fetch that it depends on
    for number, call in enumerate(calls):
        if is_host_step(call):
            turns[number] = number
        elif earlier := [turns[x] for x in sources[number] if x in turns]:
            turns[number] = max(earlier)
    needed: dict[int, int] = {}  # the others run in the first turn that needs them
    for number in reversed(range(len(calls))):
        turn = turns.setdefault(number, needed.get(number, len(calls)))
        needed |= {x: min(turn, needed.get(x, turn)) for x in sources[number]}
    return [calls[number] for number in sorted(range(len(calls)), key=turns.__getitem__)]


def wait_for(start: ir.Call) -> ir.Call:
    """A call that reads all that the step uses, apart from an operand that its result replaces."""
    kernel = start.kernel
    replaced = {loaded for _, loaded in kernel.in_place}
    reads = tuple(x for n, x in enumerate((*start.reads, *start.writes)) if n not in replaced)
    anchor = replace(kernel.anchor_as(ir.OnHost), arguments=(), is_wait=True)
    operands = tuple(ir.Operand(x.dtype, x.size) for x in reads)
    return ir.Call(ir.Kernel(anchor, operands, (), ()), reads, ())
