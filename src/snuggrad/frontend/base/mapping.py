"""The capture in which `vmap` runs its function, once, on one example."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from snuggrad.core.errors import CaptureError
from snuggrad.core.index import Size
from snuggrad.frontend.base.context import Capture, Slot, active, switched
from snuggrad.frontend.base.handle import node_of
from snuggrad.graph.batching.transform import Batch
from snuggrad.graph.node import Node
from snuggrad.graph.tape import detached


class MappedScope(Capture, Batch):
    """Tensors from outside are shared by all examples, so none may be written.

    A custom gradient runs in it again later, and so can use the tensors that were made in it.
    """

    def __init__(self, size: Size) -> None:
        Capture.__init__(self, lambda *_: None, is_region=True)
        Batch.__init__(self, size)
        self.streams: dict[int, Any] = {}  # of random numbers: by a stream's id, each example's own

    def slot_of(self, tensor: Any, like: Node) -> Slot:
        if id(tensor) not in self.slots:
            with switched(capture=self.around, is_recording=True):
                node = node_of(tensor)
            node = self.shared(node if tensor._leaf is None else detached(node))
            self.slots[id(tensor)] = Slot(tensor, node, node)
        return self.slots[id(tensor)]

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        around = self.around = active.capture
        self.is_eager = around is None or around.is_eager
        self.may_transfer = not self.is_eager
        if around:
            self.watch, self.requirements = around.watch, around.requirements
        try:
            with switched(capture=self):
                yield
            self._refuse_effects()
        finally:
            self.slots, self.streams = {}, {}

    def _refuse_effects(self) -> None:
        if self.gradients or any(x.current is not x.initial for x in self.slots.values()):
            raise CaptureError(
                "A function under vmap cannot write to a tensor that all examples share, or to its "
                "`.grad`. Return the new value. Batch norm writes its statistics in training: use "
                "eval(), track_running_stats=False or GroupNorm."
            )
        if self.host_steps:
            raise CaptureError(
                "A function under vmap cannot exchange data between ranks, or read a sharded "
                "parameter. Do that before or after the call."
            )


def innermost_vmap() -> MappedScope | None:
    capture = active.capture
    while capture and not isinstance(capture, MappedScope):
        capture = capture.around
    return capture if isinstance(capture, MappedScope) else None
