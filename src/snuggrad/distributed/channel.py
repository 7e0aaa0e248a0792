"""The communication thread, which makes this rank's MPI calls in order.

Before each operation, the ranks exchange a description of it. MPI and NCCL would hang or mix up the
data if the ranks disagreed.
"""

from __future__ import annotations

import atexit
import os
import queue
import sys
import threading
import time
import zlib
from collections.abc import Callable
from concurrent import futures
from types import TracebackType
from typing import Any, TypeVar

from snuggrad.core.errors import SnuggradError

T = TypeVar("T")

NOTE_BYTES = 256
MAX_POLL_SECONDS = 2e-3  # the longest polling interval, in seconds
ENDING = "the end of its program"


class DistributedError(SnuggradError, RuntimeError):
    """The ranks cannot be joined, disagree, or have lost one another."""


class Channel:
    def __init__(self, communicator: Any, timeout: float) -> None:
        self.communicator = communicator
        self.rank: int = communicator.Get_rank()
        self.size: int = communicator.Get_size()
        self._timeout, self._process = timeout, os.getpid()
        self._failure: str | None = None
        self._count = 0
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A pool's thread would be joined at exit, and this one may be waiting for a dead rank.
        threading.Thread(target=self._serve, name="snuggrad-mpi", daemon=True).start()
        self._earlier_hook, sys.excepthook = sys.excepthook, self._end_after_error
        atexit.register(self._leave)

    def start(self, what: str, work: Callable[[], T]) -> Callable[[], T]:
        """Run `work` once every rank has reached the same `what`. Returns a function that waits."""
        return self._start(what, work, self._timeout)

    def share(self, what: str, value: T) -> list[T]:
        """The `value` of each rank."""
        return self.start(what, lambda: list(self.communicator.allgather(value)))()

    def _start(self, what: str, work: Callable[[], T], timeout: float | None) -> Callable[[], T]:
        if os.getpid() != self._process:
            raise DistributedError("A forked process is not a rank, so it cannot reach the others.")
        if self._failure:
            raise DistributedError(f"The ranks have been out of step since this: {self._failure}")
        future: futures.Future[T] = futures.Future()
        self._jobs.put((what, work, future))

        def wait() -> T:
            try:
                if not futures.wait([future], timeout).done:
                    raise DistributedError(
                        f"Rank {self.rank} has waited {timeout:g} s for the others at {what}. If "
                        "they may take that long, raise `timeout` in sg.distributed.init."
                    )
                return future.result()
            except BaseException as error:
                self._failure = str(error) or type(error).__name__
                raise

        return wait

    def _serve(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, what: str, work: Callable[[], T], future: futures.Future[T]) -> None:
        try:
            self._meet(what)
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    def _meet(self, what: str) -> None:
        note, notes = _note(what), bytearray(NOTE_BYTES * self.size)
        request, begun = self.communicator.Iallgather(note, notes), time.perf_counter()
        while not request.Test():  # MPI's own wait spins, on a core that kernels need
            time.sleep(min((time.perf_counter() - begun) / 8, MAX_POLL_SECONDS))
        self._count += 1
        if notes != note * self.size:
            raise DistributedError(_disagreement(self._count, bytes(notes)))

    def _end_after_error(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._earlier_hook(kind, error, trace)
        if os.getpid() == self._process:
            self._end_job(f"{kind.__name__}: " + str(error).partition("\n")[0])

    def _leave(self) -> None:
        """Announce the exit, so that a rank that ends early raises an error instead of a hang."""
        if os.getpid() == self._process:
            try:
                self._start(ENDING, lambda: None, timeout=None)()
            except DistributedError as error:
                self._end_job(str(error))

    def _end_job(self, cause: str) -> None:
        sys.stdout.flush()
        print(f"snuggrad: rank {self.rank} ends the job. {cause}", file=sys.stderr, flush=True)
        time.sleep(0.5)  # a launcher drops the output that it has not passed on yet
        self.communicator.Abort(1)


def _note(what: str) -> bytes:
    text = what.encode()
    if len(text) > NOTE_BYTES:
        text = text[: NOTE_BYTES - 16] + b"... (%08x)" % zlib.crc32(text)
    return text.ljust(NOTE_BYTES)


def _disagreement(count: int, notes: bytes) -> str:
    first_at: dict[bytes, int] = {}
    for rank, start in enumerate(range(0, len(notes), NOTE_BYTES)):
        first_at.setdefault(notes[start : start + NOTE_BYTES], rank)
    places = "".join(
        f"\n  rank {rank} is at {note.decode(errors='ignore').rstrip()}"
        for note, rank in first_at.items()
    )
    return (
        f"The ranks disagree at their exchange number {count}:{places}\n"
        "Every rank must call the same collectives, in one order, with the same shapes and dtypes."
    )
