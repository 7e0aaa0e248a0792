"""Turns a reply's tokens into text as they come, and ends it at a stop token or a stop string."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snuggrad.models.tokenizer import Tokenizer

LONG_WINDOW = 32  # tokens, from which on a window is decoded only if that is likely to end it


class TextStream:
    """Its pieces join to `tokenizer.decode(ids, after_ids)`, up to the first stop.

    It decodes only a window of tokens, which ends whenever all its text is settled. The window
    before it is decoded too, since a leading space depends on that. With no tokenizer there is no
    text, and only stop tokens apply.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        after_ids: Sequence[int] = (),
        stop_strings: Sequence[str] = (),
        stop_tokens: Collection[int] = (),
    ) -> None:
        self._tokenizer, self._after = tokenizer, after_ids
        self._stop_strings, self._stop_tokens = stop_strings, stop_tokens
        self._before: list[int] = []
        self._window: list[int] = []
        self._taken = 0  # characters of the text of both that have been passed on
        self._held = ""  # settled text that may be the start of a stop string
        self.is_stopped = False

    def add(self, token: int) -> str:
        """The text that can be shown now. At a stop, that is all that is left."""
        if token in self._stop_tokens:
            rest, self.is_stopped = self.flush(), True
            return rest
        if self.is_stopped or (tokenizer := self._tokenizer) is None:
            return ""
        self._window.append(token)
        if len(self._window) > LONG_WINDOW and not tokenizer.settled([token]):
            return ""
        ids, taken = self._before + self._window, self._taken
        new = tokenizer.settled(ids, self._after)[taken:]
        whole = tokenizer.decode(ids, self._after)[taken:]
        if new and new == whole:
            self._before, self._window, self._after = self._window, [], ()
            self._taken = len(tokenizer.decode(self._before))
        elif self._first_stop(self._held + whole.rstrip("\ufffd")) is not None:
            return self.flush()  # a newline may be a byte token, which only the next would settle
        else:
            self._taken += len(new)
        return self._shown(new)

    def flush(self) -> str:
        """What was held back, once no token will follow. It may complete a stop string."""
        if self.is_stopped or self._tokenizer is None:
            return ""
        rest = self._tokenizer.decode(self._before + self._window, self._after)[self._taken :]
        self._taken += len(rest)
        shown, self._held = self._shown(rest) + self._held, ""
        return shown

    def _shown(self, new: str) -> str:
        if not self._stop_strings:
            return new
        text = self._held + new
        if (end := self._first_stop(text)) is not None:
            self._held, self.is_stopped = "", True
            return text[:end]
        end = 0
        while not any(stop.startswith(text[end:]) for stop in self._stop_strings):
            end += 1
        self._held = text[end:]
        return text[:end]

    def _first_stop(self, text: str) -> int | None:
        """The start of the stop string that ends first, so that tokens' borders do not matter."""
        found = [(at + len(x), at) for x in self._stop_strings if (at := text.find(x)) >= 0]
        return min(found)[1] if found else None
