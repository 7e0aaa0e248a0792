"""Turns texts and conversations into tokens, and tokens into text."""

from __future__ import annotations

import functools
import json
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from snuggrad.core.errors import InputError
from snuggrad.models import hub

Messages = Sequence[Mapping[str, Any]]  # each with a "role" and a "content", at least


class Tokenizer:
    """A model's tokenizer and chat template. `tokenizer.json` is read when it is first needed."""

    def __init__(self, model: hub.Repository, start_token: int | None = None) -> None:
        self._model, self._start_token = model, start_token
        self._path = model.optional_file("tokenizer.json")
        self._settings = hub.read_json(model.optional_file("tokenizer_config.json"))
        self._template_path: Path | None = None
        self._doubt = ""  # why it is not known whether there is a file with a template
        try:
            self._template_path = model.optional_file("chat_template.jinja")
        except hub.DownloadError as error:
            # Another program may have filled the cache, and left no mark that the file is absent.
            if not model.has_local_weights():
                raise
            self._doubt = "" if self._settings.get("chat_template") else str(error)

    def encode(self, text: str) -> list[int]:
        """With the tokens that the model expects around a text, such as one for its start."""
        ids: list[int] = self._inner.encode(_valid(text)).ids
        return ids or ([] if self._start_token is None else [self._start_token])

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to that of `after`, on which a leading space may depend."""
        for count in range(1, min(len(after), 8) + 1):  # the fewest that make whole characters
            if (start := self._inner.decode(after[-count:])) and "\ufffd" not in start:
                return str(self._inner.decode([*after[-count:], *ids])[len(start) :])
        return str(self._inner.decode(ids))

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True) -> list[int]:
        """The conversation in the model's template. A control token in a message stays text."""
        if self.chat_template is None:
            raise InputError(f"{self._model} has no chat template, so it only continues texts.")
        keys = "role", "content"
        for message in messages:
            if not isinstance(message, Mapping) or any(
                not isinstance(message.get(key), str) for key in keys
            ):
                raise InputError(f"A message needs a role and a content, unlike {message!r}.")
        cut = secrets.token_hex()  # no token is made across it
        guarded = self._guarded(list(messages), cut)
        names = {"messages": guarded, "add_generation_prompt": add_generation_prompt}
        text = _rendered(self.chat_template, names | self._named_tokens)
        pieces = (self._inner.encode(x, add_special_tokens=False) for x in text.split(cut))
        return [token for piece in pieces for token in piece.ids]

    def end_of_turn(self) -> list[int]:
        """The id that ends a reply, if any. Some chat models leave it out of their config."""
        may_chat = self._path and not self._doubt and self.chat_template
        end = may_chat and self._named_tokens.get("eos_token")
        if not (end and isinstance(end, str)):
            return []
        return [] if (token := self._inner.token_to_id(end)) is None else [token]

    @functools.cached_property
    def _named_tokens(self) -> dict[str, Any]:
        settings = dict(self._settings)
        if "added_tokens_decoder" not in settings:  # older models name them in a file of their own
            settings |= hub.read_json(self._model.optional_file("special_tokens_map.json"))
        return {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }

    @functools.cached_property
    def chat_template(self) -> str | None:
        if self._template_path:
            return hub.read_text(self._template_path)
        if self._doubt:
            raise InputError(f"{self._doubt} Or continue a text, as with --no-chat.")
        match self._settings.get("chat_template"):
            case str() | None as template:
                return template
            case list(templates):
                for named in templates:
                    match named:
                        case {"name": "default", "template": str(template)}:
                            return template
        raise InputError(f"The tokenizer_config.json of {self._model} has no default template.")

    def _guarded(self, value: Any, cut: str) -> Any:
        """A copy for the template, which may use more of a message, such as its `tool_calls`."""
        match value:
            case str():
                return self._cut_up(_valid(value), cut)
            case Mapping():
                return {self._guarded(k, cut): self._guarded(x, cut) for k, x in value.items()}
            case list() | tuple():
                return [self._guarded(x, cut) for x in value]
            case int() | float() | None:
                return value
        raise InputError(f"A message may hold only what JSON can, not {type(value).__name__}.")

    def _cut_up(self, text: str, cut: str) -> str:
        controls = [x.content for x in self._inner.get_added_tokens_decoder().values() if x.special]
        if not (found := [re.escape(control) for control in controls if control in text]):
            return text
        return re.sub(f"(?={'|'.join(found)}).", lambda first: first[0] + cut, text, flags=re.S)

    @functools.cached_property
    def _inner(self) -> Any:
        path = self._path or self._model.file("tokenizer.json")
        text = hub.read_text(path)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"{path} is not a usable tokenizer: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt is not valid UTF-8.") from None
    return text


def _rendered(template: str, names: Mapping[str, Any]) -> str:
    """A template is untrusted code, so it runs in Jinja's sandbox and sees only plain data."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = tojson
    helpers = {"raise_exception": raise_exception, "strftime_now": lambda x: time.strftime(x)}
    # These blocks only mark the replies for training, so they become ones that always run.
    template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    try:
        return sandbox.from_string(template).render(names, tools=None, documents=None, **helpers)
    except Exception as error:  # a template can fail in any way that Python can
        cause = " ".join(str(error).split())
        raise InputError(f"The model's chat template failed: {cause}") from None
