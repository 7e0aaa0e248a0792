"""Each device's memory statistics and limits, and control of the allocator's cache."""

from __future__ import annotations

from snuggrad.core.units import parse_bytes
from snuggrad.runtime.allocator import MemoryStats
from snuggrad.runtime.offloaded import release_spills
from snuggrad.runtime.registry import get_device

__all__ = ["MemoryStats", "release_cache", "reset_peak", "set_cache_limit", "set_limit", "stats"]


def stats(device: str | None = None) -> MemoryStats:
    """The device's used, cached, peak and limit bytes. The arena counts as used."""
    return get_device(device).allocator.stats()


def set_limit(limit: int | str | None, device: str | None = None) -> None:
    """Keep used and cached memory together within `limit`, such as `"2GB"`.

    None is all that the device has.
    """
    chosen = get_device(device)
    nbytes = chosen.target.memory_bytes if limit is None else parse_bytes(limit)
    with chosen.lock:
        try:
            chosen.allocator.set_limit(nbytes)
        except MemoryError:
            if not chosen.arena_bytes:
                raise
            chosen.release_arenas()
            chosen.allocator.set_limit(nbytes)


def set_cache_limit(limit: int | str | None, device: str | None = None) -> None:
    """Keep at most `limit` of freed memory for reuse. 0 switches the cache off.

    With None, used and cached memory together stay within 256 MiB of the most that was ever used.
    """
    get_device(device).allocator.set_cache_limit(None if limit is None else parse_bytes(limit))


def release_cache(device: str | None = None) -> None:
    """Give back cached blocks, the arena, and the room for offloaded temporaries."""
    chosen = get_device(device)
    with chosen.lock:
        chosen.release_arenas()
        chosen.allocator.trim()
    release_spills()


def reset_peak(device: str | None = None) -> None:
    """Start `peak_bytes` anew from what is used and cached now."""
    get_device(device).allocator.reset_peak()
