"""Code for x86 processors without FMA, beside that for AVX2: `python benchmarks/older_x86.py`.

All of it runs on this machine, on one thread, so the ratios are those of the instruction sets.
"""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from harness import Report, check

MODELS = "haswell", "sandybridge", "nehalem"
DISGUISE = Path(__file__).parents[1] / "tests" / "support" / "older_x86"
WORK = {
    "matmul 1024x1024x1024": (np.matmul, np.float32, [(1024, 1024)] * 2),
    "matmul 512x768x3072": (np.matmul, np.float32, [(512, 768), (768, 3072)]),
    "matmul 1024x1024x1024, float16": (np.matmul, np.float16, [(1024, 1024)] * 2),
    "tanh of 1M": (np.tanh, np.float32, [(1024, 1024)]),
}


def measure():
    """Prints the least CPU time of each piece of work."""
    import snuggrad as sg

    sg.set_defaults(device="cpu", threads=1, use_tuned=False)
    random = np.random.default_rng(0)
    for name, (function, dtype, shapes) in WORK.items():
        arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]
        call = functools.partial(sg.jit(getattr(sg, function.__name__)), *map(sg.asarray, arrays))
        expected = function(*(x.astype(np.float32) for x in arrays))
        check(name, call().numpy(), expected, 1e-5 if dtype is np.float32 else 1e-3)
        times = []
        for _ in range(15):
            start = time.thread_time()
            call()
            times.append(time.thread_time() - start)
        print(min(times))


def times_as(model):
    path = os.pathsep.join([str(DISGUISE), *sys.path])
    variables = os.environ | {"X86_MODEL": model, "PYTHONPATH": path}
    command = [sys.executable, __file__, "--measure"]
    return list(map(float, subprocess.check_output(command, env=variables).split()))


if __name__ == "__main__":
    if "--measure" in sys.argv:
        measure()
    else:
        report, (avx2, *older) = Report("Older x86"), map(times_as, MODELS)
        for model, times in zip(MODELS[1:], older, strict=True):
            for name, ours, peer in zip(WORK, times, avx2, strict=True):
                report.add_times(f"{name}, {model}", ours, peer, "AVX2")
        report.print()
