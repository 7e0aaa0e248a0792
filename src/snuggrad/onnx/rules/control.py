"""Constants, branches and loops. These rules take values as they are, on the host or not."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import InputError
from snuggrad.onnx.table import rule
from snuggrad.onnx.values import as_python, as_tensor, stored

Body = Callable[..., list[Any]]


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


@rule("Loop")
def loop(most: Any, condition: Any, *state: Any, body: Body) -> list[Any]:
    """The loop is unrolled."""
    going, iterations = np.array(True) if condition is None else condition, []
    for turn in itertools.count() if most is None else range(_single(most)):
        if condition is not None and not _single(going):
            break
        going, *results = body(np.array(turn, np.int64), going, *state)
        state = tuple(results[: len(state)])
        iterations.append(results[len(state) :])
    return [*state, *_stacked(iterations)]


@rule("Scan")
def scan(*inputs: Any, body: Body, num_scan_inputs: int) -> list[Any]:
    state, iterations = list(inputs[:-num_scan_inputs]), []
    for row in zip(*(sg.unstack(as_tensor(x)) for x in inputs[-num_scan_inputs:]), strict=True):
        results = body(*state, *row)
        state = results[: len(state)]
        iterations.append(results[len(state) :])
    return [*state, *_stacked(iterations)]
