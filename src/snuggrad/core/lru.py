"""An LRU cache: a mapping that keeps only its most recently used entries."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from snuggrad.core.forks import fork_safe_lock

K = TypeVar("K")
V = TypeVar("V")
_clock = itertools.count()


@dataclass(slots=True)
class _Entry(Generic[V]):
    value: V
    last_use: int


class Lru(Generic[K, V]):
    """Keys are whole graphs, and hits far outnumber misses. So a hit hashes once, with no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[K, _Entry[V]] = {}
        self._lock = fork_safe_lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry.last_use = next(_clock)
        return entry.value

    def put(self, key: K, value: V) -> V:
        with self._lock:
            self._entries[key] = _Entry(value, next(_clock))
            if len(self._entries) > self.capacity:
                oldest, _ = min(self._entries.items(), key=lambda pair: pair[1].last_use)
                del self._entries[oldest]
            return value

    def copy(self) -> Lru[K, V]:
        other: Lru[K, V] = Lru(self.capacity)
        with self._lock:
            other._entries = {key: replace(entry) for key, entry in self._entries.items()}
        return other
