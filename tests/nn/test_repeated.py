"""`Repeated` trains as the same layers in a `Sequential` do, with the kernels of one."""

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn, optim


def layers(count):
    sg.random.seed(0)
    shared = nn.Linear(4, 4)
    return [
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Tanh(), shared)
        for _ in range(count)
    ]


def trained(model):
    optimizer, x = optim.SGD(model.parameters(), lr=0.1), sg.asarray(sample(16, 4))

    @sg.jit
    def step():
        optimizer.zero_grad()
        (loss := (model(x) ** 2).mean()).backward()
        optimizer.step()
        return loss

    return [step().item() for _ in range(3)], step


def test_it_trains_like_a_sequential_and_depth_adds_no_kernels():
    with sg.config(device="reference"):
        expected, _ = trained(plain := nn.Sequential(*layers(3)))
    losses, _ = trained(model := nn.Repeated(layers(3)))
    assert_close(losses, expected, 1e-4)
    for name, x in model.layer.state_dict().items():
        each = [layer.state_dict()[name].numpy() for layer in plain]
        assert_close(x, each[0] if name.startswith("4.") else np.stack(each), 1e-3, scale=1)
    with sg.config(device="reference"):
        expected = plain.eval()(sg.asarray(sample(2, 4)))
        kernels = [len(trained(nn.Repeated(layers(n)))[1].plan().kernels) for n in (10, 40)]
    assert_close(model.eval()(sg.asarray(sample(2, 4))).detach(), expected.detach(), 1e-3)
    assert kernels[0] == kernels[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [],
        lambda: [nn.Linear(2, 2), nn.Linear(2, 2, bias=False)],
        lambda: [nn.Dropout(0.1), nn.Dropout(0.2)],
        lambda: [nn.Tanh(), nn.ReLU()],
        lambda: [tied := nn.Linear(2, 2), tied, nn.Linear(2, 2)],
    ],
)
def test_layers_that_differ_are_refused(make):
    with pytest.raises(sg.SnuggradError, match=r"at least one|differs|share"):
        nn.Repeated(make())
