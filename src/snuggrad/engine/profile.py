"""Records kernels and memory as a trace in the Chrome format, which Perfetto opens."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from snuggrad.core import files
from snuggrad.runtime.device import Device
from snuggrad.runtime.registry import open_devices


class Recording:
    """Each device is a process of the trace, with a track of kernels and counters of memory."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._start = time.perf_counter()
        self._named: set[Device] = set()

    def add_kernel(self, device: Device, name: str, seconds: float, **details: int) -> None:
        """The kernel has just ended."""
        self._add(device, name, "X", details, seconds)

    def add_host_step(self, device: Device, name: str, seconds: float) -> None:
        """It has just ended. Kernels ran beside it, so it has a track of its own."""
        self._add(device, name, "X", {}, seconds).update(tid=0)

    def add_transfer(self, device: Device, name: str, seconds: float, nbytes: int) -> None:
        """It has just ended on this thread, which has a track of its own."""
        self._add(device, name, "X", {"bytes": nbytes}, seconds)["tid"] = threading.get_native_id()

    def add_memory(self, device: Device) -> None:
        stats = device.allocator.stats()
        counts = {"used": stats.used_bytes, "cached": stats.cached_bytes}
        self._add(device, "memory", "C", counts | {"arenas": device.arena_bytes})

    def _add(
        self, device: Device, name: str, kind: str, details: Any, seconds: float = 0
    ) -> dict[str, Any]:
        if device not in self._named:
            self._named.add(device)
            self._add(device, "process_name", "M", {"name": device.name})
        began, number = (
            time.perf_counter() - seconds - self._start,
            open_devices().index(device) + 1,
        )
        place = {"pid": number, "tid": number, "ts": 1e6 * began, "dur": 1e6 * seconds}
        self.events.append(event := {"name": name, "ph": kind, "args": details, **place})
        return event


recordings: list[Recording] = []  # those that are open, on any thread


@contextlib.contextmanager
def profile(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a trace of every kernel in the block, and of memory, for https://ui.perfetto.dev.

    Kernels are run and timed one by one meanwhile, so the gaps between them are longer than usual.
    """
    files.require_writable(path)
    recording = Recording()
    for device in open_devices():
        recording.add_memory(device)
    recordings.append(recording)
    try:
        yield
    finally:
        recordings.remove(recording)
        for device in open_devices():
            recording.add_memory(device)
        files.write_text(path, json.dumps({"traceEvents": recording.events}))
