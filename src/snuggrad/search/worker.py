"""Runs a `Bench` in a process of its own, so that a crash or a hang costs one candidate only.

The worker is this module run by a fresh interpreter. It never imports the user's script.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from snuggrad.core.settings import set_defaults
from snuggrad.runtime.device import Device
from snuggrad.runtime.registry import get_device
from snuggrad.search.bench import Bench


class WorkerLost(Exception):
    """The worker crashed, or was stopped for taking too long. Its bench went with it."""


class Worker:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def ask(self, deadline: float, method: str, *arguments: Any) -> Any:
        """Call a method of the bench. `prepare` replaces the bench with one for these arguments."""
        if time.monotonic() >= deadline:
            raise WorkerLost
        if not self.is_running:
            self._start()
        try:
            self._connection.send((method, arguments))
            if self._connection.poll(deadline - time.monotonic()):
                return self._connection.recv()
        except (EOFError, OSError):
            pass
        self.close()
        raise WorkerLost

    def close(self) -> None:
        if process := self._process:
            self._process = None
            self._connection.close()
            process.kill()
            process.communicate()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        threads = self.device.target.cores if self.device.target.is_cpu else 0
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    __name__,
                    *map(str, (theirs.fileno(), self.device.name, threads)),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self._connection: Connection[Any, Any] = Connection(ours.detach())


def _end_with_parent() -> None:
    sys.stdin.buffer.read()  # the pipe closes when the parent dies, however it dies
    os._exit(0)


def _serve(descriptor: str, device: str, threads: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    set_defaults(threads=threads)
    connection: Connection[Any, Any] = Connection(int(descriptor))
    bench = None
    while True:
        method, arguments = connection.recv()
        if method == "prepare":
            bench = None
            get_device(device).allocator.trim()
            bench = Bench(get_device(device), *arguments)
            connection.send(None)
        else:
            connection.send(getattr(bench, method)(*arguments))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
