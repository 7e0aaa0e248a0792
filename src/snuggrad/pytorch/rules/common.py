"""What the rules share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from snuggrad.core.settings import config
from snuggrad.frontend import array_api
from snuggrad.frontend.autograd import custom_gradient
from snuggrad.nn import functional
from snuggrad.nn.functional.dense import checked_ids
from snuggrad.nn.functional.precision import widened

# What a graph passes is typed by PyTorch's schemas, which mypy cannot see.
xp: Any = array_api
F: Any = functional
Rule = Callable[..., Any]


def differentiable(gradient: Rule) -> Callable[[Rule], Rule]:
    """`custom_gradient`. As in a rule, what the gradient creates lies on the operands' device."""

    def on_device(g: Any, *args: Any, **kwargs: Any) -> Any:
        with config(device=g.device):
            return gradient(g, *args, **kwargs)

    return custom_gradient(on_device)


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


def widely(x: Any) -> Any:
    """`x` as a float of at least 32 bits."""
    return widened(x) if x.dtype.is_float else x.astype(xp.float32)


def as_vector(x: Any) -> Any:
    return x if x.ndim else x[None]


def along_axis(rule: Rule) -> Rule:
    """PyTorch lets a tensor without axes have the axis 0 or -1."""

    def general(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = rule(as_vector(x), *args, **kwargs)
        if x.ndim:
            return result
        is_several = isinstance(result, list | tuple)
        return [y.reshape(()) for y in result] if is_several else result.reshape(())

    return functools.wraps(rule)(general)


def at(x: Any, axis: int, key: Any) -> tuple[Any, ...]:
    return *[slice(None)] * (axis % x.ndim), key


def written(x: Any, key: Any, value: Any) -> Any:
    result = x.copy()
    result[key] = value
    return result


def unsigned(index: Any) -> Any:
    """A negative index is then out of range, and does not count from the end."""
    return index.astype(xp.uint64)


def checked(x: Any, is_valid: Any) -> Any:
    """`x`, which raises like a bad index unless `is_valid`. Only a lookup can fail on a device."""
    return xp.where(checked_ids(~is_valid, 1) == 0, x, xp.zeros((), dtype=x.dtype))
