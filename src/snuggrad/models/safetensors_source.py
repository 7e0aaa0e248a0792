"""A model in Hugging Face's layout: config.json, a tokenizer's files and safetensors."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from snuggrad.core.errors import InputError
from snuggrad.models import hub
from snuggrad.models.configs import named_dtype
from snuggrad.models.families import config_of
from snuggrad.models.quantize import Quantized
from snuggrad.models.source import Layout
from snuggrad.models.stored_names import arranged
from snuggrad.models.tokenizer import Tokenizer
from snuggrad.models.tokenizer_files import TokenizerFiles
from snuggrad.models.weights import Weight, find_weights


class SafetensorsSource:
    def __init__(self, repository: hub.Repository, values: Mapping[str, Any]) -> None:
        self.repository, self.values = repository, values
        self.config, self.dtype = config_of(repository.name, values), named_dtype(values)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._tokenizer_files)

    @functools.cached_property
    def _tokenizer_files(self) -> TokenizerFiles:
        start = self.values.get("bos_token_id")
        return TokenizerFiles(self.repository, start if isinstance(start, int) else None)

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        generating = hub.read_json(self.repository.optional_file("generation_config.json"))
        stops: list[Any] = []
        for values in (generating, self.values):
            given = values.get("eos_token_id")
            stops += given if isinstance(given, list) else [] if given is None else [given]
        if not all(type(token) is int for token in stops):
            raise InputError(f"eos_token_id must be an id or a list of ids, not {stops}.")
        if self._tokenizer_files.can_chat:  # some chat models leave this out of their config
            stops += self.tokenizer.end_of_turn()
        return tuple(dict.fromkeys(stops))

    @property
    def is_local(self) -> bool:
        return self.repository.has_local_weights()

    def kinds(self, layout: Layout) -> Mapping[str, str]:
        return {}

    def weights(self, layout: Layout) -> dict[str, Weight]:
        paths = self.repository.weight_files()
        return dict(find_weights(paths, layout.shapes, layout.prefix, layout.table, arranged))

    def fill(self, matrix: Quantized, weight: Any) -> None:
        matrix.quantize(weight.read())
