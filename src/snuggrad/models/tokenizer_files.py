"""A tokenizer and its chat templates in Hugging Face's files."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

import tokenizers

from snuggrad.core.errors import InputError
from snuggrad.models import hub, tokenizer_config


class TokenizerFiles:
    """The source of a `Tokenizer`."""

    def __init__(self, model: hub.Repository, start_token: int | None) -> None:
        self._model, self.name, self.start_token = model, str(model), start_token
        self._path = model.optional_file("tokenizer.json")
        self.place = str(self._path)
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

    @property
    def exists(self) -> bool:
        return self._path is not None

    @property
    def can_chat(self) -> bool:
        return self.exists and not self._doubt and bool(self.template("default"))

    @property
    def cleans_spaces(self) -> bool:
        return bool(tokenizer_config.flag(self._settings, "clean_up_tokenization_spaces"))

    @functools.cached_property
    def named_tokens(self) -> dict[str, str]:
        named = tokenizer_config.named_tokens(self._all_settings)
        return {name: token.content for name, token in named.items()}

    def build(self) -> Any:
        text = hub.read_text(self._path or self._model.file("tokenizer.json"))
        tokenizer = tokenizers.Tokenizer.from_str(text)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        is_older = "added_tokens_decoder" not in self._settings and self._model.is_folder
        older = hub.read_json(self._model.optional_file("added_tokens.json") if is_older else None)
        tokenizer_config.configure(tokenizer, self._all_settings, older)
        return tokenizer

    def template(self, name: str) -> str | None:
        if self._template_path:
            path = self._template_path if name == "default" else self._additional_template(name)
            return hub.read_text(path) if path else None
        if self._doubt:
            raise InputError(f"{self._doubt} Or continue a text, as with --no-chat.")
        match self._settings.get("chat_template"):
            case str() | None as template:
                return template if name == "default" else None
            case dict(by_name) if isinstance(by_name.get(name), str):
                return str(by_name[name])
            case list(templates):
                for named in templates:
                    match named:
                        case {"name": own, "template": str(template)} if own == name:
                            return template
        if name == "default":
            raise InputError(f"The tokenizer_config.json of {self._model} has no default template.")
        return None

    def _additional_template(self, name: str) -> Path | None:
        with contextlib.suppress(hub.DownloadError):  # offline, as in transformers
            return self._model.optional_file(f"additional_chat_templates/{name}.jinja")
        return None

    @functools.cached_property
    def _all_settings(self) -> dict[str, Any]:
        """Older models name their tokens in a file of its own. Only a chat is worth a download."""
        may_chat = self._template_path or self._settings.get("chat_template")
        if "added_tokens_decoder" in self._settings or not (may_chat or self._model.is_folder):
            return self._settings
        return self._settings | hub.read_json(self._model.optional_file("special_tokens_map.json"))
