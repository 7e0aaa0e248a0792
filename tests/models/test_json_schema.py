"""Replies that are held to a JSON schema, from random scores."""

import json
import sys

import numpy as np
import pytest
from tiny_tokenizers import write

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.models.sampling import Sampler, Sampling, TextStream

pytest.importorskip("llguidance")

VOCABULARY = 333  # more than the tokenizers have
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a b", "世", None]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


def replies(sampler, tokenizer, schemas, stop_tokens, seed, favourites=()):
    """For each schema, the text and whether it has ended. None is a row with no schema."""
    random, options = np.random.default_rng(seed), {"temperature": seed % 2, "seed": seed}
    samplings = [Sampling(**options, json_schema=x) for x in schemas]
    rows = [sampler.start(x, [5], tokenizer, stop_tokens) for x in samplings]
    streams = {x: TextStream(tokenizer, (), (), stop_tokens) for x in rows}
    texts, active = dict.fromkeys(rows, ""), rows[:]
    for _ in range(120):
        scores = random.normal(size=(len(active), VOCABULARY)).astype(np.float32)
        scores[:, [VOCABULARY - 1, *favourites]] += 9
        tokens = sampler.choose(sg.asarray(scores, device=sampler.device), active).read()
        for draws, token in list(zip(active, tokens, strict=True)):
            texts[draws] += streams[draws].add(token.id)
            if token.finish_reason or streams[draws].is_stopped:
                active.remove(draws)
        if not any(x.needs_host for x in active):
            break
    return [(texts[x] + streams[x].flush(), x not in active) for x in rows]


@pytest.mark.long("opencl")
def test_replies_validate(device, tmp_path):
    sampler = Sampler(VOCABULARY, device, 4)
    for kind in ("bytes", "first"):
        (tmp_path / kind).mkdir()
        tokenizer = write(tmp_path / kind, kind)
        # A stop token may be a control token, plain text or padding, and there may be none.
        end, letter = tokenizer.encode("</s>")[-1], tokenizer.encode("t")[-1]
        closing = [tokenizer.encode(x)[-1] for x in '"}']
        for seed, stops in enumerate([[end], [letter, end], [], [end, VOCABULARY - 1]]):
            schemas = [SCHEMA, None, {"type": "integer", "maximum": 99}, {"type": "object"}]
            if letter in stops:
                schemas[0] = {"type": "string", "maxLength": 9}
            found = replies(sampler, tokenizer, schemas, stops, seed, stops + closing)
            (first, has_ended), _, (number, _), (anything, is_whole) = found
            assert has_ended
            assert int(number) <= 99
            assert isinstance(json.loads(anything), dict) if is_whole else anything[0] == "{"
            if isinstance(value := json.loads(first), str):
                assert len(value) <= 9
            else:
                assert list(value) == ["name", "age", "tags"]
                assert len(value["name"]) <= 4 and 3 <= value["age"] <= 120
                assert len(value["tags"]) <= 2 and {*value["tags"]} <= {"a b", "世", None}


def test_a_control_token_in_a_schema_is_text(tmp_path):
    tokenizer, schemas = write(tmp_path, "first"), [{"const": "a</s> b"}]
    found = replies(Sampler(VOCABULARY, "reference"), tokenizer, schemas, [2], seed=1)
    assert found == [('"a</s> b"', True)]


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "word"}, "word"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"const": {1, 2}}, "not JSON serializable"),
        ({"description": "a" * 2**18}, "at most 262144"),
        ({"properties": {str(n): {} for n in range(1001)}}, "1001 keys"),
        ({"$ref": "#"}, "no token can satisfy it"),
        ({"minProperties": 2}, "can repeat a key"),
        (nested(5000), "recursion"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_at_the_start(tmp_path, schema, words):
    with pytest.raises(InputError, match=f"json_schema cannot be enforced: .*{words}"):
        Sampler(259, "cpu").start(Sampling(json_schema=schema), [5], write(tmp_path, "bytes"))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(InputError, match=r"snuggrad\[schema\]"):
        Sampler(259, "cpu").start(Sampling(json_schema={}), [5], write(tmp_path, "bytes"))
