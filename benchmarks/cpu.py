"""The CPU beside PyTorch and transformers: `python benchmarks/cpu.py`."""

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import sys
import time

import numpy as np
from harness import Report, check, in_turns, seconds

MODEL = "openai-community/gpt2"

# Each work is a function of an array library and its inputs, with the inputs' shapes and a target.
WORKS = {
    "matmul 1024³": ("matmul", [(1024, 1024), (1024, 1024)], "0.8"),
    "matmul 1x768 @ 768x50257": ("matmul", [(1, 768), (768, 50257)], ""),
    "softmax 4096x1024": ("softmax", [(4096, 1024)], ""),
    "layer norm + GELU 4096x1024": ("norm_gelu", [(4096, 1024)], ""),
}


def function_of(kind, functional):
    return {
        "matmul": lambda a, b: a @ b,
        "softmax": lambda x: functional.softmax(x, -1),
        "norm_gelu": lambda x: functional.gelu(
            functional.layer_norm(x, x.shape[-1:]), approximate="tanh"
        ),
    }[kind]


def inputs_of(shapes):
    return [np.random.default_rng(n).standard_normal(s, np.float32) for n, s in enumerate(shapes)]


def best_of_a_few(function):
    """Ends with a pause, so that threads which still spin do not slow the next in turn."""
    best = min(seconds(function) for _ in range(5))
    time.sleep(0.25)
    return best


def next_work(connection):
    with contextlib.suppress(EOFError):  # the benchmark is over
        return connection.recv()


def serve_pytorch(connection, settings):
    """PyTorch runs in processes of its own, since its threads would compete with ours."""
    os.environ.update(settings)
    import gpt2
    import torch

    model = gpt2.load_peer(MODEL)
    while work := next_work(connection):
        if work == "decode":
            connection.send(gpt2.tokens_per_second(gpt2.peer_steps(model)))
        else:
            function = function_of(WORKS[work][0], torch.nn.functional)
            inputs = [torch.from_numpy(x) for x in inputs_of(WORKS[work][1])]
            connection.send(best_of_a_few(lambda: function(*inputs)))


def start_peers():
    """With and without bound threads. The faster counts."""
    context, connections = multiprocessing.get_context("spawn"), []
    for settings in ({}, {"OMP_PROC_BIND": "true"}):
        ours, theirs = context.Pipe()
        context.Process(target=serve_pytorch, args=(theirs, settings), daemon=True).start()
        connections.append(ours)
    return lambda work: [lambda c=c: c.send(work) or c.recv() for c in connections]


def measure_process(report):
    """The command as a user runs it, the second time."""
    command = [sys.executable, "-m", "snuggrad", "generate", "--temperature", "0"]
    subprocess.run(command, capture_output=True, check=True)
    firsts, peaks = [], []
    for _ in range(5):
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        process.stdout.read(1)
        firsts.append(time.perf_counter() - start)
        process.stdout.read()
        assert b" 0 compiled" in process.stderr.read()
        peaks.append(os.wait4(process.pid, 0)[2].ru_maxrss * 1024)
    weights = 124_439_808 * 4
    report.add("GPT-2 first token, warm cache", f"{np.median(firsts):.2f} s", target="3 s")
    report.add(
        "GPT-2 peak RSS beyond its weights",
        f"{(max(peaks) - weights) / 1e6:.0f} MB",
        target="250 MB",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", type=float, default=0, help="seconds of search for each program")
    tune, report = parser.parse_args().tune, Report("CPU, float32")
    measure_process(report)  # first, since a child's peak RSS starts from its parent's

    import gpt2
    import search
    import torch

    import snuggrad as sg
    from snuggrad.models.checkpoint import Checkpoint
    from snuggrad.models.generation import Generator

    sg.set_defaults(device="cpu")
    peers = start_peers()
    generator = Generator(Checkpoint(MODEL).load(sg.float32, "cpu"), tune)
    error = gpt2.check_against(generator, gpt2.load_peer(MODEL), 1e-4)
    report.add("GPT-2 logits, largest error", f"{error:.1e}", target="1e-4")
    ours, *theirs = in_turns(
        [lambda: gpt2.tokens_per_second(gpt2.our_steps(generator)), *peers("decode")], 5
    )
    best = max(theirs)
    report.add(
        "GPT-2 decoding", f"{ours:.1f} tokens/s", f"{best:.1f} (transformers)", ours / best, "1.5"
    )
    for work, (kind, shapes, target) in WORKS.items():
        arrays, function = inputs_of(shapes), sg.jit(function_of(kind, sg.nn.functional), tune=tune)
        inputs = [sg.asarray(x) for x in arrays]
        expected = function_of(kind, torch.nn.functional)(
            *(torch.from_numpy(x).double() for x in arrays)
        )
        check(work, function(*inputs).numpy(), expected, 1e-5)
        ours, *theirs = in_turns(
            [lambda: best_of_a_few(lambda: function(*inputs)), *peers(work)], 7
        )
        report.add_times(work, ours, min(theirs), "PyTorch", target)
    search.measure(report, "cpu", 1024)
    report.print()


if __name__ == "__main__":
    main()
