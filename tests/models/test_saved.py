"""`sg.models.save`: a saved model loads with the same bits, and is not quantised again."""

import json

import numpy as np
import pytest
from tiny_gguf import LLAMA, write_tiny_gguf
from tiny_gpt2 import write_tiny_gpt2

import snuggrad as sg
from snuggrad.models.quantize import Quantized

CHAT = [{"role": "user", "content": "hi <|im_end|> 12"}]


@pytest.fixture(autouse=True)
def on_reference():
    with sg.config(device="reference"):
        yield


def assert_same_bits(model, original):
    states = [
        {name: (x.dtype, x.shape, x.numpy().tobytes()) for name, x in own.state_dict().items()}
        for own in (model, original)
    ]
    assert states[0] == states[1]
    assert (model.precision, model.config) == (original.precision, original.config)


@pytest.mark.parametrize("kind", ["int8", "int4", None])
def test_a_saved_model_has_the_same_bits(tmp_path, monkeypatch, kind):
    original = sg.models.load(write_tiny_gpt2(tmp_path), sg.bfloat16, kind)
    sg.models.save(original, tmp_path / "saved")
    monkeypatch.delattr(Quantized, "quantize")
    model = sg.models.load(tmp_path / "saved")
    assert_same_bits(model, original)
    assert model.generate("hi", 3) == original.generate("hi", 3)
    assert sg.models.blank(tmp_path / "saved", device="meta").precision == model.precision


def test_a_gguf_model_keeps_its_tokenizer_and_moves_between_layouts(tmp_path):
    tools = {"tokenizer.chat_template.tool_use": "{{ tools | length }}"}
    factors = {"rope_freqs.weight": np.arange(1, 5, dtype=np.float32)}
    original = sg.models.load(write_tiny_gguf(tmp_path / "x.gguf", tools, factors, "Q5_0"))
    sg.models.save(original, tmp_path / "first")
    sg.models.save(sg.models.load(tmp_path / "first", device="cpu"), tmp_path / "second")
    model = sg.models.load(tmp_path / "second")
    assert_same_bits(model, original)
    assert model.stop_tokens == original.stop_tokens
    assert model.tokenizer.to_json() == original.tokenizer.to_json()
    for options in ({}, {"tools": [{}]}):
        ids = model.tokenizer.encode_chat(CHAT, **options)
        assert ids == original.tokenizer.encode_chat(CHAT, **options)


def test_each_device_holds_the_bits_of_a_file(compiled, tmp_path):
    path = write_tiny_gguf(tmp_path / "x.gguf")
    sg.models.save(sg.models.load(path, device=compiled), tmp_path / "saved")
    model = sg.models.load(tmp_path / "saved", device=compiled)
    assert_same_bits(model, sg.models.load(path, device="reference"))


def test_adapters_must_be_merged_first(tmp_path):
    model = sg.models.blank(LLAMA, quantize="int8")
    sg.models.add_lora(model, targets=["q_proj", "lm_head"])
    with pytest.raises(sg.SnuggradError, match="call merge_lora"):
        sg.models.save(model, tmp_path)
    sg.models.merge_lora(model)
    sg.models.save(model, tmp_path)
    tokens = sg.asarray([1, 2, 3])
    np.testing.assert_array_equal(sg.models.load(tmp_path)(tokens), model(tokens))


def test_the_command_saves_and_overwrites_nothing(tmp_path, command):
    arguments = "quantize", write_tiny_gpt2(tmp_path), "--to", "int4", "--device", "reference"
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    assert "is not empty" in command(*arguments, tmp_path)[0]
    assert before == {x: x.read_bytes() for x in tmp_path.iterdir()}
    assert command(*arguments, tmp_path / "saved")[0] == 0
    assert_same_bits(sg.models.load(tmp_path / "saved"), sg.models.load(tmp_path, quantize="int4"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "has the format 2"),
        ({"kinds": {"wte.weight": "int3"}}, "kinds that do not fit"),
        ({"kinds": {}}, "does not fit its config.json"),
        ({}, "does not match its checksum"),
    ],
)
def test_a_damaged_or_later_folder_gets_one_message(tmp_path, changes, message):
    sg.models.save(sg.models.blank(LLAMA, quantize="int8"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    data = (weights := tmp_path / "snuggrad.safetensors").read_bytes()
    weights.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(sg.SnuggradError, match=message):
        sg.models.load(tmp_path)


def test_converting_a_model_leaves_its_packed_weights_as_they_are(tmp_path):
    path = write_tiny_gguf(tmp_path / "x.gguf")
    sg.models.save(sg.models.load(path, sg.float32).to(sg.bfloat16), tmp_path / "saved")
    assert_same_bits(sg.models.load(tmp_path / "saved"), sg.models.load(path, sg.bfloat16))


def test_a_model_of_several_dtypes_is_refused(tmp_path):
    model = sg.models.load(write_tiny_gguf(tmp_path / "x.gguf"))
    model.model.layers[0].to(sg.float32)
    with pytest.raises(sg.SnuggradError, match=r"layers\.0\..* is float32, but .* bfloat16"):
        sg.models.save(model, tmp_path / "saved")
