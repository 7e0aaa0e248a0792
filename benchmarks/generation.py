"""Prefill, decoding and a second turn, for a model's shape with random weights.

For the H100: `python benchmarks/generation.py --device cuda --shape 8b --prompt 4096`.
"""

import argparse
import gc
import time

import numpy as np
from costs import LLAMA_1B, LLAMA_8B, SMOL, llama
from harness import Report, in_turns, seconds
from workloads import greedy

import snuggrad as sg

SHAPES = {"tiny": llama(64, 128, 2, 2, 1, 2048), "135m": SMOL, "1b": LLAMA_1B, "8b": LLAMA_8B}
TOKENS, FIRST_TURN, ADDED = 65, 2000, 30
BANDWIDTH = 3e12  # what an H100 reads in a second


def random_ids(config, count, draws=np.random.default_rng(0)):  # noqa: B008  (no two are alike)
    return draws.integers(0, config["vocab_size"], count).tolist()


def peer_prefill(config, options):
    """Eager transformers with SDPA. Like ours, it fills a cache and scores only the last token."""
    import torch
    import transformers

    with torch.device(options.device):
        peer = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        ).eval()
        ids = torch.tensor([random_ids(config, options.prompt)])

    @torch.inference_mode()
    def read():
        return peer(ids, use_cache=True, logits_to_keep=1).logits.argmax().item()

    return read


def token_seconds(steps):
    times = [time.perf_counter() for _ in steps()]
    return (times[-1] - times[0]) / (len(times) - 1)


def turns(model, config):
    """The seconds to the first token of a new conversation, and of its second turn."""
    prompt = random_ids(config, FIRST_TURN)
    first = seconds(lambda: prompt.extend(model.generate(prompt, 1)))
    return first, seconds(lambda: model.generate(prompt + random_ids(config, ADDED), 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--quantize", nargs="*", default=["int8", "int4"])
    parser.add_argument("--tune", type=float, default=0, help="seconds of search for each engine")
    options = parser.parse_args()
    config = SHAPES[options.shape] | {"max_position_embeddings": 8192}
    report = Report(f"The shape {options.shape} on {options.device}")
    readers, decoders, sizes = [], [], []
    for kind in (None, *options.quantize):
        model = sg.models.blank(config, sg.bfloat16, kind, device=options.device)
        for weight in (*model.parameters(), *model.buffers()):
            sg.realize(weight)
        table = 0 if config["tie_word_embeddings"] else 2 * model.model.norm.weight.size
        stored = sum(x.size * x.dtype.itemsize for x in model.parameters())
        sizes.append(stored - table * model.vocabulary)
        steps = greedy(model, random_ids(config, options.prompt), 1, options.tune)
        readers.append(lambda steps=steps: seconds(lambda: list(steps())))
        steps = greedy(model, random_ids(config, 5), TOKENS, options.tune)
        decoders.append(lambda steps=steps: token_seconds(steps))
        if kind is None:
            first, second = np.median([turns(model, config) for _ in range(4)][1:], axis=0)
            work = f"A second turn of {ADDED} tokens after {FIRST_TURN}"
            report.add_times(work, second, first, "the first turn")
    gc.collect()
    peer = peer_prefill(config, options)
    plain, *others, theirs = in_turns([*readers, lambda: seconds(peer)], 5)

    def add(work, tokens, ours, peer, name):
        rates = f"{tokens / ours:,.0f} tokens/s", f"{tokens / peer:,.0f} ({name})"
        report.add(work, *rates, peer / ours)

    add(f"Prefill of {options.prompt}, bf16", options.prompt, plain, theirs, "eager transformers")
    for kind, own in zip(options.quantize, others, strict=True):
        add(f"Prefill of {options.prompt}, {kind}", options.prompt, own, plain, "our bf16")
    plain, *others = in_turns(decoders, 5)
    if options.device == "cuda":
        add("Decoding, bf16", 1, plain, sizes[0] / BANDWIDTH, "what 3 TB/s allows")
    for kind, own in zip(options.quantize, others, strict=True):
        add(f"Decoding, {kind}", 1, own, plain, "our bf16")
    report.print()


if __name__ == "__main__":
    main()
