"""Chooses the axes of a batch that one program lets vary, and their bounds."""

from __future__ import annotations

import contextlib
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from snuggrad.frontend.base.sizes import Dim

SURVEYED_ELEMENTS = 1 << 22  # a survey of a data set stops after this many
SURVEYED_EXAMPLES = 1 << 12
OPAQUE_ELEMENTS = 1 << 12  # what any other value counts as, such as an image that was decoded
SHORTEST = 3  # PyTorch fixes a size of 1, and a language model's loss drops one position

Axis = tuple[int, int]  # a tensor's place in the batch, and one of its axes
Shape = tuple[int, ...]
Spec = tuple[tuple[int | Dim, ...], ...]  # for each tensor


def accepts(spec: Spec, shapes: Sequence[Shape]) -> bool:
    sizes: dict[Dim, int] = {}
    return all(
        x.min <= size <= x.max and sizes.setdefault(x, size) == size
        if isinstance(x, Dim)
        else x == size
        for own, shape in zip(spec, shapes, strict=True)
        for x, size in zip(own, shape, strict=True)
    )


class History:
    """The shapes of the batches with the same keys for which there was no program."""

    def __init__(self) -> None:
        self._sizes: defaultdict[Axis, list[int]] = defaultdict(list)
        self._fixed: list[list[list[Axis]]] = []  # groups of axes that the model does not let vary

    def candidates(
        self, shapes: Sequence[Shape], surveyed: Mapping[Axis, set[int]], rows: int
    ) -> Iterator[Spec]:
        """Specs for this batch, to be tried in order. The last one has only fixed sizes.

        Axes that have always been equal share a `Dim`. An epoch's last batch gets its own program
        if nothing else varies, since kernels of fixed sizes are faster.
        """
        equal: defaultdict[Any, list[Axis]] = defaultdict(list)
        for n, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                (seen := self._sizes[n, axis]).append(size)
                if size >= (SHORTEST if axis else 2):
                    equal[axis == 0, *seen].append((n, axis))
        lengths, batches = [], []  # each a group of axes, with wider and narrower bounds
        for (is_first, *seen), axes in equal.items():
            known = set().union(*(surveyed.get(x, ()) for x in axes))
            longest, has_grown = max({*seen, *known}), seen[-1] > max({seen[0], *known})
            if len(known) > 1 or len(set(seen)) > 1 + is_first:
                least = 2 if is_first else SHORTEST
                wide, exact = (least, _rounded(longest, has_grown)), (least, longest)
                lengths.append((axes, wide, exact, (min(seen), max(seen))))
            elif is_first:
                batches.append((axes, (2, max(longest, rows))))
        groups = [axes for axes, *_ in lengths]
        if lengths and groups not in self._fixed:
            specs = dict.fromkeys(
                _spec(shapes, [(axes, bounds[n]) for axes, *bounds in lengths] + others)
                for n, others in ((0, batches), (1, batches), (1, []), (2, []))
            )
            yield from (x for x in specs if x != tuple(shapes))
            if all(bounds[2][0] < bounds[2][1] for _, *bounds in lengths):
                self._fixed.append(groups)
        yield tuple(shapes)


def _rounded(size: int, has_grown: bool) -> int:
    """Leaves room for longer batches: an eighth at most, or more once a bound was too low."""
    power = 1 << (size - 1).bit_length()
    step = power if has_grown else max(power // 16, 8)
    return size + -size % step


def _spec(shapes: Sequence[Shape], bounds: Sequence[tuple[list[Axis], tuple[int, int]]]) -> Spec:
    dims: dict[Axis, Dim] = {}
    for number, (axes, (least, most)) in enumerate(bounds):
        if least < most:
            dims |= dict.fromkeys(axes, Dim(f"size{number}", min=least, max=most))
    return tuple(
        tuple(dims.get((n, axis), size) for axis, size in enumerate(shape))
        for n, shape in enumerate(shapes)
    )


def survey(dataset: Any) -> dict[tuple[str, int], set[int]]:
    """The sizes that examples have, by key and by the axis that they will be in a batch."""
    sizes: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return sizes
    elements, count = 0, len(dataset)
    with unchanged_chance(), contextlib.suppress(KeyError, TypeError):  # its keys may be no numbers
        for number in random.Random(0).sample(range(count), min(count, SURVEYED_EXAMPLES)):
            if elements > SURVEYED_ELEMENTS or not isinstance(example := dataset[number], Mapping):
                break
            for key, value in example.items():
                shape = _shape_of(value)
                is_opaque = not (shape or np.isscalar(value) or hasattr(value, "shape"))
                elements += OPAQUE_ELEMENTS if is_opaque else math.prod(shape)
                for axis, size in enumerate(shape, 1):
                    sizes[key, axis].add(size)
    return sizes


def _shape_of(value: Any) -> Shape:
    if isinstance(value, list | tuple):
        return len(value), *(_shape_of(value[0]) if value else ())
    return tuple(getattr(value, "shape", ()))


@contextlib.contextmanager
def unchanged_chance() -> Iterator[None]:
    """A data set may draw random numbers, which must not change what training draws."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
