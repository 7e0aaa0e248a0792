"""Saves a language model with its packed weights as they are, and opens such a folder again.

It is Hugging Face's layout but for two things, so that other programs refuse it: config.json has a
`quantization_config` with the format's version and the kind of each packed matrix, and the tensors
are in `hub.SAVED`, a file of `sg.save`.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import snuggrad as sg
from snuggrad.core import files
from snuggrad.core.dtypes import DType
from snuggrad.core.errors import InputError
from snuggrad.frontend.serialization import SavedTensors, save_one_by_one
from snuggrad.models import hub
from snuggrad.models.decoder import Decoder
from snuggrad.models.families import config_of, model_of
from snuggrad.models.quantize import KINDS, Quantized
from snuggrad.models.safetensors_source import SafetensorsSource
from snuggrad.models.source import Layout
from snuggrad.models.weights import HEAD, Weight, receive_array
from snuggrad.runtime.buffer import Buffer

VERSION = 1
_KEY, _METHOD = "quantization_config", "snuggrad"


def save(model: Decoder, folder: str | os.PathLike[str]) -> None:
    """Write a model from `load` or `blank` into a new or empty folder, which `load` opens.

    Packed weights keep their bits. The tokenizer, its templates and the stop tokens go with them.
    """
    if not isinstance(model, Decoder) or model.origin is None:
        raise InputError("Only a model from `load` or `blank` can be saved so. Use `sg.save`.")
    matrices = {name: x for name, x in model.named_modules() if isinstance(x, Quantized)}
    tensors: dict[str, Any] = {name: x.detach() for name, x in model.named_parameters()}
    values = {key: x for key, x in model.origin.values.items() if key != "torch_dtype"}
    values["tie_word_embeddings"] = HEAD not in tensors and HEAD not in matrices
    _check_layers({name: x.shape for name, x in tensors.items()}, set(matrices), values)
    for name, x in tensors.items():
        if x.dtype is not model.dtype:
            raise InputError(
                f"{name} is {x.dtype}, but would load again in the model's {model.dtype}. Convert "
                "the whole model first, with `model.to(dtype)`."
            )
    for name, matrix in matrices.items():
        tensors |= {f"{name}.{part}": x for part, x in matrix.state_dict().items()}
    texts = model.tokenizer.files() if model.tokenizer else {}
    kinds = {name: x.kind for name, x in matrices.items()}
    values |= {
        "dtype": model.dtype.name,
        "bos_token_id": model.tokenizer.start_token if model.tokenizer else None,
        "eos_token_id": list(model.stop_tokens),
        _KEY: {"quant_method": _METHOD, "version": VERSION, "kinds": kinds},
    }
    texts[hub.CONFIG] = json.dumps(values, indent=1)  # last, so a folder that has it is whole
    path = empty_folder(folder)
    try:
        save_one_by_one(tensors, path / hub.SAVED)
        for name, text in texts.items():
            files.write_text(path / name, text)
    except BaseException:
        for name in (hub.SAVED, *texts):
            with contextlib.suppress(OSError):
                (path / name).unlink()
        raise


def empty_folder(folder: str | os.PathLike[str]) -> Path:
    """Makes it if need be. One that has files is refused, as they may be the original model's."""
    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(not x.name.startswith(".") for x in path.iterdir()):
            raise InputError(f"{path} is not empty. Save the model in a new folder.")
    except OSError as error:
        raise InputError(f"{path} cannot be made a folder: {error.strerror}.") from None
    return path


def _check_layers(
    shapes: Mapping[str, tuple[int, ...]], packed: set[str], values: Mapping[str, Any]
) -> None:
    with sg.config(device="meta"):
        blank = model_of(config_of("this model", values))
    expected = {name: x.shape for name, x in blank.named_parameters()}
    changed = {name for name, shape in shapes.items() if expected.get(name) != shape}
    if changed := changed or expected.keys() ^ (shapes.keys() | packed):
        raise InputError(
            f"The model differs from its config in {min(changed)}, so it would not load again. If "
            "it has adapters, call merge_lora first, or save them with save_lora."
        )


def is_saved(values: Mapping[str, Any]) -> bool:
    return isinstance(own := values.get(_KEY), dict) and own.get("quant_method") == _METHOD


class SavedSource(SafetensorsSource):
    def __init__(self, repository: hub.Repository, values: Mapping[str, Any]) -> None:
        if (version := values[_KEY].get("version")) != VERSION:
            raise InputError(
                f"{repository} has the format {version!r:.80}, but this version of snuggrad reads "
                f"only {VERSION}."
            )
        super().__init__(repository, {key: x for key, x in values.items() if key != _KEY})
        self._kinds = values[_KEY].get("kinds")

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        match self.values.get("eos_token_id"):
            case list(ids) if all(type(x) is int for x in ids):
                return tuple(ids)
        return super().stop_tokens

    def kinds(self, layout: Layout) -> Mapping[str, str]:
        kinds = self._kinds
        if not isinstance(kinds, dict) or not all(
            name in layout.shapes and str(kind) in KINDS for name, kind in kinds.items()
        ):
            raise InputError(f"The {_KEY} of {self.repository} has kinds that do not fit it.")
        return kinds

    def weights(self, layout: Layout) -> dict[str, Weight]:
        file, kinds = SavedTensors(self.repository.file(hub.SAVED)), self.kinds(layout)
        expected = {f"{name}.{part}" for name, kind in kinds.items() for part in KINDS[kind].parts}
        floats = {name: shape for name, shape in layout.shapes.items() if name not in kinds}
        unfit = {name for name, shape in floats.items() if file.shapes.get(name) != shape}
        if unfit := unfit or file.shapes.keys() ^ (expected | floats.keys()):
            raise InputError(f"{file.path} does not fit its config.json, in {min(unfit)}.")
        return {name: _SavedWeight(file, name, shape) for name, shape in layout.shapes.items()}

    def fill(self, matrix: Quantized, weight: _SavedWeight) -> None:
        parts = KINDS[matrix.kind].parts
        state = {part: weight.file.read(f"{weight.name}.{part}") for part in parts}
        if any(x.dtype != parts[part].dtype.numpy for part, x in state.items()):
            raise InputError(f"{weight.name} in {weight.file.path} is not {matrix.kind}.")
        matrix.load_state_dict(state)


@dataclass(frozen=True)
class _SavedWeight:
    file: SavedTensors
    name: str
    shape: tuple[int, ...]

    @property
    def floats(self) -> DType | None:
        return None

    def read(self) -> NDArray[Any]:
        return self.file.read(self.name)

    def read_into(self, buffer: Buffer) -> None:
        receive_array(buffer, self.read())

    def place(self, dtype: DType) -> None:
        """It is never left in its file, where its checksum would go untested."""
