"""Notices when the Python state that a captured function could see has changed.

`reach.py` finds that state. A tensor is watched only for which one it is, since a replay reads its
value afresh.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from typing import Any

from snuggrad.core.errors import CaptureError
from snuggrad.frontend.base.handle import Handle
from snuggrad.frontend.base.versions import Version
from snuggrad.frontend.jit.reach import MAX_OBJECTS, Reach, Watched
from snuggrad.frontend.jit.snapshots import Contents, are_same

CALLS_UNTIL_CONSTANT = 8
BULK_SHARE = 0.05  # of the time, which comparing constant bulk data may take


class Guards:
    def __init__(self) -> None:
        self._reach = Reach()
        self.watch = self._reach.add
        self._plain = self._versioned = Contents([])
        self._readers: list[Watched] = []
        self._bulk: _Bulk | None = None
        self._version = -1  # at which the versioned collections were last compared
        self.has_grown = False  # whether the function added an entry to something that is watched
        self.consumed = ""  # what the function advanced or changed, so that it serves one call only

    def settle(self) -> None:
        """Call after the capture. The function may have added entries, but changed nothing near."""
        reach = self._reach
        views, readers = list(reach.views.values()), list(reach.readers.values())
        for watched in views:
            now, before = list(watched.source), watched.before
            self.has_grown |= len(now) > len(before)
            is_changed = len(now) < len(before) or not are_same(now, before)
            is_leaked = any(map(_has_no_value, now if is_changed else now[len(before) :]))
            if is_leaked or is_changed:
                self._note_change(watched.name, must_raise=is_leaked or watched.is_near)
            watched.before = None
        for watched in (*reach.positions.values(), *readers):
            if watched.source() != watched.before:
                self._note_change(watched.name, must_raise=watched.is_near)
        if reach.left_out:
            warnings.warn(
                f"jit watches {MAX_OBJECTS:,} objects at most, so it will not see changes in "
                f"{reach.left_out}. Pass what the function needs of it as an argument.",
                stacklevel=6,
            )
        reach.dicts.clear()
        reach.positions.clear()
        small = [x for x in views if not x.is_bulk]
        self._plain = Contents([x.source for x in small if not x.is_versioned])
        self._versioned = Contents([x.source for x in small if x.is_versioned])
        self._readers = [x for x in readers if not x.is_bulk]
        bulk = [x for x in views if x.is_bulk], [x for x in readers if x.is_bulk]
        self._bulk = _Bulk(*bulk) if any(bulk) else None

    def _note_change(self, name: str, must_raise: bool) -> None:
        if must_raise:
            self._restore()
            raise CaptureError(
                f"The function changed {name}, which a replay would not do again. Keep such state "
                "in a tensor and write to it (`count += 1`, `x[...] = y`), or change it outside "
                "jit."
            )
        self.consumed = self.consumed or name

    def _restore(self) -> None:
        """Put back what the function replaced with its own tensors, which have no value."""
        for holder, before in self._reach.dicts:
            for key, value in before.items():
                if _has_no_value(holder.get(key)):
                    holder[key] = value

    def hold(self) -> bool:
        if self._version != (version := Version.current):
            if self.consumed or not self._versioned.are_same():
                return False
            self._version = version
        return (
            self._plain.are_same()
            and (not self._readers or _read_the_same(self._readers))
            and (not self._bulk or self._bulk.holds())
        )

    def tensors(self) -> Iterator[Handle]:
        """Those that it has come across."""
        return (x for x, _ in self.objects() if isinstance(x, Handle))

    def objects(self) -> Iterator[tuple[Any, str]]:
        """All that it has come across, nearest first, and what the function calls each."""
        return ((x.value, x.name) for x in self._reach.seen.values())


class _Bulk:
    """State that takes too long to compare on every call, once it has proved to be constant.

    Python cannot report a write to an array or a list. Guards compare a sample of each on every
    call, which finds a refill. This compares them whole, as often as `BULK_SHARE` allows.
    """

    def __init__(self, views: list[Watched], readers: list[Watched]) -> None:
        self._contents, self._readers = Contents([x.source for x in views]), readers
        self._names = ", ".join(list(dict.fromkeys(x.name for x in (*readers, *views)))[:3])
        self._calls = 0  # in a row, that found no change
        self._due = 0.0
        self._was_skipped = False

    def holds(self) -> bool:
        start = time.perf_counter()
        if self._calls >= CALLS_UNTIL_CONSTANT and start < self._due:
            self._was_skipped = True
            return True
        is_same = self._contents.are_same() and _read_the_same(self._readers)
        self._calls = self._calls + 1 if is_same else 0
        self._due = start + (time.perf_counter() - start) / BULK_SHARE
        was_skipped, self._was_skipped = self._was_skipped, False
        if was_skipped and not is_same:
            warnings.warn(
                f"A small part of large data that jit took for constant ({self._names}) has "
                "changed, and the last calls may have used its old values. Keep it in a tensor, "
                "or pass it as an array argument.",
                stacklevel=5,
            )
        return is_same


def _read_the_same(readers: list[Watched]) -> bool:
    return all(x.source() == x.before for x in readers)


def _has_no_value(value: Any) -> bool:
    return isinstance(value, Handle) and value._born is not None
