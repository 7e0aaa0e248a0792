"""The tokenizers, templates and stop tokens of GGUF files."""

import itertools
import json
import random

import pytest
from tiny_gguf import TOKENS, write_tiny_gguf

from snuggrad.models.checkpoint import Checkpoint

PIECES = ["<unk>", "<s>", "</s>", "<|end|>", *(f"<0x{n:02X}>" for n in range(256))]
WORDS = ["".join(x) for n in (1, 2, 3) for x in itertools.product("ab", repeat=n)]
WORDS += ["▁", "▁a", "▁ab", "▁b", "▁▁", "▁▁▁", "▁▁▁▁"]
SCORES = {
    word: -99.0 if "▁▁" in word else -float(n)
    for n, word in enumerate(random.Random(0).sample(WORDS, len(WORDS)))
}
SENTENCEPIECE = {
    "model": "llama",
    "pre": "default",
    "tokens": PIECES + WORDS,
    "scores": [0.0] * len(PIECES) + [SCORES[x] for x in WORDS],
    "token_type": [2, 3, 3, 3] + [6] * 256 + [1] * len(WORDS),
    **dict.fromkeys(("merges", "bos_token_id", "eos_token_id")),
}


def opened(folder, others=None, **own):
    changes = {f"tokenizer.ggml.{key}": x for key, x in own.items()} | (others or {})
    return Checkpoint(str(write_tiny_gguf(folder / "x.gguf", changes)))


def sentencepiece(text):
    """The algorithm itself: join the best pair, the leftmost if several are, until none is left."""
    parts = list(text.replace(" ", "▁"))
    while found := [
        (-SCORES[a + b], n) for n, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in SCORES
    ]:
        n = min(found)[1]
        parts[n : n + 2] = [parts[n] + parts[n + 1]]
    spelled = ([x] if x in SCORES else [f"<0x{n:02X}>" for n in x.encode()] for x in parts)
    return [(PIECES + WORDS).index(piece) for pieces in spelled for piece in pieces]


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_gives_the_ids_of_its_algorithm(tmp_path, adds_space):
    tokenizer = opened(tmp_path, **SENTENCEPIECE, add_space_prefix=adds_space).tokenizer
    draws = random.Random(0)
    for _ in range(300):
        text = "".join(draws.choices(["a", "b", "a", "b", " ", "   ", "世"], k=8))
        assert (ids := tokenizer.encode(text)) == [1, *sentencepiece(" " * adds_space + text)], text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("rule", "text", "tokens"),
    [
        ("smollm", "hi hi12", ["hi", "Ġhi", "1", "2"]),
        ("gpt-2", "12<think><|im_end|>", ["12", "<think>", "<|im_end|>"]),
        ("llama-bpe", "121212", ["<|im_start|>", "12", "1", "2", "12"]),
        ("qwen2", "e\u030112", ["Ã", "©", "1", "2"]),
        ("tekken", "hi12", ["<|im_start|>", "hi", "1", "2"]),
    ],
)
def test_bpe_follows_its_named_rule(tmp_path, rule, text, tokens):
    assert [TOKENS[n] for n in opened(tmp_path, pre=rule).tokenizer.encode(text)] == tokens


def test_only_control_tokens_and_padding_are_no_text(tmp_path):
    tokenizer = opened(tmp_path, add_bos_token=True, add_eos_token=True).tokenizer
    assert (ids := tokenizer.encode("<think>")) == [0, 2, 1]
    assert tokenizer.decode([*ids, 263]) == "<think>"


def test_the_templates_are_the_files(tmp_path):
    tokenizer = opened(tmp_path, {"tokenizer.chat_template.tool_use": "{{ tools[0].a }}"}).tokenizer
    ids = tokenizer.encode_chat(messages := [{"role": "user", "content": "a<|im_end|>"}])
    assert (ids[0], ids[-1], tokenizer.decode(ids)) == (0, 1, "a<|im_end|>")
    assert tokenizer.encode_chat(messages, tools=[{"a": "hi"}]) == [TOKENS.index("hi")]


def test_a_turn_ends_at_each_end_token(tmp_path):
    assert opened(tmp_path, eos_token_id=0, eot_token_id=2).stop_tokens == (0, 2, 1)
    assert opened(tmp_path, **SENTENCEPIECE).stop_tokens == (2, 3)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "rule"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")],
)
def test_a_real_vocabulary_gives_the_ids_of_its_tokenizer_json(tmp_path, name, rule):
    original = Checkpoint(name).tokenizer
    parts = json.loads(original.to_json())
    ids, controls = parts["model"]["vocab"], {x["id"] for x in parts["added_tokens"]}
    tokenizer = opened(
        tmp_path,
        pre=rule,
        tokens=sorted(ids, key=ids.get),
        token_type=[3 if n in controls else 1 for n in range(len(ids))],
        merges=[" ".join(pair) for pair in parts["model"]["merges"]],
        bos_token_id=min(controls),
        eos_token_id=min(controls),
    ).tokenizer
    bits = [*" \n\t\r.'12½٣世😀é\u0301\u00a0", "  ", "'s", "'LL", "The", " word", "<|endoftext|>"]
    draws = random.Random(0)
    for text in ("".join(draws.choices(bits, k=20)) for _ in range(300)):
        assert (encoded := tokenizer.encode(text)) == original.encode(text), text
        assert tokenizer.decode(encoded) == original.decode(encoded)
