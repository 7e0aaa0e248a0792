"""Array functions on the CPU against PyTorch, and the cost of building one lazy operation."""

import timeit

import numpy as np
import torch
from harness import Report, check, in_turns, seconds

import snuggrad as sg

SIZE = 1 << 21


def building(report):
    names = {"a": sg.asarray(np.ones(4, np.float32)), "t": torch.ones(4)}
    for ours, peer in (("a + a", "t + t"), ("a * 2.0", "t * 2.0"), ("2.0 * a", "2.0 * t")):
        timers = [timeit.Timer(code, globals=names) for code in (ours, peer)]
        mine, theirs = in_turns([lambda t=t: t.timeit(1000) / 1000 for t in timers], 31)
        eager = f"{theirs * 1e6:.2f} µs (PyTorch, computed)"
        report.add(f"build {ours}", f"{mine * 1e6:.2f} µs", eager, theirs / mine)


def compare(report, work, ours, peer):
    def run():
        sg.realize(ours())
        sg.synchronize()

    report.add_times(work, *in_turns([lambda: seconds(run), lambda: seconds(peer)], 9), "PyTorch")


def main():
    sg.set_defaults(device="cpu")
    report = Report(f"Arrays of {SIZE:,} float32")
    building(report)
    data = np.random.default_rng(0).uniform(0.1, 9, SIZE).astype(np.float32)
    x, t = sg.asarray(data), torch.from_numpy(data)
    functions = {
        name: lambda xp, x, name=name: getattr(xp, name)(x)
        for name in ("exp", "expm1", "log", "log1p", "log2", "sin", "cos", "tanh", "erf")
    }
    functions["pow"] = lambda xp, x: x**x
    functions["read by a mask"] = lambda xp, x: x[x > 5]
    for name, function in functions.items():
        check(name, function(sg, x), function(torch, t), 1e-6)
        compare(report, name, lambda: function(sg, x), lambda: function(torch, t))
    compare(report, "uniform", lambda: sg.random.uniform(SIZE), lambda: torch.rand(SIZE))
    compare(report, "normal", lambda: sg.random.normal(SIZE), lambda: torch.randn(SIZE))
    report.print()


if __name__ == "__main__":
    main()
