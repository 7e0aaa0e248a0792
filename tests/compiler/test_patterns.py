"""Attention, the norms and GELU are found where a model spells them out, and keep their results."""

import dataclasses
import math

import numpy as np
import pytest
from helpers import CUDA_TARGET, assert_close, largest, plan_of, sample

import snuggrad as sg
from snuggrad.frontend.ops import elementwise, linear_algebra
from snuggrad.generators.families import default_configs, generate
from snuggrad.graph import node as ops
from snuggrad.graph.walk import topological
from snuggrad.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def has(kind, *tensors):
    return any(isinstance(x.op, kind) for x in topological([y._node for y in tensors]))


def with_gradients(function, arrays):
    def loss(*xs):
        y = function(*xs)
        return (y * sg.asarray(sample(*y.shape, dtype=y.dtype, seed=9))).sum(), y

    gradients, y = sg.grad(loss, range(len(arrays)), has_aux=True)(*map(sg.asarray, arrays))
    return [y, *gradients]


def assert_unchanged(results, function, arrays, tolerance=None):
    """They are the value and the gradients that the formula gives with no pattern matching."""
    with pytest.MonkeyPatch.context() as patch, sg.config(device="reference"):
        patch.setattr(linear_algebra, "as_attention", lambda result: None)
        patch.setattr(elementwise, "recognised", lambda result: result)
        expected = with_gradients(function, arrays)
    sg.realize(results)
    for n, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        # Whole rows of the queries' and keys' gradients cancel, so those are compared by head.
        scale = largest(theirs, (-2, -1)) if n in (1, 2) and len(arrays) >= 3 else 0
        assert_close(ours, theirs, tolerance, scale)


def rounded_once(function):
    """A fused operation computes halves in float32, while its formula would round at each step."""
    return lambda *xs: function(*(x.astype(x.dtype.computed_as) for x in xs)).astype(xs[0].dtype)


def seen(queries=20, keys=24):
    return sg.asarray(np.tri(queries, keys, 3, bool))


def own_softmax(x):
    powers = (x - x.max(-1, keepdims=True)).exp()
    return powers / powers.sum(-1, keepdims=True)


doubled = sg.custom_gradient(lambda g, y, x: 2 * g)(lambda x: x * 0.5)
straight_through = sg.custom_gradient(lambda g, y, x: g)(F.softmax)
USUAL = 8**-0.5
FUSED = {
    "plain": lambda q, k, v, b: F.softmax(q @ k.mT) @ v,
    "bias": lambda q, k, v, b: F.softmax(q @ k.mT * USUAL + b) @ v,
    "scaled query": lambda q, k, v, b: F.softmax(b + (q / 8**0.5) @ k.mT) @ v,
    "scaled last": lambda q, k, v, b: F.softmax((q @ k.mT + b) / -3) @ v,
    "fills": lambda q, k, v, b: (
        F.softmax(sg.where(b > 1, -2, sg.where(seen(), q @ k.mT, -math.inf) + b)) @ v
    ),
    "learned fill": lambda q, k, v, b: F.softmax(sg.where(seen(), q @ k.mT, b)) @ v,
    "capped": lambda q, k, v, b: F.softmax((q @ k.mT).tanh()) @ v,
    "capped as in Gemma 2": lambda q, k, v, b: (
        F.softmax(sg.where(seen(), (q @ k.mT * USUAL / 1.5).tanh() * 1.5 + b, -1e4)) @ v
    ),
    "own softmax": lambda q, k, v, b: own_softmax(q @ k.mT * USUAL) @ v,
    "einsum": lambda q, k, v, b: sg.einsum(
        "bhij,bhjd->bhid", F.softmax(sg.einsum("bhid,bhjd->bhij", q, k)), v
    ),
    "detached weights": lambda q, k, v, b: F.softmax(q @ k.mT).detach() @ v,
    "detached scores": lambda q, k, v, b: F.softmax((q @ k.mT).detach() + b) @ v,
    "shared weights": lambda q, k, v, b: (p := F.softmax(q @ k.mT)) @ v + p[..., :8],
}
UNFUSED = {
    "custom scores": lambda q, k, v, b: F.softmax(doubled(q @ k.mT)) @ v,
    "custom softmax": lambda q, k, v, b: straight_through(q @ k.mT) @ v,
    "other axis": lambda q, k, v, b: F.softmax(q @ k.mT, -2) @ v,
    "capped bias": lambda q, k, v, b: F.softmax((q @ k.mT + b).tanh()) @ v,
    "negative cap": lambda q, k, v, b: F.softmax((q @ k.mT).tanh() * -2) @ v,
}


def operands(queries=20, dtype=sg.float32):
    shapes = (2, 3, queries, 8), (2, 3, 24, 8), (2, 3, 24, 8), (3, queries, 24)
    return [sample(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_attention_keeps_its_value_and_gradients(fast_device, name):
    function = (FUSED | UNFUSED)[name]
    results = with_gradients(function, operands())
    assert has(ops.Attention, results[0]) == (name in FUSED)
    assert_unchanged(results, function, operands())


def test_a_cap_does_not_overflow_the_gradient_of_float16_queries():
    def function(q, k, v):
        capped = ((q @ k.mT).astype(sg.float32) * 0.1 / 50).tanh() * 50
        return F.softmax(capped).astype(v.dtype) @ v * 4096  # as a loss is scaled

    arrays = operands(dtype=sg.float16)[:3]
    with sg.config(device="reference"):
        results = with_gradients(function, arrays)
    assert has(ops.Attention, results[0])
    assert_unchanged(results, rounded_once(function), arrays)


@pytest.mark.parametrize("fill", [-3e38, -math.inf])
@pytest.mark.parametrize("queries", [1, 20])
def test_a_fill_replaces_a_score_that_is_nan(device, fill, queries):
    q, k, v = sg.ones((queries, 1)), sg.asarray([[1, math.nan]]), sg.asarray([[5.0], [7.0]])
    y = F.softmax(sg.where(sg.asarray([True, False]), q @ k, fill)) @ v
    assert has(ops.Attention, y)
    assert y.tolist() == [[5]] * queries


@pytest.mark.parametrize("fill", [-20, -3e38, -math.inf])
@pytest.mark.parametrize("queries", [4, 20])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_fully_masked_row_gives_what_the_formula_gives(device, fill, queries, is_added):
    def function(q, k, v):
        mask, scores = sg.asarray(np.tri(queries, 24, -1, bool)), q @ k.mT * USUAL
        masked = scores + sg.where(mask, 0, fill) if is_added else sg.where(mask, scores, fill)
        return F.softmax(masked) @ v

    arrays = operands(queries)[:3]
    results = with_gradients(function, arrays)
    assert has(ops.AttentionGradient, *results)
    assert_unchanged(results, function, arrays)
    assert np.isnan(results[0].numpy()[:, :, 0]).all() == (fill == -math.inf)


@pytest.mark.parametrize("dtype", [sg.bfloat16, sg.float64])
def test_masked_attention_in_other_dtypes(fast_device, dtype):
    def function(q, k, v):
        return F.softmax(sg.where(seen(), q @ k.mT * USUAL, -math.inf)) @ v

    arrays = operands(dtype=dtype)[:3]
    results = with_gradients(function, arrays)
    assert has(ops.Attention, results[0])
    assert_unchanged(results, rounded_once(function), arrays)


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_guard_against_nan_keeps_its_result(device, by_rows):
    q, k, v, _ = operands()
    q[0, 0, 5], v[1, 1, 7, 2] = np.nan, np.inf
    q, k, v, mask = map(sg.asarray, (q, k, v, np.tri(20, 24, -1, bool)))
    weights = F.softmax(sg.where(mask, q @ k.mT, -math.inf))
    weights = sg.where(~mask.any(-1, keepdims=True) if by_rows else sg.isnan(weights), 0, weights)
    y = weights @ v
    assert has(ops.Attention, y)
    assert_close(y, weights.numpy() @ v.numpy())


@pytest.mark.parametrize("length", [128, 150])
def test_masked_attention_of_the_sizes_that_tensor_cores_take(fast_device, length):
    def function(q, k, v):
        return F.softmax(sg.where(seen(length, length), q @ k.mT / 8, -math.inf)) @ v

    arrays = [sample(1, 2, length, 64, dtype=sg.bfloat16, seed=n) for n in range(3)]
    assert_unchanged(with_gradients(function, arrays), rounded_once(function), arrays)


def test_split_keys_keep_the_nan_of_a_fully_masked_row(fast_device):
    q, k = sg.asarray(sample(2, 64)), sg.asarray(sample(8192, 64))
    mask = sg.asarray([[False], [True]])
    y = (F.softmax(sg.where(mask, q @ k.T / 8, -math.inf)) @ k).numpy()
    assert np.isnan(y[0]).all()
    assert_close(y[1:], F.scaled_dot_product_attention(q[1:], k, k))


def test_second_derivatives_and_gradients_of_intermediates():
    def slope(q, k, v, b):
        return sg.grad(lambda q: (FUSED["fills"](q, k, v, b) ** 2).sum())(q)

    def of_weights(q, k, v, b):
        return sg.grad(lambda p: ((p @ v) ** 2).sum())(F.softmax(q @ k.mT + b))

    with sg.config(device="reference"):
        for function in (slope, of_weights):
            assert_unchanged(with_gradients(function, operands()), function, operands())


@pytest.mark.parametrize("wrapper", [sg.jit, lambda function: function])
def test_a_changing_scale_compiles_nothing(compiled, wrapper):
    q, k, v, _ = map(sg.asarray, operands())
    function = wrapper(lambda q, k, v, scale: F.softmax(q @ k.mT * scale) @ v)
    for scale in (0.1, 0.2):
        function(q, k, v, scale).numpy()
    before = sg.counters().compiles
    results = {scale: function(q, k, v, scale).numpy() for scale in (0.3, 0.4)}
    assert sg.counters().compiles == before
    assert_close(results[0.4], F.scaled_dot_product_attention(q, k, v, scale=0.4))


SHAPE = 2, 4, 512, 64


def spelled(q, k, v, bias):
    return F.softmax(q @ k.mT / 8 + bias) @ v


def training(function):
    return lambda q, k, v, bias: sg.grad(lambda x: function(*x, bias).sum())([q, k, v])


def peak_of(function, target, dtype=sg.float32):
    shapes = SHAPE, SHAPE, SHAPE, (512, 512)
    specs = [sg.Spec(shape, dtype, "meta") for shape in shapes]
    return sg.jit(lambda *xs: function(*xs)).plan(*specs, target=target).peak_bytes


@pytest.mark.parametrize("target", [None, "h100"])
@pytest.mark.peers
def test_every_spelling_of_attention_plans_the_same_peak(target):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnx")
    from onnx_texts import parsed

    class Spelled(torch.nn.Module):
        def forward(self, q, k, v, bias):
            return torch.softmax(q @ k.transpose(-2, -1) / 8 + bias, -1) @ v

    imported = sg.from_torch(Spelled(), (*[torch.zeros(SHAPE)] * 3, torch.zeros(512, 512)))
    heads = f"float{list(SHAPE)}"
    text = f"""({heads} q, {heads} k, {heads} v, float[512, 512] bias) => ({heads} y) {{
        t = Transpose<perm=[0, 1, 3, 2]>(k) a = MatMul(q, t) b = Div(a, root) s = Add(b, bias)
        p = Softmax(s) y = MatMul(p, v) }}"""
    net = sg.onnx.load(parsed(text, root=np.array(8, np.float32)), device="meta")
    fused = F.scaled_dot_product_attention
    for function in (spelled, imported, lambda *xs: net(*xs)["y"]):
        assert peak_of(function, target) == peak_of(fused, target) < 2 * 4 * 512 * 512 * 4
    for function in (spelled, imported):
        assert peak_of(training(function), target) == peak_of(training(fused), target)


@pytest.mark.parametrize("dtype", [sg.float32, sg.bfloat16])
def test_a_mask_stores_no_scores(dtype):
    def masked(q, k, v, bias):
        return F.softmax(sg.where(bias > 0, q @ k.mT / 8, -math.inf)) @ v

    def fused(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias > 0)

    for target in (None, "h100"):
        extra = peak_of(training(masked), target, dtype) - peak_of(training(fused), target, dtype)
        assert extra <= 512 * 512 * (1 + dtype.itemsize)  # one mask and one bias for all heads


@pytest.mark.parametrize(
    ("architecture", "queries"), [("sm_90", 128), ("sm_80", 128), ("sm_90", 1)]
)
def test_masked_attention_compiles_for_cuda(architecture, queries):
    pytest.importorskip("cuda.bindings.nvrtc")
    from snuggrad.runtime.cuda.compiler import compile_cuda

    def masked(q, k, v, bias):
        return F.softmax(sg.where(bias > 0, q @ k.mT / 8, -math.inf)) @ v

    target = dataclasses.replace(CUDA_TARGET, architecture=architecture)
    shapes = (1, 2, queries, 64), (1, 2, 128, 64), (1, 2, 128, 64), (queries, 128)
    arguments = [sg.zeros(x, dtype=sg.bfloat16, device="meta") for x in shapes]
    for call in plan_of(training(masked), *arguments, target=target).calls:
        source = generate(call.kernel, default_configs(call.kernel, target)[0], target)
        assert compile_cuda(source.text, architecture).startswith(b"\x7fELF")


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


ROOT = math.sqrt(2 / math.pi)
FORMULAS = [
    (lambda x: 0.5 * x * (1 + sg.erf(x / 2**0.5)), "gelu"),
    (lambda x: x * (sg.erf(x * 0.5**0.5) + 1) / 2, "gelu"),
    (lambda x: x * (0.5 * (1 + sg.tanh(ROOT * (x + 0.044715 * x**3)))), "gelu_tanh"),
    (lambda x: 0.5 * x * (1 + sg.erf(x / 2)), None),
    (lambda x: 0.5 * x * (1 + sg.erf(x.detach() / 2**0.5)), None),
    (lambda x: (x - mean(x)) / sg.sqrt(x.var(-1, keepdims=True) + 1e-3), "layer_norm"),
    (lambda x: (c := x - mean(x, 1)) * (mean(c**2, 1) + 1e-3) ** -0.5, "layer_norm"),
    (lambda x: (c := x - mean(x, (1, 2))) / sg.sqrt(mean(c * c, (1, 2)) + 1e-3), "layer_norm"),
    (lambda x: x * (1 / sg.sqrt(1e-3 + mean(x * x))), "rms_norm"),
    (lambda x: (c := x - mean(x).detach()) / sg.sqrt(mean(c * c) + 1e-3), "rms_norm"),
    (lambda x: (x - mean(x)) / sg.sqrt(x.var(-1, correction=1, keepdims=True) + 1e-3), None),
    (lambda x: x / sg.sqrt(mean(x * x).detach() + 1e-3), None),
    (lambda x: x / sg.sqrt((x * x).mean(-1) + 1e-3), None),
    (lambda x: x / sg.sqrt((x * x).mean(-1)[:, None] + 1e-3), None),
]


@pytest.mark.parametrize("dtype", [sg.float32, sg.float64, sg.bfloat16])
@pytest.mark.parametrize(("function", "name"), FORMULAS)
def test_native_gelus_and_norms(function, name, dtype, composites_built):
    arrays = [sample(4, 4, 4, dtype=dtype)]
    with sg.config(device="reference"):
        oracle = rounded_once(function) if name else function
        assert_unchanged(with_gradients(function, arrays), oracle, arrays)
    assert composites_built == ([name] if name else [])


@pytest.mark.peers
def test_imported_norms(composites_built):
    torch = pytest.importorskip("torch")

    class Norms(torch.nn.Module):
        def forward(self, x):
            x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
            mean = x.mean(-1, keepdim=True)
            return (x - mean) / torch.sqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-6)

    x = torch.randn(3, 8)
    model = sg.from_torch(Norms(), (x,), device="reference")
    assert_close(model(sg.asarray(x.numpy(), device="reference")), Norms()(x))
    assert composites_built == ["rms_norm", "layer_norm"]
