"""Holds a reply to a JSON schema. llguidance says which tokens may come next, as a bitmask."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.errors import InputError

if TYPE_CHECKING:
    from snuggrad.models.tokenizer import Tokenizer

NO_WAY = "no token can satisfy it"
MAX_SCHEMA_LENGTH = 1 << 18  # characters of its JSON
MAX_KEYS = 1000  # in one object of it, such as `properties`: the time to compile is quadratic
# They replace a schema's own, which could let through replies that do not validate.
_OPTIONS = {
    # With free whitespace, a small model may write nothing else until the tokens run out.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


class Grammars:
    """Compiles schemas for one vocabulary. Making it takes up to a second, so it is kept."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stop_tokens: Collection[int]) -> None:
        try:
            import llguidance
        except ImportError:
            raise InputError(
                "json_schema needs llguidance. Install it with `pip install 'snuggrad[schema]'`."
            ) from None
        self._llguidance, self.vocabulary = llguidance, vocabulary
        self._compiled: WeakValueDictionary[str, Constraint] = WeakValueDictionary()
        self.stop_tokens = sorted(x for x in stop_tokens if 0 <= x < vocabulary)
        end = min(self.stop_tokens, default=None)  # it needs one, and `Constraint` sees to them all
        try:
            self.tokens = llguidance.LLTokenizer(tokenizer.to_json(), eos_token=end)
        except ValueError as error:
            raise InputError(f"json_schema cannot be used with this tokenizer: {error}") from None

    def start(self, schema: Mapping[str, Any]) -> Constraint:
        """Any thread may call it. A schema is not compiled again while a constraint of it lives."""
        try:
            text = json.dumps({**schema, "x-guidance": _OPTIONS}, allow_nan=False)
            if len(text) > MAX_SCHEMA_LENGTH:
                raise ValueError(f"it has {len(text)} characters, of at most {MAX_SCHEMA_LENGTH}")
            if not (compiled := self._compiled.get(text)):
                json.loads(text, object_hook=_check_keys)
        except (TypeError, ValueError, RecursionError) as error:
            raise _refusal(str(error)) from None
        if not compiled:
            compiled = self._compiled[text] = self._compile(text)
        return compiled.forked()

    def _compile(self, text: str) -> Constraint:
        # Forcing would tokenise the schema's fixed text, which may give a control or a stop token.
        grammar = f'%llguidance {{"no_forcing": true}}\nstart: %json {text}'
        limits = self._llguidance.LLParserLimits(max_items_in_row=8 * MAX_KEYS)
        matcher = self._llguidance.LLMatcher(self.tokens, grammar, log_level=0, limits=limits)
        if doubts := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            raise _refusal(doubts)
        constraint = Constraint(self, matcher)
        if constraint.error:
            raise _refusal(constraint.error)
        return constraint


class Constraint:
    """Where one reply stands in its schema. `mask` has a bit for each token that may come next."""

    def __init__(self, grammars: Grammars, matcher: Any) -> None:
        self._grammars, self._matcher = grammars, matcher
        self.mask: NDArray[np.uint32] = np.zeros(mask_words(grammars.vocabulary), np.uint32)
        self.is_complete = False
        self.error = ""
        self._origin: Constraint | None = None
        self._update()

    def forked(self) -> Constraint:
        """For one reply. It copies the matcher only at its first token, so waiting costs little."""
        fork = copy.copy(self)
        fork.mask, fork._origin = self.mask.copy(), self
        return fork

    def advance(self, token: int) -> None:
        if self.is_complete or token in self._grammars.stop_tokens:
            self.is_complete = True
        else:
            if self._origin and self._matcher is self._origin._matcher:
                self._matcher = self._matcher.deep_copy()
            self._matcher.consume_token(token)
            self._update()

    def _update(self) -> None:
        matcher, mask, stop_tokens = self._matcher, self.mask, self._grammars.stop_tokens
        # The model's vocabulary may be padded beyond the tokenizer's, or be the shorter one.
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: len(mask)]
        mask[: len(words)], mask[len(words) :] = words, 0
        mask[-1] &= 0xFFFFFFFF >> -self._grammars.vocabulary % 32
        # A stop token may also be ordinary text, which must not end the reply halfway.
        for token in (*stop_tokens, self._grammars.tokens.eos_token):
            mask[token // 32 : token // 32 + 1] &= ~np.uint32(1 << token % 32)
        can_go_on, can_end = mask.any(), matcher.is_accepting()
        if matcher.is_error() or not (can_go_on or can_end):
            self.error = _brief(matcher.get_error()) or NO_WAY
        elif can_end:
            self.is_complete = not can_go_on
            for token in stop_tokens:
                mask[token // 32] |= np.uint32(1 << token % 32)


def _check_keys(part: dict[str, Any]) -> None:
    if len(part) > MAX_KEYS:
        raise ValueError(f"an object in it has {len(part)} keys, of at most {MAX_KEYS}")
    if isinstance(least := part.get("minProperties"), int | float) and least > 1:
        raise ValueError("minProperties may be at most 1, since a reply can repeat a key")


def _refusal(cause: str) -> InputError:
    return InputError(f"json_schema cannot be enforced: {_brief(cause)}.")


def _brief(message: str) -> str:
    """Without llguidance's state, and its pointers into a grammar that the user has not written."""
    message = re.split(r"<state>|<backtrace>|\n +\d+ \|", message)[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    return " ".join(message.replace("NoExtensionBias", NO_WAY).split())[:400].rstrip(".")
