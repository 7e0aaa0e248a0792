"""Runs a device's self-test, and remembers for each driver whether it passed.

The test is `cli/self_test.py`. It has a process of its own, since a driver may crash or hang.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from snuggrad.core.fingerprint import library_digest
from snuggrad.runtime.disk_cache import DRIVERS

QUICK_SECONDS, FULL_SECONDS = 120, 1200
COMMAND = ("-P", "-m", "snuggrad.cli.self_test")
STOPPED_FROM_OUTSIDE = 1, 2, 9, 15  # SIGHUP, SIGINT, SIGKILL and SIGTERM

Status = Literal["passed", "failed", "untried"]

_verdicts: dict[str, str] = {}  # for each driver, its failure, or nothing


@dataclass(frozen=True)
class Outcome:
    """A test that is `untried` says nothing of the driver: the memory was taken, for example."""

    test: str
    status: Status
    is_quick: bool = True
    families: str = ""
    detail: str = ""

    def __str__(self) -> str:
        families = f" ({self.families})" if self.families else ""
        return f"{self.test}{families} {self.status}{': ' if self.detail else ''}{self.detail}"


def self_test(name: str, driver: str, is_quick: bool) -> list[Outcome]:
    """`driver` identifies the device and its driver. The verdict of the quick part is kept."""
    environment = {k: x for k, x in os.environ.items() if not k.startswith("SNUGGRAD_")}
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "SNUGGRAD_CACHE": "0"}
    environment["SNUGGRAD_DEVICE"] = name  # or a search for the default would start another test
    seconds, crash = QUICK_SECONDS if is_quick else FULL_SECONDS, None
    unfinished: Status = "failed"
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "outcomes")).touch()
        command = [sys.executable, *COMMAND, name, "quick" if is_quick else "full", str(log)]
        try:
            ended = subprocess.run(
                command, input=b"", capture_output=True, env=environment, timeout=seconds
            )
            if ended.returncode:
                last_words = ended.stderr.decode(errors="replace").strip()[-500:]
                crash = f"the process ended with status {ended.returncode}. {last_words}".strip()
            if -ended.returncode in STOPPED_FROM_OUTSIDE:
                unfinished = "untried"
        except subprocess.TimeoutExpired:
            crash = f"there was no answer in {seconds} seconds"
        except OSError as error:
            crash = str(error)
        records = [json.loads(line) for line in log.read_text("utf-8").splitlines()]
    # A test is logged as it begins, without a status, and again as it ends.
    outcomes = [Outcome(**x) for x in records if "status" in x]
    if not records:
        return [Outcome("starting", "untried", detail=crash or "")]
    if "status" not in records[-1]:
        outcomes.append(Outcome(**records[-1], status=unfinished, detail=crash or "it stopped"))
    _remember(driver, [x for x in outcomes if x.is_quick])
    return outcomes


def fault_of(name: str, driver: str, open_here: Callable[[str], object]) -> str | None:
    """How the device failed the quick part, which is run if its driver has not been seen.

    If that gives no verdict, it is enough that the device opens in this process.
    """
    if driver not in _verdicts:
        _recall(driver)
    if driver not in _verdicts:
        self_test(name, driver, is_quick=True)
    if driver not in _verdicts:
        open_here(name)
    return _verdicts.setdefault(driver, "") or None


def _recall(driver: str) -> None:
    """A failure may have been this library's fault, so it stands only until that changes too."""
    if (stored := DRIVERS.get(driver)) is not None:
        library, _, failure = stored.decode().partition("\n")
        if not failure or library == str(library_digest()):
            _verdicts[driver] = failure


def _remember(driver: str, outcomes: Sequence[Outcome]) -> None:
    failure = next((str(x).partition("\n")[0] for x in outcomes if x.status == "failed"), "")
    if failure or all(x.status == "passed" for x in outcomes):
        _verdicts[driver] = failure
        DRIVERS.put(driver, f"{library_digest()}\n{failure}".encode())
