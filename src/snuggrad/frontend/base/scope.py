"""Traces the bodies of a loop or a branch, inside `jit` or outside it.

A tensor from outside becomes an operand when a body reads it. One that a body writes, such as the
counter of the random numbers, is carried from step to step, and gets its last value afterwards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from snuggrad.core.errors import CaptureError
from snuggrad.engine.realize import realize
from snuggrad.frontend.base.context import Capture, Slot, active, switched
from snuggrad.frontend.base.handle import flush, node_of, point_at, wrap
from snuggrad.frontend.base.transaction import atomic
from snuggrad.graph.node import Node
from snuggrad.graph.region_tape import Traced, placeholder
from snuggrad.graph.tape import Tracked, detached


class Scope(Capture):
    """The capture of one region. Its bodies share their parameters."""

    def __init__(self, name: str, device: str) -> None:
        around = active.capture
        super().__init__(lambda *used: around.watch(*used) if around else None, is_region=True)
        self.around, self._name, self._device = around, name, device
        self.requirements = around.requirements if around else {}
        self._is_recording = active.is_recording
        self._operands: dict[int, Node] = {}  # like `slots`
        self._writes: list[dict[int, Node] | None] = []  # of each body that may have any

    def slot_of(self, tensor: Any, like: Node) -> Slot:
        if id(tensor) not in self.slots:
            with switched(capture=self.around, is_recording=self._is_recording):
                self._operands[id(tensor)] = outer = node_of(tensor)
            node = placeholder(outer.shape, outer.dtype, outer.device)
            node = node if tensor._leaf is None else detached(node)  # each read names its leaf
            self.slots[id(tensor)] = Slot(tensor, node, node)
        return self.slots[id(tensor)]

    def parameters(self, operands: Sequence[Node], skipped_axes: int = 0) -> list[Node]:
        return [placeholder(x.shape[skipped_axes:], x.dtype, x.device) for x in operands]

    @contextlib.contextmanager
    def tracing(self, may_write: bool = True) -> Iterator[None]:
        """The block in which one body runs."""
        with switched(capture=self):
            yield
        writes = {key: x.current for key, x in self.slots.items() if x.current is not x.initial}
        if self.gradients:
            raise self._refusal("sets or clears a `.grad` from outside. Use sg.grad there")
        if self.host_steps:
            raise self._refusal("exchanges data between ranks. Do that before or after it")
        if writes and not may_write:
            raise self._refusal("writes to a tensor or draws random numbers in its condition")
        for key, node in writes.items():
            slot = self.slots[key]
            slot.current = like = slot.initial
            if (node.shape, node.dtype, node.device) != (like.shape, like.dtype, self._device):
                raise self._refusal("changes the dtype or the device of a tensor from outside")
        self._writes.append(writes if may_write else None)

    @property
    def state(self) -> list[int]:
        """The keys of the tensors that any body writes."""
        return [key for key in self.slots if any(key in x for x in self._writes if x)]

    def closed(
        self, parameters: Sequence[Node], operands: Sequence[Node], results: Sequence[list[Node]]
    ) -> tuple[Traced, list[Node]]:
        """The region's bodies and operands. The state comes first, also among the results."""
        state, slots = self.state, self.slots
        pairs = [(slots[key].initial, self._operands[key]) for key in state]
        pairs += zip(parameters, operands, strict=True)
        for key, slot in slots.items():
            own, leaf = slot.initial, slot.tensor._leaf
            if own.device == self._device and (leaf or key not in state):
                if key in state:  # the gradients of all its values add up in one place
                    own = detached(placeholder(own.shape, own.dtype, own.device))
                pairs.append((Tracked(own, leaf) if leaf else own, self._operands[key]))
        bodies = [
            own if writes is None else [*(writes.get(x, slots[x].initial) for x in state), *own]
            for own, writes in zip(results, self._writes, strict=True)
        ]
        return Traced([x for x, _ in pairs], bodies, self._device), [x for _, x in pairs]

    def without_state(self, outputs: list[Node]) -> list[Node]:
        """Write the state, and give the other outputs.

        Outside `jit` they are computed now if no gradient is to come, or else each would run the
        loop again. State is always computed now, so that it changes only if all went well.
        """
        is_due = not self.around and active.may_flush and self._device != "meta"
        if state := self.state:
            atomic(self._write)(state, outputs, is_due)
        elif is_due and len(outputs) > 1 and not any(isinstance(x, Tracked) for x in outputs):
            realize(outputs)
        return outputs[len(state) :]

    def _write(self, state: list[int], outputs: list[Node], is_due: bool) -> None:
        if is_due:
            flush(map(wrap, outputs))
        for key, node in zip(state, outputs, strict=False):
            point_at(self.slots[key].tensor, node)

    def _refusal(self, deed: str) -> CaptureError:
        return CaptureError(f"A function that is passed to {self._name} {deed}.")
