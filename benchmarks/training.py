"""Training steps beside PyTorch: `training.py DEVICE small` or `training.py cuda gpt2`.

Both start from the same weights and see the same batches, so the losses are compared first.
"""

import argparse
import sys
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from harness import Report, in_turns, seconds

import snuggrad as sg
from snuggrad import optim
from snuggrad.models import GPT2, GPT2Config

SMALL = {"vocab_size": 256, "n_positions": 256, "n_embd": 256, "n_layer": 4, "n_head": 4}
# The config, the batch, whether under bfloat16 autocast, and how far the losses may differ.
JOBS = {"small": (SMALL, 16, False, 1e-3), "gpt2": ({"vocab_size": 50304}, 8, True, 0.1)}
RATE = 1e-4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    sizes, batch, is_mixed, tolerance = JOBS[options.job]
    sg.set_defaults(device=options.device)

    torch.manual_seed(0)
    rates = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    peer, model = transformers.GPT2LMHeadModel(config), GPT2(GPT2Config(**sizes))
    model.load_state_dict({name: x.numpy() for name, x in peer.transformer.state_dict().items()})
    peer_optimizer = torch.optim.AdamW(peer.to(options.device).parameters(), RATE, fused=True)
    optimizer = optim.AdamW(model.parameters(), RATE)
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int64)
    batches = np.resize(text, (options.steps, batch, config.n_positions + 1))

    @sg.jit
    def step(tokens):
        with sg.autocast(sg.bfloat16, enabled=is_mixed):
            loss = model.loss(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        optimizer.step()
        return loss

    def peer_step(tokens):
        tokens = torch.tensor(tokens, device=options.device)
        with torch.autocast(options.device, torch.bfloat16, enabled=is_mixed):
            logits = peer(tokens[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        peer_optimizer.step()
        peer_optimizer.zero_grad()
        return loss

    losses = []
    first = seconds(lambda: losses.append(step(batches[0]).item()))
    losses += [step(tokens).item() for tokens in batches[1:]]
    difference = np.abs(np.array(losses) - [peer_step(x).item() for x in batches]).max()
    if not (difference <= tolerance and losses[-1] < losses[0]):
        sys.exit(f"The losses differ from PyTorch's by {difference:.1e}: {losses}")

    report = Report(f"Training {options.job} on {options.device}")
    report.add(
        f"loss over {options.steps} steps",
        f"{losses[0]:.3f} to {losses[-1]:.3f}",
        f"within {difference:.0e}",
    )
    report.add("first step", f"{first:.1f} s")
    timers = [lambda f=f: seconds(lambda: f(batches[0]).item()) for f in (step, peer_step)]
    report.add_times("step", *in_turns(timers, rounds=options.steps // 2), "PyTorch")
    ours = step.plan(batches[0]).peak_bytes
    if options.device == "cuda":
        theirs = torch.cuda.max_memory_allocated()
        report.add(
            "peak", f"{ours / 1e6:.0f} MB", f"{theirs / 1e6:.0f} MB (PyTorch)", theirs / ours
        )
    else:
        report.add("peak", f"{ours / 1e6:.0f} MB")
    report.print()


if __name__ == "__main__":
    main()
