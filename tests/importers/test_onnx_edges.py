"""Corners of ONNX's operators, and files that ask for too much."""

import itertools
import re

import numpy as np
import onnx
import pytest
from onnx_texts import assert_matches, normal, parsed

import snuggrad as sg
from snuggrad.onnx import limits, load
from snuggrad.onnx.rules import control

LEAST, MOST = -(2**63), 2**63 - 1
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"


def ints(*values):
    return np.array(values, np.int64)


def test_a_tie_in_nearest_resize(device):
    call = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)'
    model = parsed(f"(float[20] x) => (float[4] y) {{ y = {call} }}", s=np.float32([0.2]))
    assert load(model)(np.arange(20, dtype="f"))["y"].tolist() == [0, 5, 10, 15]


@pytest.mark.peers
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    "mode",
    [
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
        *("align_corners", "asymmetric", "tf_half_pixel_for_nn"),
    ],
)
@pytest.mark.parametrize("by", ["scales", "sizes"])
def test_nearest_resize_matches_onnx_runtime(by, mode, rounding):
    runtime = pytest.importorskip("onnxruntime")
    given = "float[1] s" if by == "scales" else "int64[1] s"
    text = f"""(float[n] x, {given}) => (float[m] y) {{
        y = Resize<coordinate_transformation_mode="{mode}", nearest_mode="{rounding}">
        (x, no, {"s" if by == "scales" else "no, s"}) }}"""
    model = parsed(text, 11 if mode.startswith("tf") else 19, no=np.float32([]))
    net = load(model, device="reference")
    session = runtime.InferenceSession(model.SerializeToString())
    scales = np.float32([0.1, 0.2, 0.3, 1 / 3, 0.4, 0.6, 0.7, 0.8, 1.01, 1.1, 1.2, 1.5, 2, 2.4, 3])
    values = scales if by == "scales" else ints(1, 2, 3, 6, 7, 12, 21, 22, 46, 64)
    for length, value in itertools.product((14, 20, 26, 45), values):
        inputs = {"x": np.arange(length, dtype="f"), "s": value[None]}
        assert net(**inputs)["y"].tolist() == session.run(None, inputs)[0].tolist(), inputs


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_resize_that_changes_no_length_is_a_copy(mode):
    text = f'(float[3, 2] x) => (float[3, 2] y) {{ y = Resize<mode="{mode}">(x, , s) }}'
    net = load(parsed(text, s=np.float32([1.3, 1.2])), device="reference")
    np.testing.assert_array_equal(net(normal(3, 2))["y"].numpy(), normal(3, 2))


def specified_slice(length, start, end, step):
    start, end = (n + length if n < 0 else n for n in (start, end))
    if step > 0:
        return list(range(min(max(start, 0), length), min(max(end, 0), length), step))
    return list(range(min(max(start, 0), length - 1), min(max(end, -1), length - 1), step))


@pytest.mark.parametrize("dims", [{}, {"n": 6}])
@pytest.mark.parametrize("step", [LEAST, -2, -1, 1, 2, MOST])
def test_slice_clamps_as_specified(step, dims):
    text = "(float[n] x) => (float[m] y) { y = Slice(x, start, end, axis, step) }"
    for start, end in itertools.product((LEAST, -9, -1, 0, 9, MOST), (LEAST, -9, 0, 2**31, MOST)):
        model = parsed(text, start=ints(start), end=ints(end), axis=ints(0), step=ints(step))
        net = load(model, device="reference", dims=dims)
        for n in (0, 5):
            got = net(np.arange(n, dtype="f"))["y"].tolist()
            assert got == specified_slice(n, start, end, step), (n, start, end)


def test_squeeze_with_empty_axes_drops_every_axis_of_one(device):
    text = "(float[1, 5, 1] x) => (float[] y) { y = Squeeze(x, axes) }"
    older = parsed(text.replace(", axes", ""), 11)
    older.graph.node[0].attribute.add(name="axes", type=onnx.AttributeProto.INTS)
    for model in (parsed(text, axes=ints()), older):
        assert load(model)(normal(1, 5, 1))["y"].shape == (5,)
    text = "(float[n] x) => (int64 y) { s = Shape(x) y = Squeeze(s, axes) }"
    assert load(parsed(text, axes=ints()), dims={"n": 4})(normal(3))["y"].tolist() == 3


def test_a_past_of_length_zero_is_within_the_bounds(device):
    model = parsed("""(float[n, 4] x, float[past, 4] cache) => (float[n, 4] y, float[?, 4] k) {
        k = Concat<axis=0>(cache, x) t = Transpose(k) s = MatMul(x, t) p = Softmax(s)
        y = MatMul(p, k) }""")
    net = load(model, dims={"n": 4, "past": 8})
    for past in (0, 3):
        assert_matches(net, model, x=normal(2, 4), cache=normal(past, 4))
    compiles = sg.counters().compiles
    assert_matches(net, model, x=normal(3, 4), cache=normal(0, 4))
    assert sg.counters().compiles == compiles, "the other sizes stay dynamic"
    assert net.plan(normal(1, 4), normal(0, 4)).output_bytes >= 2 * 4 * 4 * 4


def test_a_hidden_key_that_is_nan_changes_nothing(device):
    text = """(float[1, 1] q, float[1, 2] k, float[2, 1] v, bool[2] seen) => (float[1, 1] y) {
        a = MatMul(q, k) s = Where(seen, a, low) p = Softmax(s) y = MatMul(p, v) }"""
    net = load(parsed(text, low=np.array(-3e38, "f")))
    arrays = map(np.float32, ([[1]], [[1, np.nan]], [[5], [7]]))
    assert net(*arrays, np.array([True, False]))["y"].tolist() == [[5]]


def calling(*bodies):
    """The graph calls the last of the functions f0, f1 and so on."""
    opsets = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    functions = "".join(f"{opsets} f{n} (x) => (y) {{ {x} }}\n" for n, x in enumerate(bodies))
    model = parsed(f"(float[2] x) => (float[2] y) {{ y = own.f{len(bodies) - 1}(x) }} {functions}")
    model.opset_import.add(domain="own", version=1)
    return model


def doubling(depth, first="y = Neg(x)"):
    return calling(first, *(f"a = own.f{n}(x) y = own.f{n}(a)" for n in range(depth)))


def single(body, x="float[1, 1, 2, 2]", **constants):
    return parsed(f"({x} x) => (float[] y) {{ {body} }}", **constants)


def loop(inputs, inner="b = Identity(a)", name="y"):
    return f"""{name} = Loop<body = g{name} (int64 i{name}, bool c{name}, float[] a) =>
        (bool d{name}, float[] b) {{ d{name} = Identity(c{name}) {inner} }}>({inputs})"""


BIG = 10**15
NUMBERS = f"c = Constant<value_floats={[1.0] * 20000}>() y = Add(x, c)"
DOUBLED = " ".join(f"n{n} = Neg(c{n}) c{n + 1} = Concat<axis=0>(c{n}, n{n})" for n in range(50))
TOO_MUCH = {
    "input": (single("y = Neg(x)", "float[100000, 100000, 100000]"), "x .*shape"),
    "Resize": (single("y = Resize(x, , s)", s=np.float32([1, 1, 1e6, 1e6])), "Resize 'y'"),
    "one axis": (single("y = Resize(x, , , s)", s=ints(1, 1, 2, 10**10)), r"2\*\*24"),
    "infinite scale": (single("y = Resize(x, , s)", s=np.float32([1, 1, 1, np.inf])), "scales"),
    "Expand": (single("e = Expand(x, s) y = ReduceSum(e)", s=ints(BIG, 1, 1, 1)), "Expand 'e'"),
    "Tile": (single("y = Tile(x, s)", s=ints(1, 1, MOST, MOST)), "Tile 'y'"),
    "ConstantOfShape": (single("y = ConstantOfShape(s)", s=ints(BIG)), "ConstantOfShape 'y'"),
    "Range": (single("y = Range(a, b, a)", a=np.float32(1), b=np.float32(1e30)), "Range 'y'"),
    "Pad": (single("y = Pad(x, s)", s=ints(*[0] * 7, BIG)), "Pad 'y'"),
    **{
        mode: (single(f'y = Pad<mode="{mode}">(x, s)', s=ints(*[0] * 7, BIG)), "Pad 'y'")
        for mode in ("edge", "reflect", "wrap")
    },
    "OneHot": (single("y = OneHot(x, s, v)", s=ints(BIG), v=normal(2)), "OneHot 'y'"),
    "MaxPool": (
        single(f"y = MaxPool<kernel_shape=[1, {10**9}], pads=[0, 0, 0, {10**9}]>(x)"),
        "unrolled",
    ),
    "folding": (single(f"{DOUBLED} y = Neg(c50)", c0=normal(2)), "Concat"),
    "long Loop": (single(loop("n, , x"), n=np.int64(BIG)), "steps"),
    "endless Loop": (single(loop('"", "", x')), "never ends"),
    "recursion": (calling("y = own.f0(x)"), "f0 calls itself"),
    "mutual recursion": (calling("y = own.f1(x)", "y = own.f0(x)"), "calls itself"),
    "doubling functions": (doubling(30), "inlined"),
    "doubling constants": (doubling(15, NUMBERS), "inlined"),
    "deep functions": (calling("y = Neg(x)", *(f"y = own.f{n}(x)" for n in range(99))), "nest"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_model_that_asks_for_too_much_gets_one_message(command, tmp_path, name):
    model, message = TOO_MUCH[name]
    onnx.save(model, path := tmp_path / "m.onnx")
    for verb in ("run", "plan"):
        status, text, _ = command(verb, path)
        assert re.fullmatch(f"snuggrad: .*{message}.*", status)
        assert not text


def test_nested_functions_within_the_limits_run():
    assert load(doubling(3), device="reference")(np.float32([1, 2]))["y"].tolist() == [1, 2]


def test_an_attribute_counts_as_often_as_a_function_copies_it(monkeypatch):
    twice = "a = own.f{0}<v: floats = @v>(x) y = own.f{0}<v: floats = @v>(a)"
    first = "c = Constant<value_floats: floats = @v>() y = Add(x, c)"
    model = calling(first, *map(twice.format, range(4)))
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("v", [1.0] * 100))
    monkeypatch.setattr(limits, "MAX_INLINED_BYTES", 16 * 400)
    with pytest.raises(sg.SnuggradError, match="bytes of attributes"):
        load(model)


def test_nested_loops_share_one_limit(monkeypatch):
    monkeypatch.setattr(control, "MAX_STEPS", 20)
    monkeypatch.setattr(limits, "MAX_STEPS", 20)
    body = loop("n, go, x", loop("n, go, a", name="z") + " b = Identity(z)")

    def run(turns):
        model = single(body, "float[1]", n=np.int64(turns), go=np.bool(True))
        return load(model, device="reference")(np.float32([3]))["y"].tolist()

    with pytest.raises(sg.SnuggradError, match="takes 25 steps"):
        run(5)
    assert run(4) == [3]
