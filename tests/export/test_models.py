"""ONNX files and language models as exports, and `snuggrad export`."""

import json

import numpy as np
import onnx
import pytest
from c_export import (
    Code,
    Instance,
    assert_same_bits,
    build,
    has_opencl_in_c,
    on_posix,
    refused,
    run,
)
from helpers import assert_close, sample
from onnx_texts import normal, parsed
from tiny_gpt2 import write_tiny_gpt2

import snuggrad as sg
from snuggrad.models.generation import sizing
from snuggrad.models.generation.stepper import Stepper

pytestmark = on_posix
LAYER = """(float[batch, width, 8] x, float[batch, 1, 1] scale) => (float[batch, width, 40] y) {
    product = MatMul(x, w)
    y = Mul(product, scale)
}"""
LLAMA = {"model_type": "llama", "vocab_size": 96, "hidden_size": 32, "intermediate_size": 64}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"max_position_embeddings": 72}
LONGROPE = LLAMA | {"model_type": "phi3", "original_max_position_embeddings": 24}
LONGROPE["rope_scaling"] = {
    "type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 2.0],
    "long_factor": [9.0, 5.0, 9.0, 4.0],
}
PROMPT = [int(x) for x in np.random.default_rng(0).integers(0, 96, 72)]


@pytest.fixture
def layer(tmp_path):
    onnx.save(parsed(LAYER, w=normal(8, 40)), path := tmp_path / "layer.onnx")
    return path


def test_an_onnx_file(layer, command, tmp_path):
    options = "--bound", "batch=6", "--dim", "width=3", "--memory", "1MB", "--threads", 2
    status, printed, summary = command("export", layer, "--output", tmp_path / "out", *options)
    assert not status and not printed and "sg_out.h" in summary
    assert "float32[n_batch, 3, 8]" in (tmp_path / "out" / "sg_out.h").read_text()
    net, loaded = sg.onnx.load(layer, dims={"batch": 6}), sg.load_exported(tmp_path / "out")
    for batch in (1, 6):
        x, scale = normal(batch, 3, 8), normal(batch, 1, 1)
        assert_same_bits([loaded(scale=scale, x=x)["y"]], expected := net(x, scale).values())
        assert_same_bits(Instance(tmp_path / "out")(x, scale, batch=batch), expected)


def test_open_sizes_are_named(layer, command, tmp_path):
    summary = command("export", layer, "--output", tmp_path / "out", "--dim", "width=3")[2]
    assert "takes only 1 for batch." in summary


def test_sizes_that_were_taken_to_be_equal_are_checked(tmp_path):
    model = parsed("(float[a] x, float[b] y) => (float[a] z) { z = Add(x, y) }")
    sg.onnx.load(model, dims={"a": 9, "b": 9}).export(tmp_path, normal(3), normal(3))
    instance = Instance(tmp_path)
    assert_same_bits(instance(normal(5), normal(5), a=5, b=5), [2 * normal(5)])
    with refused(Code.BAD_SIZE, "exported for sizes"):
        instance(normal(5), normal(1), a=5, b=1)


def test_a_shape_that_depends_on_values_is_refused(tmp_path):
    net = sg.onnx.load(parsed("(float[4] x) => (int64[1, n] y) { y = NonZero(x) }"))
    with pytest.raises(sg.SnuggradError, match=r"NonZero.*cannot be exported"):
        net.export(tmp_path, normal(4))


def test_for_an_opencl_device_that_is_not_present(layer, command, tmp_path):
    phone = {"language": "opencl", "name": 'A "phone"', "architecture": "OpenCL 1.2", "cores": 2}
    phone |= {"memory_bytes": 1 << 30, "max_buffer_bytes": 1 << 28, "cache_bytes": 1 << 18}
    (saved := tmp_path / "phone.json").write_text(
        json.dumps(phone | {"local_bytes": 16384, "max_threads": 64})
    )
    assert not command("export", layer, "--output", tmp_path / "out", "--target", saved)[0]
    assert "__kernel" in (tmp_path / "out" / "sg_out.c").read_text()
    if has_opencl_in_c():
        x, scale = normal(1, 1, 8), normal(1, 1, 1)
        assert_close(Instance(tmp_path / "out")(x, scale)[0], x @ normal(8, 40) * scale)
        assert "out_y: " in run(build(tmp_path / "out"), tmp_path / "out" / "weights.bin").stdout
        with refused(Code.UNSUPPORTED, "that name"):
            Instance(tmp_path / "out", device=b"no such device")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--quantize", "int8"], "for language models"),
        (["--target", "aarch64", "--tune", 5], "needs the device itself"),
        (["--target", "sparc"], "no export for 'sparc'"),
        (["--memory", "1kB"], "does not fit"),
        (["--dim", "depth=3"], "batch, width"),
        (["--dim", "batch=7", "--bound", "batch=6"], "goes from 0 to 6"),
    ],
)
def test_bad_options(layer, command, options, words, tmp_path):
    assert words in command("export", layer, "--output", tmp_path / "out", *options)[0]
    assert not (tmp_path / "out").exists()


def random_model(config):
    model = sg.models.blank(config).eval()
    weights = enumerate(model.named_parameters())
    model.load_state_dict({name: sample(*x.shape, seed=n) for n, (name, x) in weights})
    return model


@pytest.mark.parametrize("config", [LLAMA, LONGROPE], ids=lambda x: x["model_type"])
def test_generation(config, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "CPU_CHUNK", 32)
    (model := random_model(config)).export(tmp_path)
    instance, loaded = Instance(tmp_path), sg.load_exported(tmp_path)
    for length in (1, 17, 50, 72):  # the last two fill the context
        expected = model.generate(PROMPT[:length], 30)
        assert instance.generate(PROMPT[:length], 30) == expected
        assert loaded.generate(PROMPT[:length], 30) == expected
    ids = PROMPT[:9] + instance.generate(PROMPT[:9], 10)
    # Each shares a start with the last: it goes on, goes back past longrope's switch, or differs.
    for own in (ids + PROMPT[:20], ids, ids, [*ids[:17], 0, 1], [0, *ids]):
        assert instance.generate(own, 4) == model.generate(own, 4)
    instance.call("write_state", np.zeros_like(instance.state()))
    assert instance.generate(own, 4) == model.generate(own, 4)
    instance(np.array([5]), function="decode", position=1)
    assert instance.generate(own, 4) == model.generate(own, 4)
    for ids, code in (([], Code.BAD_SIZE), ([0] * 73, Code.BAD_SIZE), ([1, 96], Code.BAD_INDEX)):
        with refused(code):
            instance.generate(ids, 1)
    with refused(Code.BAD_INDEX):
        instance(np.array([96]), function="decode", position=0)
    with refused(Code.BAD_SIZE):
        instance(np.zeros((2, 16), np.int64), function="prefill", chunk=2, last=31, width=1)


@pytest.mark.long
def test_generation_on_opencl(fast_compiled, tmp_path):
    if not (fast_compiled.startswith("opencl") and has_opencl_in_c()):
        pytest.skip("needs OpenCL for C programs")
    (model := random_model(LLAMA)).export(tmp_path)
    assert Instance(tmp_path).generate(PROMPT[:20], 20) == model.generate(PROMPT[:20], 20)


def test_logits_stop_tokens_and_overflow(tmp_path):
    model = random_model(LLAMA)
    model.stop_tokens = (model.generate(PROMPT[:20], 4)[-1],)
    model.export(tmp_path / "sound")
    instance, stepper = Instance(tmp_path / "sound"), Stepper(model, 72)
    assert instance.generate(PROMPT[:20], 9) == model.generate(PROMPT[:20], 9)
    instance.generate(PROMPT[:20], 1)
    stepper.prefill(PROMPT[:19])
    assert_same_bits(instance(function="logits"), [stepper.logits(PROMPT[19], 19)[0]])
    with sg.no_grad():
        model._last_norm[0] = np.inf
    with pytest.raises(sg.SnuggradError, match="2 tokens or more"):
        model.export(tmp_path / "short", context=1)
    model.export(tmp_path / "broken", context=16)
    with refused(Code.NOT_FINITE):
        Instance(tmp_path / "broken").generate([1], 1)


@pytest.mark.parametrize("context", [12, 40])
def test_the_command_on_a_language_model(context, command, tmp_path):
    model, folder = write_tiny_gpt2(tmp_path), tmp_path / "tiny"
    _, printed, _ = command("export", model, "--output", folder, "--context", context, "--json")
    assert json.loads(printed)["context"] == context
    expected = sg.models.load(model).generate([5, 6, 7], min(20, context - 2))
    printed = run(build(folder), folder / "weights.bin", 20, 5, 6, 7).stdout
    assert [*map(int, printed.split())] == expected
