"""Index expressions simplify without changing their value, and their bounds hold."""

import itertools
import operator
import pickle

import hypothesis
from hypothesis import strategies

from snuggrad.core import index
from snuggrad.core.index import counter, evaluate, high, is_nonnegative, low, recombined, symbol

N = symbol("n", 1, 4)
ROW, COLUMN = counter("row", 6), counter("column", N + 1)
POINTS = [
    {N: n, ROW: row, COLUMN: column}
    for n, row in itertools.product(range(1, 5), range(6))
    for column in range(n + 1)
]

# Each is an expression beside its values at all the points, worked out with plain integers.
FLAT = ROW * (N + 1) + COLUMN
LEAVES = strategies.sampled_from([N, ROW, COLUMN, FLAT]) | strategies.integers(-9, 12)
DIVISORS = strategies.sampled_from([2, 3, 4, 6, 12, N, N + 1, 2 * N + 2])


def leaf(size):
    return size, [evaluate(size, point) for point in POINTS]


def combined(function, a, b):
    plain = min if function is index.minimum else function
    return function(a[0], b[0]), list(map(plain, a[1], b[1]))


def extended(parts):
    ring = strategies.sampled_from([operator.add, operator.sub, operator.mul, index.minimum])
    division = strategies.sampled_from([operator.floordiv, operator.mod])
    return strategies.builds(combined, ring, parts, parts) | strategies.builds(
        combined, division, parts, DIVISORS.map(leaf)
    )


@hypothesis.settings(max_examples=600)
@hypothesis.given(strategies.recursive(LEAVES.map(leaf), extended, max_leaves=8))
def test_simplifying_keeps_values_and_bounds(pair):
    size, values = pair
    assert leaf(size)[1] == leaf(recombined(size))[1] == values
    assert low(size) <= min(values) <= max(values) <= high(size)
    assert not is_nonnegative(size) or min(values) >= 0
    assert pickle.loads(pickle.dumps(size)) == size


def test_a_flat_offset_comes_apart_again():
    assert index.divide(FLAT, N + 1) == (ROW, COLUMN)
    assert index.divide(FLAT, 3 * (N + 1)) == (ROW // 3, ROW % 3 * (N + 1) + COLUMN)
    assert (ROW * 8 + COLUMN) % 16 == ROW % 2 * 8 + COLUMN
    assert recombined(ROW // 4 * 8 + ROW % 4 * 2) == ROW * 2
