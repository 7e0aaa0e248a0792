"""Turns the numbers that differ between captures of a function into parameters of one program.

A number is compiled into the kernels until a capture shows that it changes. From then on the
captures that differ only in such numbers share their program.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from snuggrad.core.garbage import without_collection
from snuggrad.core.lru import Lru
from snuggrad.frontend.base.context import ambient
from snuggrad.frontend.base.floats import FloatTape, changed_floats
from snuggrad.frontend.jit.check import effects_of
from snuggrad.frontend.jit.trace import Trace
from snuggrad.graph.node import Constant, Node, Parameter, Scalar
from snuggrad.graph.structure import structure_of
from snuggrad.graph.walk import rewrite, topological


@dataclass
class _Family:
    """The captures whose graphs are equal but for their numbers, which are counted in order."""

    bits: list[int]  # of each number, in the first capture
    varying: set[int] = field(default_factory=set)
    slots: dict[int, int] = field(default_factory=dict)  # the parameter of each, in `latest`
    latest: Trace | None = None


class Families:
    def __init__(self, capacity: int) -> None:
        self._families: Lru[Hashable, _Family] = Lru(capacity)

    @without_collection()
    def adopt(self, trace: Trace) -> Trace:
        """`trace` with parameters, and with the program of an earlier one if that serves."""
        key, numbers = _without_numbers(trace)
        bits = list(map(_bits, numbers))
        family = self._families.get(key) or self._families.put(key, _Family(bits))
        family.varying.update(
            n for n, x in enumerate(numbers) if bits[n] != family.bits[n] or type(x.op) is Scalar
        )
        sources: dict[Hashable, int] = {}
        slots = {
            n: sources.setdefault(_source(numbers[n]), len(sources)) for n in sorted(family.varying)
        }
        if slots:
            trace = _with_parameters(trace, {numbers[n]: x for n, x in slots.items()})
        if (latest := family.latest) and family.slots == slots and latest.executable:
            trace.index_test, trace.executable = latest.index_test, latest.executable
        family.latest, family.slots = trace, slots
        return trace


class VaryingFloats:
    """The float arguments that have changed between the calls of one kind."""

    def __init__(self) -> None:
        self._first: Sequence[float] = ()
        self._varying: frozenset[int] = frozenset()
        self._has_failed = False

    def generalised(
        self, plain: Trace, floats: Sequence[float], capture: Callable[[FloatTape], Trace]
    ) -> Trace:
        """A capture that serves other values of those too, if the function allows. Else `plain`."""
        self._first = self._first or floats
        self._varying |= changed_floats(self._first, floats)
        if self._varying and not self._has_failed:
            # The plain capture has passed, so whatever fails now is the stand-ins' doing.
            with contextlib.suppress(Exception):
                general = capture(tape := FloatTape(floats, self._varying))
                if _is_equivalent(plain, general) and not tape.has_escaped:
                    return general
            self._has_failed = True
        return plain


def _is_equivalent(plain: Trace, general: Trace) -> bool:
    (key, numbers), (other_key, others) = _without_numbers(plain), _without_numbers(general)
    is_same_graph = key == other_key and list(map(_bits, numbers)) == list(map(_bits, others))
    return is_same_graph and effects_of(plain) == effects_of(general)


def _without_numbers(trace: Trace) -> tuple[Hashable, list[Node]]:
    order = topological([*trace.roots, *trace.inputs])
    numbers = [node for node in order if isinstance(node.op, Constant | Scalar)]
    structure = structure_of(order, trace.roots, dict.fromkeys(numbers, Constant))
    effects = *trace.graph.state.items(), trace.has_effects, trace.has_valid_indices
    return (structure, len(trace.graph.outputs), effects, ambient()), numbers


def _bits(node: Node) -> int:
    op: Any = node.op
    return int(op.bits) if type(op) is Constant else node.dtype.encode(op.value.value)


def _source(node: Node) -> Hashable:
    """Equal for the numbers that one parameter can give."""
    op: Any = node.op
    return node.dtype, op if type(op) is Constant else op.value.position


def _with_parameters(trace: Trace, slots: dict[Node, int]) -> Trace:
    def as_parameter(x: Node) -> Node:
        return Node(Parameter(slots[x]), (), x.shape, x.dtype, x.device) if x in slots else x

    sources: list[Any] = list({slot: node for node, slot in slots.items()}.values())
    numbers = [x.dtype.decode(x.op.bits) if type(x.op) is Constant else x.op.value for x in sources]
    roots = rewrite(trace.roots, as_parameter)
    return replace(trace.with_roots(roots, [x.dtype for x in sources]), numbers=numbers)
