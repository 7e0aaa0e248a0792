"""Turns texts and conversations into tokens, and tokens into text."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import tokenizers

from snuggrad.core.errors import InputError
from snuggrad.models.chat_messages import Messages, Tools, objects, plain_message

__all__ = ["Messages", "Tokenizer"]

NOT_TEMPLATE_OPTIONS = "self", "messages", "tools", "add_generation_prompt"
# What `clean_up_tokenization_spaces` takes the spaces out of.
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"


class TokenizerSource(Protocol):
    name: str  # of the model, for messages
    place: str  # of the tokenizer

    @property
    def exists(self) -> bool: ...

    @property
    def start_token(self) -> int | None:
        """It stands for an empty text."""

    @property
    def named_tokens(self) -> dict[str, str]:
        """The control tokens that have a role, such as `eos_token`."""

    @property
    def cleans_spaces(self) -> bool: ...

    def build(self) -> Any:
        """A `tokenizers.Tokenizer`."""

    def template(self, name: str) -> str | None:
        """The chat template that is called "default" or "tool_use"."""


def checked_template_options(options: Any) -> Mapping[str, Any]:
    """A user's, as keywords for `encode_chat`."""
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise InputError(f"The template's options are a dict by name, unlike {options!r:.80}.")
    if taken := [name for name in NOT_TEMPLATE_OPTIONS if name in options]:
        raise InputError(f"{taken[0]} cannot be given among the template's options.")
    return options


class Tokenizer:
    """A model's tokenizer and chat template. Each is read when it is first needed."""

    def __init__(self, source: TokenizerSource) -> None:
        self._source = source
        # It goes into each control token in a message. No filter of a template changes digits.
        self._mark = str(secrets.randbits(128))

    @property
    def start_token(self) -> int | None:
        return self._source.start_token

    def encode(self, text: str) -> list[int]:
        """With the tokens that the model expects around a text, such as one for its start."""
        with self._blaming_the_file():
            ids: list[int] = _encoding(self._inner, _valid(text), adds_tokens=True).ids
        return ids or ([] if self.start_token is None else [self.start_token])

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to that of `after`, on which a leading space may depend."""
        return self._cleaned(self._decoded(ids, after))

    def settled(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The start of what `decode` gives that no later token can change."""
        end = len(ids)
        while end and self._may_be_in_a_run_of_bytes(ids[end - 1]):
            end -= 1
        text = self._decoded(ids[:end], after).rstrip("\ufffd")
        if self._cleans_spaces:
            text = found[0] if (found := re.match(".*[^ ]{3}", text, re.S)) else ""
        return self._cleaned(text)

    def _may_be_in_a_run_of_bytes(self, token: int) -> bool:
        """Byte fallback decodes a run as a whole: one bad byte spoils the characters before it."""
        text = self._inner.id_to_token(token)
        return text is None or token in self._controls or bool(re.fullmatch("<0x..>", text))

    def _decoded(self, ids: Sequence[int], after: Sequence[int]) -> str:
        for count in range(1, min(len(after), 8) + 1):  # the fewest that make whole characters
            if (start := self._inner.decode(after[-count:])) and "\ufffd" not in start:
                if (text := self._inner.decode([*after[-count:], *ids])).startswith(start):
                    return str(text[len(start) :])
                break
        return str(self._inner.decode(ids))

    def _cleaned(self, text: str) -> str:
        for spaced in _SPACED if self._cleans_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    @functools.cached_property
    def _cleans_spaces(self) -> bool:
        return self._source.cleans_spaces and not isinstance(
            self._inner.model, tokenizers.models.BPE
        )

    def to_json(self) -> str:
        """What `tokenizer.json` would hold, with the model's settings applied."""
        return str(self._inner.to_str())

    def files(self) -> dict[str, str]:
        """The texts, by name, of files in Hugging Face's layout that give this tokenizer."""
        if not self._source.exists:
            return {}
        templates = {"default": self.chat_template, "tool_use": self._template_for_tools}
        named = [{"name": name, "template": x} for name, x in templates.items() if x is not None]
        settings = self._source.named_tokens | {
            "chat_template": named or None,
            "clean_up_tokenization_spaces": self._cleans_spaces,
            "split_special_tokens": self._inner.encode_special_tokens,
        }
        text = json.dumps(settings, indent=1)
        return {"tokenizer.json": self.to_json(), "tokenizer_config.json": text}

    def encode_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: Tools | None = None,
        **template_options: Any,
    ) -> list[int]:
        """The conversation in the model's template, which also gets `tools` and the options.

        A control token in any of them stays text.
        """
        from snuggrad.models.chat_template import compiled, render  # a plain text needs no Jinja

        if tools is not None and (tools := objects("tools", tools)):
            template_options["tools"] = tools
        if (source := (tools and self._template_for_tools) or self.chat_template) is None:
            raise InputError(
                f"{self._source.name} has no chat template, so it only continues texts."
            )
        try:
            plain = self._guarded([plain_message(message) for message in messages])
            names = self._source.named_tokens | self._guarded(template_options)
        except RecursionError:
            raise InputError("A message, a tool or an option is nested too deeply.") from None
        template = compiled(source)
        unread = sorted(template_options.keys() - template.variables)
        if "tool_calls" not in template.keys and any("tool_calls" in x for x in plain):
            unread.append("tool_calls")
        if unread:
            raise InputError(
                f"The chat template of {self._source.name} never reads {', '.join(unread):.200}, "
                "so that would have no effect. Leave it out, or choose another model."
            )
        names |= {"messages": plain, "add_generation_prompt": add_generation_prompt}
        text = _valid(render(source, names))
        with self._blaming_the_file():
            if self._mark in text or self._inner.encode_special_tokens:
                return self._encode_marked(text)
            return list(_encoding(self._inner, text, adds_tokens=False).ids)

    def _encode_marked(self, text: str) -> list[int]:
        encoding, ids = _encoding(self._unmarking, text, adds_tokens=False), []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._controls and self._mark in text[start:end]:
                # The vocabulary itself has the control token as a piece, so spell that out.
                letters = text[start:end].replace(self._mark, "").strip()
                ids += [x.id for letter in letters for x in self._inner.model.tokenize(letter)]
            else:
                ids.append(token)
        return ids

    @functools.cached_property
    def _unmarking(self) -> Any:
        """A copy that finds control tokens first, and then drops the marks that hid the others."""
        parts = json.loads(self._inner.to_str())
        drop = {"type": "Replace", "pattern": {"String": self._mark}, "content": ""}
        steps = [drop, parts["normalizer"]] if parts["normalizer"] else [drop]
        parts["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in parts["added_tokens"]:
            token["normalized"] &= not token["special"]
        return tokenizers.Tokenizer.from_str(json.dumps(parts))

    def end_of_turn(self) -> list[int]:
        """The id of `eos_token`, if there is one."""
        end = self._source.named_tokens.get("eos_token")
        return [] if not end or (token := self._inner.token_to_id(end)) is None else [token]

    @functools.cached_property
    def chat_template(self) -> str | None:
        return self._source.template("default")

    @functools.cached_property
    def _template_for_tools(self) -> str | None:
        return self._source.template("tool_use")

    def _guarded(self, value: Any) -> Any:
        """A copy for the template, which may use more of a message, such as its `tool_calls`."""
        match value:
            case str():
                return self._marked(_valid(value))
            case Mapping():
                return {self._guarded(key): self._guarded(x) for key, x in value.items()}
            case list() | tuple():
                return [self._guarded(x) for x in value]
            case int() | float() | None:
                return value
        raise InputError(f"A message may hold only what JSON can, not {type(value).__name__}.")

    def _marked(self, text: str) -> str:
        if not (found := [control for control in self._controls.values() if control in text]):
            return text
        if len(shortest := min(found, key=len)) == 1:
            raise InputError(f"A message holds {shortest!r}, which can only be a control token.")
        starts = f"(?={'|'.join(map(re.escape, found))})."
        return re.sub(starts, lambda first: first[0] + self._mark, text, flags=re.S)

    @functools.cached_property
    def _controls(self) -> dict[int, str]:
        added, named = self._inner.get_added_tokens_decoder(), self._source.named_tokens.values()
        return {n: x.content for n, x in added.items() if x.special or x.content in named}

    @functools.cached_property
    def _inner(self) -> Any:
        with self._blaming_the_file():
            return self._source.build()

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """Some faults, such as an unknown token that is missing, show only on certain texts."""
        try:
            yield
        except BaseException as error:
            # tokenizers raises nothing narrower, and Rust's panics have no class to import.
            if type(error) is not Exception and type(error).__name__ != "PanicException":
                raise
            cause = " ".join(str(error).split())
            raise InputError(f"{self._source.place} is not a usable tokenizer: {cause}") from None


def _encoding(tokenizer: Any, text: str, adds_tokens: bool) -> Any:
    """On a worker thread it releases the GIL, so that a long prompt pauses no other stream.

    Only `encode_batch` does that. But it starts a thread pool, of which some versions of tokenizers
    warn at each later fork, so the main thread does without.
    """
    if threading.current_thread() is threading.main_thread():
        return tokenizer.encode(text, add_special_tokens=adds_tokens)
    return tokenizer.encode_batch([text], add_special_tokens=adds_tokens)[0]


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt is not valid UTF-8.") from None
    return text
