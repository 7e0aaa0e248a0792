"""A worker process, which isolates the autotuner so that a crash or a hang costs one candidate.

The worker is this module run by a fresh interpreter. It never imports the user's script.
"""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe, wait
from typing import Any

from snuggrad.core.system import inherited_connection, start_process

START_SECONDS = 120  # the timeout for an interpreter to start


class WorkerLost(Exception):
    """The worker failed, crashed, or was stopped for taking too long. Its state went with it."""


class Worker:
    """It takes one call at a time: `send`, then `receive` once `answered` lists it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._answer: tuple[str, Any] | None = None
        self._due = self._seconds = math.inf

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        if self._process:
            return
        # The lifeline is not the standard input: on Windows, reading that blocks imports of DLLs.
        (self._connection, calls), (self._lifeline, lifeline) = Pipe(), Pipe()
        handles = calls.fileno(), lifeline.fileno()
        settings = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with calls, lifeline:
            self._process = start_process(
                [sys.executable, "-P", "-m", __name__, *map(str, handles)],
                handles,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | settings | {"OPENBLAS_NUM_THREADS": "1"},
            )

    def send(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> None:
        """The call may take `seconds` from when the worker begins it."""
        self.start()
        self._answer, self._seconds, self._due = None, seconds, time.monotonic() + START_SECONDS
        with contextlib.suppress(OSError):  # it has died, as reading will show
            self._connection.send((function, arguments))

    def receive(self, deadline: float = math.inf) -> Any:
        """Raises `WorkerLost`."""
        answered([self], deadline)
        kind, value = self._answer or ("lost", "the time was up")
        if kind == "result":
            return value
        self.close()
        raise WorkerLost(value)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            self._connection.close()
            self._lifeline.close()
            process.wait()

    def _listen(self) -> None:
        try:
            while not self._answer and self._connection.poll():
                if message := self._connection.recv():
                    self._answer = message
                else:
                    self._due = time.monotonic() + self._seconds
        except (EOFError, OSError):
            self._answer = "lost", "the worker crashed"
        if not self._answer and time.monotonic() >= self._due:
            self._answer = "lost", "the worker hung"


def answered(workers: Sequence[Worker], deadline: float) -> list[Worker]:
    """Wait for some of them to answer or to fail. There are none only if the time is up."""
    while True:
        for worker in workers:
            worker._listen()
        if (found := [x for x in workers if x._answer]) or time.monotonic() >= deadline:
            return found
        until = min(deadline, *(x._due for x in workers))
        wait([x._connection for x in workers], min(max(until - time.monotonic(), 0), 3600))


def _end_with_parent(lifeline: int) -> None:
    wait([inherited_connection(lifeline)])  # the pipe closes when the parent dies, however it dies
    os._exit(0)


def _serve(calls: int, lifeline: int) -> None:
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    connection = inherited_connection(calls)
    while True:
        function, arguments = connection.recv()
        connection.send(None)
        try:
            connection.send(("result", function(*arguments)))
        except Exception as error:
            connection.send(("lost", f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
