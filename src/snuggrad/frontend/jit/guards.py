"""Notices when the Python state that a captured function could see has changed.

Watched are the function's closure cells and the globals that it names, and from there the items
of lists and dicts and the attributes of objects, a few levels deep. A tensor is watched only for
which one it is, since a replay reads its value afresh.
"""

from __future__ import annotations

import dis
import enum
import functools
import itertools
import operator
import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from snuggrad.core.dtypes import DType
from snuggrad.core.errors import CaptureError
from snuggrad.frontend.base.handle import Handle
from snuggrad.frontend.base.versions import Stateful, Version, VersionedDict

DEPTH = 4
MAX_ITEMS = 4096  # a larger container is data, not settings, and would slow every call
MAX_ARRAY_BYTES = 1 << 16
_PLAIN = (bool, int, str, bytes, type(None), type(...), range, DType, enum.Enum, np.dtype)
_MISSING = object()


def plain_key(value: Any) -> Any:
    """Equal for values that no function could tell apart, and None if only identity can say."""
    if isinstance(value, float | np.generic | slice):
        return type(value), repr(value)
    if type(value) is tuple:
        keys = tuple(map(plain_key, value))
        return None if None in keys else keys
    return (type(value), value) if isinstance(value, _PLAIN) else None


@dataclass(frozen=True)
class _Variable:
    """A closure cell or a global, as a live collection of its one value."""

    holder: types.CellType | dict[str, Any]
    name: str

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.holder, dict):
            return iter([self.holder.get(self.name, _MISSING)])
        try:
            return iter([self.holder.cell_contents])
        except ValueError:
            return iter([_MISSING])


class _Contents:
    """Live collections, and what they held after the capture."""

    def __init__(self, views: list[Any]) -> None:
        self._views, self._lengths = views, list(map(len, views))
        self._items = list(itertools.chain.from_iterable(views))

    def are_same(self) -> bool:
        now = itertools.chain.from_iterable
        return list(map(len, self._views)) == self._lengths and (
            all(map(operator.is_, now(self._views), self._items))
            or all(map(_same, now(self._views), self._items))
        )


class Guards:
    def __init__(self) -> None:
        self._views: list[Any] = []  # live collections
        self._is_versioned: list[bool] = []  # whether a write to each bumps the version counter
        self._before: list[tuple[str, list[Any]]] = []  # the name and first contents of each
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []  # each with a first copy
        self._arrays: list[tuple[str, Any, bytes]] = []
        self._seen: dict[int, Any] = {}
        self._plain = self._versioned = _Contents([])
        self._version = -1  # at which the versioned collections were last compared
        self.has_grown = False  # whether the function added an entry to something that is watched

    def watch(self, value: Any, name: str) -> None:
        pending = [(value, name, DEPTH)]
        for value, name, depth in pending:  # grows as it goes, so the nearest are seen first
            depth = DEPTH if isinstance(value, Stateful) else depth
            if depth and id(value) not in self._seen and plain_key(value) is None:
                self._seen[id(value)] = value
                pending += [(child, label, depth - 1) for label, child in self._open(value, name)]

    def settle(self) -> None:
        """Call after the capture. The function may have added entries, but changed none."""
        for view, (name, before) in zip(self._views, self._before, strict=True):
            now = list(view)
            is_leaked = any(isinstance(x, Handle) and x._born for x in now[len(before) :])
            if is_leaked or len(now) < len(before) or not all(map(_same, before, now)):
                self._restore()
                raise _changed(name)
        for name, array, before_bytes in self._arrays:
            if array.tobytes() != before_bytes:
                raise _changed(name)
        self.has_grown = sum(map(len, self._views)) > sum(len(x) for _, x in self._before)
        self._before.clear()
        self._dicts.clear()
        pairs = list(zip(self._views, self._is_versioned, strict=True))
        self._plain = _Contents([view for view, is_versioned in pairs if not is_versioned])
        self._versioned = _Contents([view for view, is_versioned in pairs if is_versioned])

    def _restore(self) -> None:
        """Put back what the function replaced with its own tensors, which have no value."""
        for holder, before in self._dicts:
            for key, value in before.items():
                if isinstance(now := holder.get(key), Handle) and now._born:
                    holder[key] = value

    def hold(self) -> bool:
        if self._version != (version := Version.current):
            if not self._versioned.are_same():
                return False
            self._version = version
        return self._plain.are_same() and (
            not self._arrays or all(array.tobytes() == before for _, array, before in self._arrays)
        )

    def tensors(self) -> Iterator[Handle]:
        """Those that it has come across."""
        return (x for x in self._seen.values() if isinstance(x, Handle))

    def _open(self, value: Any, name: str) -> Iterator[tuple[str, Any]]:
        """Start to watch what `value` holds, and give each of those with a name for messages."""
        if isinstance(value, types.FunctionType):
            if not value.__module__ or value.__module__.partition(".")[0] not in _NOT_WATCHED:
                for variable in _variables(value):
                    self._add(variable, variable.name)
                    if isinstance(variable.holder, dict):
                        self._dicts.append((variable.holder, {variable.name: next(iter(variable))}))
                    yield variable.name, next(iter(variable))
                defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
                yield from ((f"a default of {name}", default) for default in defaults)
            yield name, vars(value).get("__wrapped__")  # a decorator takes on its __module__
        elif isinstance(value, types.MethodType):
            yield from ((name, value.__func__), ("self", value.__self__))
        elif isinstance(value, functools.partial):
            yield from (
                (name, part) for part in (value.func, *value.args, *value.keywords.values())
            )
        elif isinstance(value, np.ndarray) and value.nbytes <= MAX_ARRAY_BYTES:
            self._arrays.append((name, value, value.tobytes()))
        elif isinstance(value, list | tuple | dict | set | deque) and len(value) <= MAX_ITEMS:
            if isinstance(value, dict):
                self._dicts.append((value, dict(value)))
            views = [value, value.values()] if isinstance(value, dict) else [value]
            for view in [] if isinstance(value, tuple) else views:
                self._add(view, name, type(value) is VersionedDict)
            yield from ((f"{name}[...]", item) for item in views[-1])
        elif _has_own_attributes(value):
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._dicts.append((attributes, dict(attributes)))
            if attributes is not None:
                is_versioned = type(attributes) is VersionedDict
                self._add(attributes.values(), f"an attribute of {name}", is_versioned)
            for slot in _slots(value):
                self._add(slot, f"an attribute of {name}")
            yield from ((f"{name}.{k}", x) for k, x in getattr(value, "__dict__", {}).items())
            yield from ((f"{name}.{x.name}", next(iter(x))) for x in _slots(value))
            yield from ((kind.__name__, kind) for kind in _classes(value))

    def _add(
        self, view: Collection[Any] | _Variable | _Slot, name: str, is_versioned: bool = False
    ) -> None:
        self._is_versioned.append(is_versioned)
        self._views.append(view)
        self._before.append((name, list(view)))


_NOT_WATCHED = (sys.stdlib_module_names - {"types", "argparse"}) | {"numpy", "snuggrad"}


def _has_own_attributes(value: Any) -> bool:
    is_plain = bool(_classes(value)) and not isinstance(value, Handle)
    return is_plain or isinstance(value, Stateful | UserDict | UserList)


def _classes(value: Any) -> list[type]:
    """The user's classes whose attributes `value` has."""
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    return [kind for kind in kinds if kind.__module__.partition(".")[0] not in _NOT_WATCHED]


@dataclass(frozen=True)
class _Slot:
    """An attribute in `__slots__`, as a live collection of its one value."""

    holder: Any
    name: str

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        return iter([getattr(self.holder, self.name, _MISSING)])


def _slots(value: Any) -> Iterator[_Slot]:
    for kind in [] if isinstance(value, type) else _classes(value):
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType):
                yield _Slot(value, name)


def _variables(function: types.FunctionType) -> Iterator[_Variable]:
    yield from map(_Variable, function.__closure__ or (), function.__code__.co_freevars)
    codes = [function.__code__]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    used = (x for code in codes for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL"))
    for name in dict.fromkeys(instruction.argval for instruction in used):
        if name in function.__globals__:
            yield _Variable(function.__globals__, name)
            module = function.__globals__[name]
            if not isinstance(module, types.ModuleType):
                continue
            if module.__name__.partition(".")[0] not in _NOT_WATCHED:  # as in `config.scale`
                named = {x for code in codes for x in code.co_names} & vars(module).keys()
                yield from (_Variable(vars(module), x) for x in sorted(named))


def _same(a: Any, b: Any) -> bool:
    return a is b or ((key := plain_key(a)) is not None and key == plain_key(b))


def _changed(name: str) -> CaptureError:
    return CaptureError(
        f"The function changed {name}, which a replay would not do again. Keep such state in a "
        "tensor and write to it (`count += 1`, `x[...] = y`), or change it outside jit."
    )
