"""Quantised ONNX models: their results, and that their weights stay as small as in the file."""

import itertools

import numpy as np
import onnx
import pytest
from helpers import plan_of
from onnx_texts import assert_matches, integers, normal, parsed

import snuggrad as sg
from snuggrad.fusion.kernel import Product
from snuggrad.onnx import Backend, UnsupportedError, load
from snuggrad.onnx.narrow import NARROW, NarrowFloat
from snuggrad.runtime.registry import get_device

BYTES = np.uint8, np.int8


def scales(*shape):
    return np.array(abs(normal(*shape)) / 100 + 0.01, np.float32)


def narrow_dtype(name):
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name))


@pytest.mark.parametrize(("left", "right"), list(itertools.product(BYTES, BYTES)))
def test_integer_products_are_exact(fast_device, left, right):
    if fast_device != "reference" and (left, right) != (np.int8, np.uint8):
        pytest.skip("every pair of dtypes becomes the same product")
    a, b = (np.dtype(x).name for x in (left, right))
    w = integers(right, 70, 37)
    model = parsed(
        f"""({a}[n, 70] x, {a} zero, {b}[70, 37] v) => (int32[n, 37] y, int32[n, 37] z) {{
        y = MatMulInteger(x, w, zero, zeros) z = MatMulInteger(x, v, zero) }}""",
        w=w,
        zeros=integers(right, 37),
    )
    net = load(model, dims={"n": 9})
    for n in 1, 9:
        assert_matches(net, model, 0, x=integers(left, n, 70), zero=integers(left), v=w)


@pytest.mark.parametrize(
    ("filters", "attributes"),
    [
        ((12, 6, 3, 3), "pads=[1, 0, 2, 1], strides=[2, 1]"),
        ((12, 3, 3, 2), "group=2, dilations=[2, 1], pads=[1, 1, 1, 1]"),
        ((12, 1, 3, 3), "group=6, pads=[1, 1, 1, 1]"),
        ((20, 6, 1, 1), "group=1"),
        ((5, 24, 3, 3), "group=1"),
    ],
)
def test_integer_convolutions_are_exact(device, filters, attributes):
    if device == "opencl" and filters[1] != 3:
        pytest.skip("one case is enough for a slow compiler")
    model = parsed(
        f"""(int8[] x) => (int32[] y) {{
        y = ConvInteger<{attributes}>(x, w, zero, w_zero) }}""",
        w=integers(np.uint8, *filters),
        zero=np.int8(-7),
        w_zero=np.uint8(100),
    )
    assert_matches(load(model), model, 0, x=integers(np.int8, 2, max(filters[1], 6), 9, 8))


@pytest.mark.parametrize(
    ("call", "shape", "weight", "axis", "is_integer"),
    [
        ("MatMul(a, b)", (2, 5, 96), (96, 64), 1, True),
        ("MatMul(a, b)", (2, 5, 64), (64, 64), 0, False),  # scales along K cannot leave the sum
        ("Gemm<transB=1, alpha=0.5>(a, b, bias)", (5, 96), (64, 96), 0, True),
        ("Conv<pads=[1, 1, 1, 1]>(a, b, bias)", (1, 16, 5, 5), (64, 16, 3, 3), 0, True),
    ],
)
def test_qdq_groups(call, shape, weight, axis, is_integer):
    model = parsed(
        f"""(float[] x) => (float[] y) {{
        q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero)
        b = DequantizeLinear<axis={axis}>(w, scales, zeros) y = {call} }}""",
        21,
        w=integers(np.int8, *weight),
        scale=scales(),
        zero=np.uint8(120),
        scales=scales(64),
        zeros=integers(np.int8, 64) // 16,
        bias=normal(64),
    )
    net, x = load(model, device="cpu"), normal(*shape)
    assert_matches(net, model, x=x)
    assert net.plan(x).state_bytes < 1.5 * np.prod(weight)
    values = (
        v
        for call in plan_of(lambda x: net(x), sg.asarray(x, device="cpu")).calls
        for v in call.kernel.values
    )
    assert [v.dtype is sg.int32 for v in values if isinstance(v, Product)] == [is_integer]


def test_a_qdq_sum_that_could_overflow_stays_in_floats():
    model = parsed(
        """(uint8[1, 40000] x) => (float[1, 2] y) {
        a = DequantizeLinear(x, one, zero) b = DequantizeLinear(w, one) y = MatMul(a, b) }""",
        w=np.full((40000, 2), 255, np.uint8),
        one=np.float32(1),
        zero=np.uint8(0),
    )
    y = load(model, device="reference")(np.full((1, 40000), 255, np.uint8))["y"]
    np.testing.assert_allclose(y.numpy(), 40000 * 255**2, rtol=1e-3)


def test_a_dynamic_product_has_its_scales_in_its_epilogue():
    model = parsed(
        """(float[32, 96] x) => (float[32, 640] y) {
        q, scale, zero = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, zero)
        both = Mul(scale, scales) real = Cast<to=1>(sums) y = Mul(real, both) }""",
        w=integers(np.int8, 96, 640),
        scales=scales(640),
    )
    net, x = load(model, device="cpu"), normal(32, 96)
    assert_matches(net, model, x=x)
    assert net.plan(x).arena_bytes < 32 * 640


@pytest.mark.parametrize("name", ["INT4", "UINT4", "FLOAT4E2M1", "FLOAT8E4M3FN"])
def test_narrow_weights_stay_packed(fast_device, name, tmp_path):
    bits = 8 if "8" in name else 4
    model = parsed(
        """(float[3, 250] x) => (float[3, 129] y) {
        b = DequantizeLinear<axis=0, block_size=64>(w, scales, zeros) y = MatMul(x, b) }""",
        23,
        zeros=(integers(np.uint8, 4, 129) % (16 if "INT" in name else 1)).view(narrow_dtype(name)),
        w=(integers(np.uint8, 250, 129) % (16 if bits == 4 else 80)).view(narrow_dtype(name)),
        scales=scales(4, 129),
    )
    onnx.save(model, tmp_path / "model.onnx")
    net, x = load(tmp_path / "model.onnx"), normal(3, 250)
    assert_matches(net, model, x=x)
    plan = net.plan(x)
    small = 4 * 129 * 8 + 1024 + 4 * get_device().target.alignment  # scales, zeros and a table
    assert plan.state_bytes < 250 * 129 * bits / 8 + small
    assert plan.arena_bytes == 0 or bits == 8


@pytest.mark.parametrize("code", [n for n, x in NARROW.items() if isinstance(x, NarrowFloat)])
def test_narrow_floats_round_at_every_boundary(code):
    narrow, dtype = NARROW[code], onnx.helper.tensor_dtype_to_np_dtype(code)
    exact = np.arange(1 << narrow.bits, dtype=np.uint8).view(dtype).astype(np.float32)
    exact = np.unique(exact[np.isfinite(exact)])
    ties = exact[1:] / 2 + exact[:-1] / 2
    x = np.concatenate([exact, ties, np.nextafter(ties, 1e30), np.nextafter(ties, -1e30)])
    x = x if narrow.mantissa else exact  # those have a rounding mode of their own
    text = f"(float[n] x) => (float[n] y) {{ small = Cast<to={code}>(x) y = Cast<to=1>(small) }}"
    (y,) = Backend.run_model(parsed(text, 24), [x], "reference")
    np.testing.assert_array_equal(y, x.astype(dtype).astype(np.float32))


def test_what_does_not_fit_is_refused():
    def loaded(call, inputs="float[2, 4] x", opset=21):
        text = f"({inputs}) => (float[] y) {{ {call} }}"
        return load(parsed(text, opset, s=scales(3), w=integers(np.int8, 4, 4)), device="reference")

    with pytest.raises(sg.SnuggradError, match=r"must be \(4,\), not \(3,\)"):
        loaded("y = QuantizeLinear(x, s)")(normal(2, 4))
    with pytest.raises(UnsupportedError, match="INT4 is not supported in BitCast"):
        loaded("q = Cast<to=22>(x) y = BitCast<to=21>(q)", opset=26)
    with pytest.raises(sg.SnuggradError, match="its attribute K is missing"):
        loaded("y = com.microsoft.MatMulNBits(x, w, s)")
    with pytest.raises(sg.SnuggradError, match="its input 3 is missing"):
        loaded("y = com.microsoft.DynamicQuantizeMatMul(x, w)")
    with pytest.raises(sg.SnuggradError, match="alpha has the wrong type"):
        loaded('y = com.microsoft.QuickGelu<alpha="one">(x)')
    with pytest.raises(UnsupportedError, match="Input 6 of"):
        loaded("y = com.microsoft.DynamicQuantizeMatMul(x, w, s, , , s)")
    with pytest.raises(UnsupportedError, match=r"com\.microsoft\.MoE is not supported"):
        loaded("y = com.microsoft.MoE(x)")


@pytest.mark.peers
def test_int8_minilm_is_as_near_to_float32_as_in_onnx_runtime():
    """A value at a tie may round either way, and that spreads, so the two need not be equal."""
    runtime = pytest.importorskip("onnxruntime")
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(0, 30000, (2, 24))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids % 2}
    paths = [
        hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
        for name in ("model", "model_quantized")
    ]
    exact, theirs = (runtime.InferenceSession(path).run(None, inputs)[0] for path in paths)
    net = load(paths[1], device="cpu")
    ours = net(**inputs)["last_hidden_state"].numpy()
    assert np.linalg.norm(ours - exact) < 1.2 * np.linalg.norm(theirs - exact)
    assert net.plan(**inputs).state_bytes < 23.5e6


@pytest.mark.parametrize("call", ["MatMul(d, t)", "Gemm<transB=1>(d, d)"])
def test_a_long_sum_of_two_activations_does_not_overflow(call):
    text = f"""(uint8[1, n] x) => (float[1, 1] y) {{ d = DequantizeLinear(x, scale, zero)
        q = Transpose(x) t = DequantizeLinear(q, scale, zero) y = {call} }}"""
    model = parsed(text, 21, scale=np.float32(1), zero=np.uint8(1))
    y = load(model, device="reference")(np.full((1, 40000), 255, np.uint8))["y"]
    assert y.item() == pytest.approx(254**2 * 40000, rel=1e-3)


@pytest.mark.filterwarnings("error")  # a size that had to be fixed would warn
def test_an_integer_convolution_pads_a_dynamic_length():
    text = """(uint8[1, 4, n] x) => (int32[1, 6, m] y) {
        y = ConvInteger<auto_pad="SAME_UPPER", strides=[2]>(x, w, zero) }"""
    model = parsed(text, w=integers(np.int8, 6, 4, 3), zero=np.uint8(9))
    nets = [load(model, device="reference", dims=dims) for dims in ({"n": 9}, {})]
    for x in (integers(np.uint8, 1, 4, n) for n in (7, 8, 1)):
        assert nets[0](x)["y"].tolist() == nets[1](x)["y"].tolist()
