"""The disk cache, which processes share. Any failure to read an entry counts as a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from snuggrad.core.settings import settings

MAX_ENTRIES = 20_000  # in each part
_OURS = re.compile(r"[0-9a-f]{64}|tmp[0-9a-z_]{8}")  # an entry, or one that was never finished
_left: dict[tuple[Path, int], tuple[int, int]] = {}  # bytes and entries until the next eviction


def cache_root() -> Path:
    return settings().cache_dir or platformdirs.user_cache_path("snuggrad", appauthor=False)


@dataclass(frozen=True)
class DiskCache:
    """An entry is one file, renamed into place: a checksum of its key and data, then the data."""

    name: str
    share: float | None  # of the setting `cache_limit`; None is never evicted

    @property
    def folder(self) -> Path:
        return cache_root() / self.name

    @property
    def most_bytes(self) -> int | None:
        return None if self.share is None else int(self.share * settings().cache_limit)

    def get(self, key: str) -> bytes | None:
        if not settings().cache or (data := _read(path := self._path(key))) is None:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by this time
        return data

    def put(self, key: str, data: bytes) -> None:
        if settings().cache:
            with contextlib.suppress(OSError):
                self.write(key, data)

    def write(self, key: str, data: bytes) -> None:
        """Like `put`, but raises OSError on failure."""
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        # On Windows, `tempfile` would try names without end in a folder that refuses them.
        draft = path.with_name(f"tmp{os.urandom(4).hex()}")
        draft.touch(0o600, exist_ok=False)
        try:
            draft.write_bytes(content := _checksum(path, data) + data)
            draft.replace(path)
        except OSError:  # the disk is full, or on Windows another process has the entry open
            draft.unlink(missing_ok=True)
            raise
        if (most := self.most_bytes) is not None:
            nbytes, count = _left.get((path.parent, most), (0, 0))
            left = nbytes - len(content), count - 1
            _left[path.parent, most] = left if min(left) >= 0 else self._evict(most)

    def values(self) -> Iterator[bytes]:
        """The data of every entry whose checksum is right."""
        for path, _ in self.files() if settings().cache else ():
            if (data := _read(path)) is not None:
                yield data

    def files(self) -> list[tuple[Path, os.stat_result]]:
        """The entries, most recently used first. Other files in the folder are not listed."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):  # another process may be evicting
                    if _OURS.fullmatch(entry.name) and entry.is_file():
                        found.append((Path(entry), entry.stat()))
        return sorted(found, key=lambda file: -file[1].st_mtime_ns)

    def clear(self) -> None:
        """Raises OSError."""
        for path, _ in self.files():
            path.unlink(missing_ok=True)

    def _evict(self, most_bytes: int) -> tuple[int, int]:
        """Evict down to the caps. Return the bytes and entries to write before checking again."""
        files = self.files()
        total = sum(status.st_size for _, status in files)
        if total > most_bytes or len(files) > MAX_ENTRIES:
            while total > 0.9 * most_bytes or len(files) > 0.9 * MAX_ENTRIES:
                path, status = files.pop()
                with contextlib.suppress(OSError):  # it is gone, or on Windows it is open
                    path.unlink()
                total -= status.st_size
        # Only a part of what is free, since other processes write too.
        return min(most_bytes - total, most_bytes // 10), min(MAX_ENTRIES - len(files), 1000)

    def _path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content[32:] if content[:32] == _checksum(path, content[32:]) else None


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


# Each part has a cap of its own, so that a flood of binaries cannot push out hours of search.
BINARIES = DiskCache("kernels", 0.5)
PLANS = DiskCache("plans", 0.2)
SOURCES = DiskCache("sources", 0.2)
WINNERS = DiskCache("tuning", 0.05)
SEARCHES = DiskCache("searches", 0.049)
RATES = DiskCache("rates", 0.001)
PINS = DiskCache("pinned", None)
DRIVERS = DiskCache("drivers", None)  # how each did in the self-test
PARTS = BINARIES, PLANS, SOURCES, WINNERS, SEARCHES, RATES, PINS, DRIVERS
