"""Vector norms, `logsumexp`, `isclose`, `outer` and `diagonal`, against NumPy."""

import numpy as np
import pytest
from helpers import assert_close, check, sample

import snuggrad as sg

ORDERS = (2, 1, 0, 3, 0.5, -1, np.inf, -np.inf)


def test_vector_norms(fast_device):
    def norms(norm, x):
        return [norm(x, axis=(0, 2), ord=p) for p in ORDERS] + [norm(x, keepdims=True)]

    x = sample(3, 4, 5) * (sample(3, 4, 1, seed=1) < 1)
    check(lambda xp, x: norms(getattr(xp, "linalg", xp).vector_norm, x), x)


def test_a_norm_of_halves_does_not_overflow_on_the_way(fast_device):
    assert sg.vector_norm(sg.asarray([300, 400], dtype=sg.float16)).item() == 500


def test_the_gradient_of_a_norm_is_zero_at_zero_and_shared_among_ties():
    with sg.config(device="reference"):
        for order in ORDERS[:2] + ORDERS[3:]:
            assert not sg.grad(sg.vector_norm)(sg.zeros(3), ord=order).numpy().any()
        x = sg.asarray([[[2.0, -2]], [[2, 1]]])
        found = sg.grad(lambda x: sg.vector_norm(x, (0, 2), ord=np.inf).sum())(x)
        assert_close(found.flatten(), np.float32([1, -1, 1, 0]) / 3)


def test_logsumexp(fast_device):
    x = sample(5, 4) + np.float32([[0], [1e4], [-np.inf], [0], [0]])
    x[3, 0], x[4, 1] = np.inf, -np.inf
    check(lambda xp, x: x.logsumexp(1), x, oracle=lambda x: np.logaddexp.reduce(x, 1))
    assert sg.logsumexp(sg.ones((0, 2)), 0, keepdims=True).tolist() == [[-np.inf] * 2]
    assert_close(sg.grad(sg.logsumexp)(sg.asarray(x[4])), np.exp(x[4]) / np.exp(x[4]).sum())


def test_isclose(fast_device):
    values = np.float32([0, 1e-9, 1, 1.000005, 1.001, np.inf, -np.inf, np.nan])
    for options in {}, {"rtol": 0.01, "atol": 0, "equal_nan": True}:
        check(lambda xp, x, options=options: xp.isclose(x[:, None], x, **options), values)
    large = sg.asarray([2**62, -(2**63), 5])
    assert sg.isclose(large, large - 1, rtol=0).tolist() == [False] * 3
    assert sg.isclose(large, large - 1, rtol=0, atol=1).tolist() == [True, False, True]
    assert sg.allclose(sg.ones(3), 1 + 1e-6) and not sg.allclose(sg.arange(3), 1)


def test_outer_and_diagonal(fast_device):
    def results(xp, x):
        places = [(0, 0, 1), (1, 2, 0), (-2, -2, -1), (7, 0, 1)]
        return [xp.outer(x[0, 0], x[:, 1, 1]), *(xp.diagonal(x, *place) for place in places)]

    check(results, sample(3, 4, 5))
    gradient = sg.grad(lambda x: x.diagonal(1).sum())(sg.ones((3, 3)))
    assert_close(gradient, np.eye(3, k=1, dtype=np.float32))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: sg.outer(x, x), "two vectors"),
        (lambda x: sg.diagonal(x, 0, 1, -1), "name one twice"),
        (lambda x: sg.vector_norm(x, ord="fro"), "must be a number"),
        (lambda x: sg.allclose(x, x, rtol=-1), "must not be negative"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(sg.SnuggradError, match=message):
        mistake(sg.ones((2, 2)))
