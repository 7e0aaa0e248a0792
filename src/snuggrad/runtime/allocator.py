"""A caching allocator: freed blocks are kept for reuse, and the longest unused go first."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snuggrad.core.errors import OutOfMemoryError
from snuggrad.core.units import format_bytes

SMALLEST = 256
EXACT_FROM = 1 << 16  # larger requests are not rounded up to their size class
SLACK = 256 << 20  # used and cached together pass the most ever used by no more than this


@dataclass(eq=False, slots=True)
class Block:
    handle: Any  # whatever the driver calls this memory
    nbytes: int


@dataclass(frozen=True)
class MemoryStats:
    used_bytes: int
    cached_bytes: int
    peak_bytes: int  # of used and cached together
    limit_bytes: int


def size_class(nbytes: int) -> int:
    """Round up to one of eight steps between powers of two, which wastes at most an eighth."""
    if nbytes <= SMALLEST:
        return SMALLEST
    step = 1 << (nbytes - 1).bit_length() - 4
    return -(-nbytes // step) * step


class Allocator:
    """`allocate` raises MemoryError when the driver refuses. `free` waits for the device."""

    def __init__(
        self, name: str, limit: int, allocate: Callable[[int], Any], free: Callable[[Any], None]
    ) -> None:
        self.name, self.limit, self._allocate, self._free = name, limit, allocate, free
        self.lock = threading.RLock()
        self._used = self._cached = self._peak = self._most_used = 0
        self._by_age: dict[Block, None] = {}
        self._by_class: defaultdict[int, dict[Block, None]] = defaultdict(dict)
        # The garbage collector may return a block at any moment, even inside `take`.
        self._returned: deque[Block] = deque()
        self.give_back = self._returned.append

    def take(self, nbytes: int, exact: bool = False) -> Block:
        with self.lock:
            self._collect()
            rounded = size_class(nbytes)
            fitting = (b for b in reversed(self._by_class[rounded]) if b.nbytes >= nbytes)
            block = next(fitting, None)
            if block and not (exact and block.nbytes != nbytes):
                self._forget(block)
            else:
                block = self._fresh(nbytes if exact or nbytes > EXACT_FROM else rounded)
            self._used += block.nbytes
            return block

    def discard(self, block: Block) -> None:
        """Give a block straight back to the driver."""
        with self.lock:
            self._used -= block.nbytes
            self._free(block.handle)

    def trim(self, cached_bytes: int = 0) -> None:
        with self.lock:
            self._collect()
            while self._cached > max(cached_bytes, 0):
                oldest = next(iter(self._by_age))
                self._forget(oldest)
                self._free(oldest.handle)

    def stats(self) -> MemoryStats:
        with self.lock:
            self._collect()
            return MemoryStats(self._used, self._cached, self._peak, self.limit)

    def reset_peak(self) -> None:
        with self.lock:
            self._collect()
            self._peak, self._most_used = self._used + self._cached, self._used

    def _fresh(self, nbytes: int) -> Block:
        needed = self._used + nbytes
        self.trim(min(self.limit, max(self._most_used, needed) + SLACK) - needed)
        if needed > self.limit:
            raise self._refusal(nbytes)
        try:
            handle = self._allocate(nbytes)
        except MemoryError:
            self.trim()
            try:
                handle = self._allocate(nbytes)
            except MemoryError:
                raise self._refusal(nbytes) from None
        self._most_used = max(self._most_used, needed)
        self._peak = max(self._peak, needed + self._cached)
        return Block(handle, nbytes)

    def _refusal(self, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self.name} cannot give {format_bytes(nbytes)} (limit {format_bytes(self.limit)}, "
            f"in use {format_bytes(self._used)}, cache emptied)."
        )

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._by_age[block] = self._by_class[size_class(block.nbytes)][block] = None
            self._used -= block.nbytes
            self._cached += block.nbytes

    def _forget(self, block: Block) -> None:
        del self._by_age[block], self._by_class[size_class(block.nbytes)][block]
        self._cached -= block.nbytes
