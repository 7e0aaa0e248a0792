"""Loops, branches and recurrent layers stay regions, so that one program serves every call."""

import numpy as np
import pytest
from onnx_texts import assert_matches, normal, parsed

import snuggrad as sg
from snuggrad.onnx import load


def assert_one_program(model, cases, **options):
    """A model that had to stop and read a value could not be called under `jit`."""
    net = load(model, **options)
    assert_matches(net, model, **cases[0])
    before = sg.counters().compiles
    for inputs in cases[1:]:
        assert_matches(net, model, **inputs)
    assert sg.counters().compiles == before
    sg.jit(lambda inputs: net(**inputs)).plan(cases[0])


@pytest.mark.parametrize(("layer", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_layer_takes_any_length(layer, gates):
    text = f"(float[time, 2, 3] x) => (float[] y) {{ y = {layer}<hidden_size=4>(x, w, r, b) }}"
    model = parsed(
        text, w=normal(1, 4 * gates, 3), r=normal(1, 4 * gates, 4), b=normal(1, 8 * gates)
    )
    assert_one_program(model, [{"x": normal(n, 2, 3)} for n in (5, 1, 40)], dims={"time": 20000})


@pytest.mark.parametrize("batch", [1, 3])
def test_a_recurrent_layer_reads_its_weights_where_loading_packed_them(batch):
    layer = 'LSTM<hidden_size=104, direction="bidirectional">(x, w, r)'
    weights = {"w": normal(2, 416, 5), "r": normal(2, 416, 104) / 16}
    model = parsed(f"(float[9, {batch}, 5] x) => (float[] y) {{ y = {layer} }}", **weights)
    net = load(model, device="cpu")
    assert_matches(net, model, x=(x := normal(9, batch, 5)))
    assert net.plan(x).arena_bytes < weights["r"][0].nbytes


def test_a_loop_over_a_dynamic_axis_stacks_its_rows():
    text = """(float[n, 3] x) => (float[] total, float[] y) {
        s = Shape(x) count = Gather(s, zero)
        total, y = Loop(count, yes, start) <
            body = b (int64 i, bool c, float[3] a) => (bool d, float[3] sum, float[3] out) {
                d = Identity(c) row = Gather(x, i) sum = Add(a, row) out = Neg(sum) }> }"""
    model = parsed(text, zero=np.array(0), yes=np.array(True), start=normal(3))
    assert_one_program(model, [{"x": normal(n, 3)} for n in (4, 9)], dims={"n": 100})


def test_a_loop_may_end_on_a_value_and_hold_a_branch():
    text = """(float x, int64 most) => (float y) { y = Loop(most, yes, x) <
        body = b (int64 i, bool c, float a) => (bool d, float next) {
            small = Less(a, ten)
            next = If(small) <then_branch = t () => (float u) { u = Add(a, a) },
                else_branch = e () => (float v) { v = Add(a, ten) }>
            d = Less(next, hundred) }> }"""
    model = parsed(text, yes=np.array(True), ten=np.float32(10), hundred=np.float32(100))
    cases = [(1, 2**63 - 1), (1, 3), (95, 7), (4, 0)]
    assert_one_program(model, [{"x": np.array(x, "f"), "most": np.array(n)} for x, n in cases])


def test_a_scan_takes_other_axes_and_directions():
    text = """(float[2, 5] x) => (float[] total, float[] y) { total, y = Scan(start, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], scan_output_directions = [1],
        body = b (float[2] a, float[2] row) => (float[2] sum, float[2] out) {
            sum = Add(a, row) out = Identity(sum) }> }"""
    y = load(parsed(text, start=np.zeros(2, "f")))(x := normal(2, 5))["y"]
    np.testing.assert_allclose(y.numpy(), x[:, ::-1].cumsum(1)[:, ::-1], atol=1e-5)


def test_a_loop_that_stacks_until_a_condition_is_unrolled_within_a_limit(monkeypatch):
    text = """(float x) => (float last, float[] y) { last, y = Loop("", yes, x) <
        body = b (int64 i, bool c, float a) => (bool d, float next, float out) {
            next = Add(a, a) out = Identity(a) d = Less(next, ten) }> }"""
    net = load(parsed(text, yes=np.array(True), ten=np.float32(10)), device="reference")
    assert net(np.array(1, "f"))["y"].tolist() == [1, 2, 4, 8]
    monkeypatch.setattr("snuggrad.onnx.rules.control.MAX_UNROLLED", 20)
    with pytest.raises(sg.SnuggradError, match="does not end in the 20 iterations"):
        net(np.array(0, "f"))


@pytest.mark.parametrize(("declared", "shape"), [("[2, k]", (0, 2, 0)), ("[2, 3]", (0, 2, 3))])
def test_a_loop_that_runs_no_step_stacks_nothing(declared, shape):
    text = f"""(float[2, 3] x, bool go) => (float[] y) {{ y = Loop("", go) <
        body = b (int64 i, bool c) => (bool d, float{declared} z) {{ d = Not(c) z = Neg(x) }}> }}"""
    assert load(parsed(text), device="reference")(normal(2, 3), np.array(False))["y"].shape == shape


def test_a_size_that_a_loop_computes_is_known_inside_jit():
    text = """(float[6] x) => (float[] y) { doubled, end = Loop(two, yes, x, one) <
        body = b (int64 i, bool c, float[6] a, int64[1] n) => (bool d, float[6] e, int64[1] m) {
            d = Identity(c) e = Add(a, a) m = Add(n, one) }> y = Slice(doubled, one, end) }"""
    net = load(parsed(text, two=np.array(2), yes=np.array(True), one=np.array([1])))
    assert sg.jit(lambda x: net(x)["y"])(sg.ones(6)).tolist() == [4, 4]


@pytest.mark.parametrize("node", ["Loop(x) <body", "Scan(x) <body", "If(x) <then_branch"])
def test_a_node_with_a_body_is_checked_at_load(node):
    with pytest.raises(sg.SnuggradError, match="is malformed"):
        load(parsed(f"(bool x) => (bool y) {{ y = {node} = b () => (bool z) {{ z = Not(x) }}> }}"))


def test_an_empty_sequence_ends_in_a_state_of_zeros():
    text = """(float[2, 2, 3] x, int32[2] n) => (float[] y, float[] last) {
        y, last = RNN<hidden_size=4>(x, w, r, , n, h) }"""
    model = parsed(text, w=normal(1, 4, 3), r=normal(1, 4, 4), h=normal(1, 2, 4))
    y, last = load(model, device="reference")(normal(2, 2, 3), np.int32([0, 1])).values()
    assert last.tolist() == [[[0] * 4, y[0, 0, 1].tolist()]]
