"""A version counter for modules and their like, so that `jit` seldom has to look inside them.

Comparing every attribute takes a millisecond for a model of hundreds of modules. So each write to
one of these objects bumps a counter, and guards compare their attributes only when that has moved.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

_counter = itertools.count(1)


class Version:
    """One counter serves all objects, which makes the usual check a single comparison."""

    current = 0


def _bumping(write: Callable[..., Any]) -> Any:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return write(self, *args, **kwargs)
        finally:
            Version.current = next(_counter)

    return method


class VersionedDict(dict[str, Any]):
    __slots__ = ()
    __setitem__, __delitem__ = _bumping(dict.__setitem__), _bumping(dict.__delitem__)
    __ior__, update = _bumping(dict.__ior__), _bumping(dict.update)
    pop, popitem = _bumping(dict.pop), _bumping(dict.popitem)
    clear, setdefault = _bumping(dict.clear), _bumping(dict.setdefault)


class Stateful:
    """A base for objects, such as modules, that `jit` watches however deep they lie."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        own = super().__new__(cls)
        # A subclass that sets attributes in its own way may pass the counter by.
        if all("__setattr__" not in vars(x) or _is_ours(x) for x in cls.__mro__[:-1]):
            object.__setattr__(own, "__dict__", VersionedDict())
        return own

    if not TYPE_CHECKING:  # or a type checker would let any misspelled attribute pass

        @_bumping
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)

        @_bumping
        def __delattr__(self, name: str) -> None:
            super().__delattr__(name)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("snuggrad.")
