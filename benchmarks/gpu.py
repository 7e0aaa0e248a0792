"""An NVIDIA GPU, through CUDA and OpenCL, beside PyTorch: `python benchmarks/gpu.py`."""

import argparse
import tempfile

import gpt2
import gpu_kernels
import gpu_training
import search
import torch
from harness import Report, in_turns

import snuggrad as sg
from snuggrad.models.checkpoint import Checkpoint
from snuggrad.models.generation import Generator

PARTS = ("decoding", "kernels", "training", "search")


def measure_decoding(report, devices, name, tune):
    checkpoint, oracle = Checkpoint(name), gpt2.load_peer(name, device="cuda")
    for dtype in ("float32", "bfloat16"):
        peer, is_exact = gpt2.load_peer(name, getattr(torch, dtype), "cuda"), dtype == "float32"
        for device in devices:
            generator = Generator(checkpoint.load(getattr(sg, dtype), device), tune)
            error = gpt2.check_against(generator, oracle, 1e-4 if is_exact else 0.1, is_exact)
            report.add(
                f"{device}: GPT-2 {dtype} logits, largest error",
                f"{error:.1e}",
                target="1e-4" * is_exact,
            )
            steps = (lambda: gpt2.our_steps(generator), lambda: gpt2.peer_steps(peer))
            ours, theirs = in_turns([lambda s=s: gpt2.tokens_per_second(s()) for s in steps], 3)
            target = "1000 tokens/s" * (device == "cuda" and not is_exact)
            speeds = f"{ours:.0f} tokens/s", f"{theirs:.0f} (transformers)"
            report.add(f"{device}: GPT-2 {dtype} decoding", *speeds, ours / theirs, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cuda,opencl")
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--model", help="GPT-2's folder or id; without it, seeded random weights")
    parser.add_argument("--tune", type=float, default=0, help="seconds of search for each program")
    parser.add_argument("--compile", action="store_true", help="train with torch.compile too")
    options = parser.parse_args()
    devices, parts = options.devices.split(","), options.parts.split(",")
    report = Report(torch.cuda.get_device_name())
    torch.backends.cuda.matmul.allow_tf32 = False
    try:
        if "decoding" in parts:
            with tempfile.TemporaryDirectory() as folder:
                name = options.model or gpt2.save_random(folder)
                measure_decoding(report, devices, name, options.tune)
        for device in devices if "kernels" in parts else ():
            gpu_kernels.measure(report, device, options.tune)
        if "training" in parts:
            gpu_training.measure(report, options.tune, options.compile)
        if "search" in parts:
            search.measure(report, devices[0], 4096)
    finally:
        report.print()


if __name__ == "__main__":
    main()
