"""Recognises a reduction over windows from its index arithmetic.

Its `outer` and `column` axes each stand for several: batch, pixels or channels, and taps. Here they
are taken apart again, into the digits of a mixed-radix number.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from snuggrad.core.index import (
    Division,
    Size,
    Var,
    counter,
    exact_quotient,
    high,
    is_nonnegative,
    reach,
    recombined,
    stride_along,
    substitute,
    terms_of,
    variables,
)
from snuggrad.core.shapes import flatten
from snuggrad.fusion.kernel import Kernel, Load, Rows, indices_of
from snuggrad.generators.config import length_of
from snuggrad.generators.reduce.common import rounds_of
from snuggrad.loops.ir import lane

MAX_COLUMNS = 4096
MAX_MARGIN = 32  # positions at an end of an axis that are searched for the end of the padding


@dataclass(frozen=True)
class Digits:
    """The axes that `outer` and `column` stand for, from the slowest to the fastest."""

    outer: tuple[Var, ...]
    column: tuple[Var, ...]
    loads: tuple[Load, ...]  # those of the reduction, in terms of digits. The largest is first.

    @functools.cached_property
    def tested(self) -> frozenset[Var]:
        """What padding depends on."""
        return frozenset(x for load in self.loads for test in load.valid for x in variables(test))

    def inner(self, digit: Var) -> range | None:
        """The positions on `digit` whose windows meet no padding, if those are most but not all."""
        tests = [x for load in self.loads for x in load.valid if digit in variables(x)]
        if not (tests and isinstance(digit.extent, int)):
            return None

        def is_inner(position: int) -> bool:
            return all(is_nonnegative(substitute(x, {digit: position})) for x in tests)

        ends = range(min(digit.extent // 4, MAX_MARGIN) + 1)
        first = next((n for n in ends if is_inner(n)), None)
        last = next((digit.extent - n for n in ends if is_inner(digit.extent - 1 - n)), None)
        if first is None or last is None or last - first == digit.extent:
            return None
        return range(first, last)

    def slides(self, along: Var, height: int) -> tuple[Var, int] | None:
        """A tap at which neighbours in a tile read the same elements, and how many they read."""
        offset = self.loads[0].offset
        if not (isinstance(step := stride_along(offset, along), int) and step):
            return None
        for tap in self.column:
            if isinstance(own := stride_along(offset, tap), int):
                places = itertools.product(range(height), range(length_of(tap)))
                count = len({n * step + at * own for n, at in places})
                if own and count < height * length_of(tap):
                    return tap, count
        return None


def joined(digits: Sequence[Var], at: Mapping[Var, Size]) -> Size:
    return flatten([at[x] for x in digits], tuple(x.extent for x in digits))


@functools.lru_cache(maxsize=256)
def digits_of(kernel: Kernel) -> Digits | None:
    """None unless the kernel is one short reduction across rows that reads its data many times."""
    anchor = kernel.anchor
    if not isinstance(anchor, Rows) or kernel.lookups or anchor.row.high < 1:
        return None
    rounds, columns = rounds_of(kernel), anchor.column.extent
    if [*map(len, rounds)] != [1] or not (isinstance(columns, int) and 1 < columns <= MAX_COLUMNS):
        return None
    if any(anchor.column in variables(store.offset) for store in kernel.stores):
        return None
    (reduction,) = rounds[0].values()
    loads = [x for x in kernel.loads(reduction.argument) if anchor.column in variables(x.offset)]
    loads.sort(key=lambda x: (anchor.outer not in variables(x.offset), -_size(kernel, x)))
    if not loads or anchor.outer not in variables(loads[0].offset):
        return None
    if 2 * _size(kernel, loads[0]) > kernel.points:
        return None
    if not all(_is_near(load.offset, anchor.row) for load in loads):
        return None
    indices = [
        x for ref in kernel.needed_by(reduction.argument) for x in indices_of(kernel.values[ref])
    ]
    outer, column = (_split(axis, indices) for axis in (anchor.outer, anchor.column))
    at = {
        axis: joined(own, {x: x + 0 for x in own})
        for axis, own in [(anchor.outer, outer), (anchor.column, column)]
    }

    def in_digits(index: Size) -> Size:
        return recombined(substitute(index, at))

    return Digits(
        outer,
        column,
        tuple(
            replace(x, offset=in_digits(x.offset), valid=(*map(in_digits, x.valid),)) for x in loads
        ),
    )


def _is_near(offset: Size, row: Var) -> bool:
    """Whether a vector of rows reads from at most two vectors, and so needs no gather."""
    run, own = counter("run", row.high // 8 + 1), lane(8)
    spread = substitute(offset, {row: run * 8 + own}) - substitute(offset, {row: run * 8})
    return variables(spread) <= variables(own) and reach(spread) < 16


def _size(kernel: Kernel, load: Load) -> int:
    return high(kernel.operands[load.operand].size)


def _split(axis: Var, indices: Iterable[Size]) -> tuple[Var, ...]:
    """Digits that end wherever the indices divide the axis, as far as those divide one another."""
    indices, unit, extents = list(indices), 1, list[Size]()
    while True:
        rest = counter("rest", exact_quotient(axis.extent, unit) or 1)
        moved = (substitute(x, {axis: rest * unit + counter("low", unit)}) for x in indices)
        found = {d for x in moved for d in first_divisors(x, rest) if d > 1}
        steps = [d for d in sorted(found) if exact_quotient(rest.extent, d) not in (None, 1)]
        extents.append(steps[0] if steps else rest.extent)
        if not steps:
            return tuple(counter(f"{axis.name}{n}", x) for n, x in enumerate(extents[::-1]))
        unit *= steps[0]


def first_divisors(index: Size, axis: Var) -> Iterator[int]:
    """Those that apply to `axis` first, before any other division."""
    for atom in (x for atoms, _ in terms_of(index) for x in atoms if isinstance(x, Division)):
        if inner := list(first_divisors(atom.numerator, axis)):
            yield from inner
        elif axis in atom.variables and isinstance(atom.divisor, int):
            yield atom.divisor
