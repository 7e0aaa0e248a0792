"""Gets from source text to launchable kernels: from memory, else the disk, else the compiler."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from snuggrad.core.activity import report_progress, totals
from snuggrad.core.errors import CompileError
from snuggrad.core.lru import Lru
from snuggrad.generators.families import Source
from snuggrad.runtime.device import Device
from snuggrad.runtime.disk_cache import DiskCache

BINARIES = DiskCache("kernels", most_bytes=512 << 20)
_loaded: Lru[tuple[Device, Source], Any] = Lru(1024)


def load_kernels(device: Device, sources: Sequence[Source]) -> list[Any]:
    found = {source: _cached(device, source) for source in dict.fromkeys(sources)}
    missing = [source for source, loaded in found.items() if loaded is None]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        each = pool.map if device.compiles_in_parallel and len(missing) > 1 else map
        for done, (source, binary) in enumerate(
            zip(missing, each(device.compile, missing), strict=True)
        ):
            totals.compiles += 1
            found[source] = _loaded.put((device, source), device.load(source, binary))
            BINARIES.put(device.compiler + source.text, binary)
            report_progress("Compiling", done + 1, len(missing))
    return [found[source] for source in sources]


def _cached(device: Device, source: Source) -> Any:
    if loaded := _loaded.get((device, source)):
        return loaded
    if binary := BINARIES.get(device.compiler + source.text):
        with contextlib.suppress(CompileError):  # a binary that the driver rejects is a miss
            return _loaded.put((device, source), device.load(source, binary))
    return None
