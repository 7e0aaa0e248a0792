"""Recognises an im2col load, for TMA's im2col mode, from its offset and masks alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from snuggrad.core.index import (
    Division,
    Size,
    Var,
    coefficients_of,
    counter,
    high,
    is_nonnegative,
    minimum,
    stride_along,
    substitute,
    terms_of,
    variables,
)
from snuggrad.core.shapes import flatten
from snuggrad.fusion.kernel import Load, Value

RUN = 64  # channels that TMA fetches at a time
ALIGNED = 8  # 16-bit floats in the 16 bytes that cp.async and TMA move at least
_MAX_STEP = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by the number of axes that windows slide along


@dataclass(frozen=True)
class Slide:
    """Window `i` has, for tap `j`, the position `first + i * step + j * dilation` on one axis."""

    size: int  # outside it, the image is zero
    stride: int
    count: int
    step: int = 1
    first: int = 0
    tap: Var | None = None
    dilation: int = 0

    @property
    def overhang(self) -> int:
        """How far the last window starts beyond the last position."""
        return self.first + (self.count - 1) * self.step + 1 - self.size

    def fits(self, bits: int) -> bool:
        reach = self.dilation * (self.tap.high if self.tap else 0)
        is_near = max(abs(self.first), abs(self.overhang), reach) < 1 << bits - 1
        return is_near and self.step <= _MAX_STEP and self.size > 0


@dataclass(frozen=True)
class Patches:
    """An im2col matrix: a row for each pixel, with a run of channels for each tap of the window.

    A batch of such matrices takes consecutive ranges of the pixels.
    """

    batch: Var
    pixel: Var
    k: Var
    start: int
    images: Size
    image_stride: int
    slides: tuple[Slide, ...]  # the outermost first
    digits: tuple[Var, ...]  # of a position along K: its taps, and last its place in the run
    channels: int  # the rest of a run is zero


@functools.lru_cache(maxsize=256)
def patches_of(load: Value, batch: Var, first: Var, second: Var) -> Patches | None:
    """`load` as an im2col matrix that TMA can fetch, with the pixels along either axis."""
    if not isinstance(load, Load):
        return None
    indices = (load.offset, *load.valid)
    used = {
        var for index in (*indices, batch.top, first.top, second.top) for var in variables(index)
    }
    if not {var for var in used if not var.is_symbol} <= {batch, first, second}:
        return None
    return _matched(indices, batch, first, second) or _matched(indices, batch, second, first)


def end_of(condition: Size, axis: Var) -> tuple[Size, Size] | None:
    """`size` and `shift`, if `condition` says `shift + axis < size` and TMA can see to that."""
    if stride_along(condition, axis) != -1:
        return None
    size = coefficients_of(condition).get((), 0) + 1
    shift = size - 1 - axis - condition
    # A tensor map cannot be empty, and knows no symbols but sizes.
    is_read = is_nonnegative(size - 1) or (
        len(terms_of(size)) == 1
        and is_nonnegative(size)
        and all(isinstance(x, Var) for x in terms_of(size)[0][0])
        and all(x.low or substitute(axis.extent, {x: 0}) == 0 for x in variables(size))
    )
    if not is_read or not variables(size) <= variables(axis.extent):
        return None
    if shift == 0:
        return minimum(size, axis.extent), 0
    return (size, shift) if is_nonnegative(shift) and axis.extent % RUN == 0 else None


def _matched(indices: Iterable[Size], batch: Var, pixel: Var, k: Var) -> Patches | None:
    if batch.high and pixel.extent % RUN:
        return None  # a copy would run on into the next matrix
    count, indices = batch.extent * pixel.extent, list(indices)
    for condition in indices[1:] if batch.high else ():
        if (end := end_of(condition, pixel)) and end[1] == batch * pixel.extent:
            count = end[0]  # split-K's padding, which lies past the last image
            indices.remove(condition)
    whole = counter("pixel", count)
    indices = [substitute(index, {pixel: whole - batch * pixel.extent}) for index in indices]
    (pixels, digits), (offset, *conditions) = split_into_digits((whole, k), indices)
    *taps, run = digits
    is_linear = all(
        len(atoms) == 1 and atoms[0] in (*pixels, *digits)
        for index in (offset, *conditions)
        for atoms, _ in terms_of(index)
        if atoms
    )
    is_fixed = not any(variables(digit.top) for digit in (*pixels[1:], *digits))
    if not (is_linear and is_fixed) or stride_along(offset, run) != 1 or run.extent % RUN:
        return None
    limits = [c for c in conditions if variables(c) == {run} and stride_along(c, run) == -1]
    conditions = [c for c in conditions if c not in limits]
    slides = []
    for digit in reversed(pixels):
        own = [c for c in conditions if digit in variables(c)]
        loose = [tap for tap in taps if not any(tap in variables(c) for c in conditions)]
        slides.append(_bounded(offset, digit, own, taps) if own else _free(offset, digit, loose))
        conditions = [c for c in conditions if c not in own]
        if slides[-1] is None:
            return None
        taps = [tap for tap in taps if tap is not slides[-1].tap]
    *inner, outer = found = [slide for slide in slides if slide]
    images = pixels[0].extent, outer.stride
    if not inner or outer != Slide(outer.count, outer.stride, outer.count):
        if variables(pixels[0].top):
            return None  # only the number of images may be dynamic
        inner, images = found, (1, outer.size * outer.stride)
    start = _constant(offset) - sum(slide.first * slide.stride for slide in inner)
    bits = _CORNER_BITS.get(len(inner), 0)
    if taps or conditions or not bits or not all(slide.fits(bits) for slide in inner):
        return None
    if start % ALIGNED or any(x.stride <= 0 or x.stride % ALIGNED for x in found):
        return None
    channels = min([high(run.extent), *(_constant(limit) + 1 for limit in limits)])
    return Patches(batch, pixel, k, start, *images, tuple(reversed(inner)), digits, channels)


def _bounded(offset: Size, digit: Var, conditions: list[Size], taps: list[Var]) -> Slide | None:
    """The conditions keep one position, made of `digit` and perhaps a tap, within the image."""
    position = conditions[0] - _constant(conditions[0])
    position = position if _stride(position, digit) > 0 else -position
    lows = [_constant(c) for c in conditions if c - _constant(c) == position]
    highs = [_constant(c) for c in conditions if c - _constant(c) == -position]
    tap = next((tap for tap in taps if _stride(position, tap) > 0), None)
    step, dilation = _stride(position, digit), _stride(position, tap) if tap else 0
    stride = _stride(offset, digit) // step
    if (
        len(lows + highs) < len(conditions)
        or not variables(position) <= {digit, tap}
        or variables(offset - position * stride) & {digit, tap}
    ):
        return None
    first = min(lows, default=0)
    size = first + min(highs, default=high(position)) + 1
    return Slide(size, stride, digit.high + 1, step, first, tap, dilation)


def _free(offset: Size, digit: Var, taps: list[Var]) -> Slide:
    """With no bounds to keep, any tap that moves by a like amount may share the digit's axis."""
    count, moved = digit.high + 1, _stride(offset, digit)
    for tap in reversed(taps):
        if min(moved, tap_stride := _stride(offset, tap)) > 0:
            stride = math.gcd(moved, tap_stride)
            step, dilation = moved // stride, tap_stride // stride
            if max(step, dilation) <= _MAX_STEP:
                size = digit.high * step + tap.high * dilation + 1
                return Slide(size, stride, count, step, 0, tap, dilation)
    return Slide(count, moved, count)


def split_into_digits(
    axes: Iterable[Var], indices: Iterable[Size]
) -> tuple[list[tuple[Var, ...]], list[Size]]:
    """Write each axis as digits, the highest first, so that `indices` divide as little as they can.

    Gives the digits of each axis, and the indices in terms of them.
    """
    numbers: list[tuple[Var, ...]] = [(axis,) for axis in axes]
    indices = list(indices)
    while True:
        cuts = (
            (number, at, x.divisor)
            for x in _divisions(indices)
            for number, digits in enumerate(numbers)
            for at, digit in enumerate(digits)
            if x.numerator is digit and isinstance(x.divisor, int) and digit.extent % x.divisor == 0
        )
        if (cut := next(cuts, None)) is None:
            return numbers, indices
        number, at, low_extent = cut
        digit = numbers[number][at]
        extents = digit.extent // low_extent, low_extent
        pair = tuple(counter(f"{digit.name}.{n}", extent) for n, extent in enumerate(extents))
        numbers[number] = (*numbers[number][:at], *pair, *numbers[number][at + 1 :])
        indices = [substitute(index, {digit: flatten(pair, extents)}) for index in indices]


def _divisions(indices: Iterable[Size]) -> Iterator[Division]:
    for index in indices:
        for atoms, _ in terms_of(index):
            for atom in atoms:
                if isinstance(atom, Division):
                    yield from _divisions([atom.numerator])
                    yield atom


def _constant(index: Size) -> int:
    return sum(factor for atoms, factor in terms_of(index) if not atoms)


def _stride(index: Size, digit: Var) -> int:
    return high(stride_along(index, digit) or 0)
