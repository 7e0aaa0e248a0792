"""A model's inputs that are sequences or optionals. A program takes only the tensors in them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from snuggrad.core.errors import DTypeError
from snuggrad.onnx.graph import NEWEST_OPSET, OnnxGraph, OnnxNode
from snuggrad.onnx.limits import check_unrolled
from snuggrad.onnx.values import Port

# For each sequence its length, and for each optional that is empty, None.
Lengths = tuple[tuple[str, int | None], ...]


def lengths_of(ports: Mapping[str, Port], given: Mapping[str, Any]) -> Lengths:
    found: list[tuple[str, int | None]] = []
    for name, port in ports.items():
        if (x := given.get(name)) is None and port.is_optional:
            found.append((name, None))
        elif port.is_sequence:
            if not isinstance(x, list | tuple):
                raise DTypeError(f"{name} must be a list of tensors, not {type(x).__name__}.")
            check_unrolled(len(x), f"tensors in {name}")
            found.append((name, len(x)))
    return tuple(found)


def tensors_in(
    ports: Mapping[str, Port], given: Mapping[str, Any]
) -> Iterator[tuple[str, Port, Any]]:
    """Each with a name for errors, in the order of the inputs of `flattened`."""
    for name, port in ports.items():
        if (x := given.get(name)) is None and port.is_optional:
            continue
        if port.is_sequence:
            yield from ((f"{name}[{n}]", port, each) for n, each in enumerate(given[name]))
        else:
            yield name, port, x


def flattened(graph: OnnxGraph, lengths: Lengths) -> OnnxGraph:
    """A graph that takes only tensors, and first puts them together."""
    parts = {name: tuple(f"{name}\0{n}" for n in range(count or 0)) for name, count in lengths}
    nodes = [
        OnnxNode(
            "Optional" if n is None else "SequenceConstruct",
            NEWEST_OPSET,
            parts[name],
            (name,),
            {},
            name,
        )
        for name, n in lengths
    ]
    inputs = tuple(part for name in graph.inputs for part in parts.get(name, [name]))
    return dataclasses.replace(graph, inputs=inputs, nodes=(*nodes, *graph.nodes))
