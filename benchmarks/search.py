"""A search on one matmul: how long it takes, what it gains, and that the next process reuses it."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from harness import check, in_turns, seconds

import snuggrad as sg

BUDGET = 10
PROCESS = f"""
import sys, time, numpy as np, snuggrad as sg
x = sg.asarray(np.ones([int(sys.argv[2])] * 2, np.float32), device=sys.argv[1])
start = time.perf_counter()
sg.jit(lambda a, b: a @ b, tune={BUDGET})(x, x.copy())
took, counts = time.perf_counter() - start, sg.counters()
print(f"{{took:.1f}} s, {{counts.candidates_timed}} timed, {{counts.compiles}} compiled", end="")
"""


def timer(function, x, y):
    return lambda: seconds(lambda: ([function(x, y) for _ in range(3)], sg.synchronize())) / 3


def measure(report, device, size):
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    x, y = sg.asarray(a, device=device), sg.asarray(b, device=device)
    plain, tuned = sg.jit(lambda a, b: a @ b), sg.jit(lambda a, b: a @ b)
    with tempfile.TemporaryDirectory() as folder, sg.config(cache_dir=folder):
        plain(x, y)  # before there is any result for it to find
        command = [sys.executable, "-c", PROCESS, device, str(size)]
        settings = os.environ | {"SNUGGRAD_CACHE_DIR": folder}
        first, second = (subprocess.check_output(command, env=settings, text=True) for _ in "12")
        check("the tuned matmul", tuned(x, y).numpy(), a @ b, 1e-4)
        times = in_turns([timer(tuned, x, y), timer(plain, x, y)], 21)
    report.add_times(f"{device}: matmul {size}³ after a search", *times, "untuned", "1")
    report.add("  the search", first, target=f"{BUDGET} s")
    report.add("  the next process", second, target="0 timed")
