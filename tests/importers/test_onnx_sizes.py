"""Sizes that depend on values, and dynamic sizes through the operators that change lengths."""

import json

import numpy as np
import onnx
import pytest
import typer
from onnx_texts import assert_matches, normal, parsed
from typer.testing import CliRunner

import snuggrad as sg
from snuggrad.cli.plan import plan
from snuggrad.cli.run import run
from snuggrad.core.errors import CaptureError, InputError, ShapeError
from snuggrad.onnx import load, stages


@pytest.fixture
def traced(monkeypatch):
    """The stages that have been traced. Unlike compiles, they do not depend on the disk cache."""
    found, add = [], stages._Fork.add
    monkeypatch.setattr(stages._Fork, "add", lambda *args: (found.append(args[1]), add(*args)))
    return found


def assert_one_program(traced, model, cases, count=None, **options):
    net = load(model, **options)
    assert_matches(net, model, **cases[0])
    before = len(traced), sg.counters().compiles
    for inputs in cases[1:]:
        assert_matches(net, model, **inputs)
    assert (len(traced), sg.counters().compiles) == before
    assert count in (None, len(traced))
    return net


def ints(*values):
    return np.array(values, np.int64)


def durations():
    """As in speech synthesis, where a size passes through floats on its way to other shapes."""
    text = """(float[n] d) => (float[?, ?] y) {
        c = Ceil(d) s = ReduceSum<keepdims=0>(c) frames = Cast<to=7>(s)
        first = Constant<value_ints=[0]>() two = Constant<value_ints=[2]>()
        f = Unsqueeze(frames, first) shape = Concat<axis=0>(two, f)
        ones = ConstantOfShape<value=float[1] {1}>(shape)
        zero = Constant<value_float=0.0>() step = Constant<value_float=1.0>()
        both = Shape(ones) one = Constant<value_int=1>() length = Gather(both, one)
        limit = Cast<to=1>(length) ramp = Range(zero, limit, step) y = Mul(ones, ramp) }"""
    return parsed(text)


def test_a_predicted_length_is_read_once(device, traced):
    cases = [{"d": np.full(n, x, np.float32)} for n, x in [(3, 2.5), (8, 30), (1, 0.5)]]
    net = assert_one_program(traced, durations(), cases, 2, dims={"n": 8})
    assert net.dims == {"n": 8, "frames": 1024}
    assert_matches(net, durations(), d=np.full(2, 600, np.float32))
    assert net.dims["frames"] == 4096


def test_dims_bounds_a_computed_size_for_plans_and_budgets():
    net = load(durations(), dims={"n": 8, "frames": 5000})
    plan = net.plan(sg.Spec((3,)))
    assert 2 * 5000 * 4 <= plan.output_bytes <= plan.peak_bytes < 3 * 5000 * 4
    assert plan.peak_bytes == net.plan(np.ones(3, np.float32)).peak_bytes
    assert "Peak" in str(plan)
    with pytest.raises(ShapeError, match=r"'ones'.*'frames' is 6000, but dims bounds it by 5000"):
        net(np.full(2, 3000, np.float32))
    with pytest.raises(sg.OutOfMemoryError, match="which dims sets: 'frames': 5000"):
        load(durations(), dims={"frames": 5000}, memory=plan.peak_bytes // 2)(normal(3) ** 2)
    with pytest.raises(InputError, match="dims names frame, but"):
        load(durations(), dims={"frame": 5})


@pytest.mark.parametrize("command", [plan, run])
def test_the_commands_take_a_bound(command, tmp_path):
    onnx.save(durations(), path := str(tmp_path / "m.onnx"))
    (app := typer.Typer()).command()(command)
    arguments = [path, "--json", "--bound", "frames=5000"]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert 2 * 5000 * 4 <= json.loads(output)["peak_bytes"] < 3 * 5000 * 4


@pytest.mark.parametrize("memory", [None, "1GB"])
def test_the_plan_of_several_stages_is_the_peak_of_a_call(memory):
    text = f"""(float[{(n := 1 << 19)}] x) => (float[?] y) {{
        a = Mul(x, w) m = Greater(a, w) p = Compress(a, m) y = Softmax(p) }}"""
    net = load(parsed(text, w=normal(n)), device="cpu", memory=memory)
    x = sg.asarray(1 + np.sign(normal(n)), device="cpu")  # which keeps every element
    planned = net.plan(sg.Spec((n,))).peak_bytes
    sg.memory.release_cache("cpu")
    before = sg.memory.stats("cpu")
    others = before.used_bytes + before.cached_bytes - 2 * 4 * n
    sg.memory.set_cache_limit(0, "cpu")
    try:
        sg.memory.reset_peak("cpu")
        shapes = [net(x)["y"].shape for _ in range(2)]
    finally:
        sg.memory.set_cache_limit(None, "cpu")
    assert shapes == [(n,), (n,)]
    assert sg.memory.stats("cpu").peak_bytes - others == pytest.approx(planned, rel=0.02)


def test_a_budget_takes_the_margin_off_a_bound_that_grows():
    net = load(durations(), memory=4096)
    assert_matches(net, durations(), d=np.full(2, 10, np.float32))
    assert net.dims == {"frames": 20}


def test_equal_masks_share_a_count_which_may_be_zero(device, traced):
    model = parsed("""(float[n, 3] x) => (float[?] y, int64[2, ?] p) {
        zero = Constant<value_float=0.0>() mask = Greater(x, zero) square = Mul(x, x)
        p = NonZero(mask) i = Transpose(p) a = GatherND(x, i)
        q = NonZero(mask) j = Transpose(q) b = GatherND(square, j) y = Add(a, b) }""")
    cases = [{"x": x} for x in (normal(4, 3), -(normal(2, 3) ** 2), normal(9, 3) ** 2)]
    net = assert_one_program(traced, model, cases, 2, dims={"n": 9})
    assert net.dims == {"n": 9, "p": 27}
    assert net.plan(sg.Spec((4, 3))).output_bytes >= 27 * (4 + 16)


def test_sizes_that_turn_out_equal_are_guarded(traced):
    model = parsed("""(float[5] x, bool[5] m, bool[5] k) => (float[?] y) {
        a = Compress(x, m) b = Compress(x, k) y = Add(a, b) }""")

    def case(m, k):
        return {"x": normal(5), "m": np.arange(5) < m, "k": np.arange(5) >= 5 - k}

    net = assert_one_program(traced, model, [case(2, 2), case(4, 4), case(0, 0)], 2)
    assert_matches(net, model, **case(3, 1))  # which broadcasts
    with pytest.raises(ShapeError, match=r"Add 'y'.*3 meets 2.*Here a = 3, b = 2"):
        net(**case(3, 2))


@pytest.mark.parametrize("attributes", ["sorted=1", "axis=1"])
def test_unique(attributes, traced):
    text = "(int64[3, n] x) => (int64[?] y, int64[?] i, int64[?] v, int64[?] c)"
    model = parsed(f"{text} {{ y, i, v, c = Unique<{attributes}>(x) }}")
    net, random = load(model, dims={"n": 12}, device="reference"), np.random.default_rng(0)
    for n in (12, 1, 7):
        x = random.integers(0, 2, (3, n))
        wanted = np.unique(x, True, True, True, axis=1 if "axis" in attributes else None)
        for got, y in zip(net(x).values(), wanted, strict=True):
            np.testing.assert_array_equal(got.numpy().ravel(), y.ravel())
    assert len(traced) == 2


@pytest.mark.parametrize(
    ("node", "values"),
    [
        ("y = Slice(x, zero, s)", [[2], [5], [40]]),
        ("y = Slice(x, s, end)", [[-2], [-5], [-40]]),
        ("y = Slice(x, s, zero, zero, back)", [[2], [1], [40]]),
        ("y, i = TopK<axis=0>(x, s)", [[2], [6], [1]]),
        ("y = Reshape(x, s)", [[6, 4], [8, 3]]),
        ("y = Pad(x, s)", [[4, 0, 0, 3], [3, 0, 0, 4]]),
    ],
)
def test_a_size_may_be_an_input(node, values, traced):
    text = f"(float[6, 4] x, int64[{len(values[0])}] s) => (float[?, ?] y) {{ {node} }}"
    model = parsed(text, zero=ints(0), end=ints(2**63 - 1), back=ints(-1))
    assert_one_program(traced, model, [{"x": normal(6, 4), "s": ints(*s)} for s in values])


def test_a_branch_may_hold_a_count_and_change_a_shape(traced):
    model = parsed("""(float[6] x, bool c) => (int64[1, ?] y) { y = If(c) <
        then_branch = a () => (int64[1, ?] t) { r = Relu(x) t = NonZero(r) },
        else_branch = b () => (int64[1, ?] t) { t = Constant<value=int64[1, 1] {7}>() }> }""")
    cases = [{"x": x, "c": np.array(True)} for x in (normal(6), normal(6) ** 2)]
    net = assert_one_program(traced, model, cases)
    assert_matches(net, model, x=normal(6), c=np.array(False))
    assert net.plan(**cases[0]).output_bytes >= 6 * 8
    with pytest.raises(CaptureError, match=r"If 'y'.*planned without real inputs"):
        net.plan(sg.Spec((6,)), sg.Spec((), sg.bool))
    with pytest.raises(CaptureError, match=r"If 'y'.*inside a function under jit"):
        sg.jit(lambda x, c: net(x, c))(normal(6), np.array(True))


def test_a_loop_that_counts_runs_between_stages():
    text = """(float[4] x) => (float[?] y) { a = Neg(x) z = Loop(two, yes, a) <
        body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
            d = Identity(c) m = ReduceMean(v) k = Greater(v, m) w = Compress(v, k) }>
        y = Neg(z) }"""
    model = parsed(text, two=np.array(2), yes=np.array(True))
    assert_matches(load(model), model, x=np.arange(4, dtype=np.float32))
    with pytest.raises(CaptureError, match=r"Loop 'z'.*budget"):
        load(model, memory="1GB")(normal(4))


def test_a_trip_count_is_a_size(traced):
    text = """(int64 n, float[2] x) => (float[?, 2] y) { z, y = Loop(n, , x) <
        body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w, float[2] u) {
            d = Identity(c) w = Add(v, v) u = Neg(w) }> }"""
    net = load(parsed(text))
    for n in (3, 7):
        wanted = -normal(2) * 2 ** np.arange(1, n + 1)[:, None]
        np.testing.assert_allclose(net(np.array(n), normal(2))["y"].numpy(), wanted)
    assert len(traced) == 2


def test_a_position_in_a_sequence_is_read_between_stages():
    model = parsed("""(float[3] x, int64 at) => (float[3] y) {
        a = Neg(x) s = SequenceConstruct(x, a) y = SequenceAt(s, at) }""")
    net = load(model, memory="1MB")
    for at in (1, 0):
        assert_matches(net, model, x=normal(3), at=np.array(at))


HALVED = "s = Shape(x) f = Cast<to=1>(s) h = Mul(f, half) d = Ceil(h) t = Cast<to=7>(d)"


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Resize(x, , up)",
        'y = Resize<mode="linear">(x, , half)',
        'y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, , , fixed)',
        f'{HALVED} y = Resize<mode="linear">(x, , , t)',
        "c = Conv<pads=[2, 1], strides=[2], dilations=[2]>(x, w) y = Relu(c)",
        'y = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, w)',
        "y = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1>(x)",
        "y = ConvTranspose<pads=[1, 1], strides=[2], output_padding=[1]>(x, w)",
        'y = Pad<mode="reflect">(x, pads)',
        "c = Conv<pads=[1, 1], strides=[2]>(x, w) u = Resize(c, , up) y = Concat<axis=1>(x, u)",
    ],
)
def test_dims_go_through_what_changes_lengths(nodes, traced):
    scales = {"up": np.float32([1, 1, 2]), "half": np.float32([1, 1, 0.5])}
    constants = {"w": normal(2, 2, 3), "fixed": ints(1, 2, 7), "pads": ints(0, 0, 2, 0, 0, 1)}
    model = parsed(f"(float[1, 2, n] x) => (float[1, ?, ?] y) {{ {nodes} }}", **scales, **constants)
    lengths = (6, 4, 20) if "Concat" in nodes else (6, 5, 20)
    assert_one_program(traced, model, [{"x": normal(1, 2, n)} for n in lengths], 1, dims={"n": 20})


def test_a_node_that_needs_a_fixed_size_says_so():
    model = parsed("(float[n, 1] x) => (float[?] y) { y = Squeeze(x) }")
    net = load(model, dims={"n": 8})
    assert_matches(net, model, x=normal(3, 1))
    with pytest.warns(UserWarning, match="Squeeze 'y' needs the size 'n' to be fixed"):
        assert_matches(net, model, x=normal(1, 1))


def test_an_input_that_is_too_short_is_refused_in_the_terms_of_the_file():
    model = parsed("(float[1, 2, n] x) => (float[1, 2, ?] y) { y = Conv(x, w) }", w=normal(2, 2, 3))
    net = load(model, dims={"n": 8})
    net(normal(1, 2, 5))
    with pytest.raises(ShapeError, match=r"Conv 'y'.*\(1, 2, 2\) is smaller.*Here n = 2"):
        net(normal(1, 2, 2))


@pytest.mark.parametrize("is_centred", [0, 1])
def test_any_number_of_boxes_is_suppressed_by_one_program(fast_device, is_centred, traced):
    if is_centred and fast_device != "reference":
        pytest.skip("It is only other arithmetic.")
    text = f"""(float[2, n, 4] b, float[2, 3, n] s, float[1] t) => (int64[?, 3] y) {{
        y = NonMaxSuppression<center_point_box={is_centred}>(b, s, most, overlap, t) }}"""
    model = parsed(text, most=ints(5), overlap=np.float32([0.2]))
    cases = [
        {"b": abs(normal(2, n, 4)), "s": normal(2, 3, n), "t": np.float32([threshold])}
        for n, threshold in [(20, 0), (30, 1.5), (7, 9), (1, -9), (12, -9)]
    ]
    assert_one_program(traced, model, cases, 3, dims={"n": 30})


def assert_matches_onnx_runtime(net, model, cases, traced):
    session = pytest.importorskip("onnxruntime").InferenceSession(model)
    counts, shapes = set(), set()
    for inputs in cases:
        for got, wanted in zip(net(**inputs).values(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(got.numpy(), wanted, atol=1e-3, strict=True)
        counts.add((len(traced), sg.counters().compiles))
        shapes.add(wanted.shape)
    assert len(counts) == 1 and len(shapes) == len(cases)


@pytest.mark.peers
def test_a_detector_matches_onnx_runtime(traced):
    """A small YOLO, whose head gives a centred box and three scores for each cell."""
    text = """(float[1, 3, h, w] image) => (float[?, 4] boxes, int64[?] labels) {
        a = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(image, w1) b = Relu(a)
        c = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(b, w2) d = Relu(c) u = Resize(d, , up)
        e = Concat<axis=1>(b, u) f = Conv(e, w3) g = Sigmoid(f) cells = Reshape(g, flat)
        places, scores = Split<axis=1>(cells, parts) all = Transpose<perm=[0, 2, 1]>(places)
        kept = NonMaxSuppression<center_point_box=1>(all, scores, most, overlap, least)
        labels = Gather<axis=1>(kept, one) which = Gather<axis=1>(kept, two)
        own = Gather(all, zero) boxes = Gather(own, which) }"""
    given = {
        "w1": normal(8, 3, 3, 3) / 4,
        "w2": normal(9, 8, 3, 3) / 4,
        "w3": normal(7, 17, 1, 1) / 4,
    }
    given |= {"up": np.float32([1, 1, 2, 2]), "flat": ints(1, 7, -1), "parts": ints(4, 3)}
    given |= {"most": ints(100), "overlap": np.float32([0.45]), "least": np.float32([0.6])}
    model = parsed(text, **given, zero=np.array(0), one=np.array(1), two=np.array(2))
    cases = [{"image": normal(1, 3, *space)} for space in [(32, 48), (64, 64), (8, 12)]]
    net = load(model, device="cpu", dims={"h": 64, "w": 64})
    assert_matches_onnx_runtime(net, model.SerializeToString(), cases, traced)


@pytest.mark.peers
def test_piper_matches_onnx_runtime(traced):
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, quiet = hf_hub_download("rhasspy/piper-voices", voice), np.float32([0, 1, 0])
    sentences = [np.random.default_rng(n).integers(1, 60, (1, n)) for n in (20, 45, 5)]
    cases = [{"input": x, "input_lengths": ints(x.size), "scales": quiet} for x in sentences]
    assert_matches_onnx_runtime(
        load(path, device="cpu", dims={"phonemes": 512}), path, cases, traced
    )


def test_grad_through_a_model_is_refused_and_beside_it_works():
    net = load(parsed("(float[2] x) => (float[2] y) { y = Neg(x) }"))
    with pytest.raises(sg.SnuggradError, match="has no gradient"):
        sg.grad(lambda x: net(x * 2)["y"].sum())(sg.ones(2))
    assert sg.grad(lambda x: (x * net(x.detach())["y"]).sum())(sg.ones(2)).tolist() == [-1, -1]
