"""Turns texts and conversations into tokens, and tokens into text."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from snuggrad.core.errors import InputError
from snuggrad.models import hub, tokenizer_config
from snuggrad.models.chat_messages import Messages, Tools, objects, plain_message

__all__ = ["Messages", "Tokenizer"]

# What `clean_up_tokenization_spaces` takes the spaces out of.
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"


class Tokenizer:
    """A model's tokenizer and chat template. `tokenizer.json` is read when it is first needed."""

    def __init__(self, model: hub.Repository, start_token: int | None = None) -> None:
        self._model, self._start_token = model, start_token
        self._path = model.optional_file("tokenizer.json")
        self._settings = hub.read_json(model.optional_file("tokenizer_config.json"))
        # It goes into each control token in a message. No filter of a template changes digits.
        self._mark = str(secrets.randbits(128))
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
        with self._blaming_the_file():
            ids: list[int] = self._inner.encode(_valid(text)).ids
        return ids or ([] if self._start_token is None else [self._start_token])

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
        is_asked = tokenizer_config.flag(self._settings, "clean_up_tokenization_spaces")
        return bool(is_asked) and not isinstance(self._inner.model, tokenizers.models.BPE)

    def to_json(self) -> str:
        """What `tokenizer.json` would hold, with the model's settings applied."""
        return str(self._inner.to_str())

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
            raise InputError(f"{self._model} has no chat template, so it only continues texts.")
        template = compiled(source)
        try:
            no_content = None if template.expects_null_content else ""
            plain = [plain_message(message, no_content) for message in messages]
            names = self._guarded(template_options | {"messages": plain})
        except RecursionError:
            raise InputError("A message, a tool or an option is nested too deeply.") from None
        unread = sorted(template_options.keys() - template.variables)
        if "tool_calls" not in template.keys and any("tool_calls" in x for x in plain):
            unread.append("tool_calls")
        if unread:
            raise InputError(
                f"The chat template of {self._model} never reads {', '.join(unread):.200}, so "
                "that would have no effect. Leave it out, or choose another model."
            )
        names["add_generation_prompt"] = add_generation_prompt
        text = _valid(render(source, self._named_tokens | names))
        with self._blaming_the_file():
            if self._mark in text or self._inner.encode_special_tokens:
                return self._encode_marked(text)
            return list(self._inner.encode(text, add_special_tokens=False).ids)

    def _encode_marked(self, text: str) -> list[int]:
        encoding, ids = self._unmarking.encode(text, add_special_tokens=False), []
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
        """The id that ends a reply, if any. Some chat models leave it out of their config."""
        may_chat = self._path and not self._doubt and self.chat_template
        end = may_chat and self._named_tokens.get("eos_token")
        return [] if not end or (token := self._inner.token_to_id(end)) is None else [token]

    @functools.cached_property
    def _named_tokens(self) -> dict[str, str]:
        named = tokenizer_config.named_tokens(self._all_settings)
        return {name: token.content for name, token in named.items()}

    @functools.cached_property
    def _all_settings(self) -> dict[str, Any]:
        """Older models name their tokens in a file of its own. Only a chat is worth a download."""
        may_chat = self._template_path or self._settings.get("chat_template")
        if "added_tokens_decoder" in self._settings or not (may_chat or self._is_folder):
            return self._settings
        return self._settings | hub.read_json(self._model.optional_file("special_tokens_map.json"))

    @property
    def _is_folder(self) -> bool:
        return Path(self._model.name).expanduser().is_dir()

    @functools.cached_property
    def chat_template(self) -> str | None:
        if self._template_path:
            return hub.read_text(self._template_path)
        if self._doubt:
            raise InputError(f"{self._doubt} Or continue a text, as with --no-chat.")
        if isinstance(template := self._settings.get("chat_template"), str | None):
            return template
        if (default := self._named_template("default")) is None:
            raise InputError(f"The tokenizer_config.json of {self._model} has no default template.")
        return default

    @functools.cached_property
    def _template_for_tools(self) -> str | None:
        if not self._template_path:
            return self._named_template("tool_use")
        with contextlib.suppress(hub.DownloadError):  # offline, as in transformers
            if path := self._model.optional_file("additional_chat_templates/tool_use.jinja"):
                return hub.read_text(path)
        return None

    def _named_template(self, name: str) -> str | None:
        match self._settings.get("chat_template"):
            case dict(by_name) if isinstance(by_name.get(name), str):
                return str(by_name[name])
            case list(templates):
                for named in templates:
                    match named:
                        case {"name": own, "template": str(template)} if own == name:
                            return template
        return None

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
        added, named = self._inner.get_added_tokens_decoder(), self._named_tokens.values()
        return {n: x.content for n, x in added.items() if x.special or x.content in named}

    @functools.cached_property
    def _inner(self) -> Any:
        text = hub.read_text(self._path or self._model.file("tokenizer.json"))
        with self._blaming_the_file():
            tokenizer = tokenizers.Tokenizer.from_str(text)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        is_older = "added_tokens_decoder" not in self._settings and self._is_folder
        older = hub.read_json(self._model.optional_file("added_tokens.json") if is_older else None)
        tokenizer_config.configure(tokenizer, self._all_settings, older)
        return tokenizer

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
            raise InputError(f"{self._path} is not a usable tokenizer: {cause}") from None


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt is not valid UTF-8.") from None
    return text
