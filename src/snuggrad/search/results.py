"""The winners of past searches, kept on disk as configs and never as code."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable

from snuggrad.core.target import Target
from snuggrad.fusion.inspect import format_kernel
from snuggrad.fusion.kernel import Kernel
from snuggrad.generators.config import Config
from snuggrad.generators.families import FAMILIES
from snuggrad.runtime.disk_cache import WINNERS as RESULTS


def _key(kernels: Iterable[Kernel], target: Target) -> str:
    # A target's memory may differ from run to run, and does not bear on speed.
    parts = [repr(dataclasses.replace(target, memory_bytes=0, max_buffer_bytes=0))]
    for kernel in kernels:
        bounds = [(symbol.low, symbol.high) for symbol in kernel.symbols]
        parts.append(f"{format_kernel(kernel)} {kernel.operands} {bounds}")
    return "\n".join(parts)


def stored_config(kernel: Kernel, target: Target) -> Config | None:
    if not (data := RESULTS.get("config " + _key([kernel], target))):
        return None
    try:
        entry = json.loads(data)
        family = next(family for family in FAMILIES if family.__name__ == entry["family"])
        config = family(**entry["knobs"])
    except (ValueError, KeyError, TypeError, StopIteration):  # written by another version
        return None
    return config if config.is_legal(kernel, target) else None


def store_config(kernel: Kernel, target: Target, config: Config) -> None:
    entry = {"family": type(config).__name__, "knobs": dataclasses.asdict(config)}
    RESULTS.put("config " + _key([kernel], target), json.dumps(entry).encode())


def seconds_spent(kernels: Iterable[Kernel], target: Target) -> float:
    """The largest budget with which a search over just these kernels has finished."""
    return float(RESULTS.get("budget " + _key(kernels, target)) or 0)


def store_seconds_spent(kernels: Iterable[Kernel], target: Target, seconds: float) -> None:
    RESULTS.put("budget " + _key(kernels, target), repr(seconds).encode())
