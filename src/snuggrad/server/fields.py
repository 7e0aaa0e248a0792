"""Reads a request's JSON, so that each fault is named and no parameter is passed over."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any, TypeVar

from snuggrad.server.errors import ApiError, quoted

T = TypeVar("T")
MAX_DEPTH = 64  # schemas and templates are walked recursively
_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def parse_json(text: bytes | str) -> Any:
    """Raises ValueError, also for what Python accepts and JSON does not, and for deep nesting."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nests := [x for x in level if isinstance(x, list | dict)]):
            return value
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
    raise too_deep


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


class Fields:
    """A JSON object whose members are taken one by one. A null is the same as no member."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            what = path or "The request"
            raise ApiError(f"{what} must be an object, not {quoted(value)}.", path or None)
        self.path = path
        self.rest: dict[str, Any] = {name: x for name, x in value.items() if x is not None}

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def error(self, name: str, fault: str) -> ApiError:
        return ApiError(f"{self.path_of(name)} {fault}", self.path_of(name))

    def take(self, name: str, kind: type[T]) -> T | None:
        value: Any = self.rest.pop(name, None)
        if kind is int and type(value) is float and value.is_integer():
            value = int(value)
        elif kind is float and type(value) is int and abs(value) < 1e308:
            value = float(value)
        if value is not None and type(value) is not kind:
            raise self.error(name, f"must be {_KINDS[kind]}, not {quoted(value)}.")
        return value

    def require(self, name: str, kind: type[T]) -> T:
        if (value := self.take(name, kind)) is None:
            raise self.error(name, "is required.")
        return value

    def count(self, name: str, least: int, most: float = math.inf) -> int | None:
        value = self.take(name, int)
        self._check_range(name, value, least, most)
        return value

    def number(self, name: str, least: float, most: float = math.inf) -> float | None:
        value = self.take(name, float)
        self._check_range(name, value, least, most)
        return value

    def _check_range(self, name: str, value: float | None, least: float, most: float) -> None:
        if value is not None and not least <= value <= most:
            wanted = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise self.error(name, f"must be {wanted}, not {quoted(value)}.")

    def one_of(self, name: str, *allowed: str) -> str:
        if (value := self.require(name, str)) not in allowed:
            listed = " or ".join(map(quoted, allowed))
            raise self.error(name, f"must be {listed}, not {quoted(value)}.")
        return value

    def inner(self, name: str) -> Fields:
        """An object, which is empty if it is absent."""
        return Fields(self.rest.pop(name, {}), self.path_of(name))

    def each(self, name: str) -> Iterator[Fields]:
        """The objects of a list."""
        for index, value in enumerate(self.take(name, list) or ()):
            yield Fields(value, f"{self.path_of(name)}[{index}]")

    def only(self, name: str, *harmless: Any) -> None:
        """A parameter that is not supported, except with the values that ask for nothing."""
        if (value := self.rest.pop(name, None)) is not None and value not in harmless:
            raise self.error(name, f"is not supported with the value {quoted(value)}.")

    def finish(self) -> None:
        for name in self.rest:
            raise self.error(name, "is not a parameter that this server supports.")
