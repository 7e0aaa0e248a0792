"""A replay remembers where its many weights lie, and notices each way in which one can move."""

import gc
import weakref

import numpy as np
import pytest

import snuggrad as sg
from snuggrad.engine.realize import buffer_of
from snuggrad.frontend.jit.trace import MANY_TENSORS
from snuggrad.runtime.offloaded import bring_back, move_out

SIZE = 1 << 15


@sg.jit
def add_one(x):
    x += 1


def assigned(weights, folder):
    weights[3][...] = sg.asarray(np.full(SIZE, 9, np.float32))
    sg.realize(weights[3])


def its_twin_is_written(weights, folder):
    add_one(twin := weights[3].detach())
    return twin


def written_beside_a_twin(weights, folder):
    twin = weights[3].detach()
    add_one(weights[3])
    return twin


def moved_out_and_back(weights, folder):
    move_out(buffer := buffer_of(weights[3]._node), None, folder)
    sg.realize(in_its_place := sg.asarray(np.full(SIZE, -1, np.float32)))
    bring_back(buffer)
    return in_its_place


@pytest.fixture(params=[(SIZE,), (2, SIZE // 2)], ids=["plain", "reshaped"])
def weights(request):
    stored = (sg.asarray(np.full(request.param, n, np.float32)) for n in range(MANY_TENSORS))
    return [x.reshape(SIZE) for x in stored]


@pytest.mark.parametrize(
    "change", [assigned, its_twin_is_written, written_beside_a_twin, moved_out_and_back]
)
def test_a_weight_that_moves_is_found(weights, change, tmp_path):
    total = sg.jit(lambda x: sum(weights, x))
    first, second = (sg.asarray(np.full(SIZE, x, np.float32)) for x in (0, 100))
    assert [total(x)[0].item() for x in (first, second, first)] == [120, 220, 120]
    _kept = change(weights, tmp_path)
    assert total(first)[0].item() == sum(x.numpy()[0] for x in weights)


def test_a_replaced_weight_is_freed(weights):
    total = sg.jit(lambda: sum(weights))
    total(), total()
    old = weakref.ref(buffer_of(weights[3]._node))
    assigned(weights, None)
    gc.collect()
    assert old() is None
