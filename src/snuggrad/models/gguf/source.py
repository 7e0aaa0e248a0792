"""A model in a GGUF file, or in the files that one was split into."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from snuggrad.core.dtypes import DType, bfloat16, float16
from snuggrad.core.errors import InputError
from snuggrad.models.configs import FLOATS
from snuggrad.models.families import config_of
from snuggrad.models.gguf.config import config_values
from snuggrad.models.gguf.header import Header, TensorInfo, printable, read_header
from snuggrad.models.gguf.names import split_names
from snuggrad.models.gguf.tensors import GgufWeight, matched
from snuggrad.models.gguf.vocabulary import Vocabulary
from snuggrad.models.hub import Repository
from snuggrad.models.quantize import Quantized
from snuggrad.models.ranges import File
from snuggrad.models.source import Layout
from snuggrad.models.tokenizer import Tokenizer
from snuggrad.models.weights import DTYPES, Weight


class GgufSource:
    def __init__(self, repository: Repository, name: str) -> None:
        names = split_names(name)
        self._headers = [read_header(File(repository, x, beside=names[0])) for x in names]
        self._tensors, metadata = _joined(self._headers), self._headers[0].metadata
        self._vocabulary = Vocabulary(metadata)
        self.values = config_values(metadata, self._tensors)
        try:
            self.config = config_of(name, self.values)
        except InputError as error:
            cause = str(error).replace("config.json", "It")
            raise InputError(f"{metadata.file} has metadata that cannot be used. {cause}") from None

    @property
    def dtype(self) -> DType:
        """That of a file of floats. Else bfloat16, in which no activation overflows."""
        matrices = [x for x in self._tensors.values() if len(x.shape) > 1]
        own = DTYPES.get(self._tensors["token_embd.weight"].type.name)
        if own is None or own not in FLOATS or any(x.type.name not in DTYPES for x in matrices):
            return bfloat16
        # Converters write F16 by default, but Gemma's activations pass its largest number.
        return bfloat16 if own is float16 and self.values["model_type"] == "gemma3_text" else own

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._vocabulary)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self._vocabulary.stop_tokens

    @property
    def is_local(self) -> bool:
        return all(header.metadata.file.is_local for header in self._headers)

    def kinds(self, layout: Layout) -> Mapping[str, str]:
        weights = matched(self._tensors, layout.shapes, self.config)
        types = {name: x.info.type.name for name, x in weights.items()}
        return {name: kind for name, kind in types.items() if kind not in DTYPES}

    def weights(self, layout: Layout) -> dict[str, Weight]:
        for header in self._headers:
            if not (file := header.metadata.file).is_local:
                is_same = file.path().stat().st_size == file.size
                if not is_same or file.read(0, len(header.raw)) != header.raw:
                    raise InputError(f"{file} changed on the Hub while it was read. Try again.")
        return dict(matched(self._tensors, layout.shapes, self.config))

    def fill(self, matrix: Quantized, weight: GgufWeight) -> None:
        matrix.fill(weight.blocks())


def _joined(headers: list[Header]) -> dict[str, TensorInfo]:
    """The tensors of all files, which must be the parts of one model."""
    tensors: dict[str, TensorInfo] = {}
    for number, header in enumerate(headers):
        metadata = header.metadata
        own, count = metadata.get("split.no", int, 0), metadata.get("split.count", int, 1) or 1
        if (own, count) != (number, len(headers)):
            raise InputError(
                f"{metadata.file} is part {own + 1} of {count}, so its name must end in "
                f"-{own + 1:05}-of-{count:05}.gguf, with any other parts beside it."
            )
        for x in header.tensors:
            if (first := tensors.setdefault(x.name, x)) is not x:
                raise InputError(f"{printable(x.name)} is both in {first.file} and in {x.file}.")
    for metadata in (header.metadata for header in headers):
        if metadata.get("split.tensors.count", int, len(tensors)) != len(tensors):
            raise metadata.unfit("split.tensors.count", f"differs from the {len(tensors)} found")
    return tensors
