"""Runs a program on memory that another library owns, given only by its addresses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from snuggrad.core.dtypes import DType, uint8
from snuggrad.core.index import Var
from snuggrad.engine.binding import Binding
from snuggrad.engine.faults import FaultMarker
from snuggrad.engine.pipeline import lowered
from snuggrad.graph.node import Graph
from snuggrad.planning.plan import MemoryPlan
from snuggrad.runtime.allocator import Block
from snuggrad.runtime.buffer import Borrowed, Buffer
from snuggrad.runtime.device import Device


class ExternalBinding(Binding):
    """The caller answers for sizes, alignment and overlaps, and keeps the memory alive.

    A bad index sets the int32 at `fault_address`, which the caller reads and clears.
    """

    def __init__(
        self, graph: Graph, plan: MemoryPlan, device: Device, tune: float, fault_address: int
    ) -> None:
        program, host_steps, _ = lowered(graph, plan, device, tune)
        super().__init__(program, device, host_steps, None)
        self.is_fallible = FaultMarker(graph).is_fallible
        self._fault_word = Block(fault_address, 4)
        self._given, self._taken = _Buffers(device), _Buffers(device)

    def run_at(self, inputs: list[int], outputs: list[int], sizes: Mapping[Var, int]) -> None:
        """Needs the device's lock. The address of an output that overwrites an input is ignored."""
        self._taken.move_to(outputs)
        self._given.move_to(inputs)
        self.run(self._given.buffers, (), sizes)

    def _new_output(self, slot: int, size: int, dtype: DType) -> Buffer:
        return self._taken.buffers[slot]

    def _mark_faults(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Block:
        return self._fault_word

    def _refuse_overlaps(self, inputs: Sequence[Buffer]) -> None:
        pass


class _Buffers:
    """A buffer stays the same object while its address does, so its launches need no patch."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._addresses: list[int] = []
        self.buffers: list[Buffer] = []

    def move_to(self, addresses: list[int]) -> None:
        if addresses != self._addresses:
            known = {x.block.handle: x for x in self.buffers}
            self._addresses = []  # if this is interrupted, the next call starts over
            self.buffers = [
                known.get(x) or Borrowed(self._device, x, 0, uint8, None) for x in addresses
            ]
            self._addresses = addresses
