"""A GGUF file that is damaged, or asks for what is not supported, gets one clear message."""

import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_gguf import TOKENS, write_tiny_gguf

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.models.checkpoint import Checkpoint

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)))
ONES = np.ones(32, np.float32)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A file's path, its bytes, and where its vocabulary starts and ends, and its header ends."""
    path = write_tiny_gguf(tmp_path_factory.mktemp("gguf") / "x.gguf")
    data, reader = path.read_bytes(), gguf.GGUFReader(path)
    first, last = (reader.fields[f"tokenizer.ggml.{x}"].offset for x in ("tokens", "merges"))
    return path.with_name("y.gguf"), data, (first + 80, last, int(reader.data_offset))


def inside(first, last, end):
    return st.integers(0, first) | st.integers(first, last) | st.integers(last, end)


def use(path):
    model = sg.models.load(path, device="reference")
    model.tokenizer.decode(model.tokenizer.encode("hi 12"))
    model.tokenizer.encode_chat([{"role": "user", "content": "hi"}])


def refusal(path):
    with pytest.raises(InputError) as raised:
        use(path)
    assert "\n" not in str(raised.value) and path.name in str(raised.value)
    return str(raised.value)


@fuzz
@given(st.data())
def test_a_truncated_file_is_refused(whole, data):
    path, contents, places = whole
    end = data.draw(inside(*places) | st.integers(0, len(contents) - 1))
    path.write_bytes(contents[:end])
    assert "truncated" in refusal(path)


@fuzz
@given(st.data())
def test_a_damaged_header_opens_or_gets_one_message(whole, data):
    path, contents, places = whole
    start = data.draw(inside(*places))
    numbers = st.sampled_from([0, 1, 2, 9, 255, 2**20, 2**31 - 1, 2**32 - 1, 2**63, 2**64 - 1])
    new = data.draw(st.binary(max_size=2) | numbers.map(lambda x: x.to_bytes(8, "little")))
    new = new[: data.draw(st.sampled_from([1, 4, 8]))]
    path.write_bytes(contents[:start] + new + contents[start + max(len(new), 1) :])
    try:
        use(path)
    except InputError as error:
        assert "\n" not in str(error) and len(str(error)) < 1000


@pytest.mark.parametrize("count", [2**21, 2**27, 2**62])
@pytest.mark.parametrize("kind", ["STRING", "UINT8", "ARRAY"])
def test_a_wrong_count_in_a_large_file_takes_little_memory(tmp_path, kind, count):
    array = struct.pack("<IIQ", gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[kind], count)
    with open(path := tmp_path / "x.gguf", "wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"a" + array + b"\xff" * 8)
        file.truncate(2**28)
    tracemalloc.start()
    try:
        assert "damaged" in refusal(path) and tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: b"version https://git-lfs", "Git LFS pointer"),
        (lambda x: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda x: x[:4] + b"\1\0\0\0" + x[8:], "has version 1"),
        (lambda x: x[:4] + b"\0\0\0\3" + x[8:], "big-endian"),
        (lambda x: x[:-999] + x[-999 - 32 :], "its tensors end at"),
        (lambda x: x.replace(b"\n", b"\r\n"), "damaged"),
        (lambda x: x[:99] + bytes(len(x) - 99), "damaged"),
    ],
)
def test_what_a_bad_download_leaves_is_named(whole, change, message):
    path, contents, _ = whole
    path.write_bytes(change(contents))
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "mamba"),
        ("general.type", "adapter"),
        ("general.alignment", 3),
        ("llama.attention.causal", False),
        ("llama.attention.scale", 0.5),
        ("llama.attention.value_length", 4),
        ("llama.attention.head_count", [4]),
        ("llama.attention.head_count", 0),
        ("llama.block_count", None),
        ("llama.embedding_length", "32"),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.rope.dimension_count", 4),
        ("llama.rope.scaling.attn_factor", 2.0),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.some_later_setting", 1),
        ("tokenizer.ggml.model", "bert"),
        ("tokenizer.ggml.pre", "default"),
        ("tokenizer.ggml.pre", None),
        ("tokenizer.ggml.eos_token_id", 264),
        ("tokenizer.ggml.token_type", [1]),
        ("tokenizer.ggml.normalizer.lowercase", True),
        ("tokenizer.ggml.suppress_tokens", [1]),
    ],
)
def test_metadata_that_is_not_supported_is_refused_by_name(tmp_path, key, value):
    message = refusal(write_tiny_gguf(tmp_path / "x.gguf", {key: value}))
    assert key.partition(".")[2] in message


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({}, {"blk.0.ffn_up.weight": None}, "has no tensor blk.0.ffn_up.weight"),
        ({}, {"blk.1.attn_norm.weight": ONES}, "blk.1.attn_norm.weight, for which"),
        ({}, {"output_norm.weight": ONES[:8]}, "has the shape (8,)"),
        ({}, {"output_norm.weight": ONES.astype(np.int32)}, "has the type I32"),
        ({}, {"rope_freqs.weight": ONES[:4] * 0}, "positive numbers"),
        ({}, {"rope_freqs.weight": ONES}, "a head has 4 pairs"),
        ({"llama.block_count": 2**30}, {}, "at most 512"),
        ({"tokenizer.ggml.tokens": ["hi", *TOKENS[1:]]}, {}, "the token 'hi' twice"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "not a usable tokenizer"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(tmp_path, changes, tensors, message):
    assert message in refusal(write_tiny_gguf(tmp_path / "x.gguf", changes, tensors))


def test_a_file_that_shrinks_after_it_was_opened_is_refused(whole):
    path, contents, _ = whole
    path.write_bytes(contents)
    checkpoint = Checkpoint(str(path))
    path.write_bytes(contents[:-500])
    with pytest.raises(InputError, match="truncated"):
        checkpoint.load(None, "reference")
