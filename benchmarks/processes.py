"""Runs each library in a process of its own, since their threads would compete for the cores.

A *workload* is a function that takes a library's name and further arguments, and sets the library
up. It returns a function that does the work once, waits for it, and returns the result.
"""

import contextlib
import importlib
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import check, in_turns, seconds

SAMPLE_SECONDS = 0.03  # a sample is the minimum over as many calls as fit in this


class Contender:
    def __init__(self, library, **settings):
        self.library, context = library, multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, library, settings), daemon=True
        )
        self._process.start()
        theirs.close()  # or a process that fails would be waited for

    def close(self):
        self._pipe.close()
        self._process.join()

    def ask(self, function, *arguments):
        self.begin(function, *arguments)
        return self.answer()

    def begin(self, function, *arguments):
        self._pipe.send((function, arguments))

    def answer(self):
        return self._pipe.recv()

    def prepare(self, work, *arguments, calls=1):
        """Gives the results of the first calls."""
        return self.ask(_prepare, work, (self.library, *arguments), calls)

    def call(self):
        return self.ask(_call)

    def sample(self):
        return self.ask(_sample)

    def memory(self):
        """By how many bytes the process has grown at most, since its work was set up."""
        return self.ask(own_growth)


class Field:
    """snuggrad without a search and perhaps with one, beside the fastest of some peers."""

    def __init__(self, report, peers, tune=0, device="cpu"):
        self.report, self.peers, self.folder = report, peers, tempfile.TemporaryDirectory()
        self.ours = [Contender("snuggrad", SNUGGRAD_DEVICE=device)]
        if tune:  # with a cache of its own, where the untuned one cannot find what it stores
            search = {"SNUGGRAD_TUNE": str(tune), "SNUGGRAD_CACHE_DIR": self.folder.name}
            self.ours.append(Contender("snuggrad", SNUGGRAD_DEVICE=device, **search))

    def compare(self, name, work, *arguments, tolerance=1e-4, rounds=5, calls=1):
        """Checks the results, adds a row for each of ours, and gives their ratios."""
        everyone = [*self.ours, *self.peers]
        results = [contender.prepare(work, *arguments, calls=calls) for contender in everyone]
        for result in results[:-1]:
            check(name, result, results[-1], tolerance)
        times = in_turns([contender.sample for contender in everyone], rounds)
        best, peer = min(zip(times[len(self.ours) :], [x.library for x in self.peers], strict=True))
        for label, ours in zip(self.labels(name), times, strict=False):
            self.report.add_times(label, ours, best, peer)
        return [best / ours for ours in times[: len(self.ours)]]

    def labels(self, name):
        return [name, "  tuned"][: len(self.ours)]


def pytorch():
    """With and without bound threads. The faster counts."""
    return [Contender("torch"), Contender("torch", OMP_PROC_BIND="true")]


_state = {}


def _serve(pipe, library, settings):
    os.environ.update(settings)
    importlib.import_module(library)
    with contextlib.suppress(EOFError):  # the benchmark is over
        while True:
            function, arguments = pipe.recv()
            result = function(*arguments)
            _settle()
            pipe.send(result)


def _settle():
    """Wait for threads that still spin, which would slow the next in turn."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def _prepare(work, arguments, calls):
    _state.clear()
    own_growth(restart=True)
    _state.update(run=work(*arguments))
    results = [_call() for _ in range(calls)]
    return np.array([x if isinstance(x, np.ndarray | float) else x.numpy() for x in results])


def _call():
    return _state["run"]()


def _sample():
    times = [seconds(_state["run"])]
    while sum(times) < SAMPLE_SECONDS:
        times.append(seconds(_state["run"]))
    return min(times)


def own_growth(restart=False):
    if restart:
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        _state.update(start=_status("VmRSS"))
    return _status("VmHWM") - _state["start"]


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))
