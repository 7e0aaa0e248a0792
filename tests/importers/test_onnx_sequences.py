"""ONNX's sequences and optionals, RoiAlign, and older opsets."""

import numpy as np
import onnx
import pytest
from onnx_texts import assert_matches, normal, parsed

import snuggrad as sg
from snuggrad.onnx import load


def test_a_sequence_inside_a_model_takes_one_program(device):
    model = parsed(
        """(float[n, 6] x) => (float[n, 2, 2] y) {
        parts = SplitToSequence<axis=1>(x, two) fewer = SequenceErase(parts, one)
        first = SequenceAt(fewer, zero) more = SequenceInsert(fewer, first, one)
        two_left = SequenceErase(more) y = ConcatFromSequence<axis=1, new_axis=1>(two_left) }""",
        zero=np.array(0),
        one=np.array(1),
        two=np.array(2),
    )
    net = load(model, dims={"n": 5})
    for n in 5, 2:
        assert_matches(net, model, x=normal(n, 6))
    assert len(net.plan(normal(3, 6)).kernels) == 1


def test_sequences_and_optionals_as_inputs_and_outputs():
    text = """(seq(float[n]) xs, optional(float[2]) maybe) => (seq(float[n]) ys, bool has) {
        ys = SequenceMap<body = g (float[n] x) => (float[n] y) { y = Neg(x) }>(xs)
        has = OptionalHasElement(maybe) }"""
    net = load(parsed(text, 18), device="reference")
    assert net.inputs["xs"].is_sequence and net.inputs["maybe"].is_optional
    for xs, maybe in ([normal(2), normal(3)], [normal(2)]), ([], []), ([normal(4)], [None]):
        ys, has = net(xs, *maybe).values()
        assert [y.tolist() for y in ys] == [(-x).tolist() for x in xs]
        assert has.item() == any(x is not None for x in maybe)
    inside = sg.jit(lambda x: net([x, x])["ys"][1])(sg.ones(2, device="reference"))
    assert inside.tolist() == [-1, -1]
    with pytest.raises(sg.SnuggradError, match="xs must be a list"):
        net(normal(2))
    with pytest.raises(sg.SnuggradError, match=r"xs\[1\] must be float32"):
        net([normal(2), np.arange(2)])


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ("s = SequenceConstruct(x) y = SequenceAt(s, one)", "of 1 has no position 1"),
        ("s = SequenceConstruct(x) y = Relu(s)", "takes tensors, not sequences"),
        ("y = SequenceAt(x, one)", "takes a sequence"),
        ("y = SequenceConstruct(x)", "not a sequence"),
    ],
)
def test_a_misused_sequence_is_a_clear_error(calls, message):
    model = parsed(f"(float[2] x) => (float[2] y) {{ {calls} }}", one=np.array(1))
    with pytest.raises(sg.SnuggradError, match=message):
        load(model, device="reference")(normal(2))


@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("max", 0), ("avg", 2)])
def test_roi_align(fast_device, mode, ratio):
    model = parsed(
        f"""(float[2, 3, 9, 8] x, float[3, 4] boxes, int64[3] images) => (float[3, 3, 2, 3] y) {{
        y = RoiAlign<mode="{mode}", sampling_ratio={ratio}, output_height=2, output_width=3,
        spatial_scale=0.5>(x, boxes, images) }}"""
    )
    net, boxes = load(model), np.float32([[0, 0, 15, 17], [-9, 3, 7.5, 30], [4, 4, 4.5, 5]])
    for scale in 1, 0.3:
        inputs = {"x": normal(2, 3, 9, 8), "boxes": boxes * scale, "images": np.array([1, 0, 1])}
        assert_matches(net, model, **inputs)


@pytest.mark.parametrize("reduction", ["mul", "max", "min"])
def test_scatters_that_reduce(fast_device, reduction):
    call = f'y = ScatterND<reduction="{reduction}">(x, at, new)'
    model = parsed(
        f"(float[4, 5] x, int64[3, 1] at, float[3, 5] new) => (float[4, 5] y) {{ {call} }}", 18
    )
    assert_matches(
        load(model), model, x=normal(4, 5), at=np.array([[1], [-1], [1]]), new=normal(3, 5)
    )


def test_an_older_opset_is_converted_and_its_weights_stay_in_the_file(tmp_path):
    model = parsed(
        """(float[1, 1, 2, 64] x) => (float[1, 1, 2, 38] y) {
        a = MatMul(x, w) b = Clip<min=0.0>(a) y = Resize(b, scales) }""",
        10,
        w=normal(64, 64),
        scales=np.float32([1, 1, 1, 0.6]),
    )
    onnx.save(model, tmp_path / "old.onnx")
    x, columns = normal(1, 1, 2, 64), np.ceil(np.arange(38) / 0.6 - 1e-4).astype(int)
    y = load(tmp_path / "old.onnx", device="reference")(x)["y"].numpy()
    np.testing.assert_allclose(y, np.maximum(x @ normal(64, 64), 0)[..., columns], atol=1e-5)
