"""Sequences and optionals, whose lengths and presence are known while the program is built.

A sequence is a list of values. An optional is its value, or None.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.frontend.base.sizes import as_axis
from snuggrad.onnx.limits import check_unrolled
from snuggrad.onnx.rules.shapes import along
from snuggrad.onnx.table import rule
from snuggrad.onnx.values import as_python, as_tensor


def _elements(sequence: Any) -> list[Any]:
    if not isinstance(sequence, list):
        raise InputError("It takes a sequence, not a tensor or an empty optional.")
    return sequence


def _place(position: Any, sequence: Any, room: int = 0) -> int:
    """With `room`, it may also be the place after the last."""
    length, place = len(_elements(sequence)), int(as_python(position.reshape(())))
    if not -length <= place < length + room:
        raise InputError(f"A sequence of {length} has no position {place}.")
    return place + length if place < 0 else place


rule("SequenceEmpty", is_raw=True)(lambda dtype=1: [[]])
rule("SequenceConstruct", is_raw=True)(lambda *xs: [list(xs)])
rule("SequenceLength", is_raw=True)(lambda xs: [np.array(len(_elements(xs)), np.int64)])
rule("Optional", is_raw=True)(lambda x=None, type=None: [x])
rule("OptionalHasElement", is_raw=True)(lambda x=None: [np.array(x is not None)])


@rule("OptionalGetElement", is_raw=True)
def element(x: Any) -> list[Any]:
    if x is None:
        raise InputError("The optional is empty.")
    return [x]


@rule("SequenceAt", host="position", is_raw=True)
def at(sequence: Any, position: Any) -> list[Any]:
    return [sequence[_place(position, sequence)]]


@rule("SequenceInsert", host="position", is_raw=True)
def insert(sequence: Any, x: Any, position: Any = None) -> list[Any]:
    place = len(_elements(sequence)) if position is None else _place(position, sequence, 1)
    check_unrolled(len(sequence) + 1, "elements")
    return [[*sequence[:place], x, *sequence[place:]]]


@rule("SequenceErase", host="position", is_raw=True)
def erase(sequence: Any, position: Any = None) -> list[Any]:
    place = _place(np.array(-1) if position is None else position, sequence)
    return [sequence[:place] + sequence[place + 1 :]]


@rule("ConcatFromSequence", is_raw=True)
def concat(sequence: Any, *, axis: int, new_axis: int = 0) -> list[Any]:
    parts = [as_tensor(x) for x in _elements(sequence)]
    return [sg.stack(parts, axis=axis) if new_axis else sg.concat(parts, axis=axis)]


@rule("SplitToSequence", host="split", is_raw=True)
def split_to_sequence(x: Any, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    x = as_tensor(x)
    axis, sizes = as_axis(axis, x.ndim), 1 if split is None else as_python(split)
    if not isinstance(sizes, list):
        if sizes < 1:
            raise InputError(f"split must be positive, not {sizes}.")
        whole, rest = divmod(int(x.shape[axis]), int(sizes))
        check_unrolled(whole, "parts")
        sizes = [sizes] * whole + [rest] * (rest > 0)
    check_unrolled(len(sizes), "parts")
    if any(n < 0 for n in sizes) or sum(sizes) != x.shape[axis]:
        raise InputError(f"Parts of {sizes} do not make up an axis of {x.shape[axis]}.")
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    parts = [along(x, axis, slice(*pair)) for pair in ends]
    return [parts if keepdims or split is not None else [sg.squeeze(p, axis) for p in parts]]


@rule("SequenceMap", is_raw=True)
def sequence_map(*inputs: Any, body: Callable[..., list[Any]], outputs: int) -> list[Any]:
    count = len(_elements(inputs[0]))
    columns = [x if isinstance(x, list) else [x] * count for x in inputs]
    rows = [body(*row) for row in zip(*columns, strict=True)]
    return [[row[n] for row in rows] for n in range(outputs)]
