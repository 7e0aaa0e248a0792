"""Limits on what a model may ask for, since a file of a few bytes can ask for any amount."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from snuggrad.core.errors import InputError, OutOfMemoryError

MAX_ELEMENTS = 1 << 40  # of one value, even if it is never stored
MAX_UNROLLED = 1 << 14
MAX_STEPS = 1 << 30  # of a loop whose count is known, times those of the loops around it
MAX_SIGNAL = 1 << 24  # its tables are made on the host
MAX_INLINED_NODES = 1 << 18
MAX_INLINED_BYTES = 1 << 30
MAX_CALL_DEPTH = 64

# What inlining makes: nodes, bytes, and the copies of each attribute, by its name.
Cost = Counter[int | str]
_NODES, _BYTES = 0, 1


def check_size(what: str, shape: Sequence[Any]) -> None:
    if math.prod(n for n in shape if isinstance(n, int) and n) > MAX_ELEMENTS:
        raise OutOfMemoryError(
            f"{what} has the shape {tuple(shape)}, but a value may have at most 2**40 elements."
        )


def check_unrolled(count: int, what: str) -> None:
    if count > MAX_UNROLLED:
        raise InputError(f"It has {count:,} {what}, but at most {MAX_UNROLLED:,} are unrolled.")


def check_steps(count: int) -> None:
    if count > MAX_STEPS:
        raise InputError(f"It takes {count:,} steps, but the limit is 2**30.")


def check_signal(length: int) -> None:
    if length > MAX_SIGNAL:
        raise InputError(f"It needs a table of {length:,} numbers, but the limit is 2**24.")


def check_inlining(model: Any) -> None:
    """Count what inlining the model's functions would make, without making it."""
    functions = {(x.domain, x.name, x.overload): x for x in model.functions}
    costs: dict[tuple[str, str, str], Cost] = {}
    callers: list[tuple[str, str, str]] = []

    def of_function(key: tuple[str, str, str]) -> Cost:
        if key in callers:
            raise InputError(f"The function {key[1]} calls itself, which ONNX forbids.")
        if len(callers) == MAX_CALL_DEPTH:
            raise InputError(f"The model's functions nest more than {MAX_CALL_DEPTH} deep.")
        if key not in costs:
            callers.append(key)
            costs[key] = of_nodes(functions[key].node)
            callers.pop()
        return costs[key]

    def of_attribute(attribute: Any) -> Cost:
        if attribute.ref_attr_name:
            return Counter([attribute.ref_attr_name])
        if not attribute.HasField("g") and not attribute.graphs:
            return Counter({_BYTES: attribute.ByteSize()})
        graphs = attribute.g, *attribute.graphs
        cost = of_nodes(node for graph in graphs for node in graph.node)
        cost[_BYTES] += sum(x.ByteSize() for graph in graphs for x in graph.initializer)
        return cost

    def of_nodes(nodes: Iterable[Any]) -> Cost:
        total: Cost = Counter()
        for node in nodes:
            total[_NODES] += 1
            attributes, callee = {x.name: x for x in node.attribute}, None
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                callee = of_function(key)
                attributes = {x.name: x for x in functions[key].attribute_proto} | attributes
                total.update({_NODES: callee[_NODES], _BYTES: callee[_BYTES]})
            for name, attribute in attributes.items():
                if copies := 1 if callee is None else callee[name]:
                    total.update({k: n * copies for k, n in of_attribute(attribute).items()})
        return total

    cost = of_nodes(model.graph.node)
    if cost[_NODES] > MAX_INLINED_NODES or cost[_BYTES] > MAX_INLINED_BYTES:
        raise InputError(
            f"With its functions inlined, the model has {cost[_NODES]:,} nodes and "
            f"{cost[_BYTES]:,} bytes of attributes. The limits are {MAX_INLINED_NODES:,} and 1 GiB."
        )
