"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from snuggrad.core.errors import InputError


def model_file(model: str, name: str) -> Path:
    """A file of a folder or of a Hub repository. What was downloaded once needs no network."""
    folder = Path(model).expanduser()
    if os.path.isdir(folder):
        if not (folder / name).is_file():
            raise InputError(f"The folder {model} has no {name}.")
        return folder / name
    if os.path.exists(folder) or model.startswith((".", "/", "~")):
        raise InputError(f"{model} is not a folder. Name a model's folder, or its id on the Hub.")
    return _download(model, name)


def _download(model: str, name: str) -> Path:
    # This is slow to import, and folders do without it.
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            return Path(hf_hub_download(model, name, local_files_only=True))
        # A download would retry for half a minute before it admits that there is no network.
        get_hf_file_metadata(hf_hub_url(model, name))
        return Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        raise InputError(f"{model} has no {name} on the Hugging Face Hub.") from None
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


def read_config(model: str) -> dict[str, Any]:
    path = model_file(model, "config.json")
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return config


def read_tokenizer(model: str) -> Any:
    path = model_file(model, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{path} is not a usable tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
