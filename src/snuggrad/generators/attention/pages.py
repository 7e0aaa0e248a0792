"""Reads a paged KV cache in place, with one look at its table for all the keys of a page."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from snuggrad.core.index import Size, ceil_divide, minimum, variables, within
from snuggrad.fusion.kernel import Attention, Lookup, indices_of
from snuggrad.fusion.paging import page_size
from snuggrad.generators.attention.bounds import Range
from snuggrad.generators.config import length_of
from snuggrad.generators.frame import Frame, Point

CACHED = "key", "value"
_LINE_BYTES = 64


@dataclass(frozen=True)
class Ahead:
    """What to prefetch beside each key, since hardware cannot guess where the next page lies."""

    name: str
    keys: int  # how far ahead
    stop: Size  # the table need not be valid past this key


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
        self, batch: Size, keys: Range, names: Sequence[str], ahead: Ahead | None = None
    ) -> Iterator[tuple[Size, Point | None]]:
        """A loop over keys that exist, each with its page."""
        code, size, extent = self.frame.code, self.size, self.anchor.key.extent
        if size == 1:
            with code.loop(keys.stop, start=keys.first) as key:
                yield within(key, extent), None
            return
        with code.loop(ceil_divide(keys.stop, size), start=keys.first // size) as number:
            start = number * size
            page = self.of(batch, start, names)
            if ahead:
                later = minimum(number + -(-ahead.keys // size), (ahead.stop - 1) // size) * size
                coming = self.of(batch, later, [ahead.name])
            steps = Range(keys.first - start, keys.stop - start).cut_to(0, size)
            with code.loop(steps.stop, steps.first) as step:
                if ahead and coming:
                    self._prefetch(ahead.name, coming.moved({self.anchor.key: later + step}))
                yield within(start + step, extent), page

    def _prefetch(self, name: str, key: Point) -> None:
        kernel, feature = self.frame.kernel, self.anchor.feature
        loads = kernel.loads(dict(self.anchor.operands)[name])
        for load in (x for x in loads if feature in variables(x.offset)):
            for first in range(0, length_of(feature), _LINE_BYTES // load.dtype.itemsize):
                offset = key.moved({feature: first}).index(load.offset)
                self.frame.code.prefetch(self.frame.operands[load.operand], offset)
