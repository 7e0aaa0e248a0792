"""Reads a paged KV cache in place, with one look at its table for all the keys of a page."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from snuggrad.core.index import Size, ceil_divide, minimum, within
from snuggrad.fusion.kernel import Attention, Lookup, indices_of
from snuggrad.fusion.paging import page_size
from snuggrad.generators.attention.operands import at_least
from snuggrad.generators.frame import Frame, Point

CACHED = "key", "value"


class Pages:
    """Keys and values that are not gathered have a `size` of 1, and no page to look up."""

    def __init__(self, frame: Frame) -> None:
        kernel = frame.kernel
        self.frame, self.anchor = frame, kernel.anchor_as(Attention)
        self.lookups = {
            name: [x for x in kernel.needed_by(ref) if isinstance(kernel.values[x], Lookup)]
            for name, ref in self.anchor.operands
            if name in CACHED
        }
        refs = [ref for own in self.lookups.values() for ref in own]
        indices = (x for ref in kernel.needed_by(*refs) for x in indices_of(kernel.values[ref]))
        has_rows = refs and not any(self.anchor.feature in kernel.varies_with[x] for x in refs)
        self.size = page_size(indices, self.anchor.key) if has_rows else 1

    def of(self, batch: Size, key: Size, names: Sequence[str] = CACHED) -> Point | None:
        """The page that holds `key`, from which `Parts.features` can move to any of its keys."""
        if self.size == 1:
            return None
        first = key // self.size * self.size
        point = self.frame.at({self.anchor.batch: batch, self.anchor.key: first})
        for name in names:
            for ref in self.lookups[name]:
                point.value(ref)
        return point

    @contextlib.contextmanager
    def each_key(
        self, batch: Size, first: Size, stop: Size, names: Sequence[str], unroll: int = 1
    ) -> Iterator[tuple[Size, Point | None]]:
        """A loop over keys that exist, each with its page."""
        code, size, keys = self.frame.code, self.size, self.anchor.key.extent
        if size == 1:
            with code.loop(stop, start=first, unroll=unroll) as key:
                yield within(key, keys), None
            return
        with code.loop(ceil_divide(stop, size), start=first // size) as number:
            start = number * size
            page = self.of(batch, start, names)
            with code.loop(minimum(stop - start, size), at_least(first - start, 0), unroll) as step:
                yield within(start + step, keys), page
