"""Sampled decoding beside greedy decoding: `python benchmarks/sampling.py [--device cuda]`.

On a GPU the model has the shapes of Llama 3.2 1B, and random weights. Its scores are then almost
flat, which is the slowest case for top-p without top-k.
"""

import argparse
import time

import numpy as np
from harness import Report, in_turns

import snuggrad as sg
from snuggrad.models.generation.engine import Engine
from snuggrad.models.generation.sizing import Run
from snuggrad.models.sampling import Sampler, Sampling

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
PROMPT = [504, 2455, 282, 1029, 314]
OPTIONS = {
    "greedy": {},
    "top-k 50": {"temperature": 0.8, "top_k": 50},
    "top-k 50, top-p 0.9": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    "top-p 0.9": {"temperature": 0.8, "top_p": 0.9},
    "temperature alone": {"temperature": 1.0},
    "top-k 50, repetition penalty": {"temperature": 0.8, "top_k": 50, "repetition_penalty": 1.1},
    "greedy, log-probabilities": {"logprobs": 5},
}
SAMPLINGS = [Sampling(seed=1, **options) for options in OPTIONS.values()]


def decoding_seconds(engine, sampling, count):
    """Of one step, from when every request has its first token."""
    requests = [engine.submit(PROMPT, count, sampling) for _ in range(engine.max_batch)]
    while not all(x.tokens or x.error for x in requests):
        engine.step()
    steps, start = requests[-1].remaining, time.perf_counter()
    while not engine.is_idle:
        engine.step()
    seconds = time.perf_counter() - start
    for error in filter(None, (x.error for x in requests)):
        raise error
    return seconds / steps


def choosing_seconds(sampler, logits, sampling):
    """With no model beside it, so on a GPU this may be the host's time and not the device's."""
    rows = [sampler.start(sampling, PROMPT) for _ in range(len(logits))]
    start = time.perf_counter()
    for _ in range(8):
        for choice in [sampler.choose(logits, rows) for _ in range(16)]:
            choice.read()
    seconds = time.perf_counter() - start
    for draws in rows:
        sampler.release(draws)
    return seconds / 128


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=1, help="sequences that decode together")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    device, batch, rounds = options.device, options.batch, options.rounds
    if device == "cpu":
        model, count = sg.models.load(SMALL_MODEL, quantize="int8", device=device), 33
    else:
        model, count = sg.models.blank(LLAMA_1B, sg.bfloat16, device=device), 257
    model.stop_tokens = ()
    engine = Engine(model, batch, runs=[Run(len(PROMPT), count)] * batch)
    report = Report(f"Sampling on {device}, in a batch of {batch}")
    times = in_turns([lambda x=x: decoding_seconds(engine, x, count) for x in SAMPLINGS], rounds)
    for name, seconds in list(zip(OPTIONS, times, strict=True))[1:]:
        report.add_times(f"A step with {name}", seconds, times[0], "greedy")
    sampler, shape = Sampler(model.vocabulary, device, batch), (batch, model.vocabulary)
    logits = sg.asarray(np.random.default_rng(0).standard_normal(shape, np.float32), device=device)
    times = in_turns([lambda x=x: choosing_seconds(sampler, logits, x) for x in SAMPLINGS], rounds)
    for name, seconds in zip(OPTIONS, times, strict=True):
        report.add(f"The choice alone, from flat scores: {name}", f"{seconds * 1e6:.0f} us")
    report.print()


if __name__ == "__main__":
    main()
