"""The autotuner: against a longer sweep, against tinygrad's, on GPT-2, and reused by a new process.

python benchmarks/search.py sweep --device opencl --kernel softmax
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import Report, check, in_turns, seconds

import snuggrad as sg
from snuggrad.generators.families import default_configs
from snuggrad.nn import functional as F
from snuggrad.runtime.registry import get_device
from snuggrad.search import builders, choice, tune
from snuggrad.search.roofline import runs_on_host
from snuggrad.search.testbed import Testbed
from snuggrad.search.trials import Trials
from snuggrad.search.worker import WorkerLost
from snuggrad.search.workload import workloads_of

BUDGET = 10
LONGER = 5  # the sweep's time over the search's
KERNELS = ("transpose", "softmax", "matmul", "other")


def kernel_case(name, device):
    """A function and its arguments. Each gives one kernel, of another family than the others."""

    def zeros(*shape, dtype=sg.float32):
        return sg.zeros(shape, dtype=dtype, device=device.name)

    is_gpu = not runs_on_host(device)
    n = 4096 if is_gpu else 1024 if device.target.is_cpu else 256
    match name:
        case "transpose":
            return lambda x, y: x.T + y, [zeros(*[4096 if is_gpu else 1536] * 2) for _ in "xy"]
        case "softmax":
            return lambda x: F.softmax(x, axis=-1), [zeros(4 * n, 1000)]
        case "matmul":
            return sg.matmul, [zeros(*[min(n, 2048)] * 2) for _ in "ab"]
        case _ if device.target.has_mma:
            return sg.matmul, [zeros(*x, dtype=sg.bfloat16) for x in ((n, 768), (768, 2304))]
        case _:
            return lambda x: sg.cumulative_sum(x, axis=0), [zeros(32, 64 * n)]


def sweep_configs(trials, duration):
    """No beam and no cost model: legal configs at random, every other one near the best so far."""
    kernel, target, rng = trials.kernel, trials.testbed.target, random.Random(0)
    starts = default_configs(kernel, target)
    times, tried = {trials.default: min(trials.time_default(math.inf))}, {trials.default}

    def drawn():
        for _ in range(5000):
            is_near = rng.random() < 0.5
            config = rng.choice(sorted(times, key=times.get)[:3] if is_near else starts)
            knobs = list(config.CHOICES)
            knobs = rng.sample(knobs, rng.randint(1, 2)) if is_near else knobs
            config = dataclasses.replace(
                config, **{x: rng.choice(config.CHOICES[x]) for x in knobs}
            )
            if config not in tried and config.is_legal(kernel, target):
                tried.add(config)
                return [config]
        return []

    builders, until, jobs = trials.testbed.builders, time.monotonic() + duration, []
    while time.monotonic() < until:
        jobs += trials.submit([x for _ in range(builders.count - len(jobs)) for x in drawn()])
        if not jobs:  # there is no other config
            break
        builders.wait(jobs, until, None if builders.shares_cores else len(jobs) // 2 + 1)
        fresh, jobs = trials.collect(jobs), [job for job in jobs if not job.is_done]
        trials.compile_together(fresh, until + 2)
        for config in fresh:
            cutoff = 1.5 * min(times.values())
            with contextlib.suppress(WorkerLost):
                if time.monotonic() < until:
                    times[config] = trials.time_roughly(config, cutoff, until + 2) or math.inf
                if times.get(config, math.inf) < cutoff:
                    times[config] = min(
                        trials.time_interleaved([config], 3, until + 2, is_whole=False)[1]
                    )
    builders.abandon()
    leaders = [x for x in sorted(times, key=times.get)[:6] if times[x] < math.inf]
    finals = dict(zip(leaders, trials.time_interleaved(leaders, 9, math.inf)[1:], strict=True))
    leaders.sort(key=lambda x: statistics.median(finals[x]))
    return next(x for x in leaders if trials.is_right(x, math.inf)), len(times)


def sweep(report, device, options):
    """The sweep gets five times what the search took, which may be less than its budget."""
    with sg.config(cache=False), contextlib.closing(Testbed(device)) as testbed:
        for name in options.kernel or KERNELS:
            function, arguments = kernel_case(name, device)
            sg.realize(arguments)
            with choice.collecting_programs() as programs:
                sg.jit(function)(*arguments)
            plans = [x.plan for x in programs]
            start = time.monotonic()
            with contextlib.closing(Testbed(device)) as fresh:  # worker start-up is timed too
                (outcome,) = tune.tune(plans, fresh, options.seconds or BUDGET)
            took = time.monotonic() - start
            trials = Trials(
                outcome.kernel, workloads_of(plans, testbed.target)[outcome.kernel], testbed
            )
            found = outcome.config or trials.default
            swept, count = sweep_configs(trials, LONGER * took)
            if not trials.build([found], math.inf):  # the sweep has its code under another config
                digest = builders.build(trials.kernel, found, testbed.target, ()).digest
                found = next(x for x, built in trials.built.items() if built.digest == digest)
            default, ours, theirs = map(
                np.array, trials.time_interleaved([found, swept], 31, math.inf)
            )
            low, ratio, high = np.quantile(theirs / ours, [0.25, 0.5, 0.75])
            noise = (high - low) / 2
            report.add(
                f"{device.name}: {name}, {type(found).__name__}",
                f"{np.median(ours) * 1e3:.3f} ms ({len(outcome.history.ratios)} in {took:.1f} s)",
                f"{np.median(theirs) * 1e3:.3f} ms (a sweep of {count}), noise {noise:.2f}",
                ratio,
            )
            gain = np.median(default / ours)
            report.add("", "", f"{np.median(default) * 1e3:.3f} ms (the default)", gain)
            print(f"  search: {found}\n  sweep:  {swept}", file=sys.stderr)


def search_one_matmul(library, size, budget):
    """Runs in a process of its own, whose environment names the device and an empty cache."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    if library == "tinygrad":
        from tinygrad import Context, Device, Tensor, TinyJit

        x, y = Tensor(a).realize(), Tensor(b).realize()
        function, wait = TinyJit(lambda x, y: (x @ y).realize()), Device[Device.DEFAULT].synchronize
        searching = Context(BEAM=2)
    else:
        x, y = sg.asarray(a), sg.asarray(b)
        function, wait = sg.jit(sg.matmul, tune=budget), sg.synchronize
        searching = contextlib.nullcontext()

    def calls(count):
        return seconds(lambda: ([function(x, y) for _ in range(count)], wait())) / count

    with searching:
        took = calls(1)
        one = min(calls(1) for _ in range(3))
        check(f"{library}'s matmul", function(x, y).numpy()[:64], a[:64] @ b, 1e-4)
        (each,) = in_turns([lambda: calls(max(round(0.03 / one), 1))], 7)
    counts = sg.counters()
    print(json.dumps([took, each, counts.candidates_timed, counts.compiles]))


def bundled_driver():
    """Shows tinygrad the loader that pyopencl brings, and with it the `pocl` extra's driver."""
    bundled = Path(importlib.util.find_spec("pyopencl").origin).with_name(".libs")
    patterns = {"OPENCL_PATH": "libOpenCL*", "OCL_ICD_VENDORS": "libpocl*"}
    return {name: str(path) for name, glob in patterns.items() for path in bundled.glob(glob)}


def in_new_process(library, device, size, budget, folder):
    theirs = {"cpu": "CPU", "cuda": "CUDA", "opencl": "CL"}[device.partition(":")[0]]
    settings = {"SNUGGRAD_DEVICE": device, "SNUGGRAD_CACHE_DIR": folder, "SNUGGRAD_CACHE": "1"}
    settings |= {"DEV": os.environ.get("DEV", theirs), "CACHEDB": f"{folder}/tinygrad.db"}
    settings |= {"CUDA_CACHE_DISABLE": "1", "POCL_CACHE_DIR": f"{folder}/pocl"}
    if library == "tinygrad" and device.startswith("opencl") and runs_on_host(get_device(device)):
        settings |= bundled_driver()
    code = f"import search; search.search_one_matmul({library!r}, {size}, {budget})"
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]])
    environment = os.environ | settings | {"PYTHONPATH": path}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def tinygrad(report, device, options):
    """Our budget is a sixth of the time that tinygrad's BEAM=2 took, and 10 s at most.

    On the CPU, tinygrad needs clang.
    """
    size = options.size or (1024 if runs_on_host(device) else 4096)
    with tempfile.TemporaryDirectory() as folder:
        their_search, theirs, *_ = in_new_process("tinygrad", device.name, size, 0, folder)
        budget = options.seconds or min(BUDGET, their_search / 6)
        our_search, ours, timed, _ = in_new_process("snuggrad", device.name, size, budget, folder)
    report.add_times(f"{device.name}: matmul {size}³", ours, theirs, "tinygrad, BEAM=2")
    took = f"{our_search:.1f} s, {timed} timed"
    report.add("  the search", took, f"{their_search:.1f} s", their_search / our_search)


def gpt2(report, device, options):
    budget, model = options.seconds or 60, "openai-community/gpt2"
    command = [sys.executable, "-m", "snuggrad", "tune", model, "--json"]
    command += ["--seconds", str(budget), "--device", device.name]
    with tempfile.TemporaryDirectory() as folder:
        settings, start = os.environ | {"SNUGGRAD_CACHE_DIR": folder}, time.monotonic()
        first = json.loads(subprocess.check_output(command, env=settings))
        took = time.monotonic() - start
        second = json.loads(subprocess.check_output(command, env=settings))
    timed = f"{took:.1f} s, {first['candidates_timed']} timed"
    report.add(f"{device.name}: tuning GPT-2", timed)
    for x in second["programs"]:
        ours, theirs = (f"{x[key] * 1e3:.2f} ms" for key in ("after_seconds", "before_seconds"))
        peer = f"{theirs} (untuned), noise {x['noise']:.2f}"
        report.add(f"  {x['name']}", ours, peer, x["gain"])
    again = f"{second['candidates_timed']} timed, {second['compiles']} compiled"
    report.add("  the next process", again)


def measure(report, device, size, budget=BUDGET):
    """A search on one matmul: how long it takes, what it gains, and what the next process does."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    x, y = sg.asarray(a, device=device), sg.asarray(b, device=device)
    plain, tuned = sg.jit(sg.matmul), sg.jit(sg.matmul)

    def timer(function):
        return lambda: seconds(lambda: ([function(x, y) for _ in range(3)], sg.synchronize())) / 3

    with tempfile.TemporaryDirectory() as folder, sg.config(cache_dir=folder):
        plain(x, y)  # before there is any result for it to find
        runs = [in_new_process("snuggrad", device, size, budget, folder) for _ in "12"]
        check("the tuned matmul", tuned(x, y).numpy(), a @ b, 1e-4)
        times = in_turns([timer(tuned), timer(plain)], 21)
    first, second = ("{0:.1f} s, {2} timed, {3} compiled".format(*run) for run in runs)
    report.add_times(f"{device}: matmul {size}³ after a search", *times, "untuned")
    report.add("  the search", first)
    report.add("  the next process", second)


def reuse(report, device, options):
    size = options.size or (1024 if runs_on_host(device) else 4096)
    measure(report, device.name, size, options.seconds or BUDGET)


def main():
    parts = {part.__name__: part for part in (sweep, tinygrad, gpt2, reuse)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--kernel", action="append", choices=KERNELS, help="of the sweep, else all")
    parser.add_argument("--seconds", type=float, help="the search's budget, for a shorter trial")
    parser.add_argument("--size", type=int, help="of the matmuls, for a shorter trial")
    options = parser.parse_args()
    report = Report("The search")
    try:
        for name in options.parts:
            parts[name](report, get_device(options.device), options)
    finally:
        report.print()


if __name__ == "__main__":
    main()
