"""`generate` and `stream` for a model: from users' prompts to requests, and back to replies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.errors import InputError, OutOfMemoryError
from snuggrad.core.forks import fork_safe_lock
from snuggrad.core.settings import settings
from snuggrad.frontend.base.versions import Version
from snuggrad.models.generation.engine import Engine
from snuggrad.models.generation.request import Request, checked_count, checked_prompt
from snuggrad.models.generation.sizing import Run, offloads, round_up
from snuggrad.models.sampling import Sampling, Token
from snuggrad.models.tokenizer import checked_template_options

if TYPE_CHECKING:
    from snuggrad.models.decoder import Decoder

MAX_BATCH = 32  # sequences that decode together
TEMPLATE_ARGUMENTS = "tools", "template_options"


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    is_text: bool
    is_chat: bool


def is_list_of_prompts(prompt: Any) -> bool:
    if isinstance(prompt, sg.Tensor | np.ndarray):
        return prompt.ndim == 2
    kinds = str, list, tuple, range, sg.Tensor, np.ndarray
    return (
        isinstance(prompt, list | tuple)
        and bool(prompt)
        and all(isinstance(x, kinds) and getattr(x, "ndim", 1) for x in prompt)
    )


def _encoded(model: Decoder, prompt: Any, options: Mapping[str, Any]) -> Prompt:
    is_chat = isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt)
    tools, more = (options.get(name) for name in TEMPLATE_ARGUMENTS)
    if not is_chat and (tools or more):
        raise InputError("`tools` and `template_options` apply only to a list of messages.")
    if is_text := is_chat or isinstance(prompt, str):
        if (tokenizer := model.tokenizer) is None:
            raise InputError("Only a model from `load` has a tokenizer. Give token ids instead.")
        if is_chat:
            prompt = tokenizer.encode_chat(
                prompt, tools=tools, **checked_template_options(more or {})
            )
        else:
            prompt = tokenizer.encode(prompt)
    return Prompt(checked_prompt(prompt, model.vocabulary, model.context), is_text, is_chat)


class Generator:
    """A model's engine, which lasts between calls and is replaced when they outgrow it.

    Any thread may use it.
    """

    def __init__(self, model: Decoder) -> None:
        self._model, self._lock = model, fork_safe_lock()
        self._engine: Engine | None = None
        self._made_for: tuple[object, ...] = ()
        self._training: list[nn.Module] = []
        self._version = -1  # at which those were found

    def generate(self, prompts: list[Any], max_tokens: int, options: dict[str, Any]) -> list[Any]:
        encoded, sampling = self._checked(prompts, max_tokens, options)
        if sampling.logprobs is not None:
            raise InputError("`generate` returns no log-probabilities. Use `stream` for them.")
        if not encoded:
            return []
        *_, requests = self._rounds(encoded, max_tokens, sampling, is_stream=False)
        return [
            "".join(x.text for x in request.tokens)
            if prompt.is_text
            else [x.id for x in request.tokens]
            for prompt, request in zip(encoded, requests, strict=True)
        ]

    def stream(self, prompt: Any, max_tokens: int, options: dict[str, Any]) -> Iterator[Token]:
        """Bad arguments are refused at once, and not at the first token."""
        if is_list_of_prompts(prompt):
            raise InputError("`stream` takes one prompt. Give a list of them to `generate`.")
        encoded, sampling = self._checked([prompt], max_tokens, options)
        rounds = self._rounds(encoded, max_tokens, sampling, is_stream=True)
        next(rounds)
        return (token for (request,) in rounds for token in request.take())

    def _checked(
        self, prompts: list[Any], max_tokens: int, options: dict[str, Any]
    ) -> tuple[list[Prompt], Sampling]:
        sampling = Sampling.of(**{k: x for k, x in options.items() if k not in TEMPLATE_ARGUMENTS})
        checked_count(max_tokens)
        return [_encoded(self._model, prompt, options) for prompt in prompts], sampling

    def _rounds(
        self, prompts: list[Prompt], max_tokens: int, sampling: Sampling, is_stream: bool
    ) -> Iterator[list[Request]]:
        """Yields the requests once they are submitted, and again after each step."""
        while True:
            kept = self._engine
            with self._submitted(prompts, max_tokens, sampling, is_stream) as (engine, requests):
                yield requests
                is_done, error = False, None
                while not (is_done or error):
                    with self._running():
                        engine.step()
                        is_done = all(request.is_done for request in requests)
                        error = next((x.error for x in requests if x.error), None)
                    yield requests
            if not error:
                return
            is_shown = is_stream and requests[0].tokens
            if is_shown or engine is not kept or not isinstance(error, OutOfMemoryError):
                raise error
            self._engine = None  # it was planned when more was free, or for a shorter prompt

    @contextlib.contextmanager
    def _submitted(
        self, prompts: list[Prompt], max_tokens: int, sampling: Sampling, is_stream: bool
    ) -> Iterator[tuple[Engine, list[Request]]]:
        requests: list[Request] = []
        with self._running():
            engine = self._engine_for([Run(len(x.ids), int(max_tokens)) for x in prompts])
        try:
            with self._lock:
                for prompt in prompts:
                    kind = prompt.is_chat, prompt.is_text or is_stream
                    requests.append(engine.submit(prompt.ids, max_tokens, sampling, *kind))
            yield engine, requests
        finally:  # it waits for no lock, since the garbage collector may close a stream at any time
            engine.cancel_later(requests)
            if self._lock.acquire(False):
                try:
                    engine.settle()
                finally:
                    self._lock.release()

    def _engine_for(self, runs: list[Run]) -> Engine:
        model, engine = self._model, self._engine
        others = (
            len(engine.running) + len(engine.waiting) if engine else 0
        )  # such as paused streams
        batch = min(round_up(len(runs) + others), MAX_BATCH)
        made_for = model.device, model.dtype, offloads(model)
        if not (engine and made_for == self._made_for and engine.suits(runs, batch)):
            self._engine = None
            engine = self._engine = Engine(model, batch, tune=settings().tune, runs=runs)
            self._made_for = made_for
        return engine

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Dropout is off meanwhile."""
        with self._lock:
            if self._version != Version.current:
                self._training = [module for module in self._model.modules() if module.training]
            try:
                for module in self._training:
                    module.training = False
                yield
            finally:
                for module in self._training:
                    module.training = True
                self._version = Version.current
