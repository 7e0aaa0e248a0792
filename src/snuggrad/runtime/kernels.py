"""The kernel cache: loads a kernel from memory, else from the disk, and else compiles it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from snuggrad.core.activity import report_progress, totals
from snuggrad.core.errors import CompileError
from snuggrad.core.lru import Lru
from snuggrad.core.settings import settings
from snuggrad.core.system import usable_cores
from snuggrad.generators.source import Source
from snuggrad.runtime.device import Device, Loaded
from snuggrad.runtime.disk_cache import BINARIES as BINARIES

_loaded: Lru[tuple[Device, Source], Loaded] = Lru(1024)


def load_kernels(device: Device, sources: Sequence[Source]) -> list[Loaded]:
    found = {source: loaded for source in set(sources) if (loaded := _cached(device, source))}
    missing = [source for source in dict.fromkeys(sources) if source not in found]
    is_parallel = device.compiles_in_parallel and len(missing) > 1
    with ThreadPoolExecutor(usable_cores() if is_parallel else 1) as pool:
        each = pool.map if is_parallel else map
        for done, loaded in enumerate(each(device.compile, missing)):
            totals.compiles += 1
            found[missing[done]] = _loaded.put((device, missing[done]), loaded)
            if settings().cache:
                BINARIES.put(device.compiler + missing[done].text, loaded.binary())
            report_progress("Compiling", done + 1, len(missing))
    return [found[source] for source in sources]


def _cached(device: Device, source: Source) -> Loaded | None:
    if loaded := _loaded.get((device, source)):
        return loaded
    if binary := BINARIES.get(device.compiler + source.text):
        with contextlib.suppress(CompileError):  # a binary that the driver rejects is a miss
            return _loaded.put((device, source), device.load(source, binary))
    return None
