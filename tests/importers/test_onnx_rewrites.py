"""What loading does to an ONNX graph: restored layers, and weights that are stored once."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx_texts import assert_matches, normal, parsed

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.graph import node as ops
from snuggrad.graph.walk import topological
from snuggrad.onnx import load

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "root": 2**0.5, "eps": 1e-3}
NUMBERS |= {"cubic": 0.044715, "linear": (2 / np.pi) ** 0.5, "zero": 0}
NUMBERS |= {"lowest": np.finfo("f").min, "low": -5, "minus_inf": -np.inf}
NUMBERS = {name: np.array(x, np.float32) for name, x in NUMBERS.items()}
CENTRED = "m = ReduceMean<axes=[AXES]>(x) c = Sub(x, m) s = Pow(c, two) "
NORM = CENTRED + "v = ReduceMean<axes=[-1]>(s) e = Add(v, eps) r = Sqrt(e) y = Div(c, r)"
ERF = "a = Div(x, ROOT) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"
TANH = """a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(linear, c) e = Tanh(d)
    f = Add(one, e) h = Mul(x, half) y = Mul(h, f)"""


@pytest.mark.parametrize(
    ("body", "restored"),
    [
        (NORM.replace("AXES", "-1"), "layer_norm"),
        (NORM.replace("-1", "-1, -2").replace("AXES", "-2, -1"), "layer_norm"),
        (NORM.replace("AXES", "-2"), "rms_norm"),
        (NORM.replace("AXES", "-1").replace("two", "zero"), None),
        (ERF.replace("ROOT", "root"), "gelu"),
        (ERF.replace("ROOT", "two"), None),
        (TANH, "gelu_tanh"),
        (TANH.replace("three", "two"), None),
    ],
)
def test_only_true_norms_and_gelus_are_restored(body, restored, composites_built):
    model = parsed(f"(float[2, 3, 4] x) => (float[2, 3, 4] y) {{ {body} }}", 13, **NUMBERS)
    assert_matches(load(model, device="reference"), model, x=normal(2, 3, 4))
    assert composites_built == ([restored] if restored else [])


def attention(scores, weights="p = Softmax(s)", opset=17):
    text = f"""(float[2, 3, 20, 8] q, float[2, 3, 8, 24] k, float[2, 3, 24, 8] v,
        bool[2, 1, 1, 24] seen) => (float[2, 3, 20, 8] y) {{
        bias = Where(seen, zero, lowest) {scores} {weights} y = MatMul(p, v) }}"""
    shapes = {"flat": np.array([6, 20, 24]), "whole": np.array([2, 3, 20, 24])}
    return parsed(text, opset, **NUMBERS, **shapes)


def attention_inputs():
    seen = np.arange(24) < np.array([17, 0]).reshape(2, 1, 1, 1)  # the second sees no key
    return {
        "q": normal(2, 3, 20, 8),
        "k": normal(2, 3, 8, 24),
        "v": normal(2, 3, 24, 8),
        "seen": seen,
    }


def has_attention(net, inputs):
    with sg.config(device=net.device):
        (y,) = net._function(*map(sg.asarray, inputs.values()), lengths=())
    return any(isinstance(x.op, ops.Attention) for x in topological([y._node]))


MASKED = "a = MatMul(q, k) b = Div(a, root) s = Add(b, bias)"
GUARDED = "w = Softmax(s) n = IsNaN(w) p = Where(n, zero, w)"


@pytest.mark.parametrize(
    ("model", "is_fused"),
    [
        (attention(MASKED, "p = Softmax<axis=3>(s)", opset=11), True),
        (attention("a = Mul(q, half) b = Mul(three, k) s = MatMul(a, b)"), True),
        (attention("a = MatMul(q, k) b = Where(seen, a, lowest) s = Add(half, b)"), True),
        (
            attention("a = MatMul(q, k) b = Where(seen, zero, minus_inf) s = Add(b, a)", GUARDED),
            True,
        ),
        (attention(MASKED, "f = Reshape(s, flat) w = Softmax(f) p = Reshape(w, whole)"), True),
        (attention("a = MatMul(q, k) s = Where(seen, a, low)"), True),
        (attention("a = MatMul(q, k) b = Add(a, one) s = Mul(b, half)"), True),
        (attention(MASKED, "p = Softmax<axis=2>(s)"), False),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_attention_is_fused_where_that_keeps_the_result(model, is_fused):
    net, inputs = load(model, device="reference"), attention_inputs()
    assert has_attention(net, inputs) == is_fused
    if model.opset_import[0].version < 13:  # whose softmax the reference evaluator lacks
        model = attention(MASKED)
    assert_matches(net, model, **inputs)


def test_a_finite_mask_that_hides_every_key_gives_their_mean(compiled):
    assert_matches(load(attention(MASKED)), attention(MASKED), **attention_inputs())


@pytest.mark.parametrize("queries", [1, 32])
def test_a_float32_bias_is_not_rounded_with_the_halves(device, queries):
    text = f"""(float[2, {queries}, 16] q, float[2, 16, 32] k, float[2, 32, 16] v,
        float[2, 1, 32] bias) => (float[2, {queries}, 16] y) {{
        a = MatMul(q, k) s = Add(a, bias) p = Softmax(s) y = MatMul(p, v) }}"""
    inputs = {"q": normal(2, queries, 16) / 4, "k": normal(2, 16, 32), "v": normal(2, 32, 16)}
    inputs["bias"] = np.stack([normal(1, 32) + 4096, np.full((1, 32), NUMBERS["lowest"])])
    net = load(parsed(text), dtype=sg.float16)
    assert has_attention(net, inputs)
    assert_matches(net, parsed(text), 5e-3, **inputs)


def test_the_attention_operator_is_fused():
    text = "(float[1, 4, 5, 8] q, float[1, 2, 5, 8] k) => (float[1, 4, 5, 8] y) {"
    net = load(parsed(text + "y = Attention<is_causal=1>(q, k, k) }", 23), device="reference")
    assert has_attention(net, {"q": normal(1, 4, 5, 8), "k": normal(1, 2, 5, 8)})


@pytest.mark.parametrize(
    ("call", "image", "weight"),
    [
        ("MatMul(x, w)", (3, 20), (20, 200)),
        ("MatMul(x, w)", (1, 40), (40, 3)),
        ("Gemm<transB=1>(x, w)", (1, 20), (200, 20)),
        ("Conv(x, w)", (2, 16, 5, 4), (100, 16, 3, 2)),
        ("Conv<group=2>(x, w)", (2, 6, 7), (160, 3, 2)),
        ("Conv<group=10>(x, w)", (1, 10, 4, 4), (20, 1, 3, 3)),
    ],
)
def test_packed_weights(fast_device, call, image, weight):
    model = parsed(f"(float{list(image)} x) => (float[] y) {{ y = {call} }}", w=normal(*weight))
    assert_matches(load(model), model, x=normal(*image))


def test_a_weight_is_stored_once():
    text = """(int64[3] ids) => (float[3, 512] y) {
        again = Identity(square) rows = Gather(table, ids) a = MatMul(rows, square)
        b = MatMul(a, again) tied = Transpose(table) y = MatMul(b, tied) }"""
    model = parsed(text, table=normal(512, 64) / 8, square=normal(64, 64) / 8)
    before = sg.memory.stats().used_bytes
    net = load(model)
    assert sg.memory.stats().used_bytes - before == (512 + 64) * 64 * 4
    assert_matches(net, model, ids=np.array([0, 5, 511]))


def test_a_file_is_read_in_pieces_and_loading_compiles_nothing(tmp_path):
    path, table = tmp_path / "m.onnx", normal(4096, 1024)
    text = (
        "(int64[2] ids) => (float[2, 70] y) { r = Gather(table, ids) t = Neg(w) y = MatMul(r, t) }"
    )
    model = parsed(text, table=table)
    value = onnx.numpy_helper.from_array(normal(1024, 70) / 32)
    value.data_location = value.DEFAULT  # as tools write it once they have inlined external data
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=value))
    onnx.save(model, path)
    compiles = sg.counters().compiles
    tracemalloc.start()
    try:
        net = load(path)
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 4
    finally:
        tracemalloc.stop()
    assert sg.counters().compiles == compiles
    assert_matches(net, model, ids=np.array([1, 4095]))
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match="damaged"):
        load(path)
    model.graph.initializer[0].dims[0] = 4097
    onnx.save(model, path)
    with pytest.raises(InputError, match=r"'table' cannot be read: it has \d+ bytes"):
        load(path)


@pytest.mark.parametrize(("axis", "other"), [(1, "x"), (0, "x"), (1, "half")])
def test_only_a_true_log_softmax_is_recognised(axis, other):
    text = f"""(float[2, 2] x) => (float[2, 2] y) {{ half = Mul(x, scale)
        top = ReduceMax<axes=[{axis}]>({other}) s = Sub(x, top) e = Exp(s)
        total = ReduceSum(e, axes) log = Log(total) y = Sub(s, log) }}"""
    model, x = (
        parsed(text, axes=np.array([1]), scale=np.float32(0.5)),
        np.float32([[0, -18], [1, 2]]),
    )
    net = load(model, device="reference")
    assert_matches(net, model, x=x)
    if (axis, other) == (1, "x"):
        assert net(x)["y"][0, 0].item() == pytest.approx(-np.exp(-18), rel=1e-4)
