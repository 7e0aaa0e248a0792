"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from snuggrad.core.errors import InputError

WEIGHTS, SHARDS = "model.safetensors", "model.safetensors.index.json"


class _Missing(InputError):
    """The model is known, and has no such file."""


def model_file(model: str, name: str) -> Path:
    """A file of a folder or of a Hub repository. What was downloaded once needs no network."""
    folder = Path(model).expanduser()
    if os.path.isdir(folder):
        if not (folder / name).is_file():
            raise _Missing(f"The folder {model} has no {name}.")
        return folder / name
    if os.path.exists(folder) or model.startswith((".", "/", "~")):
        raise InputError(f"{model} is not a folder. Name a model's folder, or its id on the Hub.")
    return _download(model, name)


def optional_file(model: str, name: str) -> Path | None:
    """With no network, a model whose weights were downloaded has the files that came with them."""
    try:
        return model_file(model, name)
    except _Missing:
        return None
    except InputError:
        if any(isinstance(_cached(model, weights), str) for weights in (WEIGHTS, SHARDS)):
            return None
        raise


def _cached(model: str, name: str) -> object:
    """The path as a string, None if the Hub was never asked, or else a mark that it said no."""
    # This is slow to import, and folders do without it.
    from huggingface_hub import errors, try_to_load_from_cache

    with contextlib.suppress(errors.HFValidationError):
        return try_to_load_from_cache(model, name)
    return None


def _download(model: str, name: str) -> Path:
    if isinstance(cached := _cached(model, name), str):
        return Path(cached)
    missing = _Missing(f"{model} has no {name} on the Hugging Face Hub.")
    if cached is not None:
        raise missing
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        # A download would retry for half a minute before it admits that there is no network.
        # But only a download leaves the mark that a file is missing.
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            get_hf_file_metadata(hf_hub_url(model, name))
        return Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        raise missing from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise InputError(
            f"Unknown model {model!r}: it is not a folder, and the Hugging Face Hub has no such "
            "model that you may read."
        ) from None
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"{model!r} is not a folder, and its {name} could not be downloaded ({cause}). "
            "Check the model's name and the network."
        ) from None


def read_json(path: Path | None) -> dict[str, Any]:
    """The object in a file. With no file, it is empty."""
    try:
        values = {} if path is None else json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return values


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}") from None


def weight_files(model: str) -> list[Path]:
    """The one safetensors file, or the shards that the index names."""
    if whole := optional_file(model, WEIGHTS):
        return [whole]
    if not (index := optional_file(model, SHARDS)):
        raise InputError(f"{model} has no {WEIGHTS}, and no {SHARDS}.")
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{index} has no weight_map.")
    for name in shards.values():
        if not isinstance(name, str) or name != Path(name).name:
            raise InputError(f"{index} names {name!r}, which is not a file beside it.")
    return [model_file(model, name) for name in sorted(set(shards.values()))]
