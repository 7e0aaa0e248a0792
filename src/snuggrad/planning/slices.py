"""Where an axis is cut: into equal slices if its length allows, or else nearly equal ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad.core.index import Size, divide, exact_quotient, high, terms_of
from snuggrad.core.shapes import Shape, product
from snuggrad.graph import build
from snuggrad.graph.node import Node

ENOUGH = 0.75  # equal slices are preferred if there can be this share of the wanted number
ALIGNED = 16  # long slices are a multiple of this, so that only the last ends in a partial tile


@dataclass(frozen=True)
class Slices:
    """Cuts any multiple of `total` in the proportions of `lengths`. A dynamic one may be zero."""

    total: Size
    lengths: tuple[Size, ...]

    def fit(self, length: Size) -> bool:
        return exact_quotient(length, self.total) is not None

    def shapes(self, shape: Shape, axis: int) -> list[Shape]:
        merged, scale = self._merged(shape, axis)
        return [(*merged[:axis], x * scale, *merged[axis + 1 :]) for x in self.lengths]

    def taken_from(self, whole: Node, axis: int) -> list[Node]:
        merged, scale = self._merged(whole.shape, axis)
        whole, starts = build.reshape(whole, merged), itertools.accumulate((0, *self.lengths))
        return [
            build.narrow(whole, axis, start * scale, length * scale)
            for start, length in zip(starts, self.lengths, strict=False)
        ]

    def concatenated(self, parts: Sequence[Node], shape: Shape, axis: int) -> Node:
        """Dynamic lengths add up to the total, though their expressions do not simplify to it."""
        whole = build.concat(parts, axis)
        return Node(whole.op, whole.inputs, self._merged(shape, axis)[0], whole.dtype, whole.device)

    def _merged(self, shape: Shape, axis: int) -> tuple[Shape, Size]:
        """`shape` with the fewest later axes merged into `axis` to make a multiple of the total.

        Those axes are left with size one. Also returns the multiple.
        """
        for stop in range(axis + 1, len(shape) + 1):
            length = product(shape[axis:stop])
            if (scale := exact_quotient(length, self.total)) is not None:
                return (*shape[:axis], length, *[1] * (stop - axis - 1), *shape[stop:]), scale
        raise AssertionError(f"{shape} has no multiple of {self.total} from axis {axis} on")


def slices_of(length: Size, most: int) -> Slices:
    """At least two slices and up to `most`, as many as possible of one size to share kernels."""
    most = min(most, high(length))
    equal = max(n for n in range(1, most + 1) if _content(length) % n == 0)
    if equal >= ENOUGH * most:
        return Slices(equal, (1,) * equal)
    if isinstance(length, int):
        size = -(-length // most)
        size += -size % ALIGNED if size >= 8 * ALIGNED else 0
        return Slices(length, tuple(min(size, length - start) for start in range(0, length, size)))
    if high(length) < 8 * most**2:  # the whole remainder would make the last slice much larger
        return Slices(length, tuple((length + n) // most for n in range(most)))
    each, rest = divide(length, most)
    return Slices(length, (*[each] * (most - 1), each + rest))


def common_divisor(first: Size, second: Size) -> Size:
    """For integers the greatest, and for expressions one that is easy to find."""
    whole = math.gcd(_content(first), _content(second))
    if isinstance(first, int) or isinstance(second, int):
        return whole
    first, second = first // _content(first), second // _content(second)
    dividing = (a for a, b in ((first, second), (second, first)) if exact_quotient(b, a))
    return whole * next(dividing, 1)


def _content(size: Size) -> int:
    """The largest integer that divides `size` whatever its symbols are."""
    return math.gcd(*(factor for _, factor in terms_of(size)))
