"""The allocator: its speed, whether replays leak, and whether it counts as the driver does.

Run: python benchmarks/allocator.py [--device cuda]. The peer is PyTorch.
"""

import argparse
import gc
import os
import sys

import numpy as np
import torch
from harness import Report, in_turns, seconds

import snuggrad as sg
from snuggrad.core.dtypes import uint8
from snuggrad.core.units import format_bytes
from snuggrad.runtime.buffer import Buffer
from snuggrad.runtime.registry import get_device

MB = 10**6
CALLS = 2000
GPT2_LAYER = [768 * n for n in (2304, 768, 3072, 3072)] + [768] * 6 + [2304, 3072]
GPT2 = [50257 * 768, 1024 * 768, *GPT2_LAYER * 12]


def per_call(function):
    def many():
        for _ in range(CALLS):
            function()

    return lambda: seconds(many) / CALLS


def held():
    stats = sg.memory.stats()
    return stats.used_bytes + stats.cached_bytes


def speed(report, device, peer):
    for cached in (0, 100_000):
        sizes = np.random.default_rng(0).integers(1, 4000, cached).tolist()
        [Buffer(device, size, uint8) for size in sizes]
        for size in (1000, MB):
            ours, theirs = in_turns(
                [
                    per_call(lambda: Buffer(device, size, uint8)),
                    per_call(lambda: torch.empty(size, dtype=torch.uint8, device=peer)),
                ],
                rounds=15,
            )
            report.add(
                f"take and release {format_bytes(size)}, {cached:,} blocks cached",
                f"{ours * 1e6:.2f} µs",
                f"{theirs * 1e6:.2f} µs (torch.empty)",
                theirs / ours,
            )
    sg.memory.release_cache()


def growing_sizes(report):
    sg.memory.reset_peak()
    for size in range(1, 201):
        sg.Buffer(size * MB, sg.uint8)
    peak = format_bytes(sg.memory.stats().peak_bytes)
    report.add("most held for 1, 2, ... 200 MB in turn", peak)
    sg.memory.release_cache()


def leaks(report):
    step = sg.jit(lambda x: sg.tanh(x @ x @ x @ x))

    def replay(x, count):
        for _ in range(count):
            x = step(x)
        x.numpy()
        gc.collect()
        with open("/proc/self/statm") as status:
            resident = int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return x, (held(), resident, sys.getallocatedblocks(), len(os.listdir("/proc/self/fd")))

    x, before = replay(sg.asarray(np.eye(16, dtype=np.float32)), 5000)
    x, after = replay(x, 100_000)
    names = "device bytes", "resident host bytes", "Python objects", "open files"
    for name, first, last in zip(names, before, after, strict=True):
        report.add(f"growth over 100,000 replays: {name}", f"{last - first:,}")


def against_the_driver(report):
    """OpenCL has no such figure, but on an NVIDIA GPU CUDA's covers it too."""

    def driver():
        sg.synchronize()
        free, total = torch.cuda.mem_get_info()
        return total - free

    random = np.random.default_rng(0)
    mixed = (10 ** random.uniform(1, 7.5, 2000)).astype(int).tolist()
    for name, sizes in [("GPT-2's weights", GPT2), ("2,000 sizes from 40 B to 126 MB", mixed)]:
        sg.memory.release_cache()
        context = driver() - held()
        buffers = [sg.Buffer(size) for size in sizes]
        for stage in (name, "the same, every third freed"):
            ours, theirs = held(), driver() - context
            peer = f"{format_bytes(theirs)} (driver)"
            report.add(f"held: {stage}", format_bytes(ours), peer, ours / theirs)
            del buffers[::3]
            sg.memory.release_cache()
        del buffers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    sg.set_defaults(device=parser.parse_args().device)
    device = get_device()
    is_nvidia = "NVIDIA" in device.target.name and torch.cuda.is_available()
    report = Report(f"Allocator on {device.name}: {device.target.name}")
    speed(report, device, torch.device("cuda" if is_nvidia else "cpu"))
    growing_sizes(report)
    leaks(report)
    if is_nvidia:
        against_the_driver(report)
    report.print()


if __name__ == "__main__":
    main()
