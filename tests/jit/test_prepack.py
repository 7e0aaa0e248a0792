"""Pre-packed weights: the same values, stored once, and never stale."""

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.frontend.weight_layout import packing_of
from snuggrad.runtime.registry import get_device


def network():
    sg.random.seed(0)
    layers = nn.Conv2d(4, 20, 3), nn.Conv2d(20, 20, 3, groups=20), nn.Flatten(), nn.Linear(320, 70)
    model = nn.Sequential(*layers)
    return model, sg.jit(sg.no_grad()(model.forward)), sg.asarray(sample(5, 4, 8, 8))


def test_results_and_weights_stay_and_memory_does_not_double(compiled):
    model, predict, x = network()
    expected, weights = predict(x).numpy(), [w.numpy() for w in model.parameters()]
    used = sg.memory.stats().used_bytes
    predict.prepack(x)
    for _ in range(2):
        assert_close(predict(x), expected)
    has_panels = get_device().target.capabilities.has_simd_registers
    assert [bool(packing_of(model[n].weight)) for n in (0, 1, 3)] == [True, True, has_panels]
    assert sg.memory.stats().used_bytes < used + weights[-2].nbytes / 2
    for own, before in zip(model.parameters(), weights, strict=True):
        assert np.array_equal(own.numpy(), before)
    assert_close(predict(x), expected)


@pytest.mark.parametrize("wrapper", [sg.jit, lambda step: step], ids=["jitted", "eager"])
def test_a_weight_that_is_trained_afterwards_is_read_afresh(wrapper):
    def after_training(packs):
        model, predict, x = network()
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        if packs:
            predict.prepack(x)
        before = predict(x).numpy()
        wrapper(lambda: (model(x).square().mean().backward(), optimizer.step()))()
        after = predict(x).numpy()
        assert not np.allclose(after, before)
        return after

    assert_close(after_training(packs=True), after_training(packs=False))


@pytest.mark.peers
def test_an_imported_model_is_packed_too():
    import torch

    theirs = torch.nn.Sequential(torch.nn.Conv2d(4, 20, 3), torch.nn.Linear(6, 70)).eval()
    x = torch.tensor(sample(5, 4, 8, 8))
    model = sg.from_torch(theirs, (x,))
    predict = sg.jit(sg.no_grad()(model.forward))
    predict.prepack(x.numpy())
    assert_close(predict(x.numpy()), theirs(x).detach())
    assert all(packing_of(w) for w in model.parameters() if w.ndim > 1)
