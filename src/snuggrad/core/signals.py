"""Holds back Python's signal handlers, Ctrl-C among them, while state is being changed."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in slow conversions to enums
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
PATIENCE = 1.0  # seconds after which a repeated signal gets through, since the work may be stuck
_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


def uninterrupted(work: Callable[[], T], allows_ctrl_c: bool = False) -> T:
    """Run `work`, and only then the handlers of the signals that came meanwhile.

    `allows_ctrl_c` leaves Python's own handler in place, for work that can be rolled back. A user's
    handler still waits, since it might read the state.
    """
    if threading.get_ident() != threading.main_thread().ident:  # no other thread runs handlers
        return work()
    handlers: dict[int, Any] = {}
    held: dict[int, tuple[Any, float]] = {}
    is_over = False

    def hold(number: int, frame: Any) -> None:
        _, since = held.setdefault(number, (frame, time.monotonic()))
        if is_over or time.monotonic() - since > PATIENCE:
            del held[number]
            handlers[number](number, frame)

    try:
        for number in _SIGNALS:
            handler = _signal.getsignal(number)
            if callable(handler) and not (allows_ctrl_c and handler is signal.default_int_handler):
                handlers[number] = handler
                _signal.signal(number, hold)
        return work()
    finally:
        is_over = True
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        while held:
            number, (frame, _) = held.popitem()
            handlers[number](number, frame)
