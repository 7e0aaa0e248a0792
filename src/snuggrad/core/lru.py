"""An LRU cache: a mapping that keeps only its most recently used entries."""

from __future__ import annotations

from collections import OrderedDict
from typing import Generic, TypeVar

from snuggrad.core.forks import fork_safe_lock

K = TypeVar("K")
V = TypeVar("V")


class Lru(Generic[K, V]):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[K, V] = OrderedDict()
        self._lock = fork_safe_lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        with self._lock:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
            return value

    def put(self, key: K, value: V) -> V:
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            if len(self._entries) > self.capacity:
                self._entries.popitem(last=False)
            return value

    def copy(self) -> Lru[K, V]:
        other: Lru[K, V] = Lru(self.capacity)
        with self._lock:
            other._entries.update(self._entries)
        return other
