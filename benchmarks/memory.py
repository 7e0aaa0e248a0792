"""The memory planner: its packing, its arenas, and its peaks beside what is then measured.

python benchmarks/memory.py [packing] [arenas] [peaks] [replay] [--device cpu]

`packing` reads the public problems in ../shared/packing, or where PACKING_PROBLEMS says.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import gc
import multiprocessing
import os
import statistics
import time
from pathlib import Path

import numpy as np
from harness import Report, in_turns, seconds

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.cli.pack import read_problem
from snuggrad.core.units import format_bytes
from snuggrad.models import GPT2, GPT2Config, ResNet
from snuggrad.nn import functional as F
from snuggrad.planning.lifetime import height, lower_bound
from snuggrad.planning.pack import pack
from snuggrad.runtime.registry import get_device

PUBLIC = Path(os.environ.get("PACKING_PROBLEMS") or Path(__file__).parents[2] / "shared/packing")
# The better of greedy by size and tinygrad's TLSF, as a ratio to the lower bound.
BASELINES = {
    "resnet50": 1.003,
    "tiny_bert": 1.001,
    "bert_large": 1.000,
    "pangu_2.6B": 1.033,
    "G_1": 1.004,
    "Y_1": 1.004,
}
SMALL_GPT = GPT2Config(vocab_size=256, n_positions=256, n_embd=256, n_layer=4, n_head=4)
FULL_GPT = GPT2Config(vocab_size=50304)


def gpt_training(config=SMALL_GPT, batch=16, is_mixed=False, clips=False):
    sg.random.seed(0)
    model = GPT2(config)
    optimizer = optim.AdamW(model.parameters(), lr=3e-4)
    tokens = np.random.default_rng(0).integers(0, 256, (batch, config.n_positions + 1))

    def step(x, y):
        with sg.autocast(sg.bfloat16) if is_mixed else contextlib.nullcontext():
            loss = model.loss(x, y)
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step, (sg.asarray(tokens[:, :-1]), sg.asarray(tokens[:, 1:]))


def resnet_training():
    sg.random.seed(0)
    model = ResNet(18)
    optimizer = optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step, (sg.random.normal((16, 3, 224, 224)), sg.arange(16))


def inference(model, x):
    model.eval()

    def forward(x):
        with sg.no_grad():
            return model(x)

    return forward, (x,)


def packing(report):
    if not PUBLIC.is_dir():
        report.add(f"packing: skipped, as there is no {PUBLIC}", "")
        return

    def solved(path, limit):
        buffers, start = read_problem(path).buffers, time.perf_counter()
        top = height(buffers, pack(buffers, limit))
        return top / lower_bound(buffers), time.perf_counter() - start

    small = [solved(path, 10)[0] for path in PUBLIC.glob("omnimalloc-small/*.csv")]
    report.add("small problems solved optimally", f"{small.count(1)} of {len(small)}")
    hard = [solved(path, 10)[0] for path in sorted(PUBLIC.glob("minimalloc/*.csv"))]
    mean = f"{statistics.mean(hard):.3f} x bound ({min(hard):.3f} to {max(hard):.3f})"
    report.add("MiniMalloc, 10 s each", mean)
    for path in sorted(PUBLIC.glob("idealloc-*/*.csv")):
        (ratio, taken), peer = solved(path, 2), BASELINES[path.stem]
        ours = f"{ratio:.4f} x bound, {taken:.1f} s"
        report.add(path.stem, ours, f"{peer:.3f} x (baseline)", peer / ratio)


def arenas(report):
    def add(name, function, arguments, memory=None, target=None):
        start = time.perf_counter()
        plan = sg.jit(function, memory=memory).plan(*arguments, target=target)
        ours = f"{format_bytes(plan.arena_bytes)}, planned in {time.perf_counter() - start:.1f} s"
        bound = plan.lower_bound_bytes
        report.add(name, ours, f"{format_bytes(bound)} (bound)", bound / plan.arena_bytes)

    with sg.config(device="meta"):
        add("GPT-2 forward", *inference(GPT2(FULL_GPT), sg.zeros((1, 1024), dtype=sg.int64)))
        add("ResNet-50 forward", *inference(ResNet(50), sg.zeros((1, 3, 224, 224))))
        add("small GPT step", *gpt_training())
        add("ResNet-18 step", *resnet_training())
        for memory, clips in [(None, False), ("3GB", False), ("3GB", True), ("2.5GB", False)]:
            name = f"GPT-2 step for an H100, memory={memory}{', clipped' if clips else ''}"
            add(name, *gpt_training(FULL_GPT, 8, True, clips), memory, "h100")


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)  # PoCL's buffers come from malloc, which keeps what is freed
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def driver_bytes():
    """OpenCL has no such figure, but on an NVIDIA GPU CUDA's covers it too."""
    from cuda.bindings import driver

    sg.synchronize()
    sg.synchronize("cuda")
    with get_device("cuda").queue:
        _, free, total = driver.cuMemGetInfo()
    return total - free


def measured_peak(device, is_training):
    """The plan's figure, the allocator's, and what goes back to the system after the job."""
    sg.set_defaults(device=device)
    target = get_device().target
    is_nvidia = "NVIDIA" in target.name and get_device("cuda")
    if is_training and target.has_mma:
        function, arguments = gpt_training(FULL_GPT, 8, is_mixed=True)
    elif is_training:
        function, arguments = gpt_training(dataclasses.replace(SMALL_GPT, n_layer=2), 16)
    else:
        model = GPT2(FULL_GPT if is_nvidia else SMALL_GPT)
        function, arguments = inference(model, sg.zeros((16, 256), dtype=sg.int64))
        del model
    step = sg.jit(function)
    planned = step.plan(*arguments).peak_bytes
    step(*arguments)
    sg.memory.release_cache()
    sg.memory.reset_peak()
    result, outside = step(*arguments), driver_bytes if is_nvidia else resident_bytes
    sg.synchronize()
    peak, during = sg.memory.stats().peak_bytes, outside()
    del function, arguments, step, result
    gc.collect()
    sg.memory.release_cache()
    return planned, peak, during - outside(), "driver" if is_nvidia else "RSS"


def peaks(report):
    for name in ("inference", "training"):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            job = get_device().name, name == "training"
            planned, peak, outside, source = fresh.apply(measured_peak, job)
        for theirs, who in [(peak, "allocator"), (outside, source)]:
            ours, peer = f"{planned / 1e6:.1f} MB", f"{theirs / 1e6:.1f} MB ({who})"
            report.add(f"planned peak, GPT {name}", ours, peer, theirs / planned)


def replay(report):
    function, x = sg.jit(lambda x: x + 1), sg.asarray(np.ones(4, np.float32))

    def many():
        for _ in range(2000):
            function(x)

    (taken,) = in_turns([lambda: seconds(many) / 2000], 15)
    report.add("replay of one kernel", f"{taken * 1e6:.1f} µs")


def main():
    parts = {part.__name__: part for part in (packing, arenas, peaks, replay)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    sg.set_defaults(device=options.device, cache=False)  # or plans would come from the disk
    report = Report(f"Memory planning on {options.device}")
    for name in options.parts:
        parts[name](report)
    report.print()


if __name__ == "__main__":
    main()
