"""Generates tokens with two programs: prefill, which takes the prompt in chunks, and decoding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.core.settings import settings
from snuggrad.frontend.base.context import promise_valid_indices
from snuggrad.models.kv_cache import Cache

if TYPE_CHECKING:
    from snuggrad.models.decoder import Decoder

CHUNK = 128  # prompt tokens in one call, which bounds the arena
USUAL_CONTEXT = 8192  # memory is planned for the longest run, so longer ones get other programs
OFFLOADED_CONTEXT = 128  # where a cache that is planned but unused would push weights out
STEPS_AHEAD = 16  # greedy steps launched before a token is read, so a GPU never waits for Python
BROKEN = -1  # in place of a token, where the scores are not finite
PREFILL_SHARE = 0.25  # of the time for tuning; the rest goes to decoding


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 always takes the likeliest token
    top_k: int = 0  # 0 keeps all
    seed: int | None = None
    top_p: float = 1.0  # of those, the likeliest that together have this probability

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(
                f"The temperature must be finite and not negative, unlike {self.temperature}."
            )
        if not 0 <= self.top_p <= 1:
            raise InputError(f"top_p must be from 0 to 1, not {self.top_p}.")
        for name, count in (("top_k", self.top_k), ("seed", self.seed or 0)):
            if not isinstance(count, int | np.integer) or count < 0:
                raise InputError(f"{name} must be an integer from 0 up, not {count!r}.")

    def draw(self, logits: NDArray[Any], random: np.random.Generator) -> int:
        """On the host, so that a seed means the same on every device."""
        kept = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            kept = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        if not np.isfinite(top := logits.max()):
            raise _broken()
        if self.top_p < 1:
            kept = kept[np.argsort(-logits[kept], kind="stable")]
        with np.errstate(over="ignore"):
            totals = np.exp((logits[kept].astype(np.float64) - top) / self.temperature).cumsum()
        if self.top_p < 1:
            totals = totals[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
        return int(kept[np.searchsorted(totals, random.random() * totals[-1], side="right")])


def _broken() -> InputError:
    return InputError(
        "The model gave scores that are not finite. Check its weights, or use float32."
    )


def checked_prompt(prompt: Any, vocabulary: int, context: int) -> list[int]:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(
            f"A prompt is a text, messages, or one sequence of ids, not {ids.dtype} {ids.shape}."
        )
    if not 0 < len(ids) <= context:
        raise InputError(
            f"The prompt has {len(ids)} tokens, but the model's context holds 1 to {context}."
        )
    if (strangers := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise InputError(f"The prompt has the id {strangers[0]}, which the vocabulary lacks.")
    return [int(token) for token in ids]


class Generator:
    """Positions and lengths are run-time values, so no token and no prompt compiles anything."""

    def __init__(self, model: Decoder, tune: float = 0, length: int = 1) -> None:
        """It serves runs of `length` tokens at least, if the model does."""
        self.model = model
        offloads = model.offloads or settings().offload
        usual = OFFLOADED_CONTEXT if offloads else USUAL_CONTEXT
        self.context = min(max(usual, 1 << (length - 1).bit_length()), model.context)
        self.ahead = 1 if model.device in ("cpu", "reference") or offloads else STEPS_AHEAD
        chunk = sg.Dim("chunk", min=1, max=min(CHUNK, self.context))
        dynamic: dict[str, Any] = {
            "position": sg.Dim("position", max=self.context - 1),
            "cache": {3: sg.Dim("length", min=1, max=self.context)},
        }

        @sg.jit(tune=tune * PREFILL_SHARE, dynamic=dynamic | {"tokens": {0: chunk}})
        @sg.no_grad()
        def prefill(tokens: sg.Tensor, position: int, cache: sg.Tensor) -> None:
            promise_valid_indices()  # as `checked_prompt` has seen to
            model.hidden(tokens, Cache(cache, position))

        @sg.jit(tune=tune * (1 - PREFILL_SHARE), dynamic=dynamic)
        @sg.no_grad()
        def step(ring: sg.Tensor, position: int, cache: sg.Tensor) -> tuple[sg.Tensor, sg.Tensor]:
            """The token of each position lies at `position % len(ring)`. It adds the likeliest."""
            promise_valid_indices()
            here, after = position % len(ring), (position + 1) % len(ring)
            hidden = model.hidden(sg.maximum(ring[here : here + 1], 0), Cache(cache, position))
            logits = model.logits(hidden)[0].astype(sg.float32)
            ring[after : after + 1] = sg.where(sg.isfinite(logits.max()), logits.argmax(), BROKEN)
            return logits, ring

        self.prefill, self.step = prefill, step

    def generate(self, prompt: Sequence[int], max_tokens: int, sampling: Sampling) -> Iterator[int]:
        """Up to `max_tokens` tokens, and fewer if the context fills."""
        prompt = checked_prompt(prompt, self.model.vocabulary, self.context)
        random, known = np.random.default_rng(sampling.seed), prompt[:-1]
        length = min(len(known) + max_tokens, self.context)
        cache = self.model.new_cache(length)
        prefill, step, ahead = self.prefill, self.step, self.ahead
        for start in range(0, len(known), CHUNK):
            prefill(self.on_device(known[start : start + CHUNK]), start, cache)
        ring, unread = self.on_device(prompt[-1:] * ahead), len(prompt)
        for position in range(len(known), length):
            if sampling.temperature:
                chosen = sampling.draw(step(ring, position, cache)[0].numpy(), random)
                ring = self.on_device([chosen] * ahead)
                yield chosen
                continue
            step(ring, position, cache)
            if position + 2 - unread == ahead or position in (len(known), length - 1):
                latest = ring.numpy()
                for number in range(unread, position + 2):
                    if (token := int(latest[number % ahead])) == BROKEN:
                        raise _broken()
                    yield token
                unread = position + 2

    def plan(self) -> sg.Plan:
        """Of one step."""
        return self.step.plan(*self._specs(self.ahead))

    def compile(self, prompt_length: int) -> None:
        """Build the programs that such a prompt needs. The weights need not have their values."""
        if prompt_length > 1:
            self.prefill.compile(*self._specs(1))
        self.step.compile(*self._specs(self.ahead))

    def _specs(self, tokens: int) -> tuple[sg.Spec, int, sg.Spec]:
        model = self.model
        cache = sg.Spec(model.cache_shape(1), model.dtype, model.device)
        return sg.Spec((tokens,), sg.int64, model.device), 0, cache

    def on_device(self, tokens: Sequence[int]) -> sg.Tensor:
        return sg.asarray(np.array(tokens, np.int64), device=self.model.device)
