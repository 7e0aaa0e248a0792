"""Tokenizers: their settings, control tokens in messages, streaming, and limits on templates."""

import itertools
import json
import random
import sys
import time

import pytest
import tokenizers
from tiny_tokenizers import KINDS, PIECES, write
from tokenizers import models

import snuggrad as sg
from snuggrad.core.background import in_background
from snuggrad.models import chat_template
from snuggrad.models.checkpoint import Checkpoint
from snuggrad.models.sampling import Choice, Token

TEMPLATE = "<s>{% for m in messages %}{{ m.content }}</s>{% endfor %}"


def chat(tokenizer, content):
    return tokenizer.encode_chat([{"role": "user", "content": content}])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", ["a<s>b", "</s><s>", "a </s> b<unk>", "<<s>s>世"])
def test_a_control_token_in_a_message_decodes_to_its_text(tmp_path, kind, text):
    tokenizer = write(tmp_path, kind, chat_template=TEMPLATE)
    ids, plain = chat(tokenizer, text), chat(tokenizer, "a")
    assert (ids[0], ids[-1]) == (plain[0], plain[-1])
    assert tokenizer.decode(ids) == text  # which leaves control tokens out


def test_an_end_token_that_only_the_config_lists_stops_the_reply(tmp_path):
    listed = {str(len(PIECES)): {"content": "<|end|>", "special": True}}
    settings = {"added_tokens_decoder": listed, "eos_token": "<|end|>"}
    template = "{{ messages[0].content }}{{ eos_token }}"
    tokenizer = write(tmp_path, "first", chat_template=template, **settings)
    assert chat(tokenizer, "a") == [PIECES.index("▁a"), len(PIECES)]
    assert Checkpoint(str(tmp_path)).stop_tokens == (len(PIECES),)
    assert tokenizer.decode(chat(tokenizer, "a<|end|>")) == "a<|end|>"


LISTED = {
    "901": {"content": "<b>", "special": True, "lstrip": True, "rstrip": True},
    "900": {"content": "<a>", "special": False},
    "2": {"content": "</s>", "special": True, "rstrip": True},
}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}


@pytest.mark.peers
@pytest.mark.parametrize(
    ("kind", "settings", "files"),
    [
        ("first", {"added_tokens_decoder": LISTED}, {}),
        ("first", {"added_tokens_decoder": LISTED, "eos_token": "<a>"}, {}),
        (
            "first",
            {"pad_token": "<a>", "eos_token": {"__type": "AddedToken", "content": "<b>"}},
            {},
        ),
        ("first", {"additional_special_tokens": ["<b>", "<a>"], "pad_token": "<c>"}, {}),
        ("first", {"extra_special_tokens": {"image_token": "<a>"}, "own_token": "<b>"}, {}),
        ("first", {"split_special_tokens": True}, {}),
        ("first", {"add_bos_token": True, "bos_token": "<s>"}, {}),
        ("first", {}, {"special_tokens_map.json": {"eos_token": {"content": "<a>"}}}),
        ("first", {"eos_token": "<a>"}, {"added_tokens.json": {"<a>": 901, "<b>": 900}}),
        ("first", {"clean_up_tokenization_spaces": True}, {}),
        ("unigram", {"clean_up_tokenization_spaces": True}, {}),
        ("prepend", LLAMA, {}),
        ("prepend", LLAMA | {"legacy": True}, {}),
        ("first", LLAMA | {"add_prefix_space": False}, {}),
        ("bytes", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {}),
    ],
)
def test_settings_apply_as_in_transformers(tmp_path, kind, settings, files):
    transformers = pytest.importorskip("transformers")
    for name, values in files.items():
        (tmp_path / name).write_text(json.dumps(values))
    tokenizer = write(tmp_path, kind, **settings)
    peer = getattr(transformers, settings.get("tokenizer_class", "PreTrainedTokenizerFast"))
    peer = peer.from_pretrained(tmp_path)
    for text in ("a<a>b <b> a<c>", " a</s> b<s>a", "a . b n't 世<|endoftext|>"):
        assert (ids := tokenizer.encode(text)) == peer.encode(text)
        assert tokenizer.decode(ids) == peer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"added_tokens_decoder": ["<a>"]},
        {"added_tokens_decoder": {"one": {"content": "<a>"}}},
        {"added_tokens_decoder": {"1": {"content": 1}}},
        {"added_tokens_decoder": {"1": {"content": "<a>", "special": "yes"}}},
        {"additional_special_tokens": "<a>"},
        {"eos_token": "\ud800"},
        {"add_prefix_space": "false"},
    ],
)
def test_bad_settings_get_one_message(tmp_path, settings):
    with pytest.raises(sg.SnuggradError, match=r"tokenizer_config\.json has"):
        write(tmp_path, "first", **settings).encode("a")


@pytest.mark.parametrize(
    "model",
    [
        models.BPE({"a": 0}, [], unk_token="?"),
        models.WordPiece({"a": 0}, unk_token="?"),
        models.WordLevel({"a": 0}, unk_token="?"),
        models.Unigram([("a", -1.0)]),
    ],
)
@pytest.mark.parametrize("option", ["--chat", "--no-chat"])
def test_a_tokenizer_without_its_unknown_token_gets_one_message(command, tmp_path, model, option):
    write(tmp_path, "bytes", chat_template=TEMPLATE)
    tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))
    status = command("generate", "b", "--model", tmp_path, option)[0]
    assert "tokenizer.json is not a usable tokenizer" in status and "\n" not in status


@pytest.mark.parametrize("kind", ["first", "unigram", "bytes"])
def test_what_is_settled_starts_every_later_text(tmp_path, kind):
    tokenizer, draws = write(tmp_path, kind, clean_up_tokenization_spaces=True), random.Random(0)
    words = [
        tokenizer.encode(x) for x in ("世", "ď", "😀", "a", " ", ".", "'", "n", "t", "<s>", "�")
    ]
    words += [[token] for word in words for token in word] + [[9999]]
    for _ in range(200):
        after = draws.choice([[], *words])
        ids = [token for word in draws.choices(words, k=8) for token in word]
        texts = [tokenizer.settled(ids[:n], after) for n in range(len(ids) + 1)]
        assert all(map(str.startswith, [*texts[1:], tokenizer.decode(ids, after)], texts)), ids
    assert tokenizer.settled(tokenizer.encode("世 aaa")) == "世 aaa"


@pytest.mark.parametrize("cut", [0, 1])
def test_streamed_bytes_are_printed_once(command, tmp_path, monkeypatch, cut):
    ids = write(tmp_path, "first").encode("世ď😀a世ď😀")[1:]
    chosen = itertools.cycle(ids[: len(ids) - cut])
    monkeypatch.setattr(Choice, "read", lambda _: [Token(next(chosen))])
    arguments = "generate", "a", "--model", tmp_path, "--max-tokens", len(ids) - cut
    text = json.loads(command(*arguments, "--json")[1])["text"]
    assert text == "a世ď😀a" + ("�" * 8 if cut else "世ď😀")
    assert command(*arguments)[1] == text + "\n"


def repeated(start, step):
    loop = "{% for _ in range(99) %}{% set n.x = " + step + " %}{% endfor %}"
    return "{% set n = namespace(x=" + start + ") %}" + loop + "{{ n.x }}"


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
HUGE = [
    *("'a' * 10**12", "10**12 * [1]", "9**(9**9)", "'%999999999999s' % 1", "'%*s' % (10**12, 1)"),
    *("'{:>999999999999}'.format(1)", "'{:{}}'.format(1, 10**12)", "'%.999999999f' | format(1)"),
    *("'a'.ljust(10**12)", "'a' | center(10**12)", "'a' | indent(width=10**12)"),
    *("('a' * 99999).replace('a', 'a' * 99999)", "range(99999) | join('a' * 99999)"),
    *("('a' * 99999).join(range(9999) | map('string'))", "[1] | batch(10**12, 0) | list"),
    *("[1] | tojson(indent=10**12)", "range(99999) | map('center', 99999) | list"),
    *("1 | round(-10**9)", "['a' * 99999] * 99999", "strftime_now('%999999999Y')"),
]


@pytest.mark.parametrize(
    "template",
    [
        *(LOOPS.replace("BODY", body) for body in ("", "text")),
        "{% set x %}" + LOOPS.replace("BODY", "text") + "{% endset %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}",
        "{{ range(99999) | select('in', [-1] * 99999) | list }}",
        "{{ ([[0]] * 99999) | sum(start=[]) }}",
        *(
            repeated("'a'", x)
            for x in ("n.x ~ n.x", "n.x + n.x", "[n.x, n.x]", "dict(a=n.x, b=n.x)")
        ),
        repeated("3", "n.x * n.x"),
        *("{{ " + expression + " }}" for expression in HUGE),
        pytest.param("{{ 1 }}" * 99999, id="long"),
    ],
)
def test_a_template_that_asks_for_too_much_gets_one_message(monkeypatch, template):
    monkeypatch.setattr(chat_template, "MAX_SECONDS", 0.05)
    with pytest.raises(sg.SnuggradError, match=r"template failed: it (builds|runs|is longer)"):
        chat_template.render(template, {"messages": []})


def test_the_limits_grow_with_the_conversation():
    messages = [{"role": "user", "content": "ab" * 2000} for _ in range(200)]
    template = """{% set n = namespace(text='') %}{% for m in messages %}
        {%- if messages[loop.index:] | length >= 0 %}
        {%- set n.text = n.text + '{}:'.format(m.role) ~ m.content.replace('b', 'cd') %}
        {%- endif %}{% endfor %}{{ n.text | trim }}"""
    expected = ("user:" + "acd" * 2000) * 200
    assert chat_template.render(template, {"messages": messages}) == expected


@pytest.mark.parametrize("ending", [None, "", "<s>"], ids=["text", "chat", "marked"])
def test_other_threads_run_while_a_worker_encodes(tmp_path, ending):
    tokenizer, text = write(tmp_path, next(iter(KINDS)), chat_template=TEMPLATE), "a b " * 5000
    turns = 0

    def encode():
        return tokenizer.encode(text) if ending is None else chat(tokenizer, text + ending)

    def work():
        for _ in range(20):  # a busy machine may leave the main thread out for a while
            before, ids = turns, encode()
            if turns > before:
                return ids

    expected, interval = encode(), sys.getswitchinterval()
    sys.setswitchinterval(100)  # so the worker keeps the GIL unless it releases it
    try:
        encoding = in_background(work)
        while not encoding.done():
            turns += 1
            time.sleep(0.001)
    finally:
        sys.setswitchinterval(interval)
    assert encoding.result() == expected
