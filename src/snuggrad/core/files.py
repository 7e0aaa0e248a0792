"""Writes a file whole or not at all: beside its place first, and then renamed into it."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from snuggrad.core.errors import InputError

_DESCRIPTORS = "/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives the path to write. If the block raises, the old file stays as it was."""
    with _draft_of(path) as (draft, target):
        mode = (target if target.is_file() else draft).stat().st_mode
        yield draft
        if draft != target:
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(target)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def require_writable(path: str | os.PathLike[str]) -> None:
    """For a file that is written after long work, so that a bad path fails first."""
    with _draft_of(path):
        pass


@contextlib.contextmanager
def _draft_of(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    try:
        if os.path.isdir(path):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        is_special = os.path.exists(path) and not os.path.isfile(path)
        if is_special or os.path.abspath(path).startswith(_DESCRIPTORS):
            yield Path(path), Path(path)  # a pipe or a terminal, which has no contents to lose
            return
        target = Path(os.path.realpath(path))
        draft = target.parent / f".{os.urandom(8).hex()}.tmp"
        draft.touch(exist_ok=False)
        try:
            yield draft, target
        finally:
            with contextlib.suppress(OSError):
                draft.chmod(0o600)  # Windows does not delete a read-only file
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from None
