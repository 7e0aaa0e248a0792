"""Gradients agree with finite differences, and the tape neither lies nor leaks."""

import gc
import math
import threading
import weakref

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad.nn import functional as F

ROWS = np.array([2, 0, 2, 1])
UNARY = "abs negative exp expm1 sin cos tan atan sinh cosh tanh asinh erf floor round square sign"
BINARY = "add subtract multiply divide maximum minimum atan2 hypot copysign remainder logaddexp"


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


# Functions of two tensors of shape (3, 4).
CASES = {
    **{name: lambda a, b, name=name: getattr(sg, name)(a) * b for name in UNARY.split()},
    **{name: getattr(sg, name) for name in BINARY.split()},
    "logs": lambda a, b: sum(f(a * a + 1) for f in (sg.log, sg.log2, sg.log10, sg.log1p, sg.sqrt)),
    "arcs": lambda a, b: sg.asin(a / 5) * sg.acos(b / 5) + sg.atanh(a / 5) + sg.acosh(b * b + 2),
    "pow": lambda a, b: (a * a + 1) ** b + a**3,
    "where": lambda a, b: sg.where(a > 0, a * b, b) + a.clip(-0.5, 0.5),
    "broadcast": lambda a, b: a[:, None, :] * b[:, :1] * a[0, 0],
    "views": lambda a, b: a.reshape(2, 3, 2).permute(2, 0, 1).reshape(4, 3) * b.T.flip(0),
    "slices": lambda a, b: a[1:, 1:3] * b[::2, ::-2],
    "concat": lambda a, b: sg.concat([a, b[:1], a * b, a, b, a[:0]]) ** 2,
    "pad": lambda a, b: sg.pad(a * b, 2, mode="reflect"),
    "gather": lambda a, b: a[ROWS] * b[ROWS, ROWS] + b[:, ROWS].sum(0),
    "update": lambda a, b: assigned(a, np.s_[1:, ::2], b[:2, :2]) ** 2,
    "scatter": lambda a, b: assigned(a, ROWS, b.T @ b) ** 2,
    "scatter_add": lambda a, b: sg.index_add(a, 0, sg.asarray(ROWS[:3]), b * b) ** 2,
    "mask": lambda a, b: assigned(a * b, a > 0, 0),
    "sum": lambda a, b: a.sum(0) * b.mean() * a.var(1, keepdims=True) * b.std(),
    "max": lambda a, b: a.max(0) * b.min(1, keepdims=True) * a.max(),
    "prod": lambda a, b: a.prod(1) * b.prod(),
    "cumsum": lambda a, b: a.cumsum(axis=0) * b.cumsum(axis=1),
    "cumprod": lambda a, b: a.cumprod(axis=0) * b.cumprod(axis=1),
    "zeros in products": lambda a, b: (x := a - FIRST * (FIRST > 0.3)).cumprod(axis=1) + x.prod(0),
    "sort": lambda a, b: sg.sort(a) * sg.topk(b, 2, axis=0)[0].sum(0),
    "matmul": lambda a, b: (a @ b.T) @ a @ b[0],
    "batched": lambda a, b: a.reshape(3, 2, 2) @ b.reshape(3, 2, 2) @ b[:2, :2],
    "einsum": lambda a, b: sg.einsum("ij,kj,kl->il", a, b, a),
    "attention": lambda a, b: F.scaled_dot_product_attention(a, b, a * b, b[:, :3], is_causal=True),
    "conv": lambda a, b: F.conv2d(a[None], b[None, None, :2, :3], stride=(1, 2), padding=1) ** 2,
    "pool": lambda a, b: F.max_pool2d(a[None], 2, 1) * F.avg_pool2d(b[None], 2, 1) ** 2,
    "rows": lambda a, b: F.softmax(a) * F.log_softmax(b, 0) * F.layer_norm(a, 4) * F.rms_norm(b, 4),
    "gates": lambda a, b: F.gelu(a) * F.gelu(b, "tanh") * F.silu(a) * F.sigmoid(b) * F.relu(a),
    "losses": lambda a, b: F.cross_entropy(a * b, sg.asarray(ROWS[:3])) * F.logsigmoid(a),
}
FIRST, SECOND = (sample(3, 4, dtype=sg.float64, seed=seed) for seed in (0, 1))


def weighted(function):
    """One number, to which each element of the result matters differently."""

    def total(a, b):
        result = function(a, b)
        return (result * sample(*result.shape, dtype=result.dtype, seed=2)).sum()

    return total


def slope(function):
    return lambda a, b: sg.stack(sg.grad(weighted(function), (0, 1))(a, b))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name, order):
    function = CASES[name] if order == 1 else slope(CASES[name])
    point, total = np.stack([FIRST, SECOND]), weighted(function)
    with sg.config(device="reference"):
        gradient = slope(function)(*map(sg.asarray, point)).numpy()
        for seed in range(3):
            step = sample(2, 3, 4, dtype=sg.float64, seed=seed) * 1e-6
            up, down = (total(*map(sg.asarray, x)).item() for x in (point + step, point - step))
            assert (gradient * step).sum() == pytest.approx((up - down) / 2, rel=1e-5, abs=1e-13)


def test_compiled_gradients_match_the_reference(fast_device):
    def gradients():
        a, b = (sg.asarray(x, dtype=sg.float32) for x in (FIRST, SECOND))
        results = {name: slope(case)(a.copy(), b.copy()) for name, case in CASES.items()}
        sg.realize(results)
        return results

    with sg.config(device="reference"):
        expected = gradients()
    for name, actual in gradients().items():
        assert_close(actual.numpy(), expected[name].numpy(), 1e-4)


def test_gradients_at_extremes_and_ties(device):
    x = sg.asarray([-200.0, 0.0, 200.0])
    cases = [
        (F.sigmoid, [0, 0.25, 0]),
        (F.silu, [0, 0.5, 1]),
        (lambda x: F.gelu(x, "tanh"), [0, 0.5, 1]),
        (F.softplus, [0, 0.5, 1]),
        (F.relu, [0, 0, 1]),
        (sg.abs, [-1, 0, 1]),
        (lambda x: F.log_softmax(x * 1e10)[0] / 1e10, [1, 0, -1]),
        (lambda x: x.abs().max(), [-0.5, 0, 0.5]),
        (lambda x: (x + np.float32([0, np.nan, 0])).max(), [0, 1, 0]),
        (lambda x: x**0, [0, 0, 0]),
        (lambda x: x[:0], [0, 0, 0]),
    ]
    actual = sg.stack([sg.grad(lambda x, f=f: f(x).sum())(x) for f, _ in cases])
    assert_close(actual, np.array([slopes for _, slopes in cases], np.float32))


def leaf(*values):
    return sg.asarray(np.array(values, np.float32)).requires_grad_()


def test_backward_adds_up_and_survives_reading_and_writing():
    w = leaf(1, 2)
    loss = (w * w).sum()
    assert loss.item() == 5
    w -= 1
    loss.backward()
    kept = w.grad
    (w * 10).backward(sg.asarray([1.0, 2.0]))
    assert (w.grad is kept, kept.tolist(), w.requires_grad) == (True, [12, 24], True)


def test_tensors_that_share_a_value_do_not_share_a_gradient():
    a = leaf(3)
    b = a.detach().requires_grad_()
    (a * b * 2 + a + a.detach()).sum().backward()
    assert (a.grad.item(), b.grad.item()) == (7, 6)


def test_no_grad_binds_at_creation_and_to_one_thread():
    w, seen = leaf(1), []
    before = w * 2
    with sg.no_grad():
        inside, same = before * 2, w.astype(sg.float32)
        thread = threading.Thread(target=lambda: seen.append((w * 2).requires_grad))
        thread.start()
        thread.join()
        with sg.enable_grad():
            seen.append((w * 2).requires_grad)
        assert sg.grad(lambda x: (x * x).sum())(w).item() == 2
    assert seen == [True, True]
    assert [x.requires_grad for x in (before, inside, same, w > 0)] == [True, False, False, False]
    assert not sg.no_grad()(lambda: w * 2)().requires_grad


def test_grad_takes_containers_and_nests():
    def loss(params, x):
        return (params["w"] * x).sum(), {"x": x}

    params = {"w": sg.asarray([1.0]), "unused": [sg.ones(2)]}
    (value, aux), found = sg.value_and_grad(loss, has_aux=True)(params, sg.asarray([3.0]))
    assert (value.item(), aux["x"].item(), found["w"].item()) == (3, 3, 3)
    assert found["unused"][0].tolist() == [0, 0]
    assert not value.requires_grad and not found["w"].requires_grad
    x = sg.asarray(2.0)
    assert sg.grad(sg.grad(sg.grad(lambda x: x**5)))(x).item() == 240
    # The inner gradient must not take the outer variable for its own.
    assert sg.grad(lambda x: x * sg.grad(lambda y: x + y)(x))(x).item() == 1
    assert sg.grad(lambda x: x * sg.grad(lambda y: x * y)(x))(x).item() == 4


def test_a_penalty_on_a_gradient_trains():
    w = leaf(3)
    sg.grad(lambda x: (w * w * x).sum())(sg.ones(1)).sum().backward()
    assert w.grad.item() == 6
    w.grad = None
    (w**3).sum().backward(create_graph=True)
    first, w.grad = w.grad, None
    first.sum().backward()
    assert (first.item(), w.grad.item()) == (27, 18)


def test_custom_gradients():
    @sg.custom_gradient(lambda g, result, x, step, scale: (g * scale, None))
    def rounded(x, step, scale):
        return (x / step).round() * step

    x, step = leaf(0.4, 1.6), leaf(1)
    result = rounded(x, step, scale=3)
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist(), step.grad) == ([0, 2], [3, 3], None)
    for rule, message in [(lambda g, *_: (g, g), "needs 1"), (lambda g, *_: g[0], "the shape")]:
        with pytest.raises(sg.SnuggradError, match=message):
            sg.custom_gradient(rule)(lambda x: x)(x).sum().backward()


def test_a_gradient_crosses_devices():
    w = leaf(2)
    (w.to("reference") ** 2).sum().backward()
    assert (w.grad.item(), w.grad.device) == (4, "cpu")


def test_mistakes_are_named():
    w = leaf(1, 2)
    used = (w * w).sum()
    used.backward(retain_graph=True)
    used.backward()
    assert w.grad.tolist() == [4, 8]
    for mistake, message in [
        (used.backward, "retain_graph"),
        ((used + w.sum()).backward, "retain_graph"),
        ((w * 2).backward, "single number"),
        (sg.ones(()).backward, "does not depend"),
        (sg.arange(3).requires_grad_, "Only floats"),
        (lambda: sg.grad(sg.sum)(sg.arange(3)), "Only floats"),
        (lambda: sg.grad(sg.sum, 1)(w), "argnums"),
        (lambda: setattr(w, "grad", sg.ones(3)), "does not fit"),
    ]:
        with pytest.raises(sg.SnuggradError, match=message):
            mistake()


def test_the_tape_holds_nothing_after_backward_or_behind_detach():
    gc.disable()
    try:
        for finish in (lambda loss: loss.backward(), lambda loss: None):
            w, batch = leaf(1), sg.asarray([2.0])
            held, loss = weakref.ref(batch._node), (w * batch).sum()
            finish(loss)
            kept = loss + 1 if w.grad is not None else loss.detach()
            sg.realize(kept)
            del batch, loss
            assert held() is None
    finally:
        gc.enable()


def test_a_long_chain_has_a_gradient():
    x = w = sg.asarray([1.0], device="reference").requires_grad_()
    for _ in range(3000):
        x = x + w
    x.sum().backward()
    assert w.grad.item() == 3001


@pytest.mark.parametrize(
    "read",
    [
        lambda x: np.dot(x, x),
        lambda x: np.asarray([x, x]).sum(),
        lambda x: math.exp(x[0]),
        lambda x: float((x * 2).sum()),
        lambda x: complex(x[0]).real,
        lambda x: x[0].item(),
        lambda x: x.tolist()[0],
        lambda x: x.numpy()[0],
        lambda x: sg.grad(lambda y: y * float(x[0]))(sg.ones(())),
    ],
)
def test_reading_what_is_being_differentiated_raises(device, read):
    x = sg.asarray([1.0, 2.0])
    with pytest.raises(sg.SnuggradError, match="is being differentiated"):
        sg.grad(lambda x: x.sum() * read(x))(x)
    gradient = sg.grad(lambda x: x.sum() * read(x.detach()))(x)
    assert gradient.tolist() == [float(np.float32(float(read(x))))] * 2


def test_reads_that_cut_no_gradient_work():
    weight = sg.asarray(3.0, requires_grad=True)

    def function(x):
        assert (f"{x:.1f}", int(x), bool(x), bool(x > 0)) == ("2.0", 2, True, True)
        assert "2." in repr(x)
        with sg.no_grad():
            assert float(x) == 2
        return x * float(weight)

    assert sg.grad(function)(sg.asarray(2.0)).item() == 3
    assert math.exp(weight - 3) == (weight / 3).item() == np.asarray(weight) / 3 == 1
