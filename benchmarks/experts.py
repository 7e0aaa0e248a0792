"""Mixtures of experts on the CPU, beside transformers: `python benchmarks/experts.py [PART ...]`.

The models are one layer with random weights, and the experts take most of the time.
"""

import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from harness import Report, check, chosen_parts, in_turns, seconds
from tokenizers import Tokenizer, models

import snuggrad as sg

SHARED = {"vocab_size": 1024, "hidden_size": 1024, "num_hidden_layers": 1, "head_dim": 64}
SHARED |= {"num_attention_heads": 8, "num_key_value_heads": 2, "eos_token_id": None}
SHAPES = {
    "2 of 8": transformers.MixtralConfig(intermediate_size=2048, **SHARED),
    "8 of 64": transformers.Qwen3MoeConfig(num_experts=64, moe_intermediate_size=256, **SHARED),
}
IMPLEMENTATIONS = "grouped_mm", "eager"  # of the peer's experts; the faster one counts
TOKENS, NEW_TOKENS, ROUNDS = 512, 16, 3
IDS = np.random.default_rng(0).integers(0, SHARED["vocab_size"], (1, TOKENS + 1))


def both(config, dtype):
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype.name))
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(Path(folder, "tokenizer.json")))
        return sg.models.load(folder, device="cpu"), peer.eval()


def prefill(model, peer):
    forward, ids = sg.jit(sg.no_grad()(model.forward)), sg.asarray(IDS[:, 1:], device="cpu")
    theirs = torch.inference_mode()(lambda: peer(torch.tensor(IDS[:, 1:])).logits)
    if model.dtype is sg.float32:  # in bfloat16, a near tie may go to another expert
        check("prefill", forward(ids).numpy(), theirs(), 1e-3)
    return lambda: forward(ids).numpy(), theirs


def generating(model, peer, batch):
    prompts = IDS[0, :batch, None]

    def theirs():
        whole = peer.generate(torch.tensor(prompts), max_new_tokens=NEW_TOKENS, do_sample=False)
        return whole[:, 1:].tolist()

    ours = functools.partial(model.generate, prompts.tolist(), NEW_TOKENS)
    if model.dtype is sg.float32 and ours() != theirs():
        raise SystemExit("The greedy tokens differ from those of transformers.")
    return ours, theirs


def decoding(model, peer):
    return generating(model, peer, 1)


def batches(model, peer):
    return generating(model, peer, 16)


def gradients(model, peer):
    @sg.jit
    def step(ids):
        model.zero_grad()
        model.loss(ids[:, :-1], ids[:, 1:]).backward()

    def theirs():
        peer.zero_grad()
        peer(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()

    return lambda: step(sg.asarray(IDS, device="cpu")), theirs


def compare(part, config, dtype):
    model, peer = both(config, dtype)
    ours, theirs = part(model, peer)

    def peer_seconds(implementation):
        peer.set_experts_implementation(implementation)
        return seconds(theirs)

    timers = [functools.partial(peer_seconds, x) for x in IMPLEMENTATIONS]
    own, *others = in_turns([lambda: seconds(ours), *timers], ROUNDS)
    return own, *min(zip(others, IMPLEMENTATIONS, strict=True))


def main():
    parts, tune = chosen_parts(__doc__, [prefill, decoding, batches, gradients])
    transformers.logging.disable_progress_bar()
    report = Report("Mixtures of experts")
    for part in parts:
        for name, config in SHAPES.items():
            for dtype in (sg.float32, sg.bfloat16):
                with sg.config(tune=tune):
                    times = compare(part, config, dtype)
                report.add_times(f"{part.__name__}, {name}, {dtype.name}", *times)
    report.print()


if __name__ == "__main__":
    main()
