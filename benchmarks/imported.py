"""A training step of transformers' GPT-2, imported, beside that of snuggrad's own GPT-2.

Both start from the same weights and have the same loss, which is compared first.
"""

import argparse
import sys

import numpy as np
import torch
import transformers
from harness import Report, in_turns, seconds

import snuggrad as sg
from snuggrad import optim
from snuggrad.models import GPT2, GPT2Config
from snuggrad.nn import functional as F

SMALL = {"vocab_size": 256, "n_positions": 256, "n_embd": 256, "n_layer": 4, "n_head": 4}
# The config, the batch, whether under bfloat16 autocast, and how far the losses may differ.
JOBS = {"small": (SMALL, 16, False, 1e-3), "gpt2": ({"vocab_size": 50304}, 8, True, 0.05)}


def training_step(model, logits_of, is_mixed):
    optimizer = optim.AdamW(model.parameters(), 1e-4)

    @sg.jit
    def step(tokens):
        with sg.autocast(sg.bfloat16, enabled=is_mixed):
            logits = logits_of(tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="meta plans for the CPU, and times nothing")
    parser.add_argument("--job", choices=JOBS, default="small")
    options = parser.parse_args()
    sizes, batch, is_mixed, tolerance = JOBS[options.job]

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        **sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False
    )
    with torch.device("meta" if options.device == "meta" else "cpu"):
        peer = transformers.GPT2LMHeadModel(config)
    tokens = np.random.default_rng(0).integers(0, 256, (batch, config.n_positions + 1))
    with sg.config(device=options.device):
        imported, own = sg.from_torch(peer, (tokens[:, :-1],)), GPT2(GPT2Config(**sizes))
        own.load_state_dict(imported.transformer.state_dict())
        tokens = sg.asarray(tokens)
    steps = [
        training_step(imported, lambda x: imported(x).logits, is_mixed),
        training_step(own, own, is_mixed),
    ]

    report = Report(f"Imported GPT-2 ({options.job}) on {options.device}")
    if options.device != "meta":
        losses = np.array([[step(tokens).item() for step in steps] for _ in range(3)])
        if not np.ptp(losses, axis=1).max() <= tolerance:
            sys.exit(f"The losses differ: {losses.tolist()}")
        timers = [lambda f=f: seconds(lambda: f(tokens).item()) for f in steps]
        report.add_times("step", *in_turns(timers, rounds=10), "own GPT-2")
    ours, theirs = (step.plan(tokens) for step in steps)
    report.add(
        "planned peak",
        f"{ours.peak_bytes / 1e6:.1f} MB",
        f"{theirs.peak_bytes / 1e6:.1f} MB (own GPT-2)",
        theirs.peak_bytes / ours.peak_bytes,
    )
    report.add("kernels", str(len(ours.kernels)), f"{len(theirs.kernels)} (own GPT-2)")
    report.print()


if __name__ == "__main__":
    main()
