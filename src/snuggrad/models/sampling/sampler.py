"""Chooses the next token for each row of a batch, on the device and without waiting for it."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.models.sampling.draws import Draws
from snuggrad.models.sampling.options import Sampling, Token
from snuggrad.models.sampling.programs import BROKEN, SETTINGS, TURNS, Programs, device_bytes
from snuggrad.models.sampling.schema import Grammars, mask_words

if TYPE_CHECKING:
    from snuggrad.models.tokenizer import Tokenizer

MAX_UNREAD = 17  # the choices that `nbytes` allows for: 16, and the one before them


class Sampler:
    """One thread drives it. Up to `max_batch` sequences may be chosen from and not yet released."""

    def __init__(self, vocabulary: int, device: str, max_batch: int = 1) -> None:
        self.vocabulary, self.device, self.max_batch = vocabulary, device, max_batch
        self._programs = Programs(vocabulary, device, max_batch)
        self._batch: _Batch | None = None
        self._slots: dict[Draws, int] = {}  # rows of `_history`
        self._grammars: dict[tuple[Tokenizer, frozenset[int]], Grammars] = {}

    @property
    def nbytes(self) -> int:
        """The most memory that it takes on the device, with every option, apart from the logits."""
        return device_bytes(self.vocabulary, self.max_batch, MAX_UNREAD)

    def compile(self, sampling: Sampling | None = None) -> None:
        """Build the programs that such a request needs, or those of all requests."""
        programs = self._programs
        needs = {
            programs.greedy: not (sampling and sampling.temperature),
            programs.draw: not sampling or sampling.temperature,
            programs.constrain: not sampling or sampling.json_schema is not None,
            programs.logprobs: not sampling or sampling.logprobs is not None,
        }
        for program in (programs.fill_slot, programs.adjust, programs.count):
            needs[program] = not sampling or sampling.adjusts_scores
        for program in filter(needs.get, needs):
            program.compile(*programs.largest_arguments(program))

    def start(
        self,
        sampling: Sampling,
        prompt_ids: Sequence[int],
        tokenizer: Tokenizer | None = None,
        stop_tokens: Collection[int] = (),
    ) -> Draws:
        """A new sequence. It raises for options that this model cannot serve.

        Any thread may call it, so it must touch neither the device nor the batch.
        """
        if (last := max(sampling.logit_bias or [0])) >= self.vocabulary:
            raise InputError(
                f"logit_bias has the token {last}, but ids go from 0 to {self.vocabulary - 1}."
            )
        constraint = None
        if tokenizer is None:
            if sampling.stop or sampling.json_schema is not None:
                name = "stop" if sampling.stop else "json_schema"
                raise InputError(f"{name} needs a tokenizer, and this model has none.")
        elif sampling.json_schema is not None:
            if (key := (tokenizer, frozenset(stop_tokens))) not in self._grammars:
                self._grammars = {key: Grammars(tokenizer, self.vocabulary, stop_tokens)}
            constraint = self._grammars[key].start(sampling.json_schema)
        return Draws(sampling, prompt_ids, constraint)

    def choose(self, logits: sg.Tensor, rows: Sequence[Draws]) -> Choice:
        """Launch the choice of a token for each row of `logits`. Read choices in their order."""
        if logits.shape != (len(rows), self.vocabulary):
            raise InputError(
                f"The logits have the shape {logits.shape}, not {len(rows), self.vocabulary}."
            )
        programs, batch, scores = self._programs, self._batch_of(list(rows)), logits
        if batch.adjustments:
            scores = programs.adjust(scores, *batch.adjustments, *self._history)
        if batch.has_schema:
            scores = programs.constrain(scores, self._masks(rows))
        program = programs.greedy if batch.is_greedy else programs.draw
        tokens, batch.tape = program(scores, batch.tape)
        if batch.adjustments:
            programs.count(tokens, batch.adjustments[0], self._history[0])
        logprobs = programs.logprobs(logits, tokens) if batch.has_logprobs else None
        for draws in rows:
            draws.launched += 1
        batch.turns += 1
        return Choice(tokens, batch, batch.turns - 1, logprobs)

    def release(self, draws: Draws) -> None:
        """Free its memory on the device. It may be resumed, after the last token that was read."""
        self._slots.pop(draws, None)
        draws.launched = len(draws.reply)
        if self._batch and draws in self._batch.rows:
            self._batch = None

    def _batch_of(self, rows: list[Draws]) -> _Batch:
        if not self._batch or self._batch.rows != rows or self._batch.turns == TURNS:
            slots = [self._slot_of(x) if x.sampling.adjusts_scores else -1 for x in rows]
            self._batch = _Batch(rows, slots, self.vocabulary, self.device)
        return self._batch

    @functools.cached_property
    def _history(self) -> list[sg.Tensor]:
        """For each slot, the counts of its tokens and its `logit_bias`."""
        shape = self.max_batch, self.vocabulary
        return [sg.asarray(np.zeros(shape, x), device=self.device) for x in (np.int32, np.float32)]

    def _slot_of(self, draws: Draws) -> int:
        if draws not in self._slots:
            if not (free := set(range(self.max_batch)).difference(self._slots.values())):
                raise InputError(f"{self.max_batch} sequences have penalties already. Release one.")
            counts, biases = (np.zeros(self.vocabulary, x) for x in (np.int32, np.float32))
            counts[draws.prompt] = 1
            np.add.at(counts, draws.reply, 2)
            if bias := draws.sampling.logit_bias:
                biases[list(bias)] = list(bias.values())
            own = (sg.asarray(x, device=self.device) for x in (counts, biases))
            self._programs.fill_slot(*own, *self._history, min(free))
            self._slots[draws] = min(free)
        return self._slots[draws]

    def _masks(self, rows: Sequence[Draws]) -> sg.Tensor:
        masks = np.full((len(rows), mask_words(self.vocabulary)), 0xFFFFFFFF, np.uint32)
        for mask, draws in zip(masks, rows, strict=True):
            if draws.constraint:
                if draws.launched != len(draws.reply):
                    raise InputError("With a schema, read each token before choosing the next.")
                mask[:] = draws.constraint.mask
        return sg.asarray(masks, device=self.device)


class _Batch:
    """What the device holds for up to `TURNS` choices in a row for the same sequences."""

    def __init__(self, rows: list[Draws], slots: list[int], vocabulary: int, device: str) -> None:
        def upload(values: Any, dtype: Any) -> sg.Tensor:
            return sg.asarray(np.asarray(values, dtype), device=device)

        options = [draws.sampling for draws in rows]
        self.rows, self.turns = rows, 0
        self.has_schema = any(draws.constraint for draws in rows)
        self.has_logprobs = any(x.logprobs is not None for x in options)
        self.is_greedy = not any(x.temperature for x in options)
        tape = np.empty((len(rows), SETTINGS + TURNS), np.float32)
        tape[:, :SETTINGS] = [_settings(x, vocabulary) for x in options]
        tape[:, SETTINGS:] = [draws.next_uniforms(TURNS) for draws in rows]
        self.tape = upload(tape, np.float32)
        self._fetched = np.empty((len(rows), 0), np.float32)
        self.adjustments: tuple[sg.Tensor, ...] = ()
        if max(slots) >= 0:
            penalties = [
                (x.repetition_penalty, x.presence_penalty, x.frequency_penalty) for x in options
            ]
            self.adjustments = upload(slots, np.int64), upload(penalties, np.float32)

    def tokens_at(self, turn: int) -> list[int]:
        if turn >= self._fetched.shape[1]:
            self._fetched = self.tape.numpy()[:, -self.turns :]
        return list(map(int, self._fetched[:, turn].tolist()))


def _settings(sampling: Sampling, vocabulary: int) -> tuple[float, ...]:
    if not sampling.temperature:
        return 1, 1, 0, 0  # the nucleus of top_p=0 is the first of the likeliest tokens
    scale = min(max(1 / float(sampling.temperature), 1e-30), 1e30)  # finite in float32, and not 0
    margin = min(-math.log(sampling.min_p) / scale, 1e38) if sampling.min_p else math.inf
    return scale, min(sampling.top_k or vocabulary, vocabulary), sampling.top_p, margin


class Choice:
    """A token for each row. `tokens` is on the device, and holds valid ids whatever went wrong."""

    def __init__(
        self, tokens: sg.Tensor, batch: _Batch, turn: int, logprobs: sg.Tensor | None
    ) -> None:
        self.tokens, self._batch, self._turn, self._logprobs = tokens, batch, turn, logprobs
        self._results: list[Token | InputError] | None = None

    def read(self) -> list[Token | InputError]:
        """Waits for the device. A token that completes a schema has the `finish_reason` "stop"."""
        if self._results is None:
            rows, tokens = self._batch.rows, self._batch.tokens_at(self._turn)
            pairs = [None] * len(rows) if self._logprobs is None else self._logprobs.numpy()
            self._results = list(map(_result, rows, tokens, pairs))
        return self._results


def _result(draws: Draws, token: int, pairs: NDArray[np.float32] | None) -> Token | InputError:
    sampling, constraint = draws.sampling, draws.constraint
    draws.reply.append(max(token, 0))
    draws.launched = max(draws.launched, len(draws.reply))  # it may have been released since
    if constraint and token != BROKEN:
        constraint.advance(token)
    if constraint and constraint.error:
        return InputError(f"The reply cannot be held to json_schema: {constraint.error}.")
    logprob = None
    alternatives: tuple[tuple[int, float], ...] = ()
    if pairs is not None and sampling.logprobs is not None:
        (_, logprob), *others = pairs[: 1 + sampling.logprobs].tolist()
        alternatives = tuple((int(other), value) for other, value in others if value > -math.inf)
    if token == BROKEN or math.isnan(logprob or 0):
        has_bans = -math.inf in (sampling.logit_bias or {}).values()
        return InputError(
            "The model gave scores that are not finite. Check its weights, or use float32."
            + " Or logit_bias has banned every token that could come next." * has_bans
        )
    is_last = constraint is not None and constraint.is_complete
    return Token(token, "", logprob, alternatives, "stop" if is_last else None)
