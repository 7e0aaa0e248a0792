"""What the benchmarks share: checking, interleaved timing, and the table of ratios."""

import argparse
import statistics
import sys
import time

import numpy as np
from rich.console import Console
from rich.table import Table


def relative_error(actual, expected):
    """The largest error in any row, relative to that row's largest value."""
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    return (np.abs(actual - expected).max(-1) / np.abs(expected).max(-1)).max()


def check(name, actual, expected, tolerance):
    error = relative_error(actual, expected)
    if not error <= tolerance:
        sys.exit(f"{name} is wrong: relative error {error:.1e}, allowed {tolerance:.0e}")
    return error


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def in_turns(timers, rounds):
    """The median of what each timer returns. They are interleaved, after a warm-up round."""
    samples = [[timer() for timer in timers] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]


class Report:
    def __init__(self, title):
        self.table = Table("Work", "snuggrad", "Peer", "Ratio", title=title, box=None)

    def add(self, work, ours, peer="", ratio=None):
        """A ratio above 1 means that snuggrad is ahead."""
        self.table.add_row(work, ours, peer, "" if ratio is None else f"{ratio:.2f}")
        print(f"measured {work}", file=sys.stderr, flush=True)

    def add_times(self, work, ours, peer, peer_name):
        self.add(work, f"{ours * 1e3:.3f} ms", f"{peer * 1e3:.3f} ms ({peer_name})", peer / ours)

    def print(self):
        Console(width=140).print(self.table)


def chosen_parts(description, parts):
    """The functions that the command line names, or all; and the seconds that it gives a search."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(named)}")
    parser.add_argument("--tune", type=float, default=0, help="seconds of search for each program")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(named):
        parser.error(f"{', '.join(sorted(unknown))}: the parts are {', '.join(named)}")
    return [named[name] for name in options.parts or named], options.tune
