"""Builds the tokenizer that a GGUF file describes, and finds its templates and stop tokens."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tokenizers
from gguf.constants import TokenType
from numpy.typing import NDArray
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from snuggrad.core.errors import InputError
from snuggrad.models.gguf.header import Metadata
from snuggrad.models.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

SPACE = "▁"  # as SentencePiece writes it
MAX_PIECE = 256  # characters of one that SentencePiece merges

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file keeps one of its model's end tokens, so the others are known by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<eos>", "<end_of_turn>"),
}
_HARMLESS = {
    **{f"add_{role}_token": False for role in ("sep", "cls", "mask", "padding", "unknown")},
    "remove_extra_whitespaces": False,
    "normalizer.lowercase": False,
    "normalizer.strip_accents": False,
}
_PHI3_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"  # its other added tokens take in later spaces


class Vocabulary:
    """The source of a `Tokenizer`."""

    cleans_spaces = False  # transformers does so for no BPE tokenizer

    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self._own = metadata, metadata.under("tokenizer.ggml.")
        self.name = self.place = str(metadata.file)
        self._is_sentencepiece = self._own.optional("model", str) == "llama"

    @property
    def exists(self) -> bool:
        return self._own.optional("tokens", list) is not None

    def template(self, name: str) -> str | None:
        suffix = "" if name == "default" else f".{name}"
        return self._metadata.optional(f"tokenizer.chat_template{suffix}", str) or None

    @functools.cached_property
    def named_tokens(self) -> dict[str, str]:
        ids = {f"{role}_token": self._id(key) for role, key in _ROLES.items()}
        return {name: self._tokens[n] for name, n in ids.items() if n is not None}

    @property
    def start_token(self) -> int | None:
        return self._id("bos")

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        if not self.exists:
            return ()
        given = [n for key in ("eos", "eot", "eom") if (n := self._id(key)) is not None]
        return tuple(dict.fromkeys(given + [n for n, x in enumerate(self._tokens) if x in _ENDS]))

    def build(self) -> Any:
        own, tokens, types = self._own, self._tokens, self._types
        if own.get("model", str) not in ("gpt2", "llama"):
            raise own.unfit("model", "is not supported. These are: gpt2 (BPE), llama")
        # Converters pad the vocabulary to the embedding's size, with tokens that are no text.
        count = len(np.trim_zeros(types != TokenType.UNUSED, "b"))
        if len(ids := dict(zip(tokens, range(count), strict=False))) < count:
            twice = next(x for n, x in enumerate(tokens) if ids[x] != n)
            raise InputError(f"{self.place} has the token {twice!r:.80} twice.")
        tokenizer = self._sentencepiece(ids) if self._is_sentencepiece else self._byte_level(ids)
        self._add_tokens(tokenizer)
        adds_start = self._is_sentencepiece or self._rule.adds_start
        before, after = self._added("bos", adds_start), self._added("eos", False)
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            special_tokens=[
                {"id": key, "ids": [n], "tokens": [tokens[n]]}
                for key, n in (before | after).items()
            ],
        )
        own.optional("clean_spaces", bool)
        for key in own:
            if key.endswith(("_token_id", "token_type_count")):
                own.optional(key, int)
        own.refuse_unread(_HARMLESS)
        return tokenizer

    def _byte_level(self, ids: dict[str, int]) -> Any:
        own, rule = self._own, self._rule
        own.optional("scores", np.ndarray)
        merges = [merge.partition(" ")[::2] for merge in own.get("merges", list)]
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.BPE(ids, merges, ignore_merges=rule.ignores_merges)
        )
        if own.get("normalizer.nfc", bool, rule.composes):
            tokenizer.normalizer = normalizers.NFC()
        own.require("add_space_prefix", False)
        cuts = [pre_tokenizers.Split(tokenizers.Regex(x), "isolated") for x in rule.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    @property
    def _rule(self) -> PreTokenizer:
        if (name := self._own.get("pre", str)) not in PRE_TOKENIZERS:
            raise self._own.unfit(
                "pre", f"is not supported. These are: {', '.join(PRE_TOKENIZERS)}"
            )
        return PRE_TOKENIZERS[name]

    def _sentencepiece(self, ids: dict[str, int]) -> Any:
        own = self._own
        own.optional("pre", str)
        own.optional("merges", list)
        own.require("normalizer.nfc", False)
        unknown = self.named_tokens.get("unk_token")
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.BPE(
                ids, self._merges(), unk_token=unknown, fuse_unk=True, byte_fallback=True
            )
        )
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        adds_space = own.get("add_space_prefix", bool, True)
        scheme = own.get("metaspace.prepend_scheme", str, "" if adds_space else "never")
        if scheme in ("never", "first", "always"):
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        elif not scheme:  # unlike Metaspace, SentencePiece adds a space before a space too
            spaces = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
            tokenizer.normalizer = normalizers.Sequence(spaces)
        else:
            raise own.unfit("metaspace.prepend_scheme", "is not supported")
        strip = [] if scheme == "never" else [decoders.Strip(" ", left=1)]
        tokenizer.decoder = decoders.Sequence(steps + strip)
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours whose piece scores best, which ranks every merge."""
        normal = np.flatnonzero(self._types == TokenType.NORMAL)
        scores = self._per_token("scores").astype(np.float64)[normal]
        pieces = [self._tokens[n] for n in normal[np.argsort(-scores, kind="stable")].tolist()]
        if (longest := max(map(len, pieces), default=0)) > MAX_PIECE:
            raise InputError(f"{self.place} has a token of {longest:,} characters.")
        # Runs of spaces tie, and the leftmost pair wins. So a run grows until it is the longest.
        runs = [n for n, piece in enumerate(pieces) if len(piece) > 1 and not piece.strip(SPACE)]
        if len(runs) > 1 and np.ptp(np.sort(-scores)[runs]) == 0:
            for n, run in zip(runs, sorted((pieces[n] for n in runs), reverse=True), strict=True):
                pieces[n] = run
        known = set(pieces)
        return [
            (left, right)
            for piece in pieces
            for cut in range(len(piece) - 1, 0, -1)
            if (left := piece[:cut]) in known and (right := piece[cut:]) in known
        ]

    def _add_tokens(self, tokenizer: Any) -> None:
        """Those that are found in a text before it is cut into words."""
        types, tokens = self._types, self._tokens
        controls = {
            *np.flatnonzero(np.isin(types, (TokenType.CONTROL, TokenType.UNKNOWN))).tolist()
        }
        controls |= {n for key in _ROLES.values() if (n := self._id(key)) is not None}
        controls |= {*self.stop_tokens}
        added = controls | {*np.flatnonzero(types == TokenType.USER_DEFINED).tolist()}
        strips = (
            self._is_sentencepiece and self._metadata.get("general.architecture", str) == "phi3"
        )
        tokenizer.add_tokens(
            [
                AddedToken(
                    tokens[n],
                    special=n in controls,
                    normalized=False,
                    rstrip=strips and tokens[n] not in _PHI3_UNSTRIPPED,
                )
                for n in sorted(added)
                if tokenizer.id_to_token(n)
            ]
        )

    def _added(self, key: str, default: bool) -> dict[str, int]:
        """The token of this role, if it goes around each text."""
        if not self._own.get(f"add_{key}_token", bool, default):
            return {}
        if (token := self._id(key)) is None:
            raise InputError(f"{self.place} has no tokenizer.ggml.{key}_token_id in its metadata.")
        return {key: token}

    def _id(self, key: str) -> int | None:
        if (token := self._own.optional(name := f"{key}_token_id", int)) is None:
            token = _SENTENCEPIECE_IDS.get(key) if self._is_sentencepiece else None
            return token if token is not None and token < len(self._tokens) else None
        if 0 <= token < len(self._tokens):
            return token
        if key in ("bos", "eos") and token not in (-1, 2**32 - 1):  # which stand for none
            raise self._own.unfit(name, f"is not one of its {len(self._tokens):,} tokens")
        return None

    @property
    def _tokens(self) -> list[str]:
        return self._own.get("tokens", list)

    @property
    def _types(self) -> NDArray[Any]:
        return self._per_token("token_type")

    def _per_token(self, key: str) -> NDArray[Any]:
        if len(values := self._own.get(key, np.ndarray)) != len(self._tokens):
            raise self._own.unfit(key, f"must have one for each of {len(self._tokens):,} tokens")
        return values
