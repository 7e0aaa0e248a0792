"""GGUF files: each architecture and type gives the model that was converted."""

import json
import os
import shutil
import threading

import gguf
import numpy as np
import pytest
from helpers import assert_close, only_free
from tiny_gguf import (
    LLAMA,
    SIZES,
    Type,
    blocks_of,
    converted,
    finish,
    interleaving,
    random_weights,
    write_gguf,
    write_tiny_gguf,
)

import snuggrad as sg
from snuggrad.core.errors import DeviceError
from snuggrad.core.garbage import without_collection
from snuggrad.models.checkpoint import Checkpoint
from snuggrad.models.gguf.header import read_header
from snuggrad.models.hub import Repository
from snuggrad.models.ranges import File

IDS = list(range(3, 23))
GPT2 = {"n_embd": 32, "n_inner": 64, "n_layer": 1, "n_head": 2, "n_positions": 32}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 2.0}
TRAINED = {"original_max_position_embeddings": 16}
SHORT, LONG = [1.0, 1.5, 2.0], [2.0, 5.0, 9.0]
# The architecture, its config, and the keys and tensors that stand for the rest of that config.
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}, {}, {}),
    "llama3": (
        "llama",
        LLAMA | {"rope_scaling": {"rope_type": "llama3", **LLAMA3, **TRAINED}},
        {},
        {"rope_freqs.weight": [1, 8, 8, 8]},
    ),
    "mistral": ("llama", {"model_type": "mistral", "sliding_window": 5}, {}, {}),
    "mixtral": ("llama", {"model_type": "mixtral", **EXPERTS}, {}, {}),
    "qwen2": ("qwen2", {"model_type": "qwen2"}, {}, {}),
    "qwen3": (
        "qwen3",
        {"model_type": "qwen3", "rope_scaling": {"rope_type": "yarn", "factor": 4.0, **TRAINED}},
        {"type": "yarn", "factor": 4.0, "original_context_length": 16},
        {},
    ),
    "qwen3moe": (
        "qwen3moe",
        {"model_type": "qwen3_moe", "moe_intermediate_size": 32, "norm_topk_prob": True, **EXPERTS},
        {},
        {},
    ),
    "gemma3": (
        "gemma3",
        {
            "model_type": "gemma3_text",
            "num_hidden_layers": 6,
            "sliding_window": 5,
            "query_pre_attn_scalar": 8,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        {"type": "linear", "factor": 8.0},
        {},
    ),
    "phi3": (
        "phi3",
        {
            "model_type": "phi3",
            "partial_rotary_factor": 0.75,
            "rope_scaling": {"type": "longrope", "short_factor": SHORT, "long_factor": LONG},
            **TRAINED,
        },
        {"attn_factor": 1.5**0.5, "original_context_length": 16},
        {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG},
    ),
    "gpt2": ("gpt2", GPT2 | {"model_type": "gpt2", "layer_norm_epsilon": 1e-3}, {}, {}),
}


@pytest.fixture(autouse=True)
def on_reference():
    with sg.config(device="reference"):
        yield


def case(name):
    architecture, config, scaling, factors = CASES[name]
    sizes = {"vocab_size": 264} if name == "gpt2" else SIZES | {"model_type": "llama"}
    weights = random_weights(config := sizes | config)
    metadata, tensors = converted(architecture, config, weights)
    metadata |= {f"{architecture}.rope.scaling.{key}": x for key, x in scaling.items()}
    metadata["phi3.rope.dimension_count"] = 6
    tensors |= {key: np.array(x, np.float32) for key, x in factors.items()}
    return config, weights, metadata, tensors


def logits(model):
    return model(sg.asarray(IDS, device=model.device)).numpy()


@pytest.mark.parametrize("alignment", [32, 256])
def test_the_header_is_what_the_gguf_package_reads(tmp_path, alignment):
    writer = gguf.GGUFWriter(path := tmp_path / "x.gguf", "llama")
    writer.add_custom_alignment(alignment)
    samples = {gguf.GGUFValueType.STRING: ["é 世", "", "a\0"]}
    for kind, dtype in gguf.GGUFReader.gguf_scalar_to_np.items():
        samples[kind] = np.array([-1, 0, 100]).astype(dtype).tolist()
    samples[gguf.GGUFValueType.FLOAT32] = [1e-5, -1.1]
    for kind, values in samples.items():
        writer.add_key_value(kind.name, values[0], kind)
        writer.add_key_value(f"{kind.name}s", values, gguf.GGUFValueType.ARRAY, kind)
    for kind in Type:
        blocks = np.zeros((2, 3, 5 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        writer.add_tensor(kind.name, blocks, raw_dtype=kind)
    finish(writer)
    ours, theirs = read_header(File(Repository(str(tmp_path)), path.name)), gguf.GGUFReader(path)
    fields = {key: x.contents() for key, x in theirs.fields.items() if not key.startswith("GGUF.")}
    assert list(ours.metadata) == list(fields)
    for key, expected in fields.items():
        if isinstance(expected, list):
            assert (
                list(ours.metadata.get(key, list if key == "STRINGs" else np.ndarray)) == expected
            )
        else:  # we give a float32 as its shortest decimal
            value = ours.metadata.get(key, type(expected))
            assert (float(np.float32(value)) if key == "FLOAT32" else value) == expected
    assert [(x.name, x.shape[::-1], x.type, x.start, x.nbytes) for x in ours.tensors] == [
        (x.name, tuple(x.shape), x.tensor_type, x.data_offset, x.n_bytes) for x in theirs.tensors
    ]


@pytest.mark.parametrize("name", CASES)
def test_an_architecture_gives_the_logits_of_its_original(tmp_path, name):
    config, weights, metadata, tensors = case(name)
    original = sg.models.blank(config)
    original.load_state_dict(weights, strict=False)  # a tied head has no entry
    model = sg.models.load(write_gguf(tmp_path / "x.gguf", metadata, tensors))
    assert (model.precision, model.context) == ("float32", original.context)
    assert_close(logits(model), logits(original))


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt2"])
def test_packed_matrices_stacks_and_transposes_mean_what_their_floats_do(tmp_path, name):
    _, _, metadata, tensors = case(name)
    blocks = {k: (blocks_of(x, "Q8_0"), "Q8_0") for k, x in tensors.items() if x.ndim > 1}
    floats = {key: gguf.dequantize(x, Type.Q8_0) for key, (x, _) in blocks.items()}
    packed = sg.models.load(write_gguf(tmp_path / "a.gguf", metadata, tensors | blocks), sg.float32)
    plain = sg.models.load(write_gguf(tmp_path / "b.gguf", metadata, tensors | floats))
    assert packed.precision.startswith("float32, Q8_0 weights")
    assert_close(logits(packed), logits(plain))


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        *((x, f"float32, {x} weights") for x in ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K")),
        *((x, f"float32; 1 {x} tensor converted to float32") for x in ("Q4_1", "Q2_K")),
        *((x, "float32") for x in ("F16", "BF16")),
    ],
)
def test_a_type_keeps_its_values_and_its_rows_are_put_back_in_order(tmp_path, kind, precision):
    config = LLAMA | {"hidden_size": 256}
    metadata, tensors = converted("llama", config, random_weights(config))
    blocks = blocks_of(tensors["blk.0.attn_q.weight"], kind)
    tensors["blk.0.attn_q.weight"] = blocks, kind
    model = sg.models.load(
        write_gguf(tmp_path / "x.gguf", metadata, tensors), sg.float32, device="cpu"
    )
    weight = model.model.layers[0].self_attn.q_proj.weight
    values = (weight if isinstance(weight, sg.Tensor) else weight.dequantized()).numpy()
    assert_close(values[interleaving(32, 8)], gguf.dequantize(blocks, Type[kind]))
    assert model.precision == precision


def test_quantize_packs_what_is_not_packed_yet(tmp_path):
    model = sg.models.load(write_tiny_gguf(tmp_path / "a.gguf", kind="Q4_1"), quantize="int8")
    assert model.precision == "bfloat16, int8 weights; 8 Q4_1 tensors converted to int8"
    halves = write_tiny_gguf(tmp_path / "b.gguf", kind="F16")
    assert sg.models.load(halves, quantize="int4").precision == "float16, int4/int8 weights"
    with pytest.raises(sg.SnuggradError, match="quantised already"):
        sg.models.load(write_tiny_gguf(tmp_path / "c.gguf"), quantize="int4")


def test_a_blank_model_is_packed_like_its_file(tmp_path):
    path = write_tiny_gguf(tmp_path / "x.gguf", kind="Q5_0")
    blank, loaded = sg.models.blank(path), sg.models.load(path)
    assert blank.precision == loaded.precision == sg.models.blank(path, device="meta").precision
    assert blank.lm_head.weight.dequantized().numpy().std() == pytest.approx(0.02, rel=0.1)


def test_the_commands_take_a_file(tmp_path, command):
    path = write_tiny_gguf(tmp_path / "x.gguf")
    reply = sg.models.load(path).generate([{"role": "user", "content": "hi"}], 3)
    options = "--device", "reference", "--temperature", 0, "--max-tokens", 3
    status, output, summary = command("generate", "hi", "--model", path, *options)
    assert (status, output) == (0, reply + "\n") and "bfloat16, Q8_0 weights" in summary
    assert command("plan", path, "--tokens", 8)[0] == 0


def test_a_file_is_found_by_its_folder_its_tag_or_its_contents(tmp_path):
    def kind(name):
        return sg.models.blank(name, device="meta").lm_head.weight.kind

    write_tiny_gguf(tmp_path / "tiny.q4_0.gguf", kind="Q4_0")
    (tmp_path / "mmproj-f16.gguf").touch()
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    shutil.copy(tmp_path / "tiny.q4_0.gguf", tmp_path / "sha256-1234")
    assert kind(tmp_path) == kind(tmp_path / "sha256-1234") == "Q4_0"
    write_tiny_gguf(tmp_path / "tiny-Q8_0.gguf")
    assert (kind(f"{tmp_path}:Q4_0"), kind(f"{tmp_path}:q8_0")) == ("Q4_0", "Q8_0")
    for name, message in {
        str(tmp_path): r"2 GGUF models: tiny-Q8_0.gguf, tiny.q4_0.gguf\.",
        f"{tmp_path}:Q4": "no GGUF file for Q4. It has: tiny-Q8_0.gguf",
        f"{tmp_path}/other.gguf": "There is no file",
        "other.gguf": "There is no file",
    }.items():
        with pytest.raises(sg.SnuggradError, match=message):
            Checkpoint(name)


def test_a_split_model_opens_from_any_part(tmp_path):
    expected = logits(sg.models.load(write_tiny_gguf(tmp_path / "whole.gguf")))
    (folder := tmp_path / "split").mkdir()
    write_tiny_gguf(folder / "x.gguf", split_max_tensors=4)
    parts = sorted(folder.iterdir())
    for name in (folder, parts[2]):
        np.testing.assert_array_equal(logits(sg.models.load(name)), expected)
    shutil.copy(parts[0], parts[1])
    with pytest.raises(sg.SnuggradError, match=r"00002-of-00003\.gguf is part 1 of 3"):
        Checkpoint(str(folder))
    with pytest.raises(sg.SnuggradError, match=r"has no x-00002-of-00003\.gguf"):
        parts[1].unlink()
        Checkpoint(str(folder))
    with pytest.raises(sg.SnuggradError, match=r"must end in -00001-of-00003\.gguf"):
        Checkpoint(str(parts[0].rename(folder / "renamed.gguf")))


def larger_file(folder, kind):
    config = LLAMA | {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6}
    metadata, tensors = converted("llama", config, random_weights(config))
    tensors |= {name: (blocks_of(x, kind), kind) for name, x in tensors.items() if x.ndim > 1}
    return write_gguf(folder / "x.gguf", metadata, tensors)


def test_a_refused_load_leaves_nothing_for_the_cycle_collector(tmp_path):
    path = larger_file(tmp_path, "Q8_0")
    with sg.config(device="cpu"), only_free(path.stat().st_size // 2), without_collection():
        before, threads = sg.memory.stats().used_bytes, set(threading.enumerate())
        with pytest.raises(sg.OutOfMemoryError):
            sg.models.load(path, sg.float32)
        for reader in set(threading.enumerate()) - threads:
            if reader.name != "snuggrad":  # which computes, and stays
                reader.join()
        assert sg.memory.stats().used_bytes <= before


def test_a_model_that_was_let_go_makes_room_for_the_next(tmp_path):
    path = larger_file(tmp_path, "F32")
    with sg.config(device="cpu"), only_free(path.stat().st_size * 3 // 2), without_collection():
        first, second = (sg.models.load(path).generate([1, 2, 3], 2) for _ in range(2))
    assert first == second


@pytest.mark.long
@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_a_model_larger_than_the_device_is_offloaded(tmp_path, kind):
    path = larger_file(tmp_path, kind)
    with sg.config(device="cpu"):
        expected = sg.models.load(path, sg.float32).generate([1, 2, 3], 4)
        with only_free(path.stat().st_size * 2 // 3):
            with pytest.raises(sg.OutOfMemoryError):
                sg.models.load(path, sg.float32)
            model = sg.models.load(path, sg.float32, offload=tmp_path / "scratch")
            assert model.generate([1, 2, 3], 4) == expected
            if kind == "F32":  # which is read from the file itself
                os.utime(path, ns=(0, 0))
                with pytest.raises(DeviceError, match=r"x\.gguf has changed"):
                    model.generate([1, 2, 3], 4)
