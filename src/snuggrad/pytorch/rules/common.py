"""What the rules share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from snuggrad.frontend import array_api
from snuggrad.nn import functional
from snuggrad.nn.functional.precision import widened

# What a graph passes is typed by PyTorch's schemas, which mypy cannot see.
xp: Any = array_api
F: Any = functional
Rule = Callable[..., Any]


def unary(function: Rule) -> Rule:
    return lambda x: function(x)


def binary(function: Rule) -> Rule:
    return lambda a, b: function(a, b)


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def is_bool(*values: Any) -> bool:
    return all(isinstance(x, bool) or getattr(x, "dtype", None) is xp.bool for x in values)


def is_size(size: Any, number: int) -> bool:
    return isinstance(size, int) and size == number


def power(x: Any, exponent: Any) -> Any:
    """Squares and cubes are products, as they are in PyTorch."""
    if exponent in (2, 3) and x.dtype.is_float:
        wide = widened(x)
        return (wide * wide if exponent == 2 else wide * wide * wide).astype(x.dtype)
    return x**exponent
