"""Finds the GGUF file that a model's name stands for, if it stands for one."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from snuggrad.core.errors import InputError
from snuggrad.models import hub
from snuggrad.models.hub import Repository

MAGIC = b"GGUF"
MAX_LISTED = 40  # files in a message

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I | re.A)
# Repositories keep these beside their models: vision encoders, and data for quantising.
_NO_MODEL = re.compile(r"mmproj|(^|[./])imatrix[^/]*$|(^|/)\._", re.I)


def find_gguf(model: str, revision: str | None) -> tuple[Repository, str] | None:
    """Its folder or its repository, and its name there. None means Hugging Face's layout."""
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        if revision is not None:
            raise InputError(f"{model} is a file, so it has no revisions.")
        return (Repository(str(path.parent)), path.name) if is_gguf(path) else None
    repository = Repository(model, revision)
    if repository.is_folder:
        return None if _has_safetensors(repository) else _chosen(repository, repository.listing())
    if tagged := re.fullmatch(r"(.{2,}):([\w.-]+)", model):  # one letter is a drive
        return _tagged(Repository(tagged[1], revision), tagged[2])
    if _has_suffix(model):
        parts = model.split("/", 2)
        if repository.is_path or len(parts) == 1 or os.path.isdir(path.parent):
            raise InputError(f"There is no file {model}.")
        if len(parts) == 3:
            return Repository("/".join(parts[:2]), revision), parts[2]
    return None if repository.is_path else _only_on_hub(repository)


def split_names(name: str) -> list[str]:
    """All the files of a split model, from the name of any of them."""
    if not (split := _SPLIT.fullmatch(name)) or not int(count := split["count"]):
        return [name]
    return [f"{split['stem']}-{n + 1:05}-of-{count}{split['suffix']}" for n in range(int(count))]


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return True
    return _has_suffix(path.name)


def _has_safetensors(folder: Repository) -> bool:
    return any(folder.optional_file(name) for name in (hub.WEIGHTS, hub.SHARDS, hub.SAVED))


def _only_on_hub(repository: Repository) -> tuple[Repository, str] | None:
    """Listing is one more request, so it is left out where a config.json promises safetensors."""
    if repository.has_local_weights():
        return None
    failure = None
    if "gguf" not in repository.name.lower():
        try:
            repository.file(hub.CONFIG)
            return None
        except (hub.MissingConfig, hub.DownloadError) as error:
            failure = error
    try:
        names = repository.listing()
    except hub.DownloadError:
        names = repository.cached_listing()
    if not (found := _chosen(repository, names)) and failure:
        raise failure
    return found


def _tagged(repository: Repository, tag: str) -> tuple[Repository, str]:
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.I)
    cached = [] if repository.is_folder else _models(repository.cached_listing())
    names = cached if any(map(pattern.search, cached)) else _models(repository.listing())
    if not (found := _chosen(repository, list(filter(pattern.search, names)))):
        others = f"It has: {_listed(names)}." if names else "It has no GGUF files."
        raise InputError(f"{repository} has no GGUF file for {tag}. {others}")
    return found


def _chosen(repository: Repository, names: list[str]) -> tuple[Repository, str] | None:
    if len(models := _models(names)) > 1:
        raise InputError(
            f"{repository} has {len(models)} GGUF models: {_listed(models)}. Name one, as in "
            f"{repository.name.rstrip('/')}/{models[0]}."
        )
    return (repository, models[0]) if models else None


def _models(names: list[str]) -> list[str]:
    """A split model counts once."""
    return sorted({split_names(x)[0] for x in names if _has_suffix(x) and not _NO_MODEL.search(x)})


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more
