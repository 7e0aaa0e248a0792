"""Reads parts of a model's file. One on the Hub is downloaded only when all of it is needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from snuggrad.core.errors import InputError
from snuggrad.models.hub import CONFIG, TIMEOUT, Repository


class File:
    def __init__(self, repository: Repository, name: str, beside: str = CONFIG) -> None:
        """It is of the same commit as the file `beside`, if that was downloaded."""
        self._repository, self._name, self._beside = repository, name, beside
        self._path: Path | None = None
        self.size = 0
        if repository.is_folder or repository.is_cached(name) or not self._ask_for_size():
            with _reading(self):
                self.size = self.path().stat().st_size

    def __str__(self) -> str:
        if self._repository.is_folder:
            return str(Path(self._repository.name, self._name))
        return f"{self._repository.name}/{self._name}"

    @property
    def is_local(self) -> bool:
        return self._path is not None

    def path(self) -> Path:
        self._path = self._path or self._repository.file(self._name, self._beside)
        return self._path

    def read(self, start: int, count: int) -> bytes:
        if not self.is_local and (data := self._ask_for_range(start, count)):
            return data
        with _reading(self), open(self.path(), "rb") as file:
            file.seek(start)
            data = file.read(count)
        if len(data) != count:
            raise InputError(f"{self} is truncated: it ends before byte {start + count:,}.")
        return data

    # If either request fails, a download follows, which works or else explains the failure.

    def _ask_for_size(self) -> int:
        from huggingface_hub import get_hf_file_metadata

        with contextlib.suppress(Exception):  # the client passes on those of its HTTP library
            self.size = get_hf_file_metadata(self._url()).size or 0
        return self.size

    def _ask_for_range(self, start: int, count: int) -> bytes | None:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        span = f"{start}-{start + count - 1}"
        headers = build_hf_headers() | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        request = get_session().stream(
            "GET", self._url(), headers=headers, follow_redirects=True, timeout=TIMEOUT
        )
        with contextlib.suppress(Exception), request as response:
            if response.headers.get("Content-Range") == f"bytes {span}/{self.size}":
                return data if len(data := response.read()) == count else None
        return None

    def _url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self._repository.name, self._name, revision=self._repository.revision)


@contextlib.contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error}") from None
