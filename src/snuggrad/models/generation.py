"""Generates tokens with two programs: one reads the prompt in chunks, one takes a single step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.models.gpt2 import GPT2

CHUNK = 128  # prompt tokens in one call, which bounds the arena
READING_SHARE = 0.25  # of the time for tuning; the rest goes to decoding


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 always takes the likeliest token
    top_k: int = 0  # 0 keeps all
    seed: int | None = None

    def draw(self, logits: NDArray[Any], random: np.random.Generator) -> int:
        """On the host, so that a seed means the same on every device."""
        kept = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            kept = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        if not np.isfinite(top := logits.max()):
            raise InputError(f"The model gave {top} as a score. Check its weights, or use float32.")
        with np.errstate(over="ignore"):
            totals = np.exp((logits[kept].astype(np.float64) - top) / self.temperature).cumsum()
        return int(kept[np.searchsorted(totals, random.random() * totals[-1], side="right")])


def check_length(prompt: Sequence[int], context: int) -> None:
    if not 0 < len(prompt) <= context:
        raise InputError(f"The prompt has {len(prompt)} tokens, but the model's context holds 1 to {context}.")


class Generator:
    """The position and the prompt's length are run-time values, so no token compiles anything."""

    def __init__(self, model: GPT2, tune: float = 0) -> None:
        self.model, self.context = model, model.config.n_positions
        cache = model.new_cache(self.context)
        position = sg.Dim("position", max=self.context - 1)
        chunk = sg.Dim("chunk", min=1, max=min(CHUNK, self.context))

        @sg.jit(tune=tune * READING_SHARE, dynamic={"tokens": {0: chunk}, "position": position})
        def read(tokens: sg.Tensor, position: int) -> None:
            model.hidden(tokens, position, cache)

        @sg.jit(tune=tune * (1 - READING_SHARE), dynamic={"position": position})
        def step(token: sg.Tensor, position: int) -> tuple[sg.Tensor, sg.Tensor]:
            logits = model.logits(model.hidden(token, position, cache))[0].astype(sg.float32)
            return logits, logits.argmax(keepdims=True)

        self.read, self.step = read, step

    def generate(self, prompt: Sequence[int], max_tokens: int, sampling: Sampling) -> Iterator[int]:
        """Up to `max_tokens` tokens, and fewer if the context fills."""
        check_length(prompt, self.context)
        random, known = np.random.default_rng(sampling.seed), prompt[:-1]
        for start in range(0, len(known), CHUNK):
            self.read(self.on_device(known[start : start + CHUNK]), start)
        token = self.on_device(prompt[-1:])
        for position in range(len(known), min(len(known) + max_tokens, self.context)):
            logits, token = self.step(token, position)
            if sampling.temperature:
                chosen = sampling.draw(logits.numpy(), random)
                token = self.on_device([chosen])
            else:
                chosen = int(token)
            yield chosen

    def on_device(self, tokens: Sequence[int]) -> sg.Tensor:
        return sg.asarray(np.array(tokens, np.int64), device=self.model.device)
