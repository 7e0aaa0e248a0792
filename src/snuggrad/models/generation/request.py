"""One prompt on its way through the engine."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from snuggrad.core.errors import InputError, SnuggradError
from snuggrad.models.generation.pages import BlockTable
from snuggrad.models.sampling import Draws, TextStream, Token


def checked_prompt(prompt: Any, vocabulary: int, context: int) -> list[int]:
    try:
        ids = np.asarray(prompt)
    except ValueError:  # it is ragged
        ids = np.asarray(None)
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
    return list(ids.tolist())


def checked_count(max_tokens: Any) -> int:
    if not isinstance(max_tokens, int | np.integer) or max_tokens < 0:
        raise InputError(f"max_tokens must be a count, not {max_tokens!r}.")
    return int(max_tokens)


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int  # no more than the context has room for
    draws: Draws
    text: TextStream
    tokens: list[Token] = field(default_factory=list)
    cached_tokens: int = 0  # of the prompt, which were found in the prefix cache
    error: SnuggradError | None = None
    is_done: bool = False
    table: BlockTable = field(default_factory=lambda: BlockTable(b""))

    def __post_init__(self) -> None:
        self.ids, self._taken = list(self.prompt), 0

    @property
    def unread(self) -> int:
        """Tokens that prefill has yet to read. The last one goes through decoding."""
        return len(self.ids) - 1 - self.table.length

    @property
    def remaining(self) -> int:
        return self.max_tokens - len(self.tokens)

    def take(self) -> list[Token]:
        """The tokens since the last call."""
        new = self.tokens[self._taken :]
        self._taken += len(new)
        return new

    def add(self, token: Token) -> bool:
        """Says whether it was the last."""
        text = self.text.add(token.id)
        if reason := token.finish_reason or ("length" if self.remaining == 1 else None):
            text += self.text.flush()
        reason = "stop" if self.text.is_stopped else reason
        self.table.length = len(self.ids)
        self.ids.append(token.id)
        self.tokens.append(replace(token, text=text, finish_reason=reason))
        return reason is not None
