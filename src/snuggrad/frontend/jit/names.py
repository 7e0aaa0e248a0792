"""Reads from bytecode which globals and attributes a function names, and so may use."""

from __future__ import annotations

import dis
import functools
import types
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

CONSTRUCTORS = "__new__", "__init__", "__post_init__"
_BY_STRING = {"getattr", "hasattr", "attrgetter", "methodcaller", "__getattribute__"}
_ALL_AT_ONCE = {"vars", "asdict", "astuple", "fields"}


@dataclass(frozen=True)
class CodeNames:
    """Those of one function, with the functions and comprehensions inside it."""

    variables: tuple[str, ...]  # globals and builtins
    attributes: frozenset[str]
    imports: tuple[str, ...]
    strings: tuple[str, ...]
    reads_by_string: bool  # as `getattr(x, name)` does
    reads_all: bool  # as `vars(x)` does


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> CodeNames:
    codes = [code]
    for each in codes:
        codes += [const for const in each.co_consts if isinstance(const, types.CodeType)]
    variables, attributes, imports, strings = dict[str, None](), set(), [], []
    for instruction in (x for each in codes for x in dis.get_instructions(each)):
        kind, value = instruction.opname, instruction.argval
        if kind.endswith("_GLOBAL"):
            variables[value] = None
        elif kind == "IMPORT_NAME":
            imports.append(value)
        elif kind.endswith(("_ATTR", "_METHOD")) or kind == "IMPORT_FROM":
            if kind != "STORE_ATTR" or code.co_name not in CONSTRUCTORS:
                attributes.add(value)
        elif kind == "LOAD_CONST":
            constants = value if isinstance(value, tuple) else [value]
            strings += [x for x in constants if isinstance(x, str) and x.isidentifier()]
    named = attributes | variables.keys()
    reads_dict = "__dict__" in named and not code.co_name.startswith("__")
    return CodeNames(
        tuple(variables),
        frozenset(attributes),
        tuple(imports),
        tuple(strings),
        reads_by_string=not named.isdisjoint(_BY_STRING),
        reads_all=reads_dict or not named.isdisjoint(_ALL_AT_ONCE),
    )


class NamedAttributes(Generic[T]):
    """Holds back each attribute of an object until some code that may run names it."""

    def __init__(self) -> None:
        self.released: list[T] = []
        self._waiting: defaultdict[tuple[str, bool], list[T]] = defaultdict(list)
        self._names: set[str] = set()
        self._strings: set[str] = set()  # names too, once any code reads attributes by string
        self._prefixes: tuple[str, ...] = ()  # for `getattr(self, f"layer{n}")`
        self._reads_by_string = self._reads_all = False

    def admits(self, name: str, is_of_class: bool, item: T) -> bool:
        """Whether it is named. If not, `item` goes to `released` once it is."""
        if not (is_named := self._is_named(name, is_of_class)):
            self._waiting[name, is_of_class].append(item)
        return is_named

    def add_code(self, names: CodeNames, is_users: bool) -> None:
        """A library reads by string and in bulk for its own ends, so only its plain names count."""
        self._add(names.attributes)
        if is_users:
            self._strings.update(names.strings)
            self._reads_all |= names.reads_all
            if names.reads_by_string:
                self._reads_by_string = True
                self._prefixes += names.strings
            if self._reads_by_string or self._reads_all:
                for key in [key for key in self._waiting if self._is_named(*key)]:
                    self.released += self._waiting.pop(key)

    def add_string(self, text: str) -> None:
        self._strings.add(text)
        if self._reads_by_string:
            self._add([text])

    def _add(self, names: Iterable[str]) -> None:
        for name in set(names) - self._names:
            self._names.add(name)
            for is_of_class in (False, True):
                self.released += self._waiting.pop((name, is_of_class), ())

    def _is_named(self, name: str, is_of_class: bool) -> bool:
        return (
            name in self._names
            or (self._reads_all and not is_of_class)
            or (
                self._reads_by_string and (name in self._strings or name.startswith(self._prefixes))
            )
        )
