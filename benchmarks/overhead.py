"""The cost of Python around the kernels, and how it grows with the size of a graph."""

import argparse
import functools
import os
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np
import torch
from harness import Report, in_turns, seconds

import snuggrad as sg
from snuggrad import optim
from snuggrad.models import GPT2, GPT2Config

CALLS = 500
FASTEST_CALL = """
import sys, timeit, numpy as np, snuggrad as sg
x, jitted = sg.asarray(np.ones(4, np.float32), device="cpu"), sg.jit(lambda x: x + x)
print(min(timeit.repeat(sys.argv[1], number=100, repeat=1000, globals=globals())) / 100)
"""


def per_call(report):
    ones = np.ones(4, np.float32)
    x, peer, jitted = sg.asarray(ones), torch.tensor(ones), sg.jit(lambda x: x + x)
    assert jitted(x).tolist() == (x + x).tolist() == (peer + peer).tolist()
    works = [
        ("building one lazy op", lambda: x + x),
        ("computing one tiny op", lambda: sg.realize(x + x)),
        ("replaying a one-kernel jit", lambda: jitted(x)),
    ]
    for name, work in works:
        timers = [lambda f=f: timeit.timeit(f, number=CALLS) for f in (work, lambda: peer + peer)]
        ours, theirs = (total / CALLS * 1e6 for total in in_turns(timers, rounds=40))
        report.add(name, f"{ours:.1f} µs", f"{theirs:.1f} µs (PyTorch)", theirs / ours)


def fastest_call(checkout, statement):
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    command = [sys.executable, "-c", FASTEST_CALL, statement]
    return float(subprocess.check_output(command, env=environment))


def beside_checkout(report, other):
    for statement in ("sg.realize(x + x)", "jitted(x)"):
        checkouts = Path(__file__).parents[1], other
        timers = [functools.partial(fastest_call, x, statement) for x in checkouts]
        ours, theirs = (x * 1e6 for x in in_turns(timers, rounds=7))
        report.add(statement, f"{ours:.1f} µs", f"{theirs:.1f} µs ({other})", theirs / ours)


def first_step(layers):
    """Capture, planning and linking. Every layer has the same kernels, so they compile once."""
    model = GPT2(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=layers, n_head=2))
    optimizer, tokens = optim.AdamW(model.parameters()), sg.asarray(np.arange(32).reshape(2, 16))

    @sg.jit
    def step():
        loss = model.loss(tokens, tokens)
        loss.backward()
        optimizer.step()
        return loss

    return seconds(lambda: step().item())


def growth(report):
    first_step(2)
    few, many = first_step(12), first_step(120)
    report.add("first training step, 12 layers", f"{few:.1f} s")
    report.add("the same, 120 layers", f"{many:.1f} s", "ten times that", 10 * few / many)

    def chain():
        x = sg.zeros(4)
        for _ in range(100_000):
            x = x + 1
        assert x.tolist() == [100_000] * 4

    report.add("100,000 lazy additions", f"{seconds(chain):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, help="the root of a checkout to compare with")
    other = parser.parse_args().other
    sg.set_defaults(device="cpu")
    report = Report("Overhead on the CPU")
    per_call(report)
    if other:
        beside_checkout(report, other)
    growth(report)
    report.print()
