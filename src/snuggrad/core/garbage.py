"""Pauses Python's cycle collector."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """For work that makes millions of objects and no cycles, where it can take half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def promote_all() -> None:
    """Move every object to the oldest generation, so that no collection walks them soon."""
    gc.freeze()
    gc.unfreeze()
