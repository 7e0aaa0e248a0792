"""The core of `Tensor`: a name for a value in the graph, which a write points at another value."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import CaptureError
from snuggrad.core.index import evaluate
from snuggrad.engine import realize as engine
from snuggrad.frontend.capture import Capture, active
from snuggrad.frontend.sizes import shown
from snuggrad.graph.node import Node

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor

MOST_PENDING = 512  # a longer chain of operations is computed, so that it lets go of its inputs


class Handle:
    """Array functions need only this much, so `Tensor` can take them as its methods."""

    __slots__ = ("__weakref__", "_base", "_born", "_node")
    _tensor_type: ClassVar[type[Tensor]]

    _node: Node
    _born: Capture | None
    _base: weakref.ref[Handle] | None  # the tensor that this one is a view of

    @property
    def shape(self) -> tuple[int, ...]:
        shape: Any = node_of(self).shape
        return shape if self._born is None else tuple(map(shown, shape))

    @property
    def dtype(self) -> DType:
        return node_of(self).dtype

    @property
    def device(self) -> str:
        return node_of(self).device

    @property
    def ndim(self) -> int:
        return len(node_of(self).shape)

    @property
    def size(self) -> int:
        size: int = shown(node_of(self).size)
        return size

    def numpy(self) -> NDArray[Any]:
        """Compute the value, and copy it into a new array."""
        if active.capture:
            raise CaptureError(
                "A tensor's values cannot be read inside jit: a replay does not run Python, so "
                "they would be frozen. Return the tensor and read it outside, or use sg.where."
            )
        node = node_of(self)
        return engine.buffer_of(node).read().reshape([evaluate(size, {}) for size in node.shape])


def node_of(tensor: Handle) -> Node:
    """The value that `tensor` names at this point of the program."""
    if tensor._born is active.capture:
        return tensor._node
    return _capture_reaching(tensor).slot_of(tensor, tensor._node).current


def point_at(tensor: Handle, node: Node) -> None:
    """Write to `tensor`. Values that were made from it before are not affected."""
    if tensor._born is not active.capture:
        _capture_reaching(tensor).slot_of(tensor, tensor._node).current = node
        return
    if tensor._node.holder is not None and tensor._node.holder() is tensor:
        tensor._node.holder = None
    _name(tensor, node)


def wrap(node: Node, view_of: Handle | None = None) -> Tensor:
    return initialise(object.__new__(Handle._tensor_type), node, view_of)  # type: ignore[no-any-return]


def initialise(tensor: Any, node: Node, view_of: Handle | None = None) -> Any:
    tensor._born = active.capture
    if view_of is None:
        tensor._base = None
    else:
        has_root = view_of._base is not None and view_of._base() is not None
        tensor._base = view_of._base if has_root else weakref.ref(view_of)
    _name(tensor, node)
    return tensor


def _name(tensor: Handle, node: Node) -> None:
    tensor._node = node
    if node.holder is None or node.holder() is None:
        node.holder = weakref.ref(tensor)
    if node.depth > MOST_PENDING and tensor._born is None:
        engine.realize([node])


def _capture_reaching(tensor: Handle) -> Capture:
    if tensor._born is not None or active.capture is None:
        raise CaptureError(
            "This tensor was made inside a function under jit, and has no value outside it. "
            "Return it from the function, or write it into a tensor that exists already."
        )
    return active.capture
