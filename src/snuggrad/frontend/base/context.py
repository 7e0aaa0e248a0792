"""Each thread's context: the gradient mode, autocast, and the `jit` capture that is under way.

`no_grad` and `autocast` bind when an operation is created. Tensors from outside are never changed
during a capture. Their reads and writes go through it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from snuggrad.core.dtypes import DType, as_dtype, bfloat16, float64
from snuggrad.core.errors import CaptureError, DTypeError, SnuggradError
from snuggrad.core.index import Size, high, is_nonnegative
from snuggrad.core.settings import settings
from snuggrad.graph.node import Input, Node
from snuggrad.graph.tape import Cut, Record, Tracked

ACROSS_JIT = Cut(
    "A gradient cannot pass into or out of a function under jit. Put the whole step, with its "
    "backward, under jit, use sg.grad, or use .detach() on the tensor that crosses."
)


@dataclass
class Slot:
    """An input of the program: a tensor from outside, or the stand-in for an argument."""

    tensor: Any
    initial: Node
    current: Node


@dataclass
class GradientSlot:
    """The `.grad` of a tensor from outside. A replay finds it through that tensor."""

    kind: type | None  # its `gradient_kind` before the call, unless it was replaced without a look
    initial: Any  # its stand-in, if it existed
    current: Any


# What each call checks about its dynamic sizes: if a key is negative, its error is raised.
Requirements = dict[Size, SnuggradError]


@dataclass(eq=False)
class Capture:
    watch: Callable[[Any, str], None]  # guards the Python state of an object that is used
    slots: dict[int, Slot] = field(default_factory=dict)  # by the tensor's id, in input order
    requirements: Requirements = field(default_factory=dict)
    gradients: dict[int, GradientSlot] = field(default_factory=dict)  # by the owner's id
    host_steps: list[Node] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)  # of values, which fail as bad indices do
    has_valid_indices: bool = False  # the function's promise, which spares a test before each run
    is_region: bool = False
    is_eager: bool = False  # a `vmap` outside `jit`, whose graph is computed like any lazy one
    around: Capture | None = None  # for a loop, a branch or `vmap`, the capture that it lies in

    def reaches(self, born: Capture | None) -> bool:
        """Whether it can use a tensor that was made in `born`, other than its own."""
        return born is None or (
            self.around is not None and (born is self.around or self.around.reaches(born))
        )

    def slot_of(self, tensor: Any, like: Node) -> Slot:
        if id(tensor) not in self.slots:
            node = Node(Input(len(self.slots)), (), like.shape, like.dtype, like.device)
            node = Tracked(node, ACROSS_JIT) if isinstance(like, Tracked) else node
            self.slots[id(tensor)] = Slot(tensor, node, node)
        return self.slots[id(tensor)]

    def close(self) -> None:
        """Its tensors name it, and such a cycle would hold a model past its last use."""
        self.slots, self.gradients, self.watch = {}, {}, lambda *_: None


class _Active(threading.local):
    capture: Capture | None = None
    is_recording = True  # false under `no_grad`
    autocast: DType | None = None
    differentiated: tuple[Record, ...] = ()  # the arguments of each `grad` that is under way
    substitutes: Mapping[int, Any] | None = None  # from `functional_call`, by a tensor's id
    may_flush = True  # whether a long chain of pending operations is computed at once


active = _Active()


def ambient() -> Hashable:
    """What shapes a graph besides its inputs. A capture serves only calls with the same."""
    return settings(), active.is_recording, active.autocast


def promise_valid_indices() -> None:
    """Say that no index tensor of this function under `jit` is ever out of range."""
    if active.capture:
        active.capture.has_valid_indices = True


def note_check(message: str) -> None:
    """Have the error for a bad index in this function under `jit` name this check too."""
    capture = active.capture
    while capture and capture.around:
        capture = capture.around
    if capture and message not in capture.checks:
        capture.checks.append(message)


def require(condition: Size, error: Callable[[], SnuggradError]) -> None:
    """Raise unless `condition` is at least zero: now, or at each call if it is dynamic."""
    if high(condition) < 0:
        raise error()
    if not is_nonnegative(condition):
        if active.capture is None:
            raise CaptureError("A dynamic size was used outside its function under jit.")
        active.capture.requirements.setdefault(condition, error())


@contextlib.contextmanager
def switched(**values: Any) -> Iterator[None]:
    """Set some attributes of `active` for a block."""
    before = {name: getattr(active, name) for name in values}
    vars(active).update(values)
    try:
        yield
    finally:
        vars(active).update(before)


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """A block, or a decorator, in which results carry no gradient."""
    return switched(is_recording=False)


def enable_grad() -> contextlib._GeneratorContextManager[None]:
    """A block, or a decorator, that undoes `no_grad`."""
    return switched(is_recording=True)


def autocast(
    dtype: DType = bfloat16, enabled: bool = True
) -> contextlib._GeneratorContextManager[None]:
    """A block, or a decorator, in which matrix products, convolutions and attention use `dtype`.

    Softmax, the losses, and layer, group and RMS norm give float32. Float64 is left as it is.
    """
    if not as_dtype(dtype).is_half:
        raise DTypeError(f"autocast takes float16 or bfloat16, not {dtype}.")
    return switched(autocast=as_dtype(dtype) if enabled else None)


def product_dtype(dtype: DType) -> DType:
    """The dtype in which a product of operands of this `dtype` is made."""
    return (active.autocast or dtype) if dtype.is_float and dtype is not float64 else dtype
