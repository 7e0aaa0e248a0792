"""Snapshots of Python state, each of which can tell whether that state is still the same."""

from __future__ import annotations

import array
import collections
import contextlib
import enum
import functools
import gc
import io
import itertools
import operator
import pickle
import random
import sys
import types
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snuggrad.core.dtypes import DType

MISSING = object()
SAMPLES = 64  # places in a large array or container that every call compares
_PLAIN = (bool, int, str, bytes, type(None), type(...), range, DType, enum.Enum, np.dtype)

Reader = Callable[[], Any]  # gives equal values for as long as some state stays the same


def plain_key(value: Any) -> Any:
    """Equal for values that no function could tell apart, and None if only identity can say."""
    if isinstance(value, float | np.generic | slice):
        return type(value), repr(value)
    if type(value) is tuple:
        keys = tuple(map(plain_key, value))
        return None if None in keys else keys
    return (type(value), value) if isinstance(value, _PLAIN) else None


def are_same(now: Iterable[Any], before: list[Any]) -> bool:
    """Up to the end of the shorter one. `now` may be iterated twice."""
    return all(map(operator.is_, now, before)) or all(map(_is_same, now, before))


def _is_same(a: Any, b: Any) -> bool:
    return a is b or ((key := plain_key(a)) is not None and key == plain_key(b))


@dataclass(frozen=True)
class Variable:
    """A global, a closure cell or an attribute in `__slots__`, as a live collection of one."""

    holder: Any
    name: str
    is_global: bool = False  # then `holder` is a module's dict

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        if self.is_global:
            return iter([self.holder.get(self.name, MISSING)])
        try:
            return iter([object.__getattribute__(self.holder, self.name)])
        except (AttributeError, ValueError):  # it is empty
            return iter([MISSING])


class Contents:
    """Live collections, and what they held when this was made."""

    def __init__(self, views: list[Any]) -> None:
        names = [x for x in views if type(x) is Variable and x.is_global]  # read at C speed
        self._globals = [x.holder for x in names], [x.name for x in names], [MISSING] * len(names)
        self._views = [x for x in views if not (type(x) is Variable and x.is_global)]
        self._lengths = list(map(len, self._views))
        self._items = list(self)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(map(dict.get, *self._globals), *self._views)

    def are_same(self) -> bool:
        if not (self._views or self._items):
            return True
        return list(map(len, self._views)) == self._lengths and (
            all(map(operator.is_, self, self._items)) or are_same(self, self._items)
        )


def container_sample(container: Any) -> Reader:
    """Reads the length and evenly spaced items, in a time that does not grow with the length."""
    step = len(container) // SAMPLES
    if isinstance(container, list):
        return functools.partial(_identities, container, lambda: container[::step] + container[-1:])
    if isinstance(container, collections.deque):
        ends = lambda: [container[0], container[-1]] if container else []  # noqa: E731
        return functools.partial(_identities, container, ends)
    keys = list(container)[::step]
    look_up = container.__contains__ if isinstance(container, set) else container.get
    return functools.partial(_identities, container, lambda: list(map(look_up, keys)))


def _identities(container: Any, items: Callable[[], list[Any]]) -> Any:
    return len(container), _Objects(items())


@dataclass(eq=False)
class _Objects:
    """Compares its items by identity, and keeps them alive so that no address is reused."""

    items: list[Any]

    def __eq__(self, other: Any) -> bool:
        return len(self.items) == len(other.items) and are_same(self.items, other.items)


def is_array(value: Any) -> bool:
    """NumPy's, another library's, or a mutable buffer."""
    kind = type(value)
    is_foreign = hasattr(kind, "__dlpack__") or hasattr(kind, "to_numpy")
    return is_foreign or isinstance(value, bytearray | memoryview | array.array)


def on_host(value: Any) -> NDArray[Any] | None:
    """The elements of such an array, without a copy if possible. None if NumPy cannot read them."""
    try:
        return np.asarray(value.detach() if hasattr(type(value), "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        return None


def is_read_only(value: Any) -> bool:
    """Whether it is a NumPy array that cannot be written, not even through its base."""
    while isinstance(value, np.ndarray) and not value.flags.writeable:
        if isinstance(value := value.base, np.ndarray):
            continue
        with contextlib.suppress(TypeError):
            return value is None or memoryview(value).readonly
    return False


def array_checksum(value: Any) -> Any:
    if (elements := on_host(value)) is None:
        # PyTorch counts the writes to a tensor. Of any other array, nothing can be promised.
        return getattr(value, "_version", None) if hasattr(value, "_version") else object()
    if elements.dtype.hasobject:
        return repr(elements.tolist())
    flat = np.ascontiguousarray(elements.T if elements.flags.f_contiguous else elements).reshape(-1)
    return elements.shape, elements.dtype, zlib.crc32(flat.view(np.uint8).data)


def array_sample(value: Any, size: int) -> Reader:
    # The golden ratio spreads the places over rows and columns alike, whatever the shape.
    spread = np.arange(4 * SAMPLES) * 0.6180339887498949 % 1 * size
    places = np.sort(np.append(spread.astype(np.intp), size - 1))

    def read() -> Any:
        elements = value if type(value) is np.ndarray else on_host(value)
        if elements is None or elements.size != size:
            return None
        return (
            elements.take(places) if elements.flags.c_contiguous else elements.flat[places]
        ).tobytes()

    return read


def position_reader(value: Any) -> Reader | None:
    """For a random generator, a file or an iterator: reads how far it has been consumed."""
    kind = type(value)
    if isinstance(value, random.Random):  # each of the system's own draws is new
        return object if isinstance(value, random.SystemRandom) else value.getstate
    if kind.__module__.startswith("numpy.random"):
        return functools.partial(pickle.dumps, value)
    if (torch := sys.modules.get("torch")) and kind is getattr(torch, "Generator", None):
        return lambda: value.get_state().numpy().tobytes()
    if isinstance(value, io.IOBase):
        return functools.partial(_file_position, value)
    if hasattr(kind, "__next__") and not isinstance(kind.__next__, types.FunctionType):
        return functools.partial(_iterator_position, value)
    return None  # an iterator that is written in Python keeps its position in attributes


def _file_position(file: Any) -> Any:
    """Writing to a log does not count, since it changes no result."""
    try:
        if isinstance(file, io.StringIO | io.BytesIO):
            return len(file.getvalue()) - file.tell()
        return None if file.writable() else file.tell()
    except (OSError, ValueError):  # closed, or a pipe, or a text file within `for`
        return object() if not file.closed and file.readable() else None


def _iterator_position(iterator: Any) -> Any:
    """Its own part of the position. The iterators that it draws from are watched by themselves."""
    marks: list[Any] = [operator.length_hint(iterator)]
    if isinstance(iterator, types.GeneratorType):
        marks.append(iterator.gi_frame and iterator.gi_frame.f_lasti)
    elif isinstance(iterator, itertools.count):
        marks.append(repr(iterator))
    elif isinstance(iterator, np.flatiter | np.nditer):
        marks.append(iterator.index if isinstance(iterator, np.flatiter) else iterator.iterindex)
    elif type(iterator).__module__ == "itertools":
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                _, arguments, *state = iterator.__reduce__()
            marks += [operator.length_hint(x) for x in arguments] + state
        except TypeError:  # it does not tell, so it counts as consumed
            marks.append(object())
    return _Objects(marks + gc.get_referents(iterator))
