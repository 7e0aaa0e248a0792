"""GPT-2's decoding through OpenCL: `python benchmarks/opencl_decoding.py [host] [beside_cuda]`.

`host` is what each token costs the calling thread, and runs on any driver. `beside_cuda` needs an
NVIDIA GPU.
"""

import functools
import time

from harness import Report, check, chosen_parts, in_turns
from workloads import greedy

import snuggrad as sg

GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_positions": 1024}
GPT2 |= {"n_embd": 768, "n_layer": 12, "n_head": 12}
NARROW = GPT2 | {"vocab_size": 256, "n_embd": 32, "n_head": 2}  # as many launches, but no work
PROMPT, TOKENS = [46, 36, 28, 120, 31], 65


def model_on(device, config):
    sg.random.seed(0)
    return sg.models.blank(config, sg.bfloat16, device=device)


def for_each_token(generator, clock):
    """How far the clock moves, from when the first token is there."""
    times = [clock() for _ in generator()]
    return (times[-1] - times[0]) / (len(times) - 1)


def host(report, tune):
    generator = greedy(model_on("opencl", NARROW), PROMPT, TOKENS, tune)
    (seconds,) = in_turns([lambda: for_each_token(generator, time.thread_time)], 9)
    launches = for_each_token(generator, lambda: sg.counters().launches)
    report.add(
        f"The caller's CPU time for a token of {launches:.0f} launches", f"{seconds * 1e6:.0f} µs"
    )


def beside_cuda(report, tune):
    models = [model_on(device, GPT2) for device in ("opencl", "cuda")]
    logits = (x(sg.asarray(PROMPT, device=x.device)).astype(sg.float32).numpy() for x in models)
    check("GPT-2 through OpenCL", *logits, 0.1)
    generators = [greedy(model, PROMPT, TOKENS, tune) for model in models]
    timers = [functools.partial(for_each_token, x, time.perf_counter) for x in generators]
    ours, theirs = in_turns(timers, 7)
    speeds = f"{1 / ours:.0f} tokens/s", f"{1 / theirs:.0f} (cuda)"
    report.add("GPT-2 decoding, bf16, through OpenCL", *speeds, theirs / ours)


def main():
    parts, tune = chosen_parts(__doc__, [host, beside_cuda])
    report = Report("OpenCL")
    try:
        for part in parts:
            part(report, tune)
    finally:
        report.print()


if __name__ == "__main__":
    main()
