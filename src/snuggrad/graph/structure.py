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
    positions: dict[Node, int] = {}
    entries, mask, position_of = [], (masks or {}).get, positions.__getitem__
    for position, x in enumerate(order):
        positions[x] = position
        entries.append(
            (mask(x, x.op), x.shape, x.dtype.name, x.device, *map(position_of, x.inputs))
        )
    return (*entries, *map(position_of, outputs))
