"""GPT-2 beside transformers: the same tokens and logits first, then the speed of decoding."""

import sys
import time

import numpy as np
import torch
import transformers
from harness import check
from workloads import greedy

from snuggrad.models.generation.stepper import Stepper

PROMPT = [464, 3616, 286, 1204, 318]
TOKENS = 64


def save_random(folder):
    """The real architecture with seeded weights, for machines that cannot download it."""
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(initializer_range=0.05))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # or the biases would all be zero, and prove nothing
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


def load_peer(name, dtype=torch.float32, device="cpu"):
    return transformers.GPT2LMHeadModel.from_pretrained(name, dtype=dtype).to(device).eval()


@torch.inference_mode()
def peer_steps(model):
    """Greedy decoding with a cache, and without the overhead of `generate`."""
    tokens, cache = torch.tensor([PROMPT], device=model.device), None
    for _ in range(TOKENS):
        result = model(tokens, past_key_values=cache, use_cache=True)
        tokens, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
        yield tokens.item()


def our_steps(model, tune=0):
    return greedy(model, PROMPT, TOKENS, tune)


def check_against(model, peer, tolerance, same_tokens=True):
    """Gives the largest relative error of the logits at any position."""
    tokens, device = list(peer_steps(peer)), model.device
    if same_tokens and list(our_steps(model)()) != tokens:
        sys.exit(f"GPT-2 on {device} gives other tokens than transformers")
    sequence, stepper = PROMPT + tokens, Stepper(model, len(PROMPT) + TOKENS)
    with torch.inference_mode():
        expected = peer(torch.tensor([sequence], device=peer.device)).logits[0].cpu().numpy()
    steps = [stepper.logits(x, n).numpy()[0] for n, x in enumerate(sequence)]
    return check(f"GPT-2 on {device}", np.stack(steps), expected, tolerance)


def tokens_per_second(steps):
    """Decoding only: the clock starts when the first token is there."""
    times = [time.perf_counter() for _ in steps]
    return (len(times) - 1) / (times[-1] - times[0])
