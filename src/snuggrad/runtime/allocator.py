"""A caching allocator: freed blocks are kept for reuse, and the least recently used are evicted."""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from snuggrad.core.errors import OutOfMemoryError
from snuggrad.core.signals import uninterrupted
from snuggrad.core.units import format_bytes
from snuggrad.runtime.slabs import LARGEST_CARVED, Slabs, slab_bytes
from snuggrad.runtime.slabs import Block as Block

P = ParamSpec("P")
R = TypeVar("R")
RECENT = 4  # of the blocks that came back last, which are reused without the lock
SLACK = 256 << 20  # by default, used plus cached exceeds the peak of used by at most this

Allocate = Callable[[int], Any]  # replaces the driver's `allocate`, for images


class Driver(Protocol):
    """Where memory comes from. Any thread may call these."""

    def allocate(self, nbytes: int) -> Any:
        """A handle to new memory. Raises MemoryError if there is none."""

    def free(self, handle: Any) -> None:
        """Release memory, once the queue is done with it."""

    def stranded_bytes(self) -> int:
        """Freed bytes that cannot yet be returned to the driver. `allocate` never adds to them."""

    def within(self, handle: Any, offset: int) -> Any:
        """A handle to the same memory from `offset` on, which is never freed itself."""


@dataclass(frozen=True)
class MemoryStats:
    used_bytes: int
    cached_bytes: int  # held from the driver, but free
    peak_bytes: int  # of used and cached together
    limit_bytes: int


def block_bytes(nbytes: int, alignment: int) -> int:
    """What a new block for `nbytes` takes. A reused one is at most an eighth larger."""
    return nbytes if nbytes > LARGEST_CARVED else -(-nbytes // alignment) * alignment or alignment


def _size_class(nbytes: int) -> int:
    """Round up to one of eight steps between powers of two."""
    return (nbytes - 1 | (1 << (nbytes - 1).bit_length() >> 4 or 1) - 1) + 1


def _exclusive(
    method: Callable[Concatenate[Allocator, P], R],
) -> Callable[Concatenate[Allocator, P], R]:
    """Under the lock, and with no Ctrl-C, which could leave a block both free and in use."""

    def locked(self: Allocator, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self.lock:
            return method(self, *args, **kwargs)

    @functools.wraps(method)
    def call(self: Allocator, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return uninterrupted(functools.partial(locked, self, *args, **kwargs))

    return call


class Allocator:
    """A block may be reused while work on it is queued, because later work queues behind that."""

    def __init__(self, name: str, driver: Driver, limit: int, alignment: int) -> None:
        self.name, self.limit = name, limit
        self.cache_limit: int | None = None  # None leaves it to SLACK
        self.refused_total = math.inf  # what would be held, if the driver's last answer was no
        self.lock = threading.Lock()
        self._driver, self._alignment = driver, alignment
        self._slabs = Slabs(driver.within)
        self._used = self._held = self._peak = self._most_used = self._stranded = 0
        self._by_age: OrderedDict[Block, None] = OrderedDict()
        self._by_class: defaultdict[int, deque[Block]] = defaultdict(deque)  # oldest first
        self._parked: dict[Block, None] = {}  # cached too, but with contents that may be wanted
        self._returned: deque[Block] = deque()
        self._unreserved: deque[int] = deque()
        self._unwanted: deque[Block] = deque()
        self.abandon: Callable[[Block], None] = self._unwanted.append  # a block that was parked
        # It never waits for the lock: the garbage collector may call it even inside `take`.
        self.give_back: Callable[[Block], None] = self._returned.append

    def take(self, nbytes: int) -> Block:
        nbytes = block_bytes(nbytes, self._alignment)
        try:  # with no lock, which a signal's handler that allocates would wait on for ever
            newest = self._returned.pop()
            if newest.nbytes == nbytes:  # the usual case in a loop, and no count changes
                return newest
            self._returned.append(newest)
            for age in range(2, RECENT + 1) if len(self._returned) <= 8 * RECENT else ():
                if (block := self._returned[-age]).nbytes == nbytes:  # a loop with several results
                    self._returned.remove(block)
                    return block
        except (IndexError, ValueError):  # there is none, or another thread has just taken it
            pass
        return self._find(nbytes)

    @_exclusive
    def _find(self, nbytes: int) -> Block:
        self._collect()
        block = self._reused(nbytes) or (
            self._carved(nbytes) if nbytes <= LARGEST_CARVED else self._fresh(nbytes)
        )
        self._used += block.nbytes
        return block

    @_exclusive
    def take_exact(self, nbytes: int, allocate: Allocate | None = None) -> Block:
        """A dedicated allocation of exactly this size, which `discard` frees."""
        self._collect()
        block = self._fresh(nbytes, allocate)
        self._used += nbytes
        return block

    @_exclusive
    def reserve(self, nbytes: int) -> Callable[[], None]:
        """Count memory that another driver allocates, until the result is called."""
        self._collect()
        self._shrink_to(self.limit - nbytes)
        if self._held + nbytes > self.limit:
            raise self._refusal(nbytes, f"{format_bytes(self.limit - self._held)} is available")
        self._used, self._held = self._used + nbytes, self._held + nbytes
        self._most_used, self._peak = max(self._most_used, self._used), max(self._peak, self._held)
        return functools.partial(self._unreserved.append, nbytes)

    def _give_back_at_once(self, block: Block) -> None:
        self._returned.append(block)
        if not sys.is_finalizing():
            uninterrupted(self._collect_unless_busy)

    def _collect_unless_busy(self) -> None:
        if self.lock.acquire(False):
            try:
                self._collect()
            finally:
                self.lock.release()

    @_exclusive
    def discard(self, block: Block) -> None:
        """Return a block from `take_exact` straight to the driver."""
        self._used -= block.nbytes
        self._release(block)

    @_exclusive
    def park(self, block: Block) -> None:
        """Count a block as cached. It is not reused, and is evicted after all others."""
        self._parked[block] = None
        self._used -= block.nbytes
        self._collect()

    @_exclusive
    def unpark(self, block: Block) -> bool:
        """Take it back, unless it has been evicted."""
        if is_kept := block in self._parked:
            del self._parked[block]
            self._used += block.nbytes
            self._most_used = max(self._most_used, self._used)
        return is_kept

    @_exclusive
    def trim(self) -> None:
        """Empty the cache."""
        self._collect()
        self._shrink_to(0)
        self._most_used = self._used

    def unusable_bytes(self) -> int:
        """Empty the cache, and return the free bytes that fragmentation still keeps in it."""
        self.trim()
        return self.stats().cached_bytes

    @_exclusive
    def set_limit(self, limit: int) -> None:
        self._collect()
        self._shrink_to(limit)
        if self._held > limit:
            raise OutOfMemoryError(
                f"{self.name} cannot be limited to {format_bytes(limit)} while its tensors "
                f"take {format_bytes(self._held)}."
            )
        self.limit = limit

    @_exclusive
    def set_cache_limit(self, limit: int | None) -> None:
        self.cache_limit = limit
        self.give_back = self._returned.append if limit is None else self._give_back_at_once
        self._collect()

    @_exclusive
    def stats(self) -> MemoryStats:
        self._collect()
        return MemoryStats(self._used, self._held - self._used, self._peak, self.limit)

    @_exclusive
    def reset_peak(self) -> None:
        self._collect()
        self._peak, self._most_used = self._held, self._used

    def _collect(self) -> None:
        while self._unreserved:
            nbytes = self._unreserved.popleft()
            self._used, self._held = self._used - nbytes, self._held - nbytes
        while self._unwanted:
            if (block := self._unwanted.popleft()) in self._parked:
                del self._parked[block]
                self._cache(block)
        while self._returned:
            try:
                block = self._returned.popleft()
            except IndexError:  # another thread has just taken the last one
                break
            self._used -= block.nbytes
            self._cache(block)
        if self.cache_limit is not None:
            self._shrink_to(self._used + self.cache_limit)

    def _cache(self, block: Block) -> None:
        cached = self._by_class[_size_class(block.nbytes)]
        self._by_age[block] = None  # no call separates these two, so no asynchronous error can
        cached.append(block)

    def _oldest_of(self, cached: deque[Block]) -> Block:
        """Remove the oldest block of this size class from the cache, and return it."""
        block = cached[0]
        del cached[0], self._by_age[block]
        return block

    def _reused(self, nbytes: int) -> Block | None:
        """The newest cached block of this size class that is large enough."""
        cached = self._by_class[_size_class(nbytes)]
        for age, block in enumerate(reversed(cached), 1):
            if block.nbytes >= nbytes:
                del cached[-age], self._by_age[block]
                return block
        return None

    def _carved(self, nbytes: int) -> Block:
        if block := self._slabs.carve(nbytes) or self._carved_from_cached(nbytes):
            return block
        size = slab_bytes(self._held)
        try:
            self._slabs.add(self._reused(size) or self._fresh(size))
        except OutOfMemoryError:  # no slab fits, but the block alone may
            return self._fresh(nbytes)
        return self._carved(nbytes)

    def _carved_from_cached(self, nbytes: int) -> Block | None:
        """Merge the cached small blocks into their slabs, and try again."""
        for cached in [x for size, x in self._by_class.items() if size <= LARGEST_CARVED]:
            while cached:
                if (block := self._oldest_of(cached)).position is None:
                    self._release(block)
                elif emptied := self._slabs.merge(block):
                    self._cache(emptied)
        return self._slabs.carve(nbytes)

    def _fresh(self, nbytes: int, allocate: Allocate | None = None) -> Block:
        allocate = allocate or self._driver.allocate
        most_used = max(self._most_used, self._used + nbytes)
        usual = most_used + SLACK + self._stranded
        ceiling = min(self.limit, usual) if self.cache_limit is None else self.limit
        self._shrink_to(ceiling - nbytes)
        self.refused_total = math.inf
        if self._held + nbytes > self.limit:
            raise self._refusal(nbytes, f"{format_bytes(self.limit - self._held)} is available")
        try:
            handle = allocate(nbytes)
        except MemoryError:
            self._shrink_to(0)
            try:
                handle = allocate(nbytes)
            except MemoryError:
                self.refused_total = self._held + nbytes
                raise self._refusal(nbytes, "its driver has less available") from None
        self._count(nbytes)
        self._most_used, self._peak = most_used, max(self._peak, self._held)
        return Block(handle, nbytes)

    def _shrink_to(self, held: int) -> None:
        """Evict until this much is held, or the cache is empty."""
        while self._held > held and (self._by_age or self._parked):
            oldest = next(iter(self._by_age or self._parked))
            if oldest in self._parked:
                del self._parked[oldest]
            else:
                self._oldest_of(self._by_class[_size_class(oldest.nbytes)])
            if whole := oldest if oldest.position is None else self._slabs.merge(oldest):
                self._release(whole)

    def _release(self, block: Block) -> None:
        try:
            self._driver.free(block.handle)
        finally:
            self._count(-block.nbytes)

    def _count(self, nbytes: int) -> None:
        stranded = self._driver.stranded_bytes()
        self._held, self._stranded = self._held + nbytes + stranded - self._stranded, stranded

    def _refusal(self, nbytes: int, cause: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self.name} cannot give {format_bytes(nbytes)}: {cause} (limit "
            f"{format_bytes(self.limit)}, in use {format_bytes(self._used)}, cache emptied). "
            "Let go of tensors, allow `offload`, or see what a step needs with "
            "`sg.jit(step).plan(...)`."
        )
