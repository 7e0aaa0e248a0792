"""Holds back Python's signal handlers, Ctrl-C among them, while state is being changed."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in slow conversions to enums
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
PATIENCE = 1.0  # seconds after which a repeated signal gets through, since the work may be stuck
LONG_PATIENCE = 30.0  # the same for `LongWork`, from the end of its last part
_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class LongWork:
    """A block of many parts. While they keep ending, it is not stuck, and signals keep waiting."""

    current: LongWork | None = None  # on the main thread

    def __init__(self, before_break: Callable[[], None]) -> None:
        """`before_break` is called before a handler that runs in the block's midst after all."""
        self.before_break, self.last_part = before_break, time.monotonic()

    def advance(self) -> None:
        self.last_part = time.monotonic()

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._outer, LongWork.current = LongWork.current, self

    def __exit__(self, *_: object) -> None:
        if LongWork.current is self:
            LongWork.current = self._outer


class _Hold:
    """The handler that stands in for Python's while work is under way."""

    __slots__ = ("handlers", "held", "is_over")

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.held: dict[int, tuple[Any, float]] = {}  # each signal's frame and time
        self.is_over = False

    def __call__(self, number: int, frame: Any) -> None:
        _, since = self.held.setdefault(number, (frame, now := time.monotonic()))
        if not self.is_over:
            work = LongWork.current
            if now - since <= PATIENCE or (work and now - work.last_part <= LONG_PATIENCE):
                return
            if work:
                work.before_break()
        del self.held[number]
        self.handlers[number](number, frame)

    def deliver(self) -> None:
        """Run the handler of each signal that was held, also if an earlier one raises."""
        if self.held:
            frame, _ = self.held.pop(number := next(iter(self.held)))
            try:
                self.handlers[number](number, frame)
            finally:
                self.deliver()


def uninterrupted(work: Callable[[*Ts], T], *arguments: *Ts, allows_ctrl_c: bool = False) -> T:
    """Run `work`, and only then the handlers of the signals that came meanwhile.

    `allows_ctrl_c` leaves Python's own handler in place, for work that can be rolled back. A user's
    handler still waits, since it might read the state, or run a program in the midst of another.
    """
    first, *others = map(_signal.getsignal, _SIGNALS)
    if allows_ctrl_c and first is signal.default_int_handler and not any(map(callable, others)):
        return work(*arguments)
    is_held = type(first) is _Hold and not first.is_over
    if is_held or threading.get_ident() != threading.main_thread().ident:
        return work(*arguments)  # only the main thread runs handlers
    hold = _Hold()
    handlers = hold.handlers
    try:
        for number in _SIGNALS:
            handler = _signal.getsignal(number)
            if callable(handler) and not (allows_ctrl_c and handler is signal.default_int_handler):
                handlers[number] = handler
                _signal.signal(number, hold)
        return work(*arguments)
    finally:
        hold.is_over = True
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        hold.deliver()
