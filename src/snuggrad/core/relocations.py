"""Lets a replay remember where its weights lie, until any value moves.

Finding that out follows four pointers for each tensor. After a model's kernels have swept the
processor's caches, each of those is a miss.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_epoch = object()
_holding: list[weakref.ref[Memo[Any]]] = []


def relocating() -> None:
    """Call it before and after a tensor gets another buffer, or a buffer another block.

    The first call is for an interrupt in between, and the second for another thread.
    """
    global _epoch
    _epoch = object()
    while _holding:
        with contextlib.suppress(IndexError):  # another thread was quicker
            if memo := _holding.pop()():
                memo.kept = None  # so that it keeps no old weights alive


class Memo(Generic[T]):
    def __init__(self) -> None:
        self.kept: tuple[object, object, T] | None = None

    def get(self, compute: Callable[[], T]) -> tuple[object, T]:
        """A token that is new whenever the value may be, and the value."""
        if not (kept := self.kept) or kept[0] is not _epoch:
            self.kept = kept = _epoch, object(), compute()
            _holding.append(weakref.ref(self))
        return kept[1:]
