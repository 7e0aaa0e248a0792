"""The two host steps that move a value to another device, while both go on computing."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from snuggrad.core.forks import at_fork
from snuggrad.graph.host_step import HostStep
from snuggrad.runtime.buffer import Buffer, copy_aside

_End = tuple[Buffer, Callable[[], object]]  # and what waits until the queue is done with it


class _Link(threading.local):
    """Where the ends of a transfer meet: both start, and both are waited for, before the next."""

    def __init__(self) -> None:
        self._ends: dict[bool, _End] = {}
        self._copy: Future[None] | None = None

    @functools.cached_property
    def _copier(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "snuggrad-transfer")

    def join(self, buffer: Buffer, is_source: bool) -> Callable[[], None]:
        self._ends[is_source] = buffer, buffer.device.mark()
        if len(self._ends) == 2:
            self._copy = self._copier.submit(_copy, self._ends[False], self._ends[True])
        return self._finish

    def _finish(self) -> None:
        self._ends.clear()
        if self._copy:
            self._copy.exception()  # if Ctrl-C ends this wait, that of the other end goes on
            finished, self._copy = self._copy, None
            finished.result()

    def after_fork(self) -> None:
        vars(self).pop("_copier", None)


def _copy(destination: _End, source: _End) -> None:
    for _, wait in (destination, source):
        wait()
    copy_aside(destination[0], source[0])


_link = _Link()
at_fork(after_in_child=_link.after_fork)


@dataclass(frozen=True)
class Send(HostStep):
    to: str

    @property
    def name(self) -> str:
        return f"send to {self.to}"

    def start(self, operands: Sequence[Buffer], result: Buffer) -> Callable[[], None]:
        return _link.join(operands[0], is_source=True)


@dataclass(frozen=True)
class Receive(HostStep):
    of: str

    @property
    def name(self) -> str:
        return f"receive from {self.of}"

    def start(self, operands: Sequence[Buffer], result: Buffer) -> Callable[[], None]:
        return _link.join(result, is_source=False)
