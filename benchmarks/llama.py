"""SmolLM2 on the CPU, beside transformers: `python benchmarks/llama.py [PART ...]`."""

import math
import sys
import time
from pydoc_data.topics import topics

import numpy as np
import workloads
from harness import Report, chosen_parts, in_turns
from processes import Contender, pytorch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [504, 2455, 282, 1029, 314]
TOKENS = 32
PRECISIONS = {"bf16": None, "int8": "int8", "int4": "int4"}


def rate(steps):
    """The clock starts when the first token is there."""
    times = [time.perf_counter() for _ in steps]
    return (len(times) - 1) / (times[-1] - times[0])


def peer_steps(model, count):
    """Greedy decoding with a cache, and without the overhead of `generate`."""
    import torch

    tokens, cache = torch.tensor([PROMPT]), None
    for _ in range(count):
        with torch.inference_mode():
            result = model(tokens, past_key_values=cache, use_cache=True)
        tokens, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
        yield tokens.item()


def peer_decoding(library):
    """Gives the rate in whichever dtype is the fastest, that dtype, and its float32 tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    dtypes = torch.float32, torch.bfloat16, torch.float16
    models = [AutoModelForCausalLM.from_pretrained(MODEL, dtype=x).eval() for x in dtypes]
    tokens = list(peer_steps(models[0], TOKENS))
    best = max(models, key=lambda model: max(rate(peer_steps(model, 6)) for _ in range(2)))
    return lambda: (rate(peer_steps(best, TOKENS)), str(best.dtype), tokens)


def our_decoding(library, quantize):
    import snuggrad as sg

    model = sg.models.load(MODEL, quantize=quantize)
    steps = workloads.greedy(model, PROMPT, TOKENS, workloads.tune_seconds())
    return lambda: rate(steps())


def our_prefill(library, quantize):
    import snuggrad as sg

    model, prompt = sg.models.load(MODEL, quantize=quantize), list(range(500, 757))
    steps = workloads.greedy(model, prompt, 1, workloads.tune_seconds())
    return lambda: np.fromiter(steps(), float)


def ours(work, quantize, tune=0):
    contender = Contender("snuggrad", SNUGGRAD_DEVICE="cpu", SNUGGRAD_TUNE=str(tune))
    contender.prepare(work, quantize)
    return contender


def decoding(report, tune):
    import snuggrad as sg

    peers, contender = pytorch(), ours(our_decoding, None, tune)
    for peer in peers:
        peer.prepare(peer_decoding, calls=0)
    _, dtypes, tokens = zip(*(peer.call() for peer in peers), strict=True)
    if sg.models.load(MODEL, sg.float32, device="cpu").generate(PROMPT, TOKENS) != tokens[0]:
        sys.exit("In float32, the tokens are not those of transformers")
    own, *theirs = in_turns([contender.call, *(lambda x=x: x.call()[0] for x in peers)], 3)
    best, dtype = max(zip(theirs, dtypes, strict=True))
    speeds = f"{own:.0f} tokens/s", f"{best:.1f} (transformers, {dtype})"
    report.add("decoding, bf16", *speeds, own / best)


def quantized(report, tune):
    contenders = [ours(our_decoding, quantize, tune) for quantize in PRECISIONS.values()]
    rates = in_turns([contender.call for contender in contenders], 11)
    for name, speed in list(zip(PRECISIONS, rates, strict=True))[1:]:
        speeds = f"{speed:.0f} tokens/s", f"{rates[0]:.0f} (bf16)"
        report.add(f"decoding, {name}", *speeds, speed / rates[0])
    for name, contender in zip(PRECISIONS, contenders, strict=True):
        report.add(f"growth of the process, {name}", f"{contender.memory() / 1e6:.0f} MB")


def prompts(report, tune):
    contenders = [ours(our_prefill, quantize, tune) for quantize in PRECISIONS.values()]
    for name, time_ in zip(PRECISIONS, in_turns([x.sample for x in contenders], 5), strict=True):
        report.add(f"prefill of 256 tokens, {name}", f"{256 / time_:.0f} tokens/s")


def perplexity(report, tune):
    """On eight windows of 512 tokens, spread over the manual that comes with Python."""
    import snuggrad as sg

    found = {}
    for name, quantize in PRECISIONS.items():
        model = sg.models.load(MODEL, quantize=quantize, device="cpu")
        ids = np.array(model.tokenizer.encode("\n".join(topics[x] for x in sorted(topics))))

        @sg.jit
        @sg.no_grad()
        def loss(tokens):
            logits = model(tokens[:-1]).astype(sg.float32)
            return sg.nn.functional.cross_entropy(logits, tokens[1:])

        starts = np.linspace(0, len(ids) - 513, 8).astype(int)
        windows = (sg.asarray(ids[at : at + 513], device="cpu") for at in starts)
        found[name] = math.exp(np.mean([loss(window).item() for window in windows]))
        rise = f"{found[name]:.2f} ({found[name] / found['bf16'] - 1:+.1%})"
        report.add(f"perplexity, {name}", rise)


if __name__ == "__main__":
    parts, tune = chosen_parts(__doc__, [decoding, quantized, prompts, perplexity])
    report = Report("SmolLM2-135M on the CPU")
    for part in parts:
        part(report, tune)
    report.print()
