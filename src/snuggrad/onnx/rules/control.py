"""Constants, branches and loops. These rules take values as they are, on the host or not."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

import snuggrad as sg
from snuggrad import Tensor
from snuggrad.core.errors import IndexingError, InputError, ShapeError, SnuggradError
from snuggrad.core.index import high
from snuggrad.frontend.base.context import active
from snuggrad.frontend.base.sizes import as_size
from snuggrad.onnx.limits import MAX_STEPS, MAX_UNROLLED, check_steps, check_unrolled
from snuggrad.onnx.table import rule
from snuggrad.onnx.values import Port, ValuesNeeded, as_python, as_tensor, stored

Body = Callable[..., list[Any]]
Declared = Sequence[Port | None]  # the types of a body's results, where the file gives them

# Within a loop: a count of the bodies that were traced, and the steps of the loops around.
_loops: ContextVar[tuple[Iterator[int], int]] = ContextVar("loops")
_keeps_sizes = ContextVar("keeps_sizes", default=False)


@contextlib.contextmanager
def keeping_sizes() -> Iterator[None]:
    """Unroll the loops that carry integers from the host. A region would make tensors of those."""
    token = _keeps_sizes.set(True)
    try:
        yield
    finally:
        _keeps_sizes.reset(token)


def _must_unroll(state: Sequence[Any]) -> bool:
    on_host = (x for x in state if isinstance(x, np.ndarray))
    return _keeps_sizes.get() and any(x.dtype.kind in "iO" for x in on_host)


@rule("Constant", is_raw=True)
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


def _as_region(build: Callable[[], list[Any]]) -> list[Any] | None:
    """None if the bodies need values or change a shape, and so must be followed step by step."""
    required = active.capture.requirements if active.capture else {}
    before = dict(required)
    with contextlib.suppress(ValuesNeeded, ShapeError, IndexingError, _Varies):
        return build()
    required.clear()
    required.update(before)
    return None


class _Varies(Exception):
    """A loop is not of the kind that it was traced as."""


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [as_tensor(x) for x in values]


@rule("If")
def branch(condition: Any, *, then_branch: Body, else_branch: Body) -> list[Any]:
    def region() -> list[Any]:
        try:
            return [
                *sg.cond(
                    condition, lambda: _tensors(then_branch()), lambda: _tensors(else_branch())
                )
            ]
        except SnuggradError:  # which may be in the branch that is not taken
            raise _Varies from None

    results = _as_region(region) if isinstance(condition, Tensor) and active.capture else None
    return results or (then_branch() if _single(condition) else else_branch())


@contextlib.contextmanager
def _counted(body: Body, steps: Any) -> Iterator[Body]:
    """A loop and the loops inside it share the limits, on their steps and on those unrolled."""
    turns, around = _loops.get((itertools.count(1), 1))
    token = _loops.set((turns, total := around * max(high(as_size(steps)), 1)))

    def counted_body(*inputs: Any) -> list[Any]:
        if next(turns) > MAX_UNROLLED:
            raise InputError(
                f"It does not end in the {MAX_UNROLLED:,} iterations that are unrolled."
            )
        return body(*inputs)

    try:
        check_steps(total)
        yield counted_body
    finally:
        _loops.reset(token)


def _scanned(body: Body, state: Sequence[Any], rows: Sequence[Tensor]) -> list[Any]:
    """`body` maps the state and a row of each sequence to the next state and rows of its own."""

    def step(state: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _tensors(counted_body(*state, *row))
        return results[: len(state)], results[len(state) :]

    with _counted(body, rows[0].shape[0]) as counted_body:
        last, stacks = sg.scan(step, _tensors(state), list(rows))
    return [*last, *stacks]


def _no_rows(port: Port | None) -> Tensor:
    """What a loop stacks if it never runs. A size that its body does not declare is 0."""
    if port is None:
        raise InputError("It runs no step, and its body does not declare the type of its results.")
    shape = [n if isinstance(n, int) else 0 for n in port.shape or ()]
    return sg.zeros((0, *shape), dtype=port.dtype)


def _unrolled(
    body: Body, state: Sequence[Any], rows: Iterable[Sequence[Any]], stacked: Declared
) -> list[Any]:
    iterations = []
    with _counted(body, 1) as step:
        for row in rows:
            results = step(*state, *row)
            state = results[: len(state)]
            iterations.append(results[len(state) :])
    if not iterations:
        return [*state, *map(_no_rows, stacked)]
    return [*state, *(sg.stack(_tensors(column)) for column in zip(*iterations, strict=True))]


@rule("Loop")
def loop(most: Any, condition: Any, *state: Any, body: Body, declared: Declared) -> list[Any]:
    """It is a scan if its count is known beforehand, and else a while loop if it stacks nothing."""
    going = np.array(True) if condition is None else condition

    def is_sure(value: Any) -> bool:
        return condition is None or (not isinstance(value, Tensor) and _single(value) is True)

    def counted_step(*inputs: Any) -> list[Any]:
        goes_on, *results = body(inputs[-1], going, *inputs[:-1])
        if not is_sure(goes_on):
            raise _Varies
        return results

    def counted() -> list[Any]:
        if not is_sure(going):
            raise _Varies
        if most is None or high(as_size(count := _single(most))) > MAX_STEPS:
            _scanned(counted_step, state, [sg.arange(1)])  # raises if the body may end it
            if most is None:
                raise InputError("It has no trip count and no condition, so it never ends.")
            check_steps(high(as_size(count)))
        return _scanned(counted_step, state, [sg.arange(count)])

    def test(own: list[Tensor]) -> Tensor:
        return own[1] if most is None else own[1] & (own[0] < as_tensor(most).reshape(()))

    def step(own: list[Tensor]) -> list[Tensor]:
        goes_on, *results = _tensors(body(own[0], own[1].reshape(going.shape), *own[2:]))
        if len(results) > len(state):
            raise _Varies
        return [own[0] + 1, own[1] if condition is None else goes_on.reshape(()), *results]

    def conditional() -> list[Any]:
        return [*sg.while_loop(test, step, [0, as_tensor(going).reshape(()), *_tensors(state)])[2:]]

    def turns() -> Iterator[list[Any]]:
        for turn in itertools.count() if most is None else range(_single(most)):
            if condition is not None and not _single(going):
                return
            yield [np.array(turn, np.int64)]

    def unrolled_step(*inputs: Any) -> list[Any]:
        nonlocal going
        going, *results = body(inputs[-1], going, *inputs[:-1])
        return results

    results = None if _must_unroll(state) else _as_region(counted) or _as_region(conditional)
    return results or _unrolled(unrolled_step, state, turns(), declared[1 + len(state) :])


@rule("Scan")
def scan(
    *inputs: Any,
    body: Body,
    declared: Declared,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Any]:
    state, given = inputs[:-num_scan_inputs], _tensors(inputs[-num_scan_inputs:])
    rows = [
        _directed(sg.moveaxis(x, axis, 0), is_reverse)
        for x, axis, is_reverse in _with_options(given, scan_input_axes, scan_input_directions)
    ]
    results = None if _must_unroll(state) else _as_region(lambda: _scanned(body, state, rows))
    if results is None:
        check_unrolled(max(int(x.shape[0]) for x in rows), "iterations")
        steps = zip(*map(sg.unstack, rows), strict=True)
        results = _unrolled(body, state, steps, declared[len(state) :])
    stacks = _with_options(results[len(state) :], scan_output_axes, scan_output_directions)
    moved = (sg.moveaxis(_directed(x, is_reverse), 0, axis) for x, axis, is_reverse in stacks)
    return [*results[: len(state)], *moved]


def _with_options(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> Iterator[tuple[Tensor, int, int]]:
    return zip(tensors, axes or [0] * len(tensors), directions or [0] * len(tensors), strict=True)


def _directed(x: Tensor, is_reverse: int) -> Tensor:
    return sg.flip(x, axis=0) if is_reverse else x
