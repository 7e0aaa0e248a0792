"""The recurrent layers, natively and imported, against PyTorch's."""

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.frontend.base.pytree import flatten

LAYERS = [
    ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("LSTM", {"proj_size": 2, "bias": False}),
    ("GRU", {"num_layers": 2, "bidirectional": True}),
    ("RNN", {"nonlinearity": "relu"}),
]


def assert_same_step(ours, theirs, *arrays):
    """The results, and the gradient of each parameter."""
    import torch

    results = [
        flatten(ours(*map(sg.asarray, arrays)))[0],
        flatten(theirs(*map(torch.tensor, arrays)))[0],
    ]
    for own in results:
        sum((x * x).sum() for x in own).backward()
    for a, b in zip(*results, strict=True):
        assert_close(a.detach(), b.detach(), 1e-4)
    for (name, a), (other, b) in zip(
        ours.named_parameters(), theirs.named_parameters(), strict=True
    ):
        assert name == other
        assert_close(a.grad, b.grad, 1e-4, scale=1)


@pytest.mark.peers
@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_layers_match_pytorch(name, options):
    torch = pytest.importorskip("torch")
    theirs = getattr(torch.nn, name)(3, 4, **options)
    with sg.config(device="reference"):
        ours = getattr(nn, name)(3, 4, **options)
        ours.load_state_dict({k: sg.asarray(x.numpy()) for k, x in theirs.state_dict().items()})
        assert_same_step(ours, theirs, sample(5, 2, 3))
        assert_same_step(ours, theirs, sample(5, 3))
        theirs.zero_grad()
        assert_same_step(sg.from_torch(theirs, (sample(5, 2, 3),)), theirs, sample(5, 2, 3))


@pytest.mark.peers
def test_an_imported_layer_and_branch_take_any_length():
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(3, 4)

        def forward(self, x):
            y = self.lstm(x)[0]
            return torch.cond(x.sum() > 0, lambda y: y * y.detach(), lambda y: y.sin(), (y,))

    theirs, dynamic = Model(), {"x": {0: sg.Dim("time", min=2, max=999)}}
    ours = sg.from_torch(theirs, (sample(5, 2, 3),), dynamic=dynamic)
    for x in np.abs(sample(9, 2, 3)), -np.abs(sample(3, 2, 3)):
        assert_same_step(ours, theirs, x)


@pytest.mark.peers
def test_an_imported_loop_follows_its_values_and_keeps_its_no_grad_block():
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 3)

        def forward(self, x):
            def step(count, y):
                return count + 1, self.linear(y).tanh()

            with torch.no_grad():
                start = self.linear(x)
                _, y = torch.while_loop(lambda n, _: n < x.sum(), step, (torch.tensor(0), start))
            return self.linear(y) * start

    with sg.config(device="reference"):
        ours = sg.from_torch(theirs := Model(), (sample(2, 3),))
        for x in np.abs(sample(2, 3)), -np.abs(sample(2, 3)):
            assert_same_step(ours, theirs, x)


def test_an_lstm_trains_on_any_length_with_one_program():
    sg.random.seed(0)
    lstm = nn.LSTM(1, 8)
    optimizer = optim.SGD(lstm.parameters(), lr=2.0)

    @sg.jit(dynamic={"x": {0: sg.Dim("time", min=1, max=5000)}})
    def step(x):
        optimizer.zero_grad()
        (loss := ((lstm(x)[0] - sg.tanh(x) / 2) ** 2).mean()).backward()
        optimizer.step()
        return loss

    first, before = step(sg.asarray(sample(50, 2, 1))).item(), sg.counters().compiles
    losses = [step(sg.asarray(sample(20 + n, 2, 1))).item() for n in range(150)]
    assert losses[-1] < first / 10
    assert np.isfinite(step(sg.asarray(sample(5000, 2, 1))).item())
    assert sg.counters().compiles == before


def test_a_sequence_may_be_taken_in_pieces():
    with sg.config(device="reference"), sg.no_grad():
        lstm, x = nn.LSTM(3, 4, 2, dropout=0.5).eval(), sg.asarray(sample(6, 2, 3))
        assert_close(lstm(x[4:], lstm(x[:4])[1])[0], lstm(x)[0][4:])
        assert not np.allclose(lstm(x)[0].numpy(), lstm.train()(x)[0].numpy())
        with pytest.raises(sg.SnuggradError, match=r"state of LSTM must be \[\(2, 2, 4\)"):
            lstm(x, (sg.zeros((1, 2, 4)),) * 2)
        with pytest.raises(sg.SnuggradError, match="end in 3"):
            lstm(x[..., :2])
