"""Takes nested tuples, lists, dicts and dataclasses apart, and puts them together again."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, UserDict
from collections.abc import Iterable, Iterator
from typing import Any

Structure = Any  # None for a leaf, and otherwise (type, keys, the structures of the children)


def flatten(value: Any, dataclass_too: bool = False) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _take_apart(value, leaves, dataclass_too)


def leaves_of(*values: Any) -> list[Any]:
    leaves: list[Any] = []
    for value in values:
        _take_apart(value, leaves, False)
    return leaves


def _take_apart(value: Any, leaves: list[Any], dataclass_too: bool) -> Structure:
    kind = type(value)
    keys: tuple[Any, ...] | None = None
    if kind is dict or kind is OrderedDict:
        keys, children = tuple(value), value.values()
    elif kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        children = value
    elif UserDict in kind.__mro__ and kind.__module__.startswith("transformers."):
        keys, children = tuple(value), value.values()  # a batch from a tokenizer or a processor
    elif dataclass_too and dataclasses.is_dataclass(kind):
        keys = tuple(field.name for field in dataclasses.fields(value))
        children = [getattr(value, key) for key in keys]
    else:
        leaves.append(value)
        return None
    return kind, keys, tuple([_take_apart(child, leaves, dataclass_too) for child in children])


def paths(structure: Structure) -> list[tuple[Any, ...]]:
    """For each leaf, the keys and positions that lead to it."""
    if structure is None:
        return [()]
    _, keys, parts = structure
    pairs = enumerate(parts) if keys is None else zip(keys, parts, strict=True)
    return [(key, *path) for key, part in pairs for path in paths(part)]


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _put_together(structure, iter(leaves))


def _put_together(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    children = [_put_together(part, leaves) for part in parts]
    if keys is None:
        return getattr(kind, "_make", kind)(children)
    if issubclass(kind, dict | UserDict):
        return kind(dict(zip(keys, children, strict=True)))
    instance = object.__new__(kind)  # its own __init__ has run once already
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(instance, key, child)
    return instance
