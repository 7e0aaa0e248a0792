"""Makes a call outside `jit` all or nothing.

An atomic call holds every device's lock, and keeps a journal of what its writes replace. Other
threads go on seeing those values. Closing the journal is the commit point; an error or an interrupt
before it rolls the writes back, which is possible since no kernel writes in place outside `jit`.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from snuggrad.core.forks import at_fork
from snuggrad.core.signals import uninterrupted
from snuggrad.frontend.base.context import active
from snuggrad.runtime.device import while_locked
from snuggrad.runtime.registry import usable_devices

P = ParamSpec("P")
R = TypeVar("R")


class Journal:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.committed: dict[tuple[int, str], Any] = {}  # by the id of an object, and an attribute
        self.undo: list[Callable[[], object]] = []


journals: list[Journal] = []  # the one that is open, if any


def committed(holder: Any, attribute: str) -> Any:
    """The attribute, as it was before any atomic call that another thread has under way."""
    value = getattr(holder, attribute)
    for journal in journals[:]:
        if journal.thread != threading.get_ident():
            return journal.committed.get((id(holder), attribute), value)
    return value


def before_write(holder: Any, attribute: str, restore: Callable[[Any, Any], object]) -> None:
    """Note the attribute's value, for `restore(holder, value)`, if an atomic call is under way."""
    if (journal := _own_journal()) and (key := (id(holder), attribute)) not in journal.committed:
        value = getattr(holder, attribute)
        journal.undo.append(functools.partial(restore, holder, value))
        journal.committed[key] = value


def on_rollback(undo: Callable[[], object]) -> None:
    """For state that is kept in Python. Call it before the change."""
    if journal := _own_journal():
        journal.undo.append(undo)


def _own_journal() -> Journal | None:
    return next((x for x in journals[:] if x.thread == threading.get_ident()), None)


def atomic(function: Callable[P, R]) -> Callable[P, R]:
    """Also for a function that only reads several tensors, and must see them at one moment."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if active.capture or _own_journal():
            return function(*args, **kwargs)
        run = functools.partial(_with_journal, lambda: function(*args, **kwargs))
        return while_locked(usable_devices(), lambda: uninterrupted(run, allows_ctrl_c=True))

    return call


def _with_journal(work: Callable[[], R]) -> R:
    """No `with` statement, whose exit an interrupt could skip."""
    try:
        journals.append(Journal())
        result = work()
        journals.clear()  # the commit point
    except BaseException:
        uninterrupted(_roll_back)
        raise
    return result


def _roll_back_in_child() -> None:
    """The thread whose call was under way at a fork does not live on to finish it."""
    if not _own_journal():
        _roll_back()


at_fork(after_in_child=_roll_back_in_child)


def _roll_back() -> None:
    try:
        for journal in journals:
            for undo in journal.undo[::-1]:
                undo()
    finally:
        journals.clear()
