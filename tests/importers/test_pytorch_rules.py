"""What PyTorch's samples do not reach: whole domains, distributions, and sizes under `jit`."""

import numpy as np
import pytest

import snuggrad as sg

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

pytestmark = pytest.mark.peers
SIZES = np.concatenate([np.geomspace(1e-20, 1e6, 105), np.linspace(0, 12, 97), [np.inf, np.nan]])
FRACTIONS = np.concatenate([np.geomspace(1e-30, 1, 91), 1 - np.geomspace(1e-7, 1, 50), [1.5]])
SPECIAL = {
    **dict.fromkeys(["gammaln", "digamma", "erfc", "erfcx", "log_ndtr", "i0e", "i1e"], SIZES),
    **dict.fromkeys(["erfinv", "ndtri"], FRACTIONS),
}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, xs):
        return self.function(*xs)


def imported(function, *examples, **options):
    model = sg.from_torch(Model(function), (examples,), **options)
    return lambda *xs: model(xs)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-10)])
def test_special_functions_over_their_domains(dtype, tolerance):
    def call(*xs):
        return [getattr(torch.special, name)(x) for name, x in zip(SPECIAL, xs, strict=True)]

    points = [np.concatenate([x, -x]).astype(dtype) for x in SPECIAL.values()]
    results = imported(call, *points, device="reference")(
        *(sg.asarray(x, device="reference") for x in points)
    )
    exact = call(*(torch.tensor(x).double() for x in points))
    for name, ours, theirs in zip(SPECIAL, results, exact, strict=True):
        has_roots = name in ("gammaln", "digamma", "ndtri")
        least = tolerance / 10 if has_roots else np.finfo(dtype).tiny
        expected = theirs.to(getattr(torch, dtype.__name__))
        np.testing.assert_allclose(ours.numpy(), expected, tolerance, least, err_msg=name)


def test_draws_have_pytorchs_distributions():
    count, weights = 4000, torch.tensor([1.0, 0, 5, 2])

    def draws(x):
        return [
            x.clone().uniform_(-1, 3),
            x.clone().normal_(2, 3),
            x.clone().log_normal_(1, 0.5),
            x.clone().exponential_(3),
            x.clone().geometric_(0.3),
            x.clone().cauchy_(1, 2),
            torch.normal(x, 2.0),
            torch.randint(3, 9, x.shape),
            torch.randperm(count),
            torch.multinomial(weights, count, replacement=True),
            torch.multinomial(weights.expand(count, 4), 2)[:, 1],
            F.rrelu(-x, 0.1, 0.6, training=True),
            F.dropout(x, 0.3),
            F.alpha_dropout(x, 0.3, training=True),
            F.gumbel_softmax(x.view(-1, 2))[:, 0],
        ]

    sg.random.seed(0)
    torch.manual_seed(0)
    x = torch.ones(count)
    results = imported(draws, x, device="reference")(sg.ones(count, device="reference"))
    for n, pair in enumerate(zip(results, draws(x), strict=True)):
        a, b = (np.sort(y.numpy().round(5)) for y in pair)
        gaps = np.searchsorted(a, b, "right") - np.searchsorted(b, b, "right")
        assert abs(gaps).max() < 0.06 * len(b), n  # Kolmogorov and Smirnov's distance


def test_bounded_selections_run_under_jit(fast_device):
    def loss(x, labels):
        is_label = labels >= 0
        frames = torch.full(labels.shape[:1], x.shape[0])
        logs = x.log_softmax(-1)
        ctc = F.ctc_loss(logs, labels.masked_select(is_label), frames, is_label.sum(1))
        spread = (
            x[0]
            .masked_scatter(is_label, x[1])
            .repeat_interleave(torch.tensor([3, 0]), 0, output_size=3)
        )
        windows = x.sin().as_strided((2, 4), (3, 2), 1) * x.unfold(0, 2, 2).sum()
        return ctc + spread.square().sum() + windows.sum()

    class Loss(torch.nn.Module):
        def forward(self, x, labels):
            return loss(x, labels)

    x, labels = torch.randn(7, 2, 3, requires_grad=True), torch.tensor([[1, 1, 2], [2, -1, -1]])
    dynamic = {"x": {0: sg.Dim("frames", min=4, max=16)}}
    model = sg.from_torch(Loss(), (x, labels), dynamic=dynamic)
    step = sg.jit(lambda x, labels: sg.value_and_grad(model)(x, labels), dynamic=dynamic)
    for rows in (x, x[:5].detach().requires_grad_()):
        value, gradient = step(sg.asarray(rows.detach().numpy()), sg.asarray(labels.numpy()))
        (expected := loss(rows, labels)).backward()
        assert value.item() == pytest.approx(expected.item(), rel=1e-4)
        np.testing.assert_allclose(gradient.numpy(), rows.grad, 1e-4, 1e-4)


def test_calls_that_have_no_fixed_samples():
    volume = torch.randn(1, 2, 7, 6, 8)

    def call(x, n):
        return [
            n.bincount(minlength=3),
            n.bincount(x),
            n.gcd(n.flip(0)) + n.lcm(n + 2),
            (n << 2) + (n >> n.flip(0)),
            x.view(torch.int32),
            x.view(torch.uint8),
            x.view(torch.int64),
            x.scatter(0, n % 4, x, reduce="multiply"),
            *F.fractional_max_pool2d(
                volume[0, :, 0], 2, (3, 4), None, True, x[:4].sigmoid().view(1, 2, 2)
            )[1:],
            *F.fractional_max_pool3d(volume, 2, (3, 2, 4), None, True, x.sigmoid().view(1, 2, 3))[
                1:
            ],
        ]

    x, n = torch.randn(6), torch.tensor([12, 0, 9, 3, 3, 8])
    results = imported(call, x, n, device="reference")(
        *(sg.asarray(y.numpy(), device="reference") for y in (x, n))
    )
    for ours, theirs in zip(results, call(x, n), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)
