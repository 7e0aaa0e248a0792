"""TLSF (two-level segregated fit): allocates and frees ranges of offsets in constant time."""

from __future__ import annotations

from collections import OrderedDict, defaultdict

STEP_BITS = 4  # sizes between two powers of two fall into 2**STEP_BITS bins


def _bin(size: int) -> int:
    """Both levels as one number, which grows with `size`: the power of two, then the step."""
    shift = max(size.bit_length() - STEP_BITS - 1, 0)
    return (shift << STEP_BITS) + (size >> shift)


class Tlsf:
    """Manages offsets, not memory. Offsets have any alignment that all starts and sizes share."""

    def __init__(self, size: int = 0) -> None:
        """The offsets from 0 up to `size` are free at first."""
        self._taken: dict[int, int] = {}  # sizes by start
        self._holes: dict[int, int] = {}  # sizes by start; no two holes touch
        self._starts: dict[int, int] = {}  # of holes, by their ends
        self._bins: defaultdict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)
        self._occupied = 0  # a bit for each bin that has a hole
        if size:
            self.add(0, size)

    def allocate(self, size: int) -> int | None:
        """The start of `size` free offsets. A hole a sixteenth larger than that is never missed."""
        if size <= 0:
            raise ValueError(f"A range must have a positive size, not {size}.")
        own = _bin(size)
        start = next(reversed(self._bins[own])) if self._occupied >> own & 1 else None
        if start is None or self._holes[start] < size:
            if not (larger := self._occupied >> own + 1):
                return None
            start = next(reversed(self._bins[own + (larger & -larger).bit_length()]))
        if rest := self.remove(start) - size:
            self._insert(start + size, rest)
        self._taken[start] = size
        return start

    def free(self, start: int) -> range:
        """Take back what `allocate` gave. Gives the hole that it is now a part of."""
        return self.add(start, self._taken.pop(start))

    def add(self, start: int, size: int) -> range:
        """Make new offsets available. Gives the hole that they are now a part of."""
        end = start + size
        if end in self._holes:
            end += self.remove(end)
        if start in self._starts:
            start = self._starts[start]
            self.remove(start)
        self._insert(start, end - start)
        return range(start, end)

    def free_below(self, end: int) -> int:
        """The size of the hole that ends at `end`, or 0."""
        return end - self._starts.get(end, end)

    def remove(self, start: int) -> int:
        """Withdraw the whole hole that begins at `start`, and give its size."""
        number = _bin(size := self._holes[start])
        del self._holes[start], self._starts[start + size], self._bins[number][start]
        if not self._bins[number]:
            self._occupied ^= 1 << number
        return size

    def _insert(self, start: int, size: int) -> None:
        number = _bin(size)
        self._holes[start], self._starts[start + size] = size, start
        self._bins[number][start] = None
        self._occupied |= 1 << number
