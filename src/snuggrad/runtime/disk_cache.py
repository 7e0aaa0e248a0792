"""A cache on disk that processes share. Whatever goes wrong with it is only a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from snuggrad.core.settings import settings

_written: Counter[Path] = Counter()  # entries that this process has added, by folder


def cache_root() -> Path:
    return settings().cache_dir or platformdirs.user_cache_path("snuggrad")


@dataclass(frozen=True)
class DiskCache:
    """An entry is one file, renamed into place: a checksum of its key and data, then the data."""

    name: str
    most_bytes: int
    most_entries: int = 20_000

    def get(self, key: str) -> bytes | None:
        if not settings().cache:
            return None
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if content[:32] != _checksum(path, content[32:]):
            return None
        with contextlib.suppress(OSError):
            path.touch()  # eviction goes by this time
        return content[32:]

    def put(self, key: str, data: bytes) -> None:
        if not settings().cache:
            return
        path = self._path(key)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(_checksum(path, data) + data)
            os.replace(file.name, path)
            _written[path.parent] += 1
            if _written[path.parent] % 256 == 1:
                self.evict()

    def evict(self) -> None:
        """Remove the longest unused entries until the rest are within the caps."""
        entries = [(path.stat(), path) for path in (cache_root() / self.name).iterdir()]
        total = 0
        for count, (status, path) in enumerate(sorted(entries, key=lambda e: -e[0].st_mtime), 1):
            total += status.st_size
            if total > self.most_bytes or count > self.most_entries:
                path.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return cache_root() / self.name / hashlib.sha256(key.encode()).hexdigest()


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()
