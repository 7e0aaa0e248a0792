"""Imported operators have PyTorch's values, gradients and checks, also at singular points."""

import functools
import itertools
import operator

import numpy as np
import pytest

import snuggrad as sg

torch = pytest.importorskip("torch")
from torch_operators import CALLS, LOOKUPS  # noqa: E402

pytestmark = pytest.mark.peers
POINTS = {
    "zeros": [0],
    "constant rows": [0.7],
    "bounds and ties": [0, 1, -1, 0.5, -0.5, 2, 3, -3, 6],
    "saturation": [0, 1, 20, -20, 100, -100],
    "huge": [0, 1, 1e30, -1e30],
    "infinities": [0, 1, -2, np.inf, -np.inf],
    "masked rows": [-np.inf],
}
# With huge or infinite terms, a sum or a product depends on its order, and on its accumulator.
ACCUMULATING = {"std", "var", "products", "products of vectors", "addr", "sum"}
ACCUMULATING |= {"mean", "nansum", "conv_transpose3d", "layer norm", "adaptive pools", "distances"}
ACCUMULATING |= {
    "3-D average pools",
    "diagonal",
    "scatter_reduce prod False",
    "scatter_reduce prod True",
}


class Calls(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, operands):
        return [f(*xs) for f, xs in zip(self.functions, operands, strict=True)]


def imported(functions, operands):
    return sg.from_torch(Calls(list(functions)), (operands,), device="reference")


@functools.cache
def all_calls():
    return imported(CALLS.values(), [[torch.ones(4, 6), torch.ones(4, 6)] for _ in CALLS])


def difference(ours, theirs):
    """Only where PyTorch gives a number. Which of inf and NaN it gives varies with its kernel."""
    ours, theirs = np.asarray(ours), theirs.detach().numpy() + 0
    wrong = np.isfinite(theirs) & ~np.isclose(ours, theirs, 1e-3, 1e-3)
    return f"{ours[wrong][:3]} for {theirs[wrong][:3]}" if wrong.any() else None


@pytest.mark.parametrize("points", POINTS)
def test_values_and_gradients(points):
    random = np.random.default_rng(0)
    arrays = random.choice(POINTS[points], (2, 4, 6)).astype(np.float32)
    inputs = [
        [sg.asarray(x, device="reference", requires_grad=True) for x in arrays] for _ in CALLS
    ]
    faults = []
    for (name, call), ours, result in zip(CALLS.items(), inputs, all_calls()(inputs), strict=True):
        if name in ACCUMULATING and points in ("huge", "infinities"):
            continue
        if (name, points) == ("padded max pool", "masked rows"):  # as docs/torch_operators.md says
            continue
        theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
        expected = call(*theirs)
        weights = random.uniform(0.5, 1.5, expected.shape).astype(np.float32)
        expected.backward(torch.tensor(weights))
        result.backward(sg.asarray(weights, device="reference"))
        pairs = {"value": (result, expected)} | {
            f"gradient {n}": (np.zeros(a.shape) if a.grad is None else a.grad, b.grad)
            for n, (a, b) in enumerate(zip(ours, theirs, strict=True))
            if b.grad is not None
        }
        faults += [f"{name}, {k}: {text}" for k, x in pairs.items() if (text := difference(*x))]
    assert not faults, "\n".join(faults)


def test_the_rules_of_our_own_compile(fast_device):
    names = "fmod", "scatter", "index_copy", "binary_cross_entropy", "amax over two axes"
    names += "conv_transpose3d", "xlogy"
    peer = Calls([CALLS[name] for name in names])
    theirs = [(torch.rand(4, 6) + 1).requires_grad_() for _ in range(2)]
    ours = [sg.asarray(x.detach().numpy(), requires_grad=True) for x in theirs]
    model = sg.from_torch(peer, ([theirs] * len(names),))

    def step(model, operands):
        loss = sum((y * y).mean() for y in model([operands] * len(names)))
        loss.backward()
        return loss

    assert not difference(sg.jit(lambda: step(model, ours))(), step(peer, theirs))
    assert not any(difference(a.grad, b.grad) for a, b in zip(ours, theirs, strict=True))


@functools.cache
def all_lookups():
    return imported(LOOKUPS.values(), [[torch.ones(4, 6), torch.arange(4)] for _ in LOOKUPS])


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_raises(name):
    x, good, call = torch.randn(4, 6), torch.tensor([0, 5, 2, 3]), LOOKUPS[name]

    def run(index):
        operands = [[x.numpy(), (index if n == name else good).numpy()] for n in LOOKUPS]
        with sg.config(device="reference"):
            return all_lookups()(operands)[[*LOOKUPS].index(name)].numpy()

    assert not difference(run(good), call(x, good))
    for bad in torch.tensor([[0, 1, -1, 3], [0, 6, 2, 3]]):
        with pytest.raises((RuntimeError, IndexError)):
            call(x, bad)
        with pytest.raises(sg.SnuggradError, match="out of range"):
            run(bad)


def test_promotion():
    functions = operator.ge, operator.eq, operator.add, operator.mul, operator.truediv
    functions += torch.maximum, torch.remainder, lambda a, b: torch.where(a > 1, a, b)
    vector = torch.tensor([0.1, 3, 100.1], dtype=torch.float64)
    pairs = [
        (vector.half(), torch.tensor(0.1)),
        (vector.float(), torch.tensor(0.1, dtype=torch.float64)),
        (vector.to(torch.uint8), torch.tensor(259)),
        (torch.tensor([2049, 3]), torch.tensor(2048.0).half()),
        (torch.tensor([2**24 + 1, 3]), torch.tensor([2.0**24, 3])),
    ]
    cases = [*itertools.product(functions, pairs + [pair[::-1] for pair in pairs[:1]])]
    model = imported([f for f, _ in cases], [pair for _, pair in cases])
    results = model([[sg.asarray(x.numpy(), device="reference") for x in xs] for _, xs in cases])
    for (function, pair), result in zip(cases, results, strict=True):
        expected = function(*pair).numpy()
        np.testing.assert_array_equal(result.numpy(), expected, f"{function} {pair}", strict=True)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_write_to_buffers_that_share_memory(is_tied):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("part", self.whole if is_tied else self.whole[:2])

        def forward(self, x):
            self.whole.add_(1)
            return x * self.part.sum()

    with pytest.raises(sg.SnuggradError, match="shares its memory with"):
        sg.from_torch(Model(), (torch.ones(()),))
