"""Chooses a config for every kernel of a program, searching within one budget of time."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from snuggrad.core.activity import report_progress
from snuggrad.core.index import high
from snuggrad.fusion.kernel import Call, Kernel, Verbatim
from snuggrad.generators.config import Config
from snuggrad.generators.families import default_configs
from snuggrad.generators.images import image_config
from snuggrad.generators.verbatim import AsWritten
from snuggrad.runtime.device import Device
from snuggrad.search import results
from snuggrad.search.beam import Search
from snuggrad.search.groups import choose_group
from snuggrad.search.worker import Worker, WorkerLost

LEAST_SECONDS = 1.5  # with less, a search hardly gets past its first few candidates


def choose_configs(
    calls: Sequence[Call], device: Device, seconds: float
) -> dict[Kernel, Config | AsWritten | None]:
    """Winners from the disk are always used. A budget that was spent before is not spent again."""
    kernels = [call.kernel for call in calls]
    target, launches = (
        device.target,
        Counter(k for k in kernels if not (isinstance(k.anchor, Verbatim) or k.images)),
    )
    chosen = {k: config for k in launches if (config := results.stored_config(k, target))}
    if launches and seconds and results.seconds_spent(launches, target) < seconds:
        chosen = {k: chosen.get(k) or default_configs(k, target)[0] for k in launches}
        with contextlib.closing(Worker(device)) as worker:
            is_done = _search(chosen, launches, worker, seconds)
        if is_done:
            results.store_seconds_spent(launches, target, seconds)
        report_progress("Tuning", seconds, seconds)
    return {k: chosen.get(k) if k in launches else _unsearched(k, device) for k in kernels}


def _unsearched(kernel: Kernel, device: Device) -> Config | AsWritten:
    if not kernel.images:
        return choose_group(kernel, device)
    config = image_config(kernel, device.target)
    assert config is not None  # or its values would have stayed in buffers
    return config


def _search(
    chosen: dict[Kernel, Config], launches: Mapping[Kernel, int], worker: Worker, seconds: float
) -> bool:
    """Improve `chosen`, giving each kernel time by its share of the program's. True if any was."""
    target, start = worker.device.target, time.monotonic()
    deadline = start + seconds
    nbytes = {
        k: n * sum(high(x.size) * x.dtype.itemsize for x in k.operands) for k, n in launches.items()
    }
    is_cold = len(launches) > 1 and sum(nbytes.values()) > target.cache_bytes
    searches = {
        k: Search(k, [config, *default_configs(k, target)], worker, is_cold)
        for k, config in chosen.items()
    }
    shares = dict.fromkeys(searches, 1.0) if len(searches) == 1 else {}
    for kernel in sorted(searches.keys() - shares, key=lambda k: -launches[k] * k.points):
        report_progress("Tuning", time.monotonic() - start, seconds)
        if not shares or time.monotonic() < start + seconds / 4:
            with contextlib.suppress(WorkerLost):
                shares[kernel] = launches[kernel] * searches[kernel].time_incumbent(deadline)
    while shares and (now := time.monotonic()) < deadline:
        report_progress("Tuning", now - start, seconds)
        kernel, total = max(shares, key=shares.__getitem__), sum(shares.values())
        allowed = max((deadline - now) * shares.pop(kernel) / total, LEAST_SECONDS)
        chosen[kernel] = searches[kernel].run(min(now + allowed, deadline), deadline)
        results.store_config(kernel, target, chosen[kernel])
    return any(search.times for search in searches.values())
