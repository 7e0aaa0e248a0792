"""Runs I/O on background threads, while this one computes."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """`work` has this thread's settings. Unlike an executor's, its thread never delays an exit."""
    future: Future[T] = Future()
    arguments = _settle, future, work
    threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()
    return future


class Workers:
    """A thread pool that, unlike an executor, takes work after the main thread has returned."""

    def __init__(self, count: int, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Future[None], Callable[[], None]]] = SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, work: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._jobs.put((future, work))
        return future

    def _serve(self) -> None:
        while True:
            _settle(*self._jobs.get())


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # or it would make a cycle with the traceback, which may hold tensors
