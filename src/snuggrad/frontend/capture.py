"""What `jit` notes while it runs a function for the first time.

Tensors from outside are never changed during a capture. Their reads and writes go through it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from snuggrad.core.errors import CaptureError, SnuggradError
from snuggrad.core.index import Size, high, is_nonnegative
from snuggrad.core.settings import settings
from snuggrad.graph.node import Input, Node


@dataclass
class Slot:
    """An input of the program: a tensor from outside, or the stand-in for an argument."""

    tensor: Any
    initial: Node
    current: Node


# What each call checks about its dynamic sizes: if a key is negative, its error is raised.
Requirements = dict[Size, SnuggradError]


@dataclass(eq=False)
class Capture:
    watch: Callable[[Any, str], None]  # guards the Python state of an object that is used
    slots: dict[int, Slot] = field(default_factory=dict)  # by the tensor's id, in input order
    requirements: Requirements = field(default_factory=dict)

    def slot_of(self, tensor: Any, like: Node) -> Slot:
        if id(tensor) not in self.slots:
            node = Node(Input(len(self.slots)), (), like.shape, like.dtype, like.device)
            self.slots[id(tensor)] = Slot(tensor, node, node)
        return self.slots[id(tensor)]


class _Active(threading.local):
    capture: Capture | None = None


active = _Active()


def ambient() -> Hashable:
    """What shapes a graph besides its inputs. A capture serves only calls with the same."""
    return settings()


def require(condition: Size, error: Callable[[], SnuggradError]) -> None:
    """Raise unless `condition` is at least zero: now, or at each call if it is dynamic."""
    if high(condition) < 0:
        raise error()
    if not is_nonnegative(condition):
        if active.capture is None:
            raise CaptureError("A dynamic size was used outside its function under jit.")
        active.capture.requirements.setdefault(condition, error())
