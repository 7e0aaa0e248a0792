from collections import OrderedDict

from hypothesis import given
from hypothesis import strategies as st

from snuggrad.core.lru import Lru


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5))))
def test_the_longest_unused_entry_goes_first(steps):
    cache, model = Lru(3), OrderedDict()
    for value, (is_put, key) in enumerate(steps):
        if is_put:
            model[key] = cache.put(key, value)
        else:
            assert cache.get(key) == model.get(key)
        if key in model:
            model.move_to_end(key)
        if len(model) > 3:
            model.popitem(last=False)
    assert [cache.get(key) for key in range(6)] == [model.get(key) for key in range(6)]


def test_a_copy_keeps_its_own_order():
    cache = Lru(2)
    cache.put("old", 1)
    cache.put("new", 2)
    cache.copy().get("old")
    cache.put("third", 3)
    assert (cache.get("old"), cache.get("new")) == (None, 2)
