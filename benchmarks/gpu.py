"""An NVIDIA GPU, through CUDA and OpenCL, beside PyTorch: `python benchmarks/gpu.py`."""

import argparse
import tempfile

import gpt2
import search
import torch
from harness import Report, check, in_turns, seconds

import snuggrad as sg
from snuggrad.models.checkpoint import Checkpoint
from snuggrad.models.generation import Generator

CALLS = 20  # back to back in one sample, so that the device never waits for the host

# A function of a `functional` module and the inputs, their shapes, and their dtype.
WORKS = {
    "matmul 4096³ float32": (lambda F, a, b: a @ b, [(4096, 4096)] * 2, "float32"),
    "matmul 4096³ bf16": (lambda F, a, b: a @ b, [(4096, 4096)] * 2, "bfloat16"),
    "matrix-vector 14336x4096 bf16": (lambda F, a, b: a @ b, [(14336, 4096), (4096,)], "bfloat16"),
    "softmax 16384x4096 bf16": (lambda F, x: F.softmax(x, -1), [(16384, 4096)], "bfloat16"),
    "layer norm + GELU 16384x4096 bf16": (
        lambda F, x: F.gelu(F.layer_norm(x, x.shape[-1:]), approximate="tanh"),
        [(16384, 4096)],
        "bfloat16",
    ),
}


def timer(function, synchronize):
    def calls():
        for _ in range(CALLS):
            function()
        synchronize()

    return lambda: seconds(calls) / CALLS


def measure_kernel(report, work, device, tune):
    function, shapes, dtype = WORKS[work]
    theirs = [torch.randn(shape, device="cuda").to(getattr(torch, dtype)) for shape in shapes]
    ours = [
        sg.asarray(x.float().cpu().numpy(), dtype=getattr(sg, dtype), device=device) for x in theirs
    ]
    jitted = sg.jit(lambda *inputs: function(sg.nn.functional, *inputs), tune=tune)
    expected = function(torch.nn.functional, *(x.double() for x in theirs)).cpu()
    check(work, jitted(*ours).numpy(), expected, 1e-5 if dtype == "float32" else 2e-2)
    timers = [
        timer(lambda: jitted(*ours), sg.synchronize),
        timer(lambda: function(torch.nn.functional, *theirs), torch.cuda.synchronize),
    ]
    report.add_times(f"{device}: {work}", *in_turns(timers, 5), "PyTorch")


def measure_gpt2(report, devices, name, tune):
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
            steps = (lambda g=generator: gpt2.our_steps(g), lambda p=peer: gpt2.peer_steps(p))
            ours, theirs = in_turns([lambda s=s: gpt2.tokens_per_second(s()) for s in steps], 3)
            target = "1000 tokens/s" * (device == "cuda" and not is_exact)
            speeds = f"{ours:.0f} tokens/s", f"{theirs:.0f} (transformers)"
            report.add(f"{device}: GPT-2 {dtype} decoding", *speeds, ours / theirs, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cuda,opencl")
    parser.add_argument("--model", help="GPT-2's folder or id; without it, seeded random weights")
    parser.add_argument("--tune", type=float, default=0, help="seconds of search for each program")
    options = parser.parse_args()
    devices, report = options.devices.split(","), Report(torch.cuda.get_device_name())
    torch.backends.cuda.matmul.allow_tf32 = False
    try:
        with tempfile.TemporaryDirectory() as folder:
            measure_gpt2(report, devices, options.model or gpt2.save_random(folder), options.tune)
        for device in devices:
            for work in WORKS:
                measure_kernel(report, work, device, options.tune)
            search.measure(report, device, 4096)
    finally:
        report.print()


if __name__ == "__main__":
    main()
