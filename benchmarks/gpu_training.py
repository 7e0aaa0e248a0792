"""A GPT-2 training step on a GPU: 8 x 1024 tokens, float32 weights, bf16 autocast, AdamW.

Neither side has dropout, and both pad the vocabulary to 50,304. The peer uses no CUDA graphs.
"""

import gc
import sys

import numpy as np
import torch
import transformers
from gpu_kernels import labelled
from harness import in_turns, seconds

import snuggrad as sg
from snuggrad.models import GPT2, GPT2Config

VOCABULARY, RATE, CHECKED_STEPS, TIMED_STEPS = 50304, 1e-4, 6, 10
TOKENS = np.random.default_rng(0).integers(0, 50257, (8, 1025))


def peer_model():
    torch.manual_seed(0)
    dropouts = {"embd_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, activation_function="gelu_pytorch_tanh", **dropouts
    )
    return transformers.GPT2LMHeadModel(config)


def peer_step(wrapper):
    model, tokens = peer_model().cuda(), torch.from_numpy(TOKENS).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    @wrapper
    def loss_of(x, y):
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(x, use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten())

    def step():
        loss = loss_of(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def our_step(weights, memory, clips, tune):
    with sg.config(device="cuda"):
        model = GPT2(GPT2Config(vocab_size=VOCABULARY))
        model.load_state_dict({name: sg.asarray(x) for name, x in weights.items()})
        optimizer = sg.optim.AdamW(model.parameters(), RATE)
        x, y = sg.asarray(TOKENS[:, :-1]), sg.asarray(TOKENS[:, 1:])

    @sg.jit(memory=memory, tune=tune)
    def step():
        with sg.autocast(sg.bfloat16):
            loss = model.loss(x, y)
        loss.backward()
        if clips:  # at a norm that is never reached, so that the losses can still be compared
            sg.nn.utils.clip_grad_norm_(model.parameters(), 1e6)
        optimizer.step()
        return loss

    return step


def timer(step):
    return lambda: seconds(lambda: [step() for _ in range(TIMED_STEPS)][-1].item()) / TIMED_STEPS


def measure(report, tunes, with_compile):
    weights = {name: x.numpy() for name, x in peer_model().transformer.state_dict().items()}
    peers = [("PyTorch", lambda f: f)]
    if with_compile:
        peers.append(("torch.compile", torch.compile))
    for name, wrapper in peers:
        peer = None
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        peer = peer_step(wrapper)
        expected = [peer().item() for _ in range(CHECKED_STEPS)]
        reserved, (took,) = torch.cuda.max_memory_reserved(), in_turns([timer(peer)], 3)
        report.add(
            f"GPT-2 step, {name}", "", f"{took * 1e3:.1f} ms, {reserved / 1e6:.0f} MB reserved"
        )
    variants = [(None, False, 0), ("3GB", False, 0), ("3GB", True, 0), ("2.5GB", False, 0)]
    for memory, clips, tune in variants + [(None, False, tune) for tune in tunes if tune]:
        step = None
        gc.collect()
        sg.memory.release_cache("cuda")
        sg.memory.reset_peak("cuda")
        step, losses = our_step(weights, memory, clips, tune), []
        first = seconds(lambda: losses.append(step().item()))
        losses += [step().item() for _ in range(CHECKED_STEPS - 1)]
        if not np.allclose(losses, expected, rtol=3e-3):
            sys.exit(f"The losses {losses} are not PyTorch's {expected}")
        ours, theirs = in_turns([timer(step), timer(peer)], 3)
        peak, planned = sg.memory.stats("cuda").peak_bytes, step.plan().peak_bytes
        work = f"GPT-2 step, {memory or 'no budget'}{', clipped' if clips else ''}"
        report.add_times(labelled(work, tune), ours, theirs, name)
        report.add(
            "  peak, plan, first step",
            f"{peak / 1e6:.0f} MB, {planned / 1e6:.0f} MB, {first:.1f} s",
        )
