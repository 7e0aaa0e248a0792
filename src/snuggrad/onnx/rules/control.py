"""Constants, branches and loops. These rules take values as they are, on the host or not."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import InputError
from snuggrad.onnx.limits import MAX_UNROLLED, check_unrolled
from snuggrad.onnx.table import rule
from snuggrad.onnx.values import as_python, as_tensor, stored

Body = Callable[..., list[Any]]

_turns: ContextVar[Iterator[int]] = ContextVar("turns")


@rule("Constant")
def constant(
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> list[Any]:
    for given in (value_float, value_floats):
        if given is not None:
            return [stored(np.array(given, np.float32))]
    for given in (value_int, value_ints):
        if given is not None:
            return [stored(np.array(given, np.int64))]
    if value is None:
        raise InputError("It has no value.")
    return [value]


def _single(value: Any) -> Any:
    return as_python(value.reshape(()))


@rule("If")
def branch(condition: Any, *, then_branch: Body, else_branch: Body) -> list[Any]:
    return then_branch() if _single(condition) else else_branch()


def _stacked(iterations: list[list[Any]]) -> list[Tensor]:
    return [sg.stack([as_tensor(x) for x in column]) for column in zip(*iterations, strict=True)]


@contextlib.contextmanager
def _counted(body: Body) -> Iterator[Body]:
    """A loop and the loops inside it share one limit."""
    token = _turns.set(turns := _turns.get(itertools.count(1)))

    def counted_body(*inputs: Any) -> list[Any]:
        if next(turns) > MAX_UNROLLED:
            raise InputError(
                f"It does not end in the {MAX_UNROLLED:,} iterations that are unrolled."
            )
        return body(*inputs)

    try:
        yield counted_body
    finally:
        _turns.reset(token)


@rule("Loop")
def loop(most: Any, condition: Any, *state: Any, body: Body) -> list[Any]:
    """The loop is unrolled."""
    if condition is None:
        if most is None:
            raise InputError("It has no trip count and no condition, so it never ends.")
        check_unrolled(int(_single(most)), "iterations")
    going, iterations = np.array(True) if condition is None else condition, []
    with _counted(body) as step:
        for turn in itertools.count() if most is None else range(_single(most)):
            if condition is not None and not _single(going):
                break
            going, *results = step(np.array(turn, np.int64), going, *state)
            state = tuple(results[: len(state)])
            iterations.append(results[len(state) :])
    return [*state, *_stacked(iterations)]


@rule("Scan")
def scan(*inputs: Any, body: Body, num_scan_inputs: int) -> list[Any]:
    state, scanned, iterations = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:], []
    check_unrolled(max(int(x.shape[0]) for x in scanned), "iterations")
    with _counted(body) as step:
        for row in zip(*(sg.unstack(as_tensor(x)) for x in scanned), strict=True):
            results = step(*state, *row)
            state = results[: len(state)]
            iterations.append(results[len(state) :])
    return [*state, *_stacked(iterations)]
