"""Walks over a graph. None recurses, and each visits a node once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from snuggrad.graph.node import Node, Reshape
from snuggrad.graph.origin import stamp


def topological(outputs: Sequence[Node]) -> list[Node]:
    """Every node that `outputs` need, each after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(outputs)]
    while stack:
        node, inputs_done = stack.pop()
        if inputs_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(source, False) for source in reversed(node.inputs)]
    return order


def rewrite(outputs: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Apply `rule` to every node, after it has been applied to that node's inputs."""
    new: dict[Node, Node] = {}
    for node in topological(outputs):
        new[node] = rule(node.with_inputs(tuple(new[source] for source in node.inputs)))
        if node.origin:
            stamp(new[node], node.origin)
    return [new[node] for node in outputs]


def unreshaped(node: Node) -> Node:
    """The node whose storage `node` can share, since storage has no shape."""
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node
