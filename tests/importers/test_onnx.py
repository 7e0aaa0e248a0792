"""Loading and calling ONNX models, and `snuggrad run`."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import typer
from onnx_texts import assert_matches, normal, parsed
from typer.testing import CliRunner

import snuggrad as sg
from snuggrad.cli.plan import plan
from snuggrad.cli.run import run
from snuggrad.core.errors import DTypeError, InputError, ShapeError
from snuggrad.onnx import UnsupportedError, load


def dense():
    text = "(float[batch, 16] x) => (float[batch, 32] y) { p = MatMul(x, w) y = Relu(p) }"
    return parsed(text, w=normal(16, 32))


def test_a_model_is_made_from_any_function_and_the_ports_of_another(device):
    ports = load(dense())
    traces = []

    def doubled(x):
        traces.append(x.shape)
        return [sg.concat([x, x], axis=1)]

    model = sg.onnx.Model(doubled, ports.inputs, ports.outputs, ports.device, {"batch": 4}, None, 0)
    for x in normal(2, 16), normal(3, 16):
        assert (model(x=x)["y"].numpy() == np.tile(x, 2)).all()
    assert len(traces) == 1
    assert model.plan(normal(2, 16)).output_bytes >= 4 * 32 * 4
    with pytest.raises(ShapeError, match="batch is 5"):
        model(normal(5, 16))


def test_one_program_serves_every_size_within_the_bounds(device):
    model = parsed("""(float[batch, length, 4] x) => (float[batch, ?] y) {
        zero = Constant<value_int=0>() one = Constant<value_int=1>()
        first = Constant<value_ints=[0]>() four = Constant<value_ints=[4]>()
        s = Shape(x) b = Gather(s, zero) n = Gather(s, one)
        ns = Unsqueeze(n, first) bs = Unsqueeze(b, first)
        width = Mul(ns, four) target = Concat<axis=0>(bs, width)
        flat = Reshape(x, target) w = Squeeze(width)
        places = Range(zero, w, one) ramp = Cast<to=1>(places) wide = Expand(ramp, target)
        y = Add(flat, wide) }""")
    net = load(model, dims={"batch": 4, "length": 9})
    assert_matches(net, model, x=normal(2, 3, 4))
    for shape in [(1, 1, 4), (4, 9, 4)]:
        assert_matches(net, model, x=normal(*shape))
    assert net.plan(normal(1, 1, 4)).output_bytes >= 4 * 9 * 4 * 4  # planned at the bounds
    with pytest.raises(ShapeError, match="length is 10 in x, but goes from 0 to 9"):
        net(normal(1, 10, 4))
    assert_matches(load(model), model, x=normal(5, 10, 4))


def test_batch_norm_is_folded_into_the_convolution(device):
    weights = {"w": normal(80, 4, 3, 3), "s": normal(80), "b": normal(80)[::-1].copy()}
    weights |= {"m": normal(80) ** 3, "v": normal(80) ** 2 + 1}
    text = """(float[1, 4, 6, 6] x) => (float[1, 80, 5, 5] y) {
        c = Conv<pads=[1, 0, 0, 1]>(x, w) y = BatchNormalization(c, s, b, m, v) }"""
    model = parsed(text, **weights)
    net = load(model)
    assert_matches(net, model, x=normal(1, 4, 6, 6))
    if device == "cpu":
        assert net.plan(normal(1, 4, 6, 6)).state_bytes < weights["w"].nbytes + 3 * 80 * 4


def test_a_half_dtype_halves_the_weights():
    net = load(dense(), dtype=sg.float16)
    assert_matches(net, dense(), 2e-2, x=normal(3, 16))
    assert net.plan(sg.Spec((3, 16))).state_bytes == 16 * 32 * 2


def test_a_budget_is_held():
    with pytest.raises(sg.OutOfMemoryError):
        load(dense(), memory=100)(normal(3, 16))


def test_a_model_nests_in_jit_and_serves_threads():
    net, xs = load(dense(), dims={"batch": 8}), [normal(n, 16) for n in range(1, 9)] * 4
    wanted = [np.maximum(x @ normal(16, 32), 0) for x in xs]
    with ThreadPoolExecutor(4) as pool:
        for got, y in zip(pool.map(lambda x: net(x)["y"].numpy(), xs), wanted, strict=True):
            np.testing.assert_allclose(got, y, atol=1e-5)
    doubled = sg.jit(lambda x: net(x=x)["y"] * 2)
    np.testing.assert_allclose(doubled(sg.asarray(xs[2])).numpy(), wanted[2] * 2, atol=1e-5)


def test_all_that_is_missing_is_listed_at_load():
    text = """(float[2, 2] x) => (float[2, 2] y) {
        a = Det(x) b = com.example.Magic(a) c = Cast<to=8>(b) y = RNN<clip=1.0>(c, x, x) }"""
    with pytest.raises(UnsupportedError) as caught:
        load(parsed(text))
    for name in ("Det", "com.example.Magic", "STRING", "clip of RNN"):
        assert name in str(caught.value)
    with pytest.raises(UnsupportedError, match="Pad of opset 1 "):
        load(parsed("(float[2] x) => (float[2] y) { y = Pad<paddings=[0, 0]>(x) }", opset=1))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({}, InputError, "No value is given for x"),
        ({"z": normal(1, 16)}, InputError, "'z' is not an input"),
        ({"x": normal(1, 15)}, ShapeError, r"\('batch', 16\), not \(1, 15\)"),
        ({"x": normal(16)}, ShapeError, "must have the shape"),
        ({"x": np.zeros((1, 16))}, DTypeError, "must be float32, not float64"),
        ({"x": [1.0]}, DTypeError, "not list"),
    ],
)
def test_wrong_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        load(dense())(**inputs)


def test_damaged_models(tmp_path):
    path = tmp_path / "m.onnx"
    with pytest.raises(InputError, match="cannot be read"):
        load(path)
    whole = dense().SerializeToString()
    for data in (b"", b"not a model", whole[:500], whole.replace(b"Relu", b"R\xfflu")):
        path.write_bytes(data)
        with pytest.raises(InputError, match="damaged"):
            load(path)
    with pytest.raises(InputError, match="uses q before"):
        load(parsed("(float[2] x) => (float[2] y) { y = Add(x, q) }"))
    with pytest.raises(InputError, match="Add 'y' is malformed"):
        load(parsed("(float[2] x) => (float[2] y) { y = Add(x) }"))
    with pytest.raises(InputError, match="named sizes are: batch"):
        load(dense(), dims={"bach": 2})


def test_external_data_stays_in_the_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, data, outside = folder / "m.onnx", folder / "w.bin", tmp_path / "w.bin"
    onnx.save(dense(), path, save_as_external_data=True, location="w.bin")
    assert_matches(load(path), dense(), x=normal(2, 16))
    outside.write_bytes(data.read_bytes())
    data.write_bytes(b"short")
    with pytest.raises(InputError, match="does not hold 2048 bytes"):
        load(path)
    data.unlink()
    with contextlib.suppress(OSError):  # Windows lets few users make links
        data.symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for location in ["w.bin"] * data.is_symlink() + ["../w.bin", str(outside)]:
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(InputError, match="outside the model's folder"):
            load(path)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 30)])
@pytest.mark.parametrize("dtype", [sg.bool, sg.bfloat16, sg.int64])
def test_external_data_of_every_kind(tmp_path, shape, dtype):
    x = np.asarray(np.maximum(normal(*shape), 0) * 9).astype(dtype.numpy)
    model = parsed(f"() => ({dtype.name}[] y) {{ y = Identity(w) }}", w=x)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(load(tmp_path / "m.onnx")()["y"].numpy(), x, strict=True)


def test_the_plan_of_a_file_is_that_of_the_loaded_model(tmp_path):
    app, path = typer.Typer(), str(tmp_path / "m.onnx")
    app.command()(plan)
    onnx.save(dense(), path)

    def figures(*arguments):
        result = CliRunner().invoke(app, [path, "--json", *arguments], catch_exceptions=False)
        return json.loads(result.stdout)

    peak = load(path).plan(sg.Spec((7, 16))).peak_bytes
    assert (
        figures("--batch", "7")["peak_bytes"] == figures("--dim", "batch=7")["peak_bytes"] == peak
    )
    assert figures("--memory", str(peak))["largest_batch"] == 7
    for arguments in (["--train"], ["--dim", "batch=7", "--batch", "2"]):
        with pytest.raises(InputError):
            figures(*arguments)


def test_the_command(tmp_path):
    app, path, output = typer.Typer(), str(tmp_path / "m.onnx"), tmp_path / "y.npz"
    app.command()(run)
    onnx.save(dense(), path)
    np.save(tmp_path / "x.npy", x := normal(3, 16))

    def command(*arguments):
        return CliRunner().invoke(app, [path, *arguments], catch_exceptions=False).stdout

    assert command("--input", f"x={tmp_path}/x.npy", "--output", output) == "y: float32 (3, 32)\n"
    np.testing.assert_allclose(np.load(output)["y"], np.maximum(x @ normal(16, 32), 0), atol=1e-5)
    report = command("--dim", "batch=5")
    assert "(5, 32)" in report and "Latency" in report and "Peak memory" in report
    figures = json.loads(command("--json"))
    assert figures["outputs"] == {"y": {"dtype": "float32", "shape": [1, 32]}}
    assert figures["peak_bytes"] > figures["state_bytes"] == 16 * 32 * 4
    for arguments in (["--input", "x"], ["--input", f"x={path}"], ["--dim", "size=1"]):
        with pytest.raises(InputError):
            command(*arguments)


@pytest.mark.peers
def test_minilm_matches_onnx_runtime(fast_device):
    runtime = pytest.importorskip("onnxruntime")
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    net = load(path, dims={"batch_size": 4, "sequence_length": 64})
    session = runtime.InferenceSession(path)
    for shape in [(1, 1), (2, 9), (4, 64)]:
        ids = np.random.default_rng(0).integers(0, 30000, shape)
        inputs = {"input_ids": ids, "attention_mask": np.sign(ids % 5), "token_type_ids": ids % 2}
        inputs["attention_mask"][:, 0] = 1
        got = net(**inputs)["last_hidden_state"].numpy()
        np.testing.assert_allclose(got, session.run(None, inputs)[0], atol=1e-3)
    if fast_device == "cpu":
        assert sum(name.startswith("attention") for name in net.plan(**inputs).kernels) == 6


@pytest.mark.peers
@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (
            "AveragePool<ceil_mode=1, count_include_pad=1, dilations=[2], kernel_shape=[5], "
            "strides=[3]>(x)",
            (1, 1, 32),
        ),
        ('Resize<mode="linear">(x, , scales)', (1, 2, 7, 9)),
        ('Resize<mode="cubic">(x, , scales)', (1, 2, 7, 9)),
        ("Resize(x, , scales)", (1, 2, 7, 9)),
        ('LSTM<hidden_size=2, direction="bidirectional">(x, w, r, , lengths)', (4, 2, 3)),
    ],
)
def test_corners_match_onnx_runtime(call, shape):
    runtime = pytest.importorskip("onnxruntime")
    weights = {"scales": np.float32([1, 1, 0.6, 1.7]), "lengths": np.int32([2, 4])}
    weights |= {"w": normal(2, 8, 3), "r": normal(2, 8, 2)}
    model = parsed(f"(float{list(shape)} x) => (float[] y) {{ y = {call} }}", 19, **weights)
    (wanted,) = runtime.InferenceSession(model.SerializeToString()).run(None, {"x": normal(*shape)})
    np.testing.assert_allclose(load(model)(normal(*shape))["y"].numpy(), wanted, atol=1e-5)
