"""From the start of `snuggrad generate` to its first token, beside another checkout of snuggrad."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Report, in_turns

COMMAND = [sys.executable, "-m", "snuggrad", "generate", "What is a compiler?", "--device", "cpu"]


def first_token(checkout, cache=None):
    """With no `cache`, the kernel cache is empty. The model is on the disk either way."""
    with tempfile.TemporaryDirectory() as empty:
        settings = {"PYTHONPATH": str(checkout / "src"), "SNUGGRAD_CACHE_DIR": cache or empty}
        settings["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode
        start = time.perf_counter()
        with subprocess.Popen(
            [*COMMAND, "--max-tokens", "2", "--temperature", "0"],
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as child:
            first, seconds = child.stdout.read(1), time.perf_counter() - start
            child.stdout.read()
    if child.returncode or not first:
        sys.exit(f"The command failed in {checkout}.")
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts, report = [Path(__file__).parents[1], options.other], Report("First token")
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        for name, caches in [("Warm cache", (ours, theirs)), ("Empty cache", (None, None))]:
            timers = [
                functools.partial(first_token, *x) for x in zip(checkouts, caches, strict=True)
            ]
            own, other = in_turns(timers, options.rounds)
            report.add(name, f"{own:.2f} s", f"{other:.2f} s", other / own)
    report.print()
