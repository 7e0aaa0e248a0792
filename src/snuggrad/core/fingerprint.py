"""Hashes for the keys of the disk cache: of plain data, and of the library's own source."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import io
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from snuggrad.core.dtypes import DType
from snuggrad.core.index import Expr

_PACKAGE = Path(__file__).parents[1]
_IMPORTED_AT = time.time()


class _Describer(pickle.Pickler):
    """Writes every field of a value, where `repr` and `==` may leave some out."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if isinstance(value, type | enum.Enum | DType | Expr | tuple) or _is_constructor(value):
            return NotImplemented
        if (fields := _frozen_fields(kind)) is None:
            raise pickle.PicklingError(f"{kind} is not plain data")
        return kind, tuple([getattr(value, name) for name in fields])


def _is_constructor(value: Any) -> bool:
    """One of the functions by which `DType` and `Expr` say how they are rebuilt."""
    return value is getattr or getattr(value, "__module__", "") in _REBUILT_IN


_REBUILT_IN = (DType.__module__, Expr.__module__)


@functools.cache
def _frozen_fields(kind: Any) -> tuple[str, ...] | None:
    if not (dataclasses.is_dataclass(kind) and vars(kind).get("__setattr__")):
        return None
    return tuple(field.name for field in dataclasses.fields(kind))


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
    paths = sorted(_PACKAGE.rglob("*.py"))
    try:
        for path in paths:
            digest.update(f"\0{path.relative_to(_PACKAGE)}\0".encode() + path.read_bytes())
            status = path.stat()  # on Windows, `st_ctime` is when the file was made
            if any(_IMPORTED_AT < x <= time.time() for x in (status.st_ctime, status.st_mtime)):
                return None
    except OSError:
        return None
    return digest.hexdigest() if paths else None
