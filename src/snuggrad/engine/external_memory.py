"""Keeps values immutable when another library can write to their memory.

Only one tensor names a shared value, and its node has the depth `SHARED`. Every node that is built
on it is deeper still, which marks it to be computed at once and not when it is read.
"""

from __future__ import annotations

from snuggrad.engine.realize import buffer_of, realize
from snuggrad.graph.node import Data, Node
from snuggrad.graph.walk import unreshaped
from snuggrad.runtime.buffer import Buffer

SHARED = 1 << 40


def snapshot(node: Node) -> Node:
    """The value of a node that is built on shared memory, which no later write there changes."""
    if unreshaped(node).depth == SHARED:
        return _holding(buffer_of(node).copy(), node)
    realize([node])
    return node


def written_through(before: Node, node: Node) -> Node:
    """What the tensor of the shared `before` names once `node` has been written to it.

    The memory takes the new value, so that the other library sees it, as it would under `jit`.
    """
    if (node.shape, node.dtype, node.device) != (before.shape, before.dtype, before.device):
        return node
    memory, values = buffer_of(before), buffer_of(node)
    if values is not memory:
        values = values.copy() if values.overlaps(memory) else values
        before.replace_with_data(memory.copy())  # for a gradient that still needs the old value
        memory.fill_from(values)
    elif node is before:
        return node
    after = _holding(memory, before)
    after.depth = SHARED
    return after


def _holding(buffer: Buffer, like: Node) -> Node:
    return Node(Data(buffer), (), like.shape, like.dtype, like.device)
