import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snuggrad.core.tlsf import Tlsf

SPACE = 1 << 14


def gaps(live):
    edges = [0, *itertools.chain(*sorted((at, at + size) for at, size in live.items())), SPACE]
    return [end - start for start, end in zip(edges[::2], edges[1::2], strict=True)]


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 3000)), min_size=30, max_size=200))
def test_ranges_never_overlap_and_holes_merge_again(steps):
    tlsf, live = Tlsf(SPACE), {}
    for is_free, number in steps:
        if is_free and live:
            start = list(live)[number % len(live)]
            hole = tlsf.free(start)
            del live[start]
            assert start in hole and len(hole) in gaps(live)
        elif (start := tlsf.allocate(number)) is None:
            assert max(gaps(live)) < number + number / 16
        else:
            assert start not in live
            live[start] = number
            assert min(gaps(live)) >= 0
    for start in live:
        tlsf.free(start)
    assert tlsf.allocate(SPACE) == 0


def test_the_smallest_bin_that_fits_is_used():
    tlsf = Tlsf()
    for start, size in [(0, 5000), (10_000, 300), (20_000, 100)]:
        tlsf.add(start, size)
    assert [tlsf.allocate(size) for size in (200, 5000, 101)] == [10_000, 0, None]


def test_a_range_is_freed_only_once():
    tlsf = Tlsf(100)
    tlsf.free(start := tlsf.allocate(10))
    with pytest.raises(KeyError):
        tlsf.free(start)
