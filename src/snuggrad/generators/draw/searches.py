"""The searches that sampling is made of. Each round sums over a row, and settles two bits."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from snuggrad.core.dtypes import float32, int32, int64
from snuggrad.core.index import ceil_divide, high, minimum
from snuggrad.core.operators import Op
from snuggrad.generators.draw.row import Item, Items, Row
from snuggrad.loops.builder import Builder, Operand
from snuggrad.loops.ir import Value

LOWEST = float(np.finfo(np.float32).min)
TINY = float(np.finfo(np.float32).smallest_normal)  # a goal that any weight reaches, but not none
DIGITS, COARSE_DIGITS = 16, 9  # of a float32 in base 4, and of a bound


@dataclass(frozen=True)
class Threshold:
    score: Value
    above: Value  # the weight of the items with a larger score


def threshold(
    row: Row, items: Items, least: Value, goal: Value, is_wanted: Value, is_coarse: bool = False
) -> Threshold:
    """The largest score from `least` up at which the weight of all that reach it reaches `goal`.

    A rounded sum in a fixed order still grows with each term, so the result is an item's score.
    A coarse search ends early, a little below that. One that is not wanted reads nothing.
    """
    code, goal = row.code, larger(row.code, goal, TINY)
    start, end = _ordinal(code, least), code.add(_ordinal(code, row.top), 1)
    skipped = DIGITS - COARSE_DIGITS if is_coarse else 0
    # There is always one round, since PoCL miscompiles a barrier in a loop that may be empty.
    span, digits = code.select(is_wanted, code.subtract(end, start), 0), code.register(0, int32)
    with code.loop(DIGITS, start=skipped + 1) as digit:
        is_longer = code.less(_power_of_four(code, code.position(digit)), span)
        code.assign(digits, code.add(code.read(digits), code.convert(is_longer, int32)))
    more_rounds = code.bind(code.read(digits), DIGITS)
    turns = code.select(is_wanted, code.position(items.stop), 0)
    items = replace(items, stop=code.bind(turns, high(items.stop) + 1))
    reached, above = code.register(start, int64), code.register(0, float32)
    with code.loop(more_rounds + 1) as done:
        step = _power_of_four(code, code.position(skipped + more_rounds - done))
        steps = (code.add(code.read(reached), code.multiply(step, n)) for n in (1, 2, 3))
        pivots = [smaller(code, x, end) for x in steps]
        masses = row.masses(items, [_from_ordinal(code, x) for x in pivots])
        for pivot, mass in zip(pivots, masses, strict=True):
            is_short = code.less(mass, goal)
            code.assign(reached, code.select(is_short, code.read(reached), pivot))
            code.assign(above, larger(code, code.select(is_short, mass, 0), code.read(above)))
    return Threshold(_from_ordinal(code, code.read(reached)), code.read(above))


def column_at(row: Row, first: Value, last: Value, goal: Value) -> Value:
    """The column at which the running weight of the scores from `first` to `last` reaches `goal`.

    If rounding leaves them all short of it, that is the last that has a weight. With none it is -1.
    """
    code, items = row.code, row.weights()
    places = high(items.stop) * row.width
    rounds = max(-(-(places - 1).bit_length() // 2), 1)
    start, left = code.register(0, int32), code.register(larger(code, goal, TINY), float32)
    is_found = code.register(False, code.less(first, last).dtype)
    with code.loop(rounds) as done:
        step = code.convert(_power_of_four(code, code.position(rounds - 1 - done)), int32)
        borders = [code.add(code.read(start), code.multiply(step, n)) for n in range(5)]

        def quarters(item: Item) -> list[Value]:
            is_kept = _is_within(code, item.score, first, last, Op.LESS_EQUAL)
            weight = code.select(is_kept, item.weight, 0)
            pairs = itertools.pairwise(borders)
            return [
                code.select(_is_within(code, item.place, *x, Op.LESS), weight, 0) for x in pairs
            ]

        begin, end = (code.bind(x, 2 * 4**rounds) for x in (borders[0], borders[4]))
        stop = minimum(ceil_divide(end + 0, row.width), items.stop)
        masses = row.sums(replace(items, start=begin // row.width, stop=stop), 4, quarters)
        rest = code.read(left)
        for border, mass in zip(borders, masses, strict=False):
            is_taken = code.apply(Op.AND, code.less(0, mass), code.less(0, rest))
            for register, value in ((start, border), (left, rest), (is_found, is_taken)):
                code.assign(register, code.select(is_taken, value, code.read(register)))
            rest = code.subtract(rest, mass)
    column = row.column_of(code.bind(code.read(start), places) + 0)
    return code.select(code.read(is_found), code.position(column), -1)


def larger(code: Builder, a: Value, b: Operand) -> Value:
    """`b` if `a` is NaN, as in `smaller`."""
    return code.select(code.less(b, a), a, b)


def smaller(code: Builder, a: Value, b: Operand) -> Value:
    return code.select(code.less(a, b), a, b)


def _is_within(code: Builder, x: Value, first: Value, end: Value, is_before_end: Op) -> Value:
    return code.apply(
        Op.AND, code.apply(Op.LESS_EQUAL, first, x), code.apply(is_before_end, x, end)
    )


def _power_of_four(code: Builder, exponent: Value) -> Value:
    return code.apply(Op.SHIFT_LEFT, 1, code.add(exponent, exponent))


def _ordinal(code: Builder, x: Value) -> Value:
    """Floats, numbered in their order. Both zeros are 0."""
    size = code.convert(code.apply(Op.AND, code.reinterpret(x, int32), 0x7FFFFFFF), int64)
    return code.select(code.less(x, 0), code.apply(Op.NEGATIVE, size), size)


def _from_ordinal(code: Builder, ordinal: Value) -> Value:
    ordinal = code.convert(ordinal, int32)
    negative = code.apply(Op.OR, code.apply(Op.NEGATIVE, ordinal), -0x80000000)
    return code.reinterpret(code.select(code.less(ordinal, 0), negative, ordinal), float32)
