"""The small GPT's training step on the CPU, beside PyTorch: `python benchmarks/training.py`.

Both start from the same weights and see the same batches, so the losses are compared first.
"""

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
BATCH, STEPS, RATE = 16, 20, 1e-4


def main():
    sg.set_defaults(device="cpu")
    torch.manual_seed(0)
    rates = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    config = transformers.GPT2Config(**SMALL, **rates, bos_token_id=0, eos_token_id=0)
    peer, model = transformers.GPT2LMHeadModel(config), GPT2(GPT2Config(**SMALL))
    model.load_state_dict({name: x.numpy() for name, x in peer.transformer.state_dict().items()})
    peer_optimizer = torch.optim.AdamW(peer.parameters(), RATE, fused=True)
    optimizer = optim.AdamW(model.parameters(), RATE)
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int64)
    batches = np.resize(text, (STEPS, BATCH, config.n_positions + 1))

    @sg.jit
    def step(tokens):
        loss = model.loss(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        optimizer.step()
        return loss

    def peer_step(tokens):
        tokens = torch.tensor(tokens)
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
    if not (difference <= 1e-3 and losses[-1] < losses[0]):
        sys.exit(f"The losses differ from PyTorch's by {difference:.1e}: {losses}")

    report = Report("Training the small GPT")
    report.add(
        f"loss over {STEPS} steps",
        f"{losses[0]:.3f} to {losses[-1]:.3f}",
        f"within {difference:.0e}",
    )
    report.add("first step", f"{first:.1f} s")
    timers = [lambda f=f: seconds(lambda: f(batches[0]).item()) for f in (step, peer_step)]
    report.add_times("step", *in_turns(timers, rounds=STEPS // 2), "PyTorch")
    report.add("peak", f"{step.plan(batches[0]).peak_bytes / 1e6:.0f} MB")
    report.print()


if __name__ == "__main__":
    main()
