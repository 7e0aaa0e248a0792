"""FlashAttention beside PyTorch's: `python benchmarks/attention.py [--device cuda] [WORD ...]`.

Only the workloads whose names have one of the words are run.
"""

import argparse
import time
from dataclasses import dataclass

import numpy as np
import torch
from harness import Report, check, in_turns, seconds

import snuggrad as sg


@dataclass(frozen=True)
class Work:
    shape: tuple[int, int, int, int]  # batch, heads, queries, features
    dtype: str = "float32"
    keys: int = 0  # if not as many as the queries
    key_heads: int = 0
    is_causal: bool = False
    is_padded: bool = False  # a boolean mask hides the last few keys of each text
    window: int = 0  # a causal mask that is made of `arange`, and shows each query so many keys
    has_gradients: bool = False  # then both passes are timed together

    @property
    def name(self):
        words = [
            "causal" if self.is_causal else "",
            "padded" if self.is_padded else "",
            f"window {self.window}" if self.window else "",
            "x".join(map(str, self.shape)),
            self.dtype,
            f"against {self.key_heads or self.shape[1]}x{self.keys}" if self.keys else "",
            "with gradients" if self.has_gradients else "",
        ]
        return " ".join(filter(None, words))


ON_CPUS = [
    Work((1, 12, 1024, 64), is_causal=True),
    Work((1, 12, 1024, 64), is_causal=True, has_gradients=True),
    Work((16, 4, 256, 64), is_causal=True, has_gradients=True),
    Work((8, 12, 128, 32), is_padded=True),
    Work((1, 12, 1024, 64), window=128),
    Work((1, 12, 1024, 64), window=128, has_gradients=True),
    Work((1, 12, 197, 64)),
    Work((1, 12, 1, 64), keys=1024),
    Work((16, 12, 1, 64), keys=1024),
    Work((1, 9, 1, 64), "bfloat16", keys=4096, key_heads=3),
]
ON_GPUS = [
    Work((4, 16, 4096, 128), "bfloat16", is_causal=True),
    Work((4, 16, 4096, 128), "bfloat16", is_causal=True, has_gradients=True),
    Work((32, 12, 512, 64), "bfloat16", is_padded=True),
    Work((32, 12, 512, 64), "bfloat16", is_padded=True, has_gradients=True),
    Work((4, 16, 4096, 128), "bfloat16", window=1024),
    Work((4, 16, 4096, 128), "bfloat16", window=1024, has_gradients=True),
    Work((8, 12, 1024, 64), is_causal=True),
    Work((8, 12, 1024, 64), is_causal=True, has_gradients=True),
    Work((32, 32, 1, 128), "bfloat16", keys=2048, key_heads=8),
    Work((1, 32, 1, 128), "bfloat16", keys=32768, key_heads=8),
]


def arrays_of(work):
    """The result's gradient, the query, the key and the value, and the mask or None."""
    batch, heads, queries, features = work.shape
    keys, random = work.keys or queries, np.random.default_rng(0)
    shapes = [work.shape] * 2 + [(batch, work.key_heads or heads, keys, features)] * 2
    lengths = random.integers(keys * 7 // 8, keys + 1, (batch, 1, 1, 1))
    mask = np.arange(keys) < lengths if work.is_padded else None
    return [random.standard_normal(shape, np.float32) for shape in shapes], mask


def attend(library, work, mask, *inputs):
    if work.window:
        places = library.arange(work.shape[2], device=inputs[0].device)
        mask = (places <= places[:, None]) & (places > places[:, None] - work.window)
    return library.nn.functional.scaled_dot_product_attention(
        *inputs, mask, is_causal=work.is_causal, enable_gqa=bool(work.key_heads)
    )


def ours(work, mask, gradient, *inputs):
    if not work.has_gradients:
        return [attend(sg, work, mask, *inputs)]
    return sg.grad(lambda *x: (attend(sg, work, mask, *x) * gradient).sum(), (0, 1, 2))(*inputs)


def theirs(work, mask, gradient, *inputs):
    inputs = [x.detach().requires_grad_(work.has_gradients) for x in inputs]
    result = attend(torch, work, mask, *inputs)
    return torch.autograd.grad(result, inputs, gradient) if work.has_gradients else [result]


def timer(function, synchronize, is_cpu):
    def on_cpu():
        """The pause lets the other side's threads stop spinning."""
        time.sleep(0.03)
        count = max(int(0.04 / seconds(function)), 3)
        return min(seconds(function) for _ in range(count))

    def calls():
        for _ in range(20):
            function()
        synchronize()

    return on_cpu if is_cpu else lambda: seconds(calls) / 20


def compare(work, device, tune):
    is_cpu, (arrays, mask) = device == "cpu", arrays_of(work)
    place = "cpu" if is_cpu else "cuda"
    own = [None if mask is None else sg.asarray(mask)]
    own += [sg.asarray(x, dtype=getattr(sg, work.dtype)) for x in arrays]
    peer = [None if mask is None else torch.from_numpy(mask).to(place)]
    peer += [torch.from_numpy(x).to(place, getattr(torch, work.dtype)) for x in arrays]
    jitted = sg.jit(lambda *inputs: ours(work, *inputs), tune=tune)
    exact = theirs(
        work,
        None if mask is None else peer[0][:1],
        *(x[:1].double() if is_cpu else x[:1].float() for x in peer[1:]),
    )
    for actual, expected in zip(jitted(*own), exact, strict=True):
        heads, tolerance = expected.shape[1], 2e-5 if work.dtype == "float32" else 2e-2
        check(
            work.name,
            actual[0].numpy().reshape(heads, -1),
            expected.cpu().reshape(heads, -1),
            tolerance,
        )
    timers = [
        timer(lambda: jitted(*own), sg.synchronize, is_cpu),
        timer(lambda: theirs(work, *peer), torch.cuda.synchronize, is_cpu),
    ]
    return in_turns(timers, 5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tune", type=float, default=0, help="seconds of search for each program")
    options = parser.parse_args()
    sg.set_defaults(device=options.device)
    report = Report(f"Attention on {options.device}")
    for work in ON_CPUS if options.device == "cpu" else ON_GPUS:
        if any(word in work.name for word in options.words):
            report.add_times(work.name, *compare(work, options.device, options.tune), "PyTorch")
    report.print()


if __name__ == "__main__":
    main()
