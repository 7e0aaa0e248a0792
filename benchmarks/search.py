"""A search on one matmul: how long it takes, what it gains, and that the next process reuses it."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from harness import check, in_turns, seconds

import snuggrad as sg

BUDGET = 10
NEXT_PROCESS = """
import sys, numpy as np, snuggrad as sg
x = sg.asarray(np.ones([int(sys.argv[2])] * 2, np.float32), device=sys.argv[1])
sg.jit(lambda a, b: a @ b, tune=10)(x, x.copy())
print(sg.counters().candidates_timed, sg.counters().compiles)
"""


def measure(report, device, size):
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    x, y = sg.asarray(a, device=device), sg.asarray(b, device=device)
    plain, tuned = sg.jit(lambda a, b: a @ b), sg.jit(lambda a, b: a @ b, tune=BUDGET)
    with tempfile.TemporaryDirectory() as folder, sg.config(cache_dir=folder):
        plain(x, y)
        before = sg.counters().candidates_timed
        took = seconds(lambda: tuned(x, y))
        candidates = sg.counters().candidates_timed - before
        check("the tuned matmul", tuned(x, y).numpy(), a @ b, 1e-4)

        def timer(function):
            return lambda: seconds(lambda: ([function(x, y) for _ in range(3)], sg.synchronize())) / 3

        times = in_turns([timer(tuned), timer(plain)], 21)
        command, settings = [sys.executable, "-c", NEXT_PROCESS, device, str(size)], {"SNUGGRAD_CACHE_DIR": folder}
        timed, compiled = subprocess.check_output(command, env=os.environ | settings, text=True).split()
    report.add_times(f"{device}: matmul {size}³ after a search", *times, "untuned", "1")
    report.add("  the search", f"{took:.1f} s, {candidates} candidates", target=f"{BUDGET} s")
    report.add("  the next process", f"{timed} timed, {compiled} compiled", target="none")
