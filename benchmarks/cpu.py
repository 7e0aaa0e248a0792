"""The CPU beside PyTorch, NumPy and transformers: `python benchmarks/cpu.py [PART ...]`.

Training is in training.py, and the CPU's OpenCL driver in pocl.py.
"""

import collections
import os
import statistics
import subprocess
import sys
import time

import numpy as np
import workloads
from harness import Report, chosen_parts, in_turns
from processes import Contender, Field, pytorch

MODEL = "openai-community/gpt2"
PROMPT, TOKENS = [464, 3616, 286, 1204, 318], 32

# M, K, N, and which operands are stored transposed.
PRODUCTS = [
    (1024, 1024, 1024, "nn"),
    # GPT-2 on 512 tokens, with an eighth of its vocabulary
    *[(512, 768, 2304, "nn"), (512, 768, 3072, "nn"), (512, 3072, 768, "nn")],
    (512, 768, 6282, "nt"),
    # MiniLM on 8 x 128 tokens
    *[(1024, 384, 384, "nt"), (1024, 384, 1536, "nt"), (1024, 1536, 384, "nt")],
    # Ragged
    *[(333, 777, 555, "nn"), (1001, 65, 1999, "nt"), (127, 3001, 511, "tn")],
]
SKINNY = [
    (1, 768, 50257, "nn"),
    (8, 768, 3072, "nn"),
    (32, 2048, 2048, "nt"),
    (4096, 512, 10, "nt"),
]
# Batch, input channels, image size, output channels, kernel size, stride, groups.
CONVOLUTIONS = {
    "conv 3x3, 1x64x56x56 to 64": (1, 64, 56, 64),
    "conv 3x3, 8x256x14x14 to 256": (8, 256, 14, 256),
    "conv 7x7 by 2, 4x3x224x224 to 64": (4, 3, 224, 64, 7, 2),
    "conv 3x3 in 32 groups, 4x256x28x28": (4, 256, 28, 256, 3, 1, 32),
    "conv 3x3 depthwise, 4x144x56x56": (4, 144, 56, 144, 3, 1, 144),
}


def compare_products(field, products):
    return [
        field.compare(f"matmul {m}x{k}x{n} {layout}", workloads.matmul, m, k, n, layout, rounds=3)
        for m, k, n, layout in products
    ]


def matmul(report, tune):
    field = Field(report, [*pytorch(), Contender("numpy")], tune)
    ratios = zip(*compare_products(field, PRODUCTS), strict=True)
    for label, column in zip(field.labels("their geometric mean"), ratios, strict=True):
        report.add(label, "", ratio=statistics.geometric_mean(column))


def skinny(report, tune):
    compare_products(Field(report, [*pytorch(), Contender("numpy")], tune), SKINNY)


def rows(report, tune):
    field = Field(report, pytorch(), tune)
    field.compare("softmax 4096x1024", workloads.softmax, 4096, 1024)
    field.compare("layer norm + GELU 4096x1024", workloads.norm_gelu, 4096, 1024)


def conv(report, tune):
    field = Field(report, pytorch(), tune)
    for name, sizes in CONVOLUTIONS.items():
        field.compare(name, workloads.conv, *sizes)
    for kind in ("max", "avg"):
        field.compare(f"{kind} pool 3x3 by 2, 4x64x112x112", workloads.pool, kind, 4, 64, 112, 112)


def resnet(report, tune):
    field, shapes = Field(report, pytorch(), tune), workloads.resnet_shapes(50)
    field.compare("ResNet-50, batch 16", workloads.resnet, 50, shapes, 16, rounds=3)


def ten_calls(library, work, *arguments):
    """So that both samples are about as long, and neither has more chances to dodge the noise."""
    run = work(library, *arguments)
    return lambda: collections.deque((run() for _ in range(10)), maxlen=1)[0]


def scaling(report, tune):
    """Ten times the batch should cost at most eleven times the time."""
    small, large = (Contender("snuggrad", SNUGGRAD_DEVICE="cpu") for _ in range(2))
    shapes = workloads.resnet_shapes(18)
    for name, work, arguments in [
        ("matmul 256x1024x1024", workloads.matmul, lambda n: (256 * n, 1024, 1024)),
        ("conv 3x3, 2x64x56x56", workloads.conv, lambda n: (2 * n, 64, 56, 64)),
        ("ResNet-18, batch 2", workloads.resnet, lambda n: (18, shapes, 2 * n)),
    ]:
        small.prepare(ten_calls, work, *arguments(1))
        large.prepare(work, *arguments(10))
        apart, together = in_turns([small.sample, large.sample], 5)
        report.add(f"ten times {name}", f"{10 * together / apart:.1f} times as long")


def threads(report, tune):
    """More threads than cores should cost little."""
    many = str(8 * os.cpu_count())
    settings = [{}, {"SNUGGRAD_THREADS": many}]
    both = [Contender("snuggrad", SNUGGRAD_DEVICE="cpu", **x) for x in settings]
    for contender in both:
        contender.prepare(workloads.resnet, 18, workloads.resnet_shapes(18), 1)
    usual, crowded = in_turns([contender.sample for contender in both], 7)
    report.add_times(f"ResNet-18 on {many} threads", crowded, usual, "a thread for each core")


def greedy_tokens(library):
    """The clock also counts the prompt, which adds about one token's time to either."""
    if library == "torch":
        import gpt2

        model = gpt2.load_peer(MODEL)
        assert gpt2.PROMPT == PROMPT
        return lambda: np.fromiter(gpt2.peer_steps(model), float, TOKENS)
    import snuggrad as sg

    model = sg.models.load(MODEL, sg.float32, device="cpu")
    steps = workloads.greedy(model, PROMPT, TOKENS, workloads.tune_seconds())
    return lambda: np.fromiter(steps(), float)


def decoding(report, tune):
    field, name = Field(report, pytorch(), tune), f"GPT-2, {TOKENS} tokens, beside transformers"
    field.compare(name, greedy_tokens, tolerance=0, rounds=3)


def process(report, tune):
    """The command as a user runs it, the second time."""
    command = [sys.executable, "-m", "snuggrad", "generate", "--model", MODEL, "--temperature", "0"]
    subprocess.run(command, capture_output=True, check=True)
    firsts, peaks = [], []
    for _ in range(3):
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        child.stdout.read(1)
        firsts.append(time.perf_counter() - start)
        child.stdout.read()
        assert b" 0 compiled" in child.stderr.read()
        peaks.append(os.wait4(child.pid, 0)[2].ru_maxrss * 1024)
    beyond = (max(peaks) - 124_439_808 * 4) / 1e6
    report.add("GPT-2 first token, warm cache", f"{statistics.median(firsts):.2f} s")
    report.add("GPT-2 peak RSS beyond its weights", f"{beyond:.0f} MB")


def search(report, tune):
    import search

    search.measure(report, "cpu", 1024)


if __name__ == "__main__":
    report = Report("CPU, float32")
    # The process comes first, since a child's peak RSS starts from its parent's.
    everything = [process, decoding, matmul, skinny, rows, conv, resnet, scaling, threads, search]
    parts, tune = chosen_parts(__doc__, everything)
    for part in parts:
        part(report, tune)
    report.print()
