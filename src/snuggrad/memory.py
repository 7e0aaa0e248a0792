"""Each device's memory: how much is used, how much may be, and giving back what is cached."""

from __future__ import annotations

from snuggrad.core.errors import OutOfMemoryError
from snuggrad.core.units import format_bytes, parse_bytes
from snuggrad.runtime.allocator import MemoryStats
from snuggrad.runtime.registry import get_device

__all__ = ["MemoryStats", "release_cache", "reset_peak", "set_limit", "stats"]


def stats(device: str | None = None) -> MemoryStats:
    """The arena for temporaries counts as used."""
    return get_device(device).allocator.stats()


def set_limit(limit: int | str, device: str | None = None) -> None:
    """Keep used and cached memory together within `limit`, such as `"2GB"`."""
    chosen, nbytes = get_device(device), parse_bytes(limit)
    with chosen.lock:
        if stats(device).used_bytes > nbytes:
            chosen.release_arena()
        if (used := stats(device).used_bytes) > nbytes:
            raise OutOfMemoryError(
                f"{chosen.name} cannot be limited to {format_bytes(nbytes)} while its tensors "
                f"take {format_bytes(used)}."
            )
        chosen.allocator.limit = nbytes
        chosen.allocator.trim(nbytes - used)


def release_cache(device: str | None = None) -> None:
    """Give cached blocks, and the arena, back to the driver."""
    chosen = get_device(device)
    with chosen.lock:
        chosen.release_arena()
        chosen.allocator.trim()


def reset_peak(device: str | None = None) -> None:
    get_device(device).allocator.reset_peak()
