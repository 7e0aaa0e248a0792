"""Hashes for the keys of the disk cache: of plain data, and of the library's own source."""

from __future__ import annotations

import dataclasses
import enum
import functools
import glob
import hashlib
import io
import os
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from snuggrad.core.dtypes import DType, as_dtype
from snuggrad.core.index import Expr

_PACKAGE = Path(__file__).parents[1]
_IMPORTED_AT = time.time()


class _Describer(pickle.Pickler):
    """Writes every field of a value, where `repr` and `==` may leave some out."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if (fields := _frozen_fields(kind)) is not None and kind is not DType:
            return kind, tuple([getattr(value, name) for name in fields])
        if isinstance(value, Expr):
            return Expr, (_digest_of(value),)
        if isinstance(value, type | enum.Enum | DType | tuple) or value is as_dtype:
            return NotImplemented
        raise pickle.PicklingError(f"{kind} is not plain data")


@functools.lru_cache(1024)
def _digest_of(size: Expr) -> bytes:
    """A graph has the same few sizes in thousands of shapes."""
    pickler = pickle.Pickler(text := io.BytesIO(), protocol=5)
    pickler.fast = True
    pickler.dump(size)
    return hashlib.sha256(text.getbuffer()).digest()


@functools.cache
def _frozen_fields(kind: Any) -> tuple[str, ...] | None:
    if not (dataclasses.is_dataclass(kind) and vars(kind).get("__setattr__")):
        return None
    return tuple(field.name for field in dataclasses.fields(kind))


def spelled(record: Any) -> Any:
    """A frozen dataclass as a tuple. `fingerprint` is slow to look a class up, for each of many."""
    kind: Any = type(record)
    if (fields := _frozen_fields(kind)) is None:
        return record
    values = [getattr(record, name) for name in fields]
    own = [x.value if isinstance(x, enum.StrEnum) else x for x in values]
    return kind.__module__, kind.__qualname__, *own


def fingerprint(*values: object) -> str | None:
    """A hash of `values` and of the library's source, the same in every process.

    It is None if they hold anything but numbers, text, collections and frozen dataclasses.
    """
    if not (library := library_digest()):
        return None
    describer = _Describer(text := io.BytesIO(), protocol=5)
    describer.fast = True  # or the bytes would depend on which equal objects are one object
    try:
        describer.dump((library, values))
    except (pickle.PicklingError, AttributeError):  # the latter for a class inside a function
        return None
    return hashlib.sha256(text.getbuffer()).hexdigest()


@functools.cache
def library_digest() -> str | None:
    """None if the source cannot be read, or has been edited since this process imported it."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    paths = sorted(glob.glob("**/*.py", root_dir=_PACKAGE, recursive=True))
    try:
        for path in paths:
            with open(os.path.join(_PACKAGE, path), "rb", buffering=0) as file:
                digest.update(f"\0{path}\0".encode() + file.read())
                status = os.fstat(file.fileno())  # on Windows, `st_ctime` is when it was made
            if any(_IMPORTED_AT < x <= time.time() for x in (status.st_ctime, status.st_mtime)):
                return None
    except OSError:
        return None
    return digest.hexdigest() if paths else None
