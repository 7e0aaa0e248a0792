"""Keeps values immutable when another library can write to their memory.

Only one tensor names a shared value. Its node has `reads_shared`, and so has every node that is
built on it, which marks that to be computed at once and not when it is read.
"""

from __future__ import annotations

from snuggrad.core.relocations import relocating
from snuggrad.engine.realize import buffer_of, realize
from snuggrad.graph.node import Data, Node
from snuggrad.graph.walk import unreshaped
from snuggrad.runtime.buffer import Buffer


def is_shared(node: Node) -> bool:
    """Whether another library can write to the memory of this very node."""
    return node.reads_shared and not node.inputs


def snapshot(node: Node) -> Node:
    """The value of a node that is built on shared memory, which no later write there changes."""
    if is_shared(unreshaped(node)):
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
        values.check()
        values = values.copy() if values.overlaps(memory) else values
        relocating()
        before.replace_with_data(memory.copy())  # for a gradient that still needs the old value
        relocating()
        memory.fill_from(values)
    elif node is before:
        return node
    after = _holding(memory, before)
    after.reads_shared = True
    return after


def _holding(buffer: Buffer, like: Node) -> Node:
    return Node(Data(buffer), (), like.shape, like.dtype, like.device)
