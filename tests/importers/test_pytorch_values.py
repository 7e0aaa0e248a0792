"""Imported models whose Python reads values, or brings its own gradients."""

import numpy as np
import pytest
from helpers import assert_close

import snuggrad as sg

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.peers
F = torch.nn.functional
LABELS = [2, -1, 0, 1], [-1, -1, -1, -1], [1, 1, 2, 0]


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.has_seen = function, False
        self.w = torch.nn.Parameter(torch.tensor([2.0, -0.5, 1.0]))

    def forward(self, x, y):
        return self.function(self, x, y)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, bound):
        context.save_for_backward(x, w)
        context.bound, context.sign = bound, x.sign()
        context.mark_non_differentiable(rounded := x.round())
        return x * w, x.sum(1), rounded

    @staticmethod
    def backward(context, g, h, _):
        _, w = context.saved_tensors
        return (g * w + h[:, None]).clamp(-context.bound, context.bound), g * context.sign, None


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda context, inputs, result: None)
    backward = staticmethod(lambda context, g: Reversed.apply(-g))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda context, g: g * 5)


class Thrifty(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.x = x.detach()
        return x.exp()

    backward = staticmethod(lambda context, g: context.x.exp_().mul_(g))


def functions(m, x, y, reverse=Reversed.apply):
    a, b, c = Clipped.apply(x, reverse(m.w), 0.7)
    Doubled.apply(z := x * m.w)
    again = torch.utils.checkpoint.checkpoint(torch.sin, z, use_reentrant=True)
    return a * c + b[:, None] + again + Thrifty.apply(own := x + 1) / 9 + own


def branches(m, x, y):
    x = x * m.w
    if y.min() < 0:
        x = x.sin() if (y >= 0).sum().item() > 1 else x + m.w
    return x * 2


def constants(m, x, y):
    sizes = torch.zeros(2, dtype=torch.int64)
    sizes[1:] += torch.arange(4).max()
    is_dropped = torch.rand([]) < 0.0
    return x if is_dropped else x[: sizes.tolist()[1]] * m.w * y.max().item()


def selected(m, x, y):
    rows = (y >= 0).nonzero()
    if not rows.size(0):
        return x * m.w
    logits = (x * m.w).gather(0, rows.expand(rows.size(0), 3))
    loss = F.cross_entropy(logits, y[y >= 0]) + (x[x > 0].log() * m.w[0]).mean()
    z = x.index_add(0, rows[:, 0], logits.softmax(1))
    z[y > 0] = x[y > 0] * m.w
    return z * loss


def maybe_none_selected(m, x, y):
    roots = (x[y == 0].abs() * y[0]).sqrt() * m.w[0]
    looked_up = F.embedding(y[y >= 0], x * m.w)
    error = F.mse_loss((x * m.w)[y != 0], x[y != 0])
    return roots.sum() + looked_up.sum() / max(looked_up.shape[0], 1) + error


def last_of_each_group(m, x, y):
    is_end = torch.stack([y < 9, y > 0, y <= 0], 1)
    torch._check(torch.unique_consecutive(is_end.sum(1)).numel() == 1)
    rows = (x[..., None] * m.w)[is_end, :]
    return rows.view(4, -1, 3)[:, -1] * torch.unique_consecutive(y).sum()


def assigned(m, x, y):
    m.w.data = m.w.data.clamp(-1, 1) * 0.9
    z = x * m.w
    z.data = z.data.round()
    return z * z


@pytest.mark.parametrize(
    "function",
    [functions, branches, constants, selected, maybe_none_selected, last_of_each_group, assigned],
)
def test_results_and_gradients_match_for_all_values(function, capfd):
    peer = Model(function)
    model = sg.from_torch(peer, device="reference")

    def step(x, y):
        (result := model(x, y)).sin().sum().backward()
        return result

    jitted = sg.jit(step)
    for run, labels in [(run, labels) for labels in LABELS for run in (step, jitted)]:
        theirs, y = torch.randn(4, 3, generator=torch.manual_seed(0)), torch.tensor(labels)
        ours = sg.asarray(theirs.numpy(), device="reference", requires_grad=True)
        model.zero_grad(), peer.zero_grad()
        (expected := peer(theirs.requires_grad_(), y)).sin().sum().backward()
        assert_close(run(ours, sg.asarray(labels, device="reference")), expected.detach(), 1e-4)
        assert_close(ours.grad, theirs.grad, 1e-4)
        assert_close(model.w.grad, peer.w.grad, 1e-4)
    assert capfd.readouterr() == ("", "")


def test_checks_of_values_raise_when_the_model_runs():
    def checking(m, x, y):
        if y.max() >= 3:
            raise ValueError(f"The label {y.max()} is too large.")
        with torch.no_grad():
            assert x.isfinite().all(), "Not finite."
        if y.min() < 0 and x.sum() > 0:
            raise ValueError("Both at once.")
        return x * m.w

    model = sg.from_torch(Model(checking))
    optimizer = sg.optim.SGD(model.parameters(), 0.1)

    @sg.jit
    def step(x, y):
        (loss := model(x, y).sum()).backward()
        optimizer.step()
        return loss

    predict, x = sg.jit(model.forward), np.ones(3, np.float32)
    for given, label, message in (x, 3, "too large"), (x * np.inf, 0, "finite"), (x, -1, "Both"):
        for run in model, predict, step:
            with pytest.raises(sg.SnuggradError, match=message):
                run(given, np.array([label])).numpy()
    assert step(-x, np.array([-1])).item() == -2.5


def test_a_mean_of_halves_counts_more_rows_than_they_can():
    model = sg.from_torch(Model(lambda m, x, y: x[x > 0].mean()), device="reference")
    assert sg.jit(model.forward)(sg.ones(70_000, dtype=sg.float16, device="reference"), 0) == 1


def test_an_argument_is_written():
    model = sg.from_torch(Model(lambda m, x, y: x.add_(y) * 2))
    x = sg.ones(2)
    assert sg.jit(model.forward)(x, sg.ones(2)).tolist() == [4, 4]
    assert (model(x, 1).tolist(), x.tolist()) == ([6, 6], [3, 3])
    assert (model(x := torch.ones(2), 1).tolist(), x.tolist()) == ([4, 4], [2, 2])


def loop(m, x, y):
    while x.sum() > 1:
        x = x / 2
    return x


def latching(m, x, y):
    if y.any():
        m.has_seen = True
    return x * m.has_seen


class Recomputed(torch.autograd.Function):
    forward = staticmethod(lambda context, x, m: setattr(context, "m", m) or x * m.w)

    @staticmethod
    def backward(context, g):
        with torch.enable_grad():
            (context.m.w * 2).backward(g)
        return g, None


class Learning(Recomputed):
    backward = staticmethod(lambda context, g: (context.m.w.sub_(g) * g, None))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (latching, "sets self.has_seen depending on"),
        (lambda m, x, y: Recomputed.apply(x, m), "a call of backward"),
        (lambda m, x, y: Learning.apply(x, m), "a backward that writes"),
        (lambda m, x, y: F.layer_norm(z := x[x > 0], z.shape).sum(), "layer_norm cannot take"),
        (
            lambda m, x, y: sum(x[n] for n in range(y.max())),
            r"py:\d+, in .*range\(y.max.*\n.*values",
        ),
        (lambda m, x, y: x.numpy(), "as NumPy does"),
        (lambda m, x, y: x if y.any() else x.sum(), "other shapes or types"),
        (lambda m, x, y: x[x > 0].sort().values.sum(), "sort cannot take"),
        (lambda m, x, y: x[x > 0], "returns a tensor whose length"),
        (loop, "more than 8 ways"),
    ],
)
def test_a_failure_is_told_in_a_few_lines(function, message, capfd):
    with pytest.raises(sg.SnuggradError, match=message) as error:
        sg.jit(sg.from_torch(Model(function)).forward)(sg.ones(3), sg.arange(3))
    assert str(error.value).count("\n") < 4 and capfd.readouterr() == ("", "")
