"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuggrad.core.activity import current_listener
from snuggrad.core.errors import InputError

CONFIG, WEIGHTS, SHARDS = "config.json", "model.safetensors", "model.safetensors.index.json"
SAVED = "snuggrad.safetensors"  # the weights that `sg.models.save` writes
TIMEOUT = 30  # seconds without a byte


class MissingFile(InputError):
    """The folder or the Hub says that the model has no such file."""


class MissingConfig(InputError):
    """The Hub has no config.json for the model, or no such model."""


class DownloadError(InputError):
    """The Hub could not be asked, so it is not known whether the file exists."""


@dataclass(frozen=True)
class Repository:
    """A folder, or an id on the Hub. What was downloaded once needs no network."""

    name: str
    revision: str | None = None  # a branch, a tag or a commit

    def __str__(self) -> str:
        return self.name if self.revision is None else f"{self.name} at {self.revision}"

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(os.path.expanduser(self.name))

    @property
    def is_path(self) -> bool:
        """Whether the name cannot be an id on the Hub."""
        path = Path(os.path.expanduser(self.name))
        looks_so = self.name.startswith((".", "~")) or path.anchor or "\\" in self.name
        return bool(looks_so) or os.path.exists(path)

    def file(self, name: str, beside: str = CONFIG) -> Path:
        """A download is of the same commit as the file `beside`, if that was downloaded."""
        if folder := self._folder():
            if not (folder / name).is_file():
                raise MissingFile(f"The folder {self.name} has no {name}.")
            return folder / name
        match self._cached(name):
            case str(path):
                return Path(path)
            case None:
                return self._download(name, beside)
        raise self._missing(name)

    def optional_file(self, name: str) -> Path | None:
        """None only if the file is known to be absent."""
        try:
            return self.file(name)
        except MissingFile:
            return None

    def is_cached(self, name: str) -> bool:
        return isinstance(self._cached(name), str)

    def has_local_weights(self) -> bool:
        return self.is_folder or any(map(self.is_cached, (WEIGHTS, SHARDS, SAVED)))

    def listing(self) -> list[str]:
        """The names of its files. On the Hub, those in its folders too."""
        if folder := self._folder():
            try:
                return [x.name for x in folder.iterdir() if x.is_file()]
            except OSError as error:
                raise InputError(f"{self.name} cannot be listed: {error.strerror}.") from None
        from huggingface_hub import model_info  # unlike list_repo_files, it does not retry

        try:
            info = model_info(self.name, revision=self.revision, timeout=TIMEOUT)
            return [x.rfilename for x in info.siblings or ()]
        except Exception as error:  # the client passes on the errors of its HTTP library
            raise DownloadError(
                f"{self.name!r} is not a folder, and its files could not be listed "
                f"({_cause(error)}). Check the model's name and the network, or name a file, as in "
                f"{self.name}/FILE.gguf."
            ) from None

    def cached_listing(self) -> list[str]:
        if not (root := self._snapshot()):
            return []
        return [x.relative_to(root).as_posix() for x in root.rglob("*") if x.is_file()]

    def weight_files(self) -> list[Path]:
        """The one safetensors file, or the shards that the index names."""
        try:
            if whole := self.optional_file(WEIGHTS):
                return [whole]
        except DownloadError:
            if not self.has_local_weights():
                raise
        if not (index := self.optional_file(SHARDS)):
            hint = "" if self.is_folder else f" Name a GGUF file as in {self.name}:Q4_K_M."
            raise InputError(f"{self} has no {WEIGHTS}, and no {SHARDS}.{hint}")
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise InputError(f"{index} has no weight_map.")
        for name in shards.values():
            if not isinstance(name, str) or name != Path(name).name:
                raise InputError(f"{index} names {name!r}, which is not a file beside it.")
        return [self.file(name) for name in sorted(set(shards.values()))]

    def _folder(self) -> Path | None:
        """None for a model on the Hub."""
        if self.is_folder:
            if self.revision is not None:
                raise InputError(f"{self.name} is a folder, so it has no revisions.")
            return Path(self.name).expanduser()
        if self.is_path:
            raise InputError(
                f"{self.name} is not a folder. Name a model's folder, a GGUF file, or an id on the "
                "Hub."
            )
        return None

    def _cached(self, name: str) -> object:
        """The path as a string, None if the Hub was never asked, or else a mark that it said no."""
        if not (snapshot := self._snapshot()):
            return None
        if os.path.isfile(snapshot / name):
            return str(snapshot / name)
        return os.path.isfile(_marks(snapshot) / name) or None

    def _snapshot(self) -> Path | None:
        """Its folder in the Hub's cache. The client's own lookup takes 0.2 s to import."""
        from huggingface_hub.constants import HF_HUB_CACHE

        root, commit = (
            Path(HF_HUB_CACHE, "--".join(["models", *self.name.split("/")])),
            self.revision,
        )
        with contextlib.suppress(OSError, ValueError):
            commit = (root / "refs" / (commit or "main")).read_text()
        return root / "snapshots" / commit if commit and commit.isalnum() else None

    def _download(self, name: str, beside: str) -> Path:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        try:
            # A download would retry for half a minute before it admits that there is no network.
            latest = get_hf_file_metadata(hf_hub_url(self.name, name, revision=self.revision))
            revision, bar = self.revision, _progress_bar(name)
            # If the branch has moved on, this file must still be of the same commit as the others.
            if (
                self._cached(beside)
                and (own := self._snapshot())
                and own.name != latest.commit_hash
            ):
                revision = own.name
            return Path(hf_hub_download(self.name, name, revision=revision, tqdm_class=bar))
        except errors.RevisionNotFoundError:
            raise InputError(f"{self.name} has no revision {self.revision!r}.") from None
        except (errors.HFValidationError, errors.RepositoryNotFoundError):
            raise InputError(
                f"Unknown model {self.name!r}: it is not a folder, and the Hugging Face Hub has no "
                "such model that you may read."
            ) from None
        except Exception as error:  # the client passes on the errors of its HTTP library
            # Mirrors send a plain 404, without the headers by which the client knows its meaning.
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404:
                self._mark_missing(name)
                raise self._missing(name) from None
            cause = _cause(error)
            raise DownloadError(
                f"{self.name!r} is not a folder, and its {name} could not be downloaded ({cause}). "
                "Check the model's name and the network."
            ) from None

    def _mark_missing(self, name: str) -> None:
        """Leave the mark of the Hub's cache layout, so that a later run needs no network."""
        # Other programs trust the mark, and a mirror may only lack a file that large.
        is_large = name.startswith("model") or name == SAVED or name.lower().endswith(".gguf")
        if self._cached(CONFIG) and not is_large and (snapshot := self._snapshot()):
            with contextlib.suppress(OSError):
                (_marks(snapshot) / name).parent.mkdir(parents=True, exist_ok=True)
                (_marks(snapshot) / name).touch()

    def _missing(self, name: str) -> InputError:
        if name == CONFIG:
            return MissingConfig(
                f"Unknown model {str(self)!r}: it is not a folder, and the Hugging Face Hub has no "
                f"{CONFIG} for it."
            )
        return MissingFile(f"{self} has no {name} on the Hugging Face Hub.")


def _cause(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]


def _marks(snapshot: Path) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name


def _progress_bar(name: str) -> Any:
    """A bar for the Hub's client that reports to this thread's listener, if it has one."""
    if not (listener := current_listener()):
        return None
    from tqdm import tqdm

    def display(bar: Any, *args: Any, **kwargs: Any) -> None:
        listener(f"Downloading {name}", bar.n, bar.total or bar.n)

    def start(bar: Any, *, total: float | None = None, initial: float = 0, **_: Any) -> None:
        tqdm.__init__(bar, total=total, initial=initial, file=io.StringIO())

    return type("Bar", (tqdm,), {"__init__": start, "display": display})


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
