"""A virtual-memory heap: packs allocations into one address range, and maps only pages in use.

A driver that rounds each allocation up to its 2 MiB pages would take a fifth more than a small
model's weights, and that overhead could not be counted. Here neighbours share their boundary page.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable

from snuggrad.core.tlsf import Tlsf

ALIGNMENT = 512


class PagedHeap:
    """`back` maps a run of whole pages, or raises MemoryError. `unback` unmaps one."""

    def __init__(
        self,
        addresses: range,
        page: int,
        back: Callable[[range], None],
        unback: Callable[[range], None],
    ) -> None:
        self._page, self._back, self._unback = page, back, unback
        self._space = Tlsf()
        self._space.add(addresses.start, len(addresses))
        self._runs: dict[int, list[range]] = {}  # of each allocation
        self._users: Counter[range] = Counter()
        self._sizes: dict[int, int] = {}
        self._unused = 0  # free bytes on mapped pages
        # The part of that which frees caused. It omits the page that the next allocation would
        # fill.
        # No allocation adds to it, so an allocation that is within a limit stays within it.
        self.stranded_bytes = 0

    def allocate(self, nbytes: int) -> int:
        nbytes += -nbytes % ALIGNMENT
        if (address := self._space.allocate(nbytes)) is None:
            raise MemoryError("No range of addresses is free.")
        runs = self._runs[address] = []
        self._sizes[address], stranded = nbytes, self.stranded_bytes
        self._unused -= nbytes
        try:
            for run in self._runs_under(address, address + nbytes):
                if run not in self._users:
                    self._back(run)
                    self._unused += len(run)
                self._users[run] += 1
                runs.append(run)
        except BaseException:
            self.free(address)
            raise
        finally:
            self._strand(stranded)
        return address

    def free(self, address: int) -> None:
        self._unused += (nbytes := self._sizes.pop(address))
        for run in self._runs.pop(address):
            self._users[run] -= 1
            if not self._users[run]:
                del self._users[run]
                self._unused -= len(run)
                self._unback(run)
        self._space.free(address)
        self._strand(self.stranded_bytes + nbytes - ALIGNMENT)

    def _strand(self, most: int) -> None:
        self.stranded_bytes = max(min(most, self._unused - self._page), 0)

    def _runs_under(self, start: int, end: int) -> list[range]:
        """The whole pages as one run, and at each end the page that a neighbour may share."""
        page = self._page
        edges = {edge for at in (start, end) for edge in (at - at % page, at + -at % page)}
        return [range(*pair) for pair in itertools.pairwise(sorted(edges))]
