"""Makes a tensor the only owner of its buffer, so that the buffer can be written in place."""

from __future__ import annotations

import weakref

from snuggrad.engine.realize import buffer_of
from snuggrad.frontend.base.handle import (
    Handle,
    point_at,
)
from snuggrad.graph import build
from snuggrad.graph.node import Data, Node
from snuggrad.graph.walk import unreshaped


def _is_sole_owner(tensor: Handle) -> bool:
    """The usual case, decided quickly: its node dies when the tensor takes a twin of it."""
    node = tensor._node
    if type(node.op) is not Data or node.reads_shared:
        return False
    previous, twin = weakref.ref(node), Node(node.op, (), node.shape, node.dtype, node.device)
    twin.holder, tensor._node = weakref.ref(tensor), twin
    del node
    if (survivor := previous()) is not None:
        tensor._node = survivor
    return survivor is None


def take_ownership(tensor: Handle) -> bool:
    """Leave `tensor` alone in its buffer, which keeps its address. Says if another had to move."""
    if _is_sole_owner(tensor):
        return False
    node, buffer = tensor._node, buffer_of(tensor._node)
    shape, previous = node.shape, weakref.ref(unreshaped(node))
    point_at(tensor, Node(Data(buffer), (), shape, node.dtype, node.device))
    del node
    if (survivor := previous()) is not None:  # some other tensor or pending operation needs it
        try:
            survivor.replace_with_data(buffer.copy())
        except BaseException:
            point_at(tensor, build.reshape(survivor, shape))
            raise
    return survivor is not None
