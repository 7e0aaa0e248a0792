"""Runs a planned pass on the memory of PyTorch's tensors, in the order of PyTorch's stream."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from snuggrad.core.dtypes import uint8
from snuggrad.core.errors import IndexingError, OutOfMemoryError
from snuggrad.core.index import Var
from snuggrad.core.settings import settings
from snuggrad.engine.external_binding import ExternalBinding
from snuggrad.engine.faults import index_test
from snuggrad.engine.pipeline import plan_graph
from snuggrad.pytorch.backend.passes import Pass
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.faults import bad_index
from snuggrad.runtime.host import host_bytes
from snuggrad.runtime.registry import get_device


class Launcher:
    def __init__(self, work: Pass, place: Any, checks: str | None) -> None:
        """`place` is PyTorch's device. `checks` is None if the indices are known to be valid."""
        self._place, self._device = place, get_device(str(place))
        with torch.inference_mode(False):
            self._fault = torch.zeros((), dtype=torch.int32, device=place)
        with self._device.lock:
            self._binding = ExternalBinding(
                work.graph, work.plan, self._device, settings().tune, self._fault.data_ptr()
            )
        self._checks_indices = checks is not None and self._binding.is_fallible
        self._message = bad_index(checks or "")
        self._index_test = None  # so that a bad index raises before any input is overwritten
        graph = work.graph
        if graph.state and place.type == "cpu" and (test := index_test(graph, [])):
            plan = plan_graph(test[0], self._device.target, work.plan.arena_bytes)
            self._index_test = Launcher(Pass(test[0], plan, work.room), place, checks)
        stream = self._device.stream()
        self._stream = None if stream is None else torch.cuda.ExternalStream(stream, place)

    def run(self, inputs: list[int], outputs: list[int], sizes: Mapping[Var, int]) -> None:
        """`inputs` and `outputs` are addresses."""
        with self._device.lock:
            if self._stream is None:
                self._run_on_host(inputs, outputs, sizes)
            else:
                self._run_in_stream_order(inputs, outputs, sizes)

    def _run_on_host(self, inputs: list[int], outputs: list[int], sizes: Mapping[Var, int]) -> None:
        if self._index_test:  # its verdict is one byte, which is not zero for a bad index
            self._index_test.run(inputs, [self._fault.data_ptr()], sizes)
        if not (self._index_test and self._fault.item()):
            self._binding.run_at(inputs, outputs, sizes)
        if self._checks_indices and self._fault.item():
            self._fault.zero_()
            raise IndexingError(self._message)

    def _run_in_stream_order(
        self, inputs: list[int], outputs: list[int], sizes: Mapping[Var, int]
    ) -> None:
        """The host never waits. A bad index is a device-side assertion, as it is in PyTorch."""
        assert self._stream is not None
        theirs = torch.cuda.current_stream(self._place)
        self._stream.wait_stream(theirs)
        try:
            self._binding.run_at(inputs, outputs, sizes)
        except OutOfMemoryError:  # nothing has run
            torch.cuda.empty_cache()
            self._binding.run_at(inputs, outputs, sizes)
        finally:
            theirs.wait_stream(self._stream)
        if self._checks_indices:
            torch._assert_async(self._fault == 0, self._message)


def saved_memory(nbytes: int, place: Any) -> Any:
    """PyTorch caches no memory on the CPU, so each step would fault in all these pages anew."""
    if place.type != "cpu" or not nbytes:
        return torch.empty(nbytes, dtype=torch.uint8, device=place)
    buffer = Buffer(get_device("cpu"), nbytes, uint8)
    return torch.from_numpy(host_bytes(buffer.block.handle, nbytes, buffer))


def overlap(tensors: Sequence[Any], written: Container[int]) -> bool:
    """Whether one of the `written` tensors may share an element with another."""
    spans = sorted((x.data_ptr(), _span(x), n) for n, x in enumerate(tensors) if x.numel())
    end = written_end = 0
    for start, nbytes, number in spans:
        is_written = number in written
        if start < (end if is_written else written_end):
            return True
        end = max(end, start + nbytes)
        written_end = start + nbytes if is_written else written_end
    return False


def _span(x: Any) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int((last + 1) * x.element_size())
