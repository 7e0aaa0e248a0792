"""Replays a jitted function in a tight loop, without looking again at the Python state it uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from snuggrad.frontend.base.context import active, ambient
from snuggrad.frontend.base.handle import Changes
from snuggrad.frontend.jit.function import Jitted

R = TypeVar("R")


def steady(function: Jitted[..., R]) -> Callable[..., R]:
    """`function` for one run of calls, during which attributes and closures count as unchanged.

    Checking those takes a millisecond for a model of hundreds of modules. Arguments, settings, and
    the shape, dtype and device of every tensor are still checked in each call.
    """
    last: list[Any] = [None, None]

    def call(*args: Any) -> R:
        if active.capture:
            return function(*args)
        arguments = function._arguments(args, {})
        if (key := (ambient(), arguments.key, arguments.floats, Changes.count)) != last[0]:
            trace, found = function._trace(args, {})
            last[:] = key, trace, found.numbers
        return function._run(last[1], arguments.tensors, last[2], arguments.sizes)

    return call
