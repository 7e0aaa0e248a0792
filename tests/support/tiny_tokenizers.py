"""Small tokenizers of each kind."""

import json

import tokenizers
from tiny_gpt2 import write_tiny_gpt2
from tokenizers import decoders, models, normalizers, pre_tokenizers

from snuggrad.models.checkpoint import Checkpoint

CONTROLS = ["<unk>", "<s>", "</s>"]
PIECES = [*CONTROLS, *"▁ab<>/sntm.'", "▁a", "▁b", "s>", *(f"<0x{n:02X}>" for n in range(256))]
KINDS = "prepend", "first", "always", "unigram", "bytes"


def write(folder, kind, **settings):
    """All kinds but `bytes` are SentencePiece's, with byte fallback."""
    write_tiny_gpt2(folder)
    if kind == "bytes":
        inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    else:
        merges, ids = [("▁", "a"), ("▁", "b"), ("s", ">")], {x: n for n, x in enumerate(PIECES)}
        inner = tokenizers.Tokenizer(
            models.Unigram([(x, -1.0) for x in PIECES], 0, byte_fallback=True)
            if kind == "unigram"
            else models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True)
        )
        if kind == "prepend":
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            inner.normalizer = normalizers.Sequence(steps)
        else:
            scheme = "always" if kind == "always" else "first"
            inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    inner.add_special_tokens(CONTROLS)
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Checkpoint(str(folder)).tokenizer
