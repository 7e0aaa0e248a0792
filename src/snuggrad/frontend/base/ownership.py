"""Makes a tensor the only owner of its buffer, so that the buffer can be written in place."""

from __future__ import annotations

import weakref

from snuggrad.core.relocations import relocating
from snuggrad.engine.realize import buffer_of
from snuggrad.frontend.base.handle import Changes, Handle
from snuggrad.graph.node import Data, Node, Reshape
from snuggrad.graph.walk import unreshaped
from snuggrad.runtime.offloaded import copy_of


def take_ownership(tensor: Handle) -> bool:
    """Leave `tensor` alone in its buffer, which keeps its address. Says if another had to move.

    The tensor takes a twin of its node. If the old node lives on, another tensor or a pending
    operation needs it, and it gets a copy. Needs the device's lock, and no interrupts.
    """
    node = root = tensor._node
    if type(node.op) is not Data:
        buffer_of(node)
        root = unreshaped(node)
        Changes.count += type(node) is not Node
    twin = Node(root.op, (), node.shape, node.dtype, node.device)
    twin.holder, twin.reads_shared = weakref.ref(tensor), root.reads_shared
    previous, tensor._node = weakref.ref(root), twin
    del node, root
    if (survivor := previous()) is None:
        return False
    relocating()  # the survivor may be another tensor's
    try:
        survivor.replace_with_data(copy_of(buffer := buffer_of(twin), buffer.device))
    except BaseException:
        if twin.reads_shared:  # which only the tensor's own node may be
            tensor._node = survivor
        twin.op, twin.inputs = Reshape(), (survivor,)  # another thread may have taken the twin
        raise
    finally:
        relocating()
    return True
