"""Keeps locks usable after a fork, in whose child only the forking thread lives on."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def fork_safe_lock() -> threading.RLock:
    """A reentrant lock that a child finds free. What it guards must be valid at every step."""
    return free_in_child(threading.RLock())


def free_in_child(lock: threading.RLock) -> threading.RLock:
    _locks.add(lock)
    return lock


def acquire_all(locks: Callable[[], Iterable[Any]], seconds: float) -> list[Any]:
    """Gives the locks that it holds: all of them or, once the time is over, those that were free.

    It lets go between attempts, so a thread that takes them in another order cannot deadlock it.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        held: list[Any] = []
        for lock in locks():
            if not lock.acquire(timeout=0.1):
                break
            held.append(lock)
        else:
            return held
        release_all(held)
        time.sleep(0.001)
    return [lock for lock in locks() if lock.acquire(False)]


def release_all(held: list[Any]) -> None:
    while held:
        held.pop().release()


def _cached_property_locks() -> list[Any]:
    """Before Python 3.12, each `cached_property` has one lock for all instances."""
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("snuggrad.")]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    members = (x for kind in classes for x in vars(kind).values())
    return [vars(x)["lock"] for x in members if type(x) is functools.cached_property]


def _free_locks() -> None:
    for lock in [*_locks, *(_cached_property_locks() if sys.version_info < (3, 12) else ())]:
        if lock.acquire(False):  # it is free, or this thread's own
            lock.release()
        else:
            lock._at_fork_reinit()


at_fork(after_in_child=_free_locks)
