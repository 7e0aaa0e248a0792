"""Finds the Python state that a function under `jit` could read.

State is *near* if it lies a few levels from the function, its arguments or a module. It is *used*
if a chain of names leads to it, each of which some function on the way mentions. Near state is
watched if it is small, and used state at any depth and size. So a data loader that merely hangs on
`self` costs nothing. This reads bytecode, since a profiling hook would double a capture's time.
"""

from __future__ import annotations

import enum
import functools
import gc
import sys
import threading
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import ItemsView, Iterable, KeysView, ValuesView
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snuggrad.frontend.base.handle import Handle
from snuggrad.frontend.base.versions import Stateful, VersionedDict
from snuggrad.frontend.jit import snapshots
from snuggrad.frontend.jit.names import CONSTRUCTORS, NamedAttributes, names_in
from snuggrad.frontend.jit.snapshots import Reader, Variable, plain_key

DEPTH = 4
FAR = -1  # the depth of all that is not near
MAX_ITEMS = 4096  # a larger container is data, not settings, and would slow every call
MAX_NEAR_BYTES = 1 << 16
MAX_ARRAY_BYTES = 1 << 18
MAX_FAR_COST = 1024  # in items. Far state past this is bulk, which not every call compares.
MAX_OBJECTS = 100_000

_NOT_WATCHED = (sys.stdlib_module_names - {"types", "argparse"}) | {"numpy", "snuggrad"}
_SCALARS = {bool, int, float, bytes, type(None)}
_CONTAINERS = list, tuple, dict, set, frozenset, deque, types.MappingProxyType
_NOT_OPERATORS = {*CONSTRUCTORS, "__del__", "__repr__", "__init_subclass__", "__setstate__"}
_NOT_OPERATORS |= {"__getstate__", "__reduce__", "__reduce_ex__", "__deepcopy__", "__dir__"}
_WRAPPED: dict[Any, tuple[str, ...]] = {
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partialmethod: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    type(functools.cache(len)): ("__wrapped__",),
}


@dataclass
class Watched:
    """A live collection, or a reader, with what it gave before the function ran."""

    source: Any
    name: str
    before: Any
    is_near: bool = False
    is_bulk: bool = False
    is_versioned: bool = False  # whether a write to it bumps the version counter


class _Place(NamedTuple):
    value: Any
    name: str  # for messages
    depth: int
    is_used: bool


class Reach:
    def __init__(self) -> None:
        self.views: dict[Any, Watched] = {}
        self.readers: dict[Any, Watched] = {}
        self.positions: dict[int, Watched] = {}  # of iterators and random generators
        self.dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []  # each with a first copy
        self.seen: dict[Any, _Place] = {}
        self.left_out = ""  # the name of the first object past MAX_OBJECTS
        self._pending: deque[_Place] = deque()
        self._named: NamedAttributes[_Place] = NamedAttributes()
        self._far_cost = self._far_objects = 0
        self._opened_classes: set[tuple[int, int, bool, int]] = set()
        self._own_package = ""

    def add(self, value: Any, name: str) -> None:
        """Watch `value`, which the function uses, and what it leads to."""
        pending, released = self._pending, self._named.released
        if not self.seen:
            self._own_package = _package(value)
            # A library may draw for the function, but so might another thread for itself.
            if all(x.name.startswith("snuggrad") for x in _other_threads()):
                for module in ("random", "numpy.random", "torch"):
                    self._add_generator_of(sys.modules.get(module))
        pending.append(_Place(value, name, DEPTH, True))
        while pending:  # first in, first out, so the nearest are seen first
            self._visit(*pending.popleft())
            pending += released
            released.clear()

    def _visit(self, value: Any, name: str, depth: int, is_used: bool) -> None:
        if isinstance(value, Stateful):
            place = _Place(value, name, DEPTH if depth >= 0 else FAR, is_used)
            if entered := self._enter(id(value), place):
                self._open(*entered)
        elif type(value) is str and is_used:
            self._named.add_string(value)
        elif isinstance(value, enum.Enum) and is_used:
            self._open_classes(type(value), FAR, True)
        elif isinstance(value, Handle):
            self._enter(id(value), _Place(value, name, depth, is_used))
        elif (plain_key(value) is None or (is_used and type(value) is tuple)) and (
            entered := self._enter(id(value), _Place(value, name, depth, is_used))
        ):
            self._open(*entered)

    def _enter(self, key: Any, place: _Place) -> _Place | None:
        """None if there is nothing new to watch. An object is opened again once nearer or used."""
        if place.depth <= 0 and not place.is_used:
            return None
        if known := self.seen.get(key):
            is_nearer = known.depth <= 0 < place.depth
            if not is_nearer and known.is_used >= place.is_used:
                return None
            depth = place.depth if is_nearer else known.depth
            place = _Place(place.value, place.name, depth, known.is_used or place.is_used)
        elif place.depth <= 0 and not isinstance(place.value, Handle):
            self._far_objects += 1
            if self._far_objects > MAX_OBJECTS:
                self.left_out = self.left_out or place.name
                return None
        self.seen[key] = place
        return place

    def _follow(self, values: Iterable[Any], name: str, depth: int, is_used: bool) -> None:
        if is_used or depth >= 0:
            name, depth = name[-200:], max(depth, FAR)
            self._pending += [
                _Place(x, name, depth, is_used) for x in values if type(x) not in _SCALARS
            ]

    def _open(self, value: Any, name: str, depth: int, is_used: bool) -> None:
        if isinstance(value, types.FunctionType):
            self._open_function(value, name, depth, is_used)
        elif isinstance(value, types.MethodType):
            self._follow([value.__func__], name, depth - 1, is_used)
            self._follow([value.__self__], "self", depth - 1, is_used)
        elif isinstance(value, functools.partial):
            parts = value.func, *value.args, *value.keywords.values()
            self._follow(parts, name, depth - 1, is_used)
        elif isinstance(value, types.ModuleType):
            if is_used:
                self._open_module(value)
        elif isinstance(value, np.ndarray) or snapshots.is_array(value):
            self._open_array(value, name, depth, is_used)
        else:
            if isinstance(value, _CONTAINERS):
                self._open_container(value, name, depth, is_used)
            elif is_used and not isinstance(value, Stateful):
                self._open_builtin(value, name)
            if isinstance(value, type):
                self._open_classes(value, depth, is_used, first_depth=depth)
                if is_used:  # it may be called
                    found = (vars(x).get(key) for x in value.__mro__ for key in CONSTRUCTORS)
                    self._follow(found, name, FAR, True)
                    self._open_classes(type(value), FAR, True)
            elif _has_own_attributes(type(value)):
                self._open_object(value, name, depth, is_used)

    def _open_function(self, function: Any, name: str, depth: int, is_used: bool) -> None:
        # A decorator takes on the __module__ of what it wraps.
        self._follow([vars(function).get("__wrapped__")], name, depth - 1, is_used)
        code, scope = function.__code__, function.__globals__
        is_watched = _package(function) not in _NOT_WATCHED
        if not (is_watched or is_used):
            return
        names, is_users = names_in(code), is_watched and self._is_users(scope)
        if is_used:
            self._named.add_code(names, is_users)
        if not is_watched:
            return
        for cell, label in zip(function.__closure__ or (), code.co_freevars, strict=True):
            variable = Variable(cell, "cell_contents")
            self._add_variable(variable, label, depth, is_used and label != "__class__")
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._follow(defaults, f"a default of {name}", depth - 1, is_used)
        if depth <= 0 and not is_users:  # a library's globals are its own affair
            return
        is_used &= is_users
        modules = [sys.modules.get(x) for x in names.imports] if is_used else []
        self._follow(modules, name, FAR, is_used)
        for label in names.variables:
            if label in scope:
                self._add_variable(Variable(scope, label, True), label, depth, is_used)
                modules.append(scope[label])
        for module in modules:
            if module is np and is_used and "random" in names.attributes:
                self._add_generator_of(np.random)
            elif isinstance(module, types.ModuleType) and _package(module) not in _NOT_WATCHED:
                for label in sorted(names.attributes & vars(module).keys()):  # `config.scale`
                    self._add_variable(Variable(vars(module), label, True), label, depth, is_used)

    def _open_module(self, module: types.ModuleType) -> None:
        self._add_generator_of(module)
        if _package(module) not in _NOT_WATCHED and self._is_users(scope := vars(module)):
            for label in [x for x in scope if not x.startswith("__")]:
                place = _Place(Variable(scope, label, True), label, FAR, True)
                if self._named.admits(label, True, place):
                    self._pending.append(place)

    def _open_builtin(self, value: Any, name: str) -> None:
        """What Python's own types hold, other than in attributes."""
        if isinstance(value, Variable):
            self._add_variable(value, name, FAR, True)
        elif isinstance(value, types.CellType):
            self._follow(Variable(value, "cell_contents"), name, FAR, True)
        elif isinstance(value, weakref.ref):
            self._follow([value()], name, FAR, True)
        elif isinstance(value, KeysView | ValuesView | ItemsView):
            self._follow(gc.get_referents(value), name, FAR, True)
        elif read := snapshots.position_reader(value):
            self._add_position(value, name, read)
            if hasattr(value, "__next__") and not hasattr(value, "readable"):
                self._follow(gc.get_referents(value), name, FAR, True)
        else:
            keys = (key for kind in type(value).__mro__ for key in _WRAPPED.get(kind, ()))
            self._follow([getattr(value, key) for key in keys], name, FAR, True)

    def _open_container(self, value: Any, name: str, depth: int, is_used: bool) -> None:
        if (is_large := len(value) > MAX_ITEMS) and not is_used:
            return
        depth = FAR if is_large else depth
        is_mapping = isinstance(value, dict | types.MappingProxyType)
        views = [value, value.values()] if is_mapping else [value]
        if not isinstance(value, tuple | frozenset):
            for number, view in enumerate(views):
                self._add_view((id(value), number), view, name, depth, value)
            if is_large:
                self._add_reader(id(value), snapshots.container_sample(value), name)
        if not is_large or not set(map(type, views[-1])) <= {*_SCALARS, str}:
            self._follow(views[-1], f"{name}[...]", depth - 1, is_used)

    def _open_array(self, value: Any, name: str, depth: int, is_used: bool) -> None:
        is_numpy = isinstance(value, np.ndarray)
        is_near = is_numpy and depth > 0 and value.nbytes <= MAX_NEAR_BYTES
        if not (is_near or is_used) or snapshots.is_read_only(value):
            return
        elements, key = snapshots.on_host(value), id(value)
        nbytes = 0 if elements is None else elements.nbytes
        checksum = functools.partial(snapshots.array_checksum, value)
        if nbytes <= MAX_ARRAY_BYTES:
            is_bulk = depth <= 0 and self._is_past_budget(1 + nbytes // 1024)
            read = functools.partial(np.ndarray.tobytes, value) if is_numpy else checksum
            self._add_reader(key, read, name, is_near, is_bulk)
        elif elements is not None:
            self._add_reader(key, checksum, name, is_bulk=True)
            is_view = is_numpy or not elements.flags.owndata  # or each sample would copy it all
            if is_view and not self._is_past_budget(snapshots.SAMPLES):
                self._add_reader((key, 0), snapshots.array_sample(value, elements.size), name)
        if is_numpy and is_used and value.dtype == object:
            self._follow(value.flat, f"{name}[...]", FAR, True)

    def _open_object(self, value: Any, name: str, depth: int, is_used: bool) -> None:
        label, attributes = f"an attribute of {name}", getattr(value, "__dict__", None)
        if isinstance(attributes, dict):
            self._add_view((id(attributes), 1), attributes.values(), label, depth, attributes)
            self._follow_attributes(attributes.items(), name, depth, is_used)
        for key in _slots(type(value)):
            self._add_view((id(value), key), slot := Variable(value, key), label, depth)
            self._follow_attributes([(key, next(iter(slot)))], name, depth, is_used)
        self._open_classes(type(value), depth, is_used)

    def _open_classes(self, kind: type, depth: int, is_used: bool, first_depth: int = FAR) -> None:
        """`kind` and its bases. Of those that are not watched, only the names in methods count."""
        if (request := (id(kind), depth, is_used, first_depth)) in self._opened_classes:
            return
        self._opened_classes.add(request)
        for base in kind.__mro__[:-1]:
            is_watched = _package(base) not in _NOT_WATCHED
            own = max(depth - 1, first_depth if base is kind else FAR) if is_watched else FAR
            if not (place := self._enter((id(base),), _Place(base, base.__name__, own, is_used))):
                continue
            members = list(vars(base).items())
            if is_watched:
                label = f"an attribute of {place.name}"
                self._add_view(id(base), vars(base).values(), label, place.depth)
            else:
                members = [x for x in members if isinstance(x[1], types.FunctionType | property)]
            self._follow_attributes(members, place.name, place.depth, place.is_used, True)

    def _follow_attributes(
        self,
        attributes: Iterable[tuple[Any, Any]],
        owner: str,
        depth: int,
        is_used: bool,
        is_of_class: bool = False,
    ) -> None:
        depth, owner = max(depth - 1, FAR), owner[-200:]
        for key, value in list(attributes):
            if type(value) not in _SCALARS:
                place = _Place(value, f"{owner}.{key}", depth, True)
                if is_used and is_of_class and key.startswith("__") and key.endswith("__"):
                    is_named = _is_operator(key, value)
                else:
                    is_named = is_used and self._named.admits(str(key), is_of_class, place)
                if is_named or depth >= 0:
                    self._pending.append(place if is_named else _Place(*place[:3], False))

    def _add_variable(self, variable: Variable, name: str, depth: int, is_used: bool) -> None:
        key = id(variable.holder), variable.name
        if variable.is_global and key not in self.views:
            self.dicts.append((variable.holder, {variable.name: next(iter(variable))}))
        self._add_view(key, variable, name, depth)
        self._follow(variable, name, depth - 1, is_used)

    def _add_view(self, key: Any, view: Any, name: str, depth: int, holder: Any = None) -> None:
        if not (known := self.views.get(key)):
            is_bulk = depth <= 0 and (len(view) > MAX_ITEMS or self._is_past_budget(len(view) + 1))
            is_versioned = type(holder) is VersionedDict
            self.views[key] = Watched(view, name, list(view), depth > 0, is_bulk, is_versioned)
            if isinstance(holder, dict) and view is not holder:
                self.dicts.append((holder, dict(holder)))
        elif depth > 0:
            known.is_near, known.is_bulk = True, False

    def _add_reader(
        self, key: Any, read: Reader, name: str, is_near: bool = False, is_bulk: bool = False
    ) -> None:
        if key not in self.readers or is_near > self.readers[key].is_near:
            self.readers[key] = Watched(read, name, read(), is_near, is_bulk)

    def _add_position(self, value: Any, name: str, read: Reader) -> None:
        if id(value) not in self.positions:
            self.positions[id(value)] = Watched(read, name, read())

    def _add_generator_of(self, module: Any) -> None:
        """The global random generator that the functions of this module draw from, if any."""
        match name := getattr(module, "__name__", ""):
            case "random" | "numpy.random":
                generator = getattr(getattr(module, "random", None), "__self__", None)
            case "torch":
                generator = getattr(module, "default_generator", None)
            case _:
                return
        if read := snapshots.position_reader(generator):
            self._add_position(generator, f"the global generator of {name}", read)

    def _is_past_budget(self, cost: int) -> bool:
        if not (is_past := self._far_cost + cost > MAX_FAR_COST):
            self._far_cost += cost
        return is_past

    def _is_users(self, scope: dict[str, Any]) -> bool:
        """Whether these are the globals of the user's own code, and not of an installed library."""
        is_installed = "-packages" in str(scope.get("__file__"))
        return not is_installed or str(scope["__name__"]).partition(".")[0] == self._own_package


def _other_threads() -> list[threading.Thread]:
    return [x for x in threading.enumerate() if x is not threading.current_thread()]


def _package(value: Any) -> str:
    is_module = isinstance(value, types.ModuleType)
    name = value.__name__ if is_module else getattr(value, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else ""


def _is_operator(name: str, member: Any) -> bool:
    """Whether it is a special method that Python may call though no code names it."""
    is_generated = getattr(getattr(member, "__code__", None), "co_filename", "") == "<string>"
    is_of_dataclass = is_generated and name in ("__eq__", "__hash__")  # which name every field
    return callable(member) and name not in _NOT_OPERATORS and not is_of_dataclass


def _has_own_attributes(kind: type) -> bool:
    return issubclass(kind, Stateful | UserDict | UserList | ChainMap) or any(
        _package(base) not in _NOT_WATCHED for base in kind.__mro__
    )


def _slots(kind: type) -> list[str]:
    bases = [x for x in kind.__mro__ if "__slots__" in vars(x) and _package(x) not in _NOT_WATCHED]
    members = (member for base in bases for member in vars(base).items())
    return [name for name, x in members if isinstance(x, types.MemberDescriptorType)]
