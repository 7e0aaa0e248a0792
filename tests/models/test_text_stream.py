"""Text as it is streamed, and stop strings."""

import random

import pytest
from tiny_tokenizers import KINDS, PIECES, write

from snuggrad.models.sampling import TextStream


@pytest.fixture(params=[*KINDS, "cleaning"])
def tokenizer(request, tmp_path):
    if request.param == "cleaning":
        return write(tmp_path, "unigram", clean_up_tokenization_spaces=True)
    return write(tmp_path, request.param)


def random_ids(tokenizer, rng):
    """Words, characters of several tokens, control tokens, stray bytes and an unknown id."""
    texts = "a", " ", "b a", " .", " n't", " ' s", "ab", "世", "é\n", "😀" * 12, "<s>", "\ufffd"
    parts = [tokenizer.encode(x) for x in texts] + [[rng.randrange(len(PIECES))], [9999]]
    return [x for part in rng.choices(parts, k=rng.randrange(12)) for x in part]


def streamed(stream, ids):
    return [*map(stream.add, ids), stream.flush()]


def test_the_pieces_join_to_the_whole_text(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        after, ids = random_ids(tokenizer, rng), random_ids(tokenizer, rng)
        pieces = streamed(TextStream(tokenizer, after), ids)
        assert "".join(pieces) == tokenizer.decode(ids, after), (after, ids)


def test_the_text_ends_before_the_first_stop_string(tokenizer):
    rng = random.Random(1)
    for _ in range(200):
        ids, stops = random_ids(tokenizer, rng), rng.sample(["ab", "aab", "a b", "世é", "\n"], 2)
        stream = TextStream(tokenizer, (), stops)
        pieces = []
        while len(pieces) < len(ids) and not stream.is_stopped:
            pieces.append(stream.add(ids[len(pieces)]))
        text = tokenizer.decode(ids[: len(pieces)])
        ends = [(end, -len(x)) for x in stops for end in range(999) if text.endswith(x, 0, end)]
        assert "".join(pieces) + stream.flush() == (text[: sum(min(ends))] if ends else text)
        assert stream.is_stopped == bool(ends)


def test_text_is_held_only_while_it_may_be_a_stop_string(tmp_path):
    tokenizer = write(tmp_path, "bytes")
    stream = TextStream(tokenizer, (), ["<end>"])
    pieces = [stream.add(x) for x in tokenizer.encode("a<e<é<end>b")]
    assert pieces == ["a", "", "", "<e", "", "<é", *[""] * 6]
    assert stream.is_stopped


def test_a_newline_that_is_a_byte_token_stops_at_once(tmp_path):
    stream = TextStream(write(tmp_path, "first"), (), ["\n"])
    assert [stream.add(PIECES.index(x)) for x in ("a", "<0x0A>")] == ["a", ""]
    assert stream.is_stopped


def test_a_stop_token_is_left_out_and_releases_what_was_held(tmp_path):
    a, b = PIECES.index("a"), PIECES.index("b")
    stream = TextStream(write(tmp_path, "first"), (), ["ab"], [b])
    assert streamed(stream, [a, b, a]) == ["", "a", "", ""]
    assert stream.is_stopped


@pytest.mark.parametrize("text", ["ab a", "世", " a", "<s>", "\ufffd"])
def test_the_work_for_a_token_does_not_grow(tokenizer, text, monkeypatch):
    ids, lengths, settled = tokenizer.encode(text * 1000), [], tokenizer.settled

    def counted(ids, after=()):
        lengths.append(len(ids))
        return settled(ids, after)

    monkeypatch.setattr(tokenizer, "settled", counted)
    assert "".join(streamed(TextStream(tokenizer), ids)) == tokenizer.decode(ids)
    assert sum(lengths) < 8 * len(ids)
