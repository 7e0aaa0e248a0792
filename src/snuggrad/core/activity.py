"""Process-wide counters, and progress reports for slow work."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass
class Counters:
    """Totals since the process began."""

    compiles: int = 0  # kernels built from source; loading one from the disk cache does not count
    launches: int = 0
    candidates_timed: int = 0


totals = Counters()


def counters() -> Counters:
    """A snapshot of how many kernels were compiled and launched, and candidates timed."""
    return dataclasses.replace(totals)


Listener = Callable[[str, float, float], None]
_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("on", default=None)


def current_listener() -> Listener | None:
    return _listener.get()


def report_progress(task: str, done: float, total: float) -> None:
    if listener := _listener.get():
        listener(task, done, total)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's `report_progress` calls to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
