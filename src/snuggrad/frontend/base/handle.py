"""The core of `Tensor`: a name for a value in the graph, which a write points at another value."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from numpy.typing import NDArray

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import CaptureError, DTypeError
from snuggrad.core.index import evaluate
from snuggrad.core.relocations import relocating
from snuggrad.engine import realize as engine
from snuggrad.engine.external_memory import is_shared, snapshot, written_through
from snuggrad.frontend.base.context import ACROSS_JIT, Capture, GradientSlot, Slot, active, switched
from snuggrad.frontend.base.sharded import Sharded, Sharding
from snuggrad.frontend.base.sizes import shown
from snuggrad.frontend.base.transaction import before_write, committed, journals
from snuggrad.graph import build
from snuggrad.graph.node import Gather, Input, Node, Scatter
from snuggrad.graph.origin import calling_line, stamp
from snuggrad.graph.tape import GradientError, Leaf, Tracked, detached
from snuggrad.graph.walk import topological
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.registry import get_device

if TYPE_CHECKING:
    from snuggrad.frontend.tensor import Tensor

H = TypeVar("H", bound="Handle")

MAX_PENDING = 512  # a longer chain of operations is computed, so that it lets go of its inputs


class Handle:
    """Array functions need only this much, so `Tensor` can take them as its methods."""

    __slots__ = ("__weakref__", "_base", "_born", "_grad", "_leaf", "_node")
    _tensor_type: ClassVar[type[Tensor]]

    _node: Node
    _born: Capture | None
    _base: weakref.ref[Handle] | None  # the tensor that this one is a view of
    _leaf: Leaf | None  # if it collects a gradient. Then `_node` is never tracked.
    _grad: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        shape: Any = _current(self).shape
        return shape if self._born is None else tuple(map(shown, shape))

    @property
    def dtype(self) -> DType:
        return _current(self).dtype

    @property
    def device(self) -> str:
        return _current(self).device

    @property
    def ndim(self) -> int:
        return len(_current(self).shape)

    @property
    def size(self) -> int:
        size: int = shown(_current(self).size)
        return size

    def numpy(self) -> NDArray[Any]:
        """Compute the value, and copy it into a new array."""
        if active.capture:
            raise CaptureError(
                "A tensor's values cannot be read inside jit, vmap, a loop or a branch: Python "
                "runs only once there, so they would be frozen. Return the tensor and read it "
                "outside, or use sg.where or sg.cond."
            )
        node = value_of(self)
        return engine.with_buffer(node, Buffer.read).reshape(
            [evaluate(size, {}) for size in node.shape]
        )


class Changes:
    """Counts the times that any tensor has changed its `traits`, so `jit` seldom has to look."""

    count = 0


def traits(tensor: Handle) -> tuple[Any, ...]:
    """What a capture assumes of a tensor."""
    node = tensor._node
    return tensor._leaf is None, type(node), node.shape, node.dtype, node.device


def node_of(tensor: Handle) -> Node:
    """The value that `tensor` names at this point of the program, on the tape if it is wanted."""
    if active.substitutes:
        tensor = active.substitutes.get(id(tensor), tensor)
    node = tensor._node if tensor._born is active.capture and not journals else _current(tensor)
    if type(node) is Sharded:
        node = value_of(tensor)
    if tensor._leaf is None:
        return node if type(node) is Node or active.is_recording else node.inputs[0]
    return Tracked(node, tensor._leaf) if active.is_recording else node


def value_of(tensor: Handle) -> Node:
    """Like `node_of`, but never on the tape."""
    node = _current(tensor)
    return node.sharding.gathered(value_of(node.shard)) if type(node) is Sharded else detached(node)


def _current(tensor: Handle) -> Node:
    if active.substitutes:
        tensor = active.substitutes.get(id(tensor), tensor)
    if tensor._born is active.capture:
        node: Node = committed(tensor, "_node") if journals else tensor._node
        return node
    capture = _capture_reaching(tensor)
    if type(tensor._node) is Sharded:  # the program's input is its shard
        _current(tensor._node.shard)
        return tensor._node
    return capture.slot_of(tensor, tensor._node).current


def sharded(tensor: Handle) -> Sharded | None:
    return tensor._node if type(tensor._node) is Sharded else None


def shard_of(tensor: H) -> H | Tensor:
    """The tensor that holds this rank's elements: the tensor itself, unless it is sharded."""
    return tensor._node.shard if type(tensor._node) is Sharded else tensor


def of_each_shard(tensor: Handle, number: Handle) -> Tensor:
    """A vector of `number` as each rank has it that holds a shard of the sharded `tensor`."""
    assert type(tensor._node) is Sharded
    return wrap(tensor._node.sharding.of_each_rank(value_of(number)))


def shard_of_gradient(tensor: Handle, gradient: Node) -> Node:
    """What `shard_of(tensor)` gets of a gradient that this rank has computed."""
    if not (whole := sharded(tensor)):
        return gradient
    if type(gradient) is Tracked:
        raise GradientError(
            "The gradient of a sharded parameter cannot be differentiated again. Take the inner "
            "gradient with sg.grad."
        )
    return whole.sharding.mean_part(gradient)


def make_sharded(tensor: Handle, sharding: Sharding) -> None:
    """Keep only this rank's part of the tensor and of its gradient."""
    value, gradient = value_of(tensor), gradient_of(tensor)
    shard = wrap(sharding.own_part(value))
    flush([shard])
    set_leaf(shard, is_leaf(tensor))
    if before := sharded(tensor):  # a capture that reads the old shard must cease to hold
        _rename(before.shard, build.constant(0, (0,), value.dtype, value.device))
    _rename(tensor, Sharded(shard, sharding, value.shape))
    tensor._grad = None
    set_gradient(tensor, gradient)


def _rename(tensor: Handle, node: Node) -> None:
    before_write(tensor, "_node", _rename)
    relocating()
    tensor._node = node
    Changes.count += 1
    relocating()


def point_at(tensor: Handle, node: Node) -> None:
    """Write to `tensor`. Values that were made from it before are not affected."""
    if active.substitutes:
        tensor = active.substitutes.get(id(tensor), tensor)
    if tensor._leaf is not None:
        node = detached(node)
    if type(whole := tensor._node) is Sharded:
        point_at(whole.shard, whole.sharding.own_part(detached(node)))
        if not active.capture:
            engine.realize([whole.shard._node])  # which lets go of the whole value
            if (node.dtype, node.device) != (whole.dtype, whole.device):
                _rename(tensor, Sharded(whole.shard, whole.sharding, whole.shape))
        return
    if tensor._born is not active.capture:
        _capture_reaching(tensor).slot_of(tensor, tensor._node).current = node
        return
    if journals:
        before_write(tensor, "_node", point_at)
    before = detached(tensor._node)
    if is_shared(before):
        node = _with_value(node, written_through(before, detached(node)))
    if before.holder is not None and before.holder() is tensor:
        before.holder = None
    if (
        type(node) is not type(tensor._node)
        or node.dtype is not before.dtype
        or node.device != before.device
    ):
        Changes.count += 1
    _name_again(tensor, node)


def is_leaf(tensor: Handle) -> bool:
    """Whether it collects a gradient of its own."""
    return tensor._leaf is not None


def device_outside_jit(tensor: Handle) -> str:
    """Unlike `tensor.device`, it does not make the tensor an input of a capture."""
    return tensor._node.device


def exclusively(tensor: Handle) -> AbstractContextManager[object]:
    """For a write that depends on the old value, so that no other thread writes in between."""
    return contextlib.nullcontext() if active.capture else get_device(tensor._node.device).lock


def set_leaf(tensor: Handle, is_leaf: bool) -> None:
    """Start or stop collecting a gradient in `tensor`, whose own history ends either way."""
    if (tensor._leaf is not None) == is_leaf and type(_current(tensor)) is not Tracked:
        return
    if is_leaf and not tensor.dtype.is_float:
        raise DTypeError(f"Only floats have gradients, not {tensor.dtype}.")
    if active.capture and (tensor._born is None or id(tensor) in active.capture.slots):
        raise CaptureError(
            "A replay would not change requires_grad of a tensor from outside the function. Set "
            "it before the call, or use x.detach().requires_grad_()."
        )
    if whole := sharded(tensor):
        set_leaf(whole.shard, is_leaf)  # which is the tensor that captures watch
    else:
        point_at(tensor, value_of(tensor))
    tensor._leaf = Leaf(weakref.ref(tensor)) if is_leaf else None
    Changes.count += 1


def gradient_kind(tensor: Handle) -> type:
    """What a capture assumes of a `.grad`: that it is None, a plain value, or on the tape."""
    return type(None if tensor._grad is None else tensor._grad._node)


def gradient_of(tensor: Handle) -> Tensor | None:
    if type(whole := tensor._node) is Sharded:
        shard = gradient_of(whole.shard)
        return None if shard is None else wrap(Sharded(shard, whole.sharding, whole.shape))
    if (capture := _capture_keeping_gradient(tensor)) is None:
        own: Tensor | None = committed(tensor, "_grad") if journals else tensor._grad
        return own
    if capture.is_region and id(tensor) not in capture.gradients:
        with switched(capture=capture.around):
            return gradient_of(tensor)
    if id(tensor) not in capture.gradients:
        like, stand_in = capture.slots[id(tensor)].initial, None
        if tensor._grad is not None:
            node = Node(Input(len(capture.slots)), (), like.shape, like.dtype, like.device)
            stand_in = wrap(Tracked(node, ACROSS_JIT) if gradient_kind(tensor) is Tracked else node)
            capture.slots[id(stand_in)] = Slot(stand_in, stand_in._node, stand_in._node)
        capture.gradients[id(tensor)] = GradientSlot(gradient_kind(tensor), stand_in, stand_in)
    gradient: Tensor | None = capture.gradients[id(tensor)].current
    return gradient


def set_gradient(tensor: Handle, gradient: Tensor | None) -> None:
    if type(whole := tensor._node) is Sharded:
        part = None if gradient is None else wrap(shard_of_gradient(tensor, node_of(gradient)))
        set_gradient(whole.shard, part)
    elif (capture := _capture_keeping_gradient(tensor)) is None:
        if journals:
            before_write(tensor, "_grad", set_gradient)
            if tensor._grad is not None and (pending := value_of(tensor._grad)).inputs:
                pending.holder = (
                    None  # only the journal may name it now, so it is not worth keeping
                )
        tensor._grad = gradient
    else:
        capture.gradients.setdefault(id(tensor), GradientSlot(None, None, None)).current = gradient


def _capture_keeping_gradient(tensor: Handle) -> Capture | None:
    """The active capture, if `tensor` outlives it."""
    _current(tensor)  # which gives it a slot, if it comes from outside
    return active.capture if active.capture and id(tensor) in active.capture.slots else None


class _Deferred(threading.local):
    def __init__(self) -> None:
        self.writes: weakref.WeakKeyDictionary[Node, tuple[weakref.ref[Handle], Node, Node]]
        # For a new value: its tensor, the value before it, and the one at the last flush.
        self.writes = weakref.WeakKeyDictionary()


_deferred = _Deferred()


def write_later(tensor: Handle, node: Node) -> None:
    """Write state that nothing reads, but that holds a batch, so the next `flush` computes it too.

    If the value turns out to be made from a bad index, the tensor gets its old one back.
    """
    if active.capture:
        point_at(tensor, node)
        return
    before = value_of(tensor)
    point_at(tensor, node)
    *_, flushed = _deferred.writes.pop(before, [before])
    if tensor._node.inputs:
        _deferred.writes[tensor._node] = weakref.ref(tensor), before, flushed


def flush(tensors: Iterable[Handle]) -> None:
    """Compute `tensors` in one program, and raise if a bad index has spoiled any of them.

    Under `jit` that is left to the replay.
    """
    if active.capture:
        return
    nodes = [x._node for x in map(shard_of, tensors) if x._node.device != "meta"]
    deferred = {node: x for node, x in _deferred.writes.items() if node.device != "meta"}
    if deferred:  # a bad index of an earlier batch must not be blamed on this one
        own = set(topological(nodes))
        earlier = (x for x in topological(list(deferred)) if x not in own)
        engine.realize([x for x in earlier if isinstance(x.op, Gather | Scatter)])
    engine.realize([*nodes, *deferred])
    for node, (owner, before, flushed) in deferred.items():
        tensor = owner()
        if tensor is not None and tensor._node is node and engine.buffer_of(node).is_faulty():
            is_spoiled_too = engine.buffer_of(before).is_faulty()
            # No rollback must undo this.
            _name_again(tensor, flushed if is_spoiled_too else before)
    _deferred.writes.clear()
    for node in nodes:
        engine.buffer_of(node).check()


def wrap(node: Node, view_of: Handle | None = None) -> Tensor:
    return initialise(object.__new__(Handle._tensor_type), node, view_of)  # type: ignore[no-any-return]


def initialise(tensor: Any, node: Node, view_of: Handle | None = None) -> Any:
    tensor._born = active.capture
    tensor._leaf = tensor._grad = None
    if view_of is None:
        tensor._base = None
    else:
        has_root = view_of._base is not None and view_of._base() is not None
        tensor._base = view_of._base if has_root else weakref.ref(view_of)
    _name(tensor, node)
    return tensor


def _name(tensor: Handle, node: Node) -> None:
    tensor._node = node
    if type(node) is Tracked:
        node = node.inputs[0]
    if node.holder is None or node.holder() is None:
        node.holder = weakref.ref(tensor)
    if tensor._born is not None:
        stamp(node, calling_line())
    elif node.reads_shared:
        if node.inputs or node.holder() is not tensor:
            tensor._node = _with_value(tensor._node, snapshot(node))
    elif node.depth > MAX_PENDING and active.may_flush and node.device != "meta":
        engine.realize([node])


def _name_again(tensor: Handle, node: Node) -> None:
    relocating()
    _name(tensor, node)
    relocating()


def _with_value(node: Node, value: Node) -> Node:
    return Tracked(value, node.record) if type(node) is Tracked else value


def _capture_reaching(tensor: Handle) -> Capture:
    if active.capture is None or not active.capture.reaches(tensor._born):
        raise CaptureError(
            "This tensor was made inside a function under jit, vmap, a loop or a branch, and has "
            "no value outside it. Return it from the function, or write it into a tensor that "
            "exists already."
        )
    return active.capture
