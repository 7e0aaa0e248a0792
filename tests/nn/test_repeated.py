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


class Layer(nn.Module):
    def __init__(self, offset=1.0):
        self.linear, self.offsets = nn.Linear(4, 4), np.full(4, offset, np.float32)

    def forward(self, x):
        return self.linear(x + self.offsets + sum(p.mean() for p in self.parameters()))


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_layer_may_list_its_parameters_hold_arrays_and_run_under_autocast(is_mixed):
    with sg.config(device="reference"), sg.autocast(enabled=is_mixed), sg.no_grad():
        own, x = [Layer(), Layer()], sg.asarray(sample(2, 4))
        assert_close(nn.Repeated(own)(x), nn.Sequential(*own)(x))


def test_a_layer_may_widen_its_input_under_autocast():
    with sg.config(device="reference"), sg.autocast(), sg.no_grad():
        own = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(2)]
        x = sg.asarray(sample(2, 4, dtype=sg.bfloat16))
        assert_close(nn.Repeated(own)(x), nn.Sequential(*own)(x))


def test_a_buffer_that_is_assigned_anew_is_not_lost_in_silence():
    class Counting(nn.Module):
        def __init__(self):
            self.register_buffer("count", sg.zeros(()))

        def forward(self, x):
            self.count = self.count + 1
            return x

    with pytest.raises(sg.SnuggradError, match="new tensor to count"):
        nn.Repeated([Counting(), Counting()])(sg.ones(2))
    module = Counting()
    with pytest.raises(sg.SnuggradError, match="new tensor to count"):
        nn.utils.functional_call(module, {"count": sg.ones(())}, sg.ones(2))
    assert module.count.item() == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: [],
        lambda: [nn.Linear(2, 2), nn.Linear(2, 2, bias=False)],
        lambda: [nn.Dropout(0.1), nn.Dropout(0.2)],
        lambda: [nn.Tanh(), nn.ReLU()],
        lambda: [Layer(1.0), Layer(2.0)],
        lambda: [tied := nn.Linear(2, 2), tied, nn.Linear(2, 2)],
    ],
)
def test_layers_that_differ_are_refused(make):
    with pytest.raises(sg.SnuggradError, match=r"at least one|differs|share"):
        nn.Repeated(make())
