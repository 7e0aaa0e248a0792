import pytest
from hypothesis import given
from hypothesis import strategies as st

from snuggrad.runtime.pages import PagedHeap

PAGE = 2 << 20


class Pages:
    def __init__(self, capacity):
        self.runs, self.capacity = set(), capacity
        self.heap = PagedHeap(range(7 * PAGE, 4000 * PAGE), PAGE, self.back, self.runs.remove)

    def backed(self):
        return sorted(at // PAGE for run in self.runs for at in run[::PAGE])

    def back(self, run):
        assert run.start % PAGE == run.stop % PAGE == 0 < len(run)
        if len(self.backed()) + len(run) // PAGE > self.capacity:
            raise MemoryError
        self.runs.add(run)


sizes = st.integers(1, 5 * PAGE) | st.integers(1, 8).map(lambda n: n * PAGE // 2)


@given(st.lists(st.tuples(st.booleans(), sizes), min_size=20, max_size=80))
def test_just_the_pages_under_live_allocations_are_backed_once_each(steps):
    pages, live = Pages(capacity=16), {}
    for is_free, number in steps:
        if is_free and live:
            pages.heap.free(address := list(live)[number % len(live)])
            del live[address]
        else:
            try:
                live[pages.heap.allocate(number)] = number
            except MemoryError:
                assert len(pages.backed()) + number // PAGE + 2 > pages.capacity
        under = (range(at // PAGE, (at + size - 1) // PAGE + 1) for at, size in live.items())
        assert pages.backed() == sorted(set().union(*under))


def test_weights_take_no_more_than_one_page_over_their_size():
    pages, weights = Pages(capacity=1000), [4 * 768 * n for n in (2304, 768, 3072, 3072)] * 12
    assert all(pages.heap.allocate(nbytes) % 512 == 0 for nbytes in weights)
    assert len(pages.backed()) * PAGE < sum(weights) + PAGE
    with pytest.raises(MemoryError):
        pages.heap.allocate(5000 * PAGE)
