"""The bytes of each token, for log-probabilities. Decoding cannot give part of a character."""

from __future__ import annotations

import json
import re

from snuggrad.models.tokenizer import Tokenizer

# Byte-level BPE writes a printable byte as itself, and the others as the letters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(0x100)) - set(_PRINTABLE))
_TO_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_OTHERS)}


def token_bytes(tokenizer: Tokenizer) -> dict[int, bytes]:
    parts = json.loads(tokenizer.to_json())
    if isinstance(vocabulary := parts["model"]["vocab"], list):  # Unigram's, with scores
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    spelled = _byte_level if '"ByteLevel"' in json.dumps(parts["decoder"]) else _sentence_piece
    pieces = {index: spelled(piece) for piece, index in vocabulary.items()}
    return pieces | {token["id"]: token["content"].encode() for token in parts["added_tokens"]}


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # the decoder leaves such a piece as it is
        return piece.encode()


def _sentence_piece(piece: str) -> bytes:
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    return piece.replace("\u2581", " ").encode()
