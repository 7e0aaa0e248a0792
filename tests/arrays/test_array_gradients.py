"""The gradients of the array functions, against PyTorch's."""

import math

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg

AT = np.array([[0, 3, 3, 1, 4], [2, 2, 2, 0, 1], [4, 0, 1, 1, 3]])


def index(x):
    return sg.asarray(AT) if isinstance(x, sg.Tensor) else x.new_tensor(AT).long()


def assigned(x, key, value):
    x = x * 1
    x[key] = value
    return x


def torch_pad(mode):
    return lambda t, x, y: t.nn.functional.pad(x[None], (3, 1, 0, 2), mode)[0]


# One function of (namespace, x, y) for both libraries, or ours and then PyTorch's.
CASES = {
    "logaddexp": [lambda xp, x, y: xp.logaddexp(x * 500, y * 500)],
    "reciprocal": [lambda xp, x, y: xp.reciprocal(x + 0.25)],
    "sign": [lambda xp, x, y: xp.sign(x) * xp.positive(y)],
    "square": [lambda xp, x, y: xp.square(x) + y**3 + 2**x],
    "clip": [lambda xp, x, y: xp.clip(x, -1, 0.5) + xp.clip(y, max=x + 0.125)],
    "maximum": [lambda xp, x, y: xp.maximum(x, y)],
    "triangles": [lambda xp, x, y: xp.tril(x, 1) + xp.triu(y)],
    "roll": [lambda xp, x, y: xp.roll(x, (1, -2), (0, 1)) + xp.roll(y, 4)],
    "tile": [lambda xp, x, y: xp.tile(x, (2, 1, 2))],
    "moveaxis": [lambda xp, x, y: xp.moveaxis(xp.stack([x, y]), 0, -1)],
    "chunk": [lambda xp, x, y: xp.chunk(x, 2, 1)[1]],
    "meshgrid": [lambda xp, x, y: math.prod(xp.meshgrid(x[0], y[:, 0], indexing="xy"))],
    "diff": [lambda xp, x, y: xp.diff(x, n=2, prepend=y)],
    "mask": [lambda xp, x, y: x[y > 0]],
    "mask fill": [lambda xp, x, y: assigned(x, y > 0, y[0, 0])],
    "mask write": [lambda xp, x, y: assigned(x, y > 0, y[y > 0] * 3)],
    "slice write": [lambda xp, x, y: assigned(x, (slice(1, None), slice(None, None, 2)), y[0, :3])],
    "index": [lambda xp, x, y: x[:, index(x)]],
    "scatter_add": [lambda xp, x, y: xp.scatter_add(x, 1, index(x), y)],
    "index_add": [lambda xp, x, y: xp.index_add(x, 1, index(x)[0], y)],
    "topk": [lambda xp, x, y: xp.topk(x + xp.arange(5) / 64, 2)[0]],
    "einsum": [lambda xp, x, y: xp.einsum("ij,kj,kk->i", x, y, x[:, :3])],
    "tensordot": [lambda xp, x, y: xp.tensordot(x, y, ([0], [0]))],
    "prod": [lambda xp, x, y: xp.prod(x, 1)],
    "std": [
        lambda xp, x, y: xp.std(x, 1, correction=1) + xp.std(y[:, :1] * xp.ones(4), 1, correction=0)
    ],
    "max": [lambda xp, x, y: xp.max(x, 1), lambda t, x, y: x.amax(1)],
    "vecdot": [lambda xp, x, y: xp.vecdot(x, y[0]), lambda t, x, y: x @ y[0]],
    "asarray": [lambda xp, x, y: xp.asarray([x, y]), lambda t, x, y: t.stack([x, y])],
    "cumulative_sum": [lambda xp, x, y: xp.cumulative_sum(x, 1), lambda t, x, y: x.cumsum(1)],
    "cumulative_prod": [lambda xp, x, y: xp.cumulative_prod(x, 1), lambda t, x, y: x.cumprod(1)],
    "sort": [
        lambda xp, x, y: xp.sort(x, descending=True),
        lambda t, x, y: t.sort(x, descending=True, stable=True)[0],
    ],
    "take_along_axis": [
        lambda xp, x, y: xp.take_along_axis(x, index(x)),
        lambda t, x, y: x.gather(1, index(x)),
    ],
    "repeat": [
        lambda xp, x, y: xp.repeat(xp.repeat(x, 2, 0), index(x)[0], 1),
        lambda t, x, y: x.repeat_interleave(2, 0).repeat_interleave(index(x)[0], 1),
    ],
    **{
        f"pad {ours}": [lambda xp, x, y, m=ours: xp.pad(x, ((0, 2), (3, 1)), m), torch_pad(theirs)]
        for ours, theirs in [
            ("constant", "constant"),
            ("edge", "replicate"),
            ("reflect", "reflect"),
            ("wrap", "circular"),
        ]
    },
}


@pytest.mark.peers
@pytest.mark.parametrize("functions", CASES.values(), ids=CASES)
def test_gradients_match_pytorch(fast_device, functions):
    torch = pytest.importorskip("torch")
    # With ties, zeros and values on the bounds, which is where rules differ.
    x = np.array([[0.5, -1, 0, 2, 2], [1.5, 0, 0, -2, 0.5], [1, 3, -0.5, 1, -1.5]], np.float32)
    y = np.where(AT % 2, x, sample(3, 5))
    ours = [sg.asarray(array, requires_grad=True) for array in (x, y)]
    theirs = [torch.tensor(array, requires_grad=True) for array in (x, y)]
    actual, expected = functions[0](sg, *ours), functions[-1](torch, *theirs)
    weights = sample(*expected.shape, seed=1)
    (actual * weights).sum().backward()
    expected.backward(torch.tensor(weights))
    assert_close(actual, expected.detach())
    for own, peer in zip(ours, theirs, strict=True):
        assert (own.grad is None) == (peer.grad is None)
        if peer.grad is not None:
            assert_close(own.grad, peer.grad)


def test_logaddexp_has_its_curvature_at_a_tie_and_no_nan_at_infinity(device):
    slope = sg.grad(lambda x: sg.logaddexp(x, 1.0).sum())
    x = sg.asarray([1.0, -math.inf, math.inf])
    assert slope(x).tolist() == [0.5, 0, 1]
    assert sg.grad(lambda x: slope(x).sum())(x).tolist() == [0.25, 0, 0]


def test_gradients_cross_devices(device):
    x = sg.asarray([1.0, 2.0], device="reference", requires_grad=True)
    (sg.asarray(x, device=device) ** 2).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("reference", [2, 4])


def test_asarray_makes_a_new_leaf():
    x = sg.ones(2)
    assert sg.asarray(x, requires_grad=True).requires_grad and not x.requires_grad


def test_products_follow_autocast():
    x = sg.ones((2, 2))
    with sg.autocast(sg.bfloat16):
        results = x @ x, sg.einsum("ij,jk", x, x), sg.tensordot(x, x), sg.vecdot(x, x)
    assert {result.dtype for result in results} == {sg.bfloat16}
