"""Graph traversals. None recurses, and each visits a node once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from snuggrad.graph.node import Node, Reshape
from snuggrad.graph.origin import stamp


def topological(outputs: Sequence[Node]) -> list[Node]:
    """Every node that `outputs` need, each after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    pending = [iter(outputs)]  # and then, for each node on the path, the rest of its inputs
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(node.inputs))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def rewrite(outputs: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Apply `rule` to every node, after it has been applied to that node's inputs."""
    new: dict[Node, Node] = {}
    for node in topological(outputs):
        result = new[node] = rule(node.with_inputs(tuple(map(new.__getitem__, node.inputs))))
        if node.origin and not result.origin:
            stamp(result, node.origin)
    return [new[node] for node in outputs]


def unreshaped(node: Node) -> Node:
    """The node whose storage `node` can share, since storage has no shape."""
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node
