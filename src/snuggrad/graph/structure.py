"""The key for a graph's structure, under which programs and plans are cached and compared."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from snuggrad.graph.node import Node

Structure = tuple[Hashable, ...]


def structure_of(
    order: Sequence[Node], outputs: Sequence[Node], masks: Mapping[Node, Hashable] | None = None
) -> Structure:
    """An entry for each node of the topological `order`, and then the position of each output.

    `masks` has, for some nodes, what to enter in place of the operation. A mask that leaves out a
    buffer or a number makes the key the same for graphs that differ only in those.
    """
    positions, mask = {node: position for position, node in enumerate(order)}, (masks or {}).get
    entries = [
        (mask(x, x.op), x.shape, x.dtype.name, x.device, *[positions[y] for y in x.inputs])
        for x in order
    ]
    return (*entries, *[positions[node] for node in outputs])
