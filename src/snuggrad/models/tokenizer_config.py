"""Applies tokenizer_config.json to the tokenizer in tokenizer.json, as transformers does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, decoders, models, pre_tokenizers

from snuggrad.core.errors import InputError

Settings = Mapping[str, Any]

# New tokens take their ids in this order.
_USUAL = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}


def named_tokens(settings: Settings) -> dict[str, Any]:
    """The control tokens that have a role, such as `eos_token`."""
    extra = settings.get("extra_special_tokens")
    given = dict.fromkeys(_USUAL) | _CLASS_DEFAULTS.get(_class(settings), {})
    given |= {name: x for name, x in settings.items() if name.endswith("_token")}
    given |= extra if isinstance(extra, dict) else {}
    return {
        name: _token(name, x, special=True)
        for name, x in given.items()
        if isinstance(x, str | dict)
    }


def configure(tokenizer: Any, settings: Settings, older_tokens: Settings) -> None:
    """`older_tokens` are the ids by text of added_tokens.json."""
    _set_prefix_space(tokenizer, settings)
    controls = [*named_tokens(settings).values(), *_unnamed_tokens(settings)]
    known = {x.content: x for x in tokenizer.get_added_tokens_decoder().values()}
    listed = _listed_tokens(settings)
    if not all(type(number) is int for number in older_tokens.values()):
        raise InputError("added_tokens.json must give each token an id.")
    for text in sorted(older_tokens.keys() - known.keys(), key=older_tokens.__getitem__):
        listed.append(AddedToken(text, special=any(x.content == text for x in controls)))
    new = {x.content: x for x in listed if x != known.get(x.content)}
    for token in named_tokens(settings).values():
        if token.content in new:
            new[token.content].special = True
    for token in controls:
        if token.content not in known:
            new.setdefault(token.content, token)
    if new:
        tokenizer.add_tokens(list(new.values()))
    tokenizer.encode_special_tokens = bool(flag(settings, "split_special_tokens"))


def flag(settings: Settings, name: str) -> bool | None:
    if not isinstance(value := settings.get(name), bool | None):
        raise _unfit(name, value, "true or false")
    return value


def _class(settings: Settings) -> str:
    return str(settings.get("tokenizer_class")).removesuffix("Fast")


def _set_prefix_space(tokenizer: Any, settings: Settings) -> None:
    """Whether a text starts with a space. For these classes the settings override the tokenizer."""
    adds, model = flag(settings, "add_prefix_space"), tokenizer.model
    if _class(settings) == "LlamaTokenizer":
        if isinstance(model, models.BPE) and model.byte_fallback:  # SentencePiece's kind
            scheme = "never" if adds is False else "always" if flag(settings, "legacy") else "first"
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            strip = [] if adds is False else [decoders.Strip(" ", left=1)]
            tokenizer.decoder = decoders.Sequence(steps + strip)
    elif _class(settings) in _CLASS_DEFAULTS:
        whole = tokenizer.pre_tokenizer
        for step in whole if isinstance(whole, pre_tokenizers.Sequence) else [whole]:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = bool(adds)


def _listed_tokens(settings: Settings) -> list[Any]:
    listed = settings.get(name := "added_tokens_decoder") or {}
    if not isinstance(listed, dict) or not all(x.isdecimal() and len(x) < 20 for x in listed):
        raise _unfit(name, listed, "an object of tokens by id")
    return [_token(name, listed[number]) for number in sorted(listed, key=int)]


def _unnamed_tokens(settings: Settings) -> list[Any]:
    name = "extra_special_tokens"
    name = name if settings.get(name) else "additional_special_tokens"
    if not isinstance(given := settings.get(name) or [], list | dict):
        raise _unfit(name, given, "a list of tokens")
    return [_token(name, x, special=True) for x in given] if isinstance(given, list) else []


def _token(name: str, given: Any, **forced: bool) -> Any:
    fields: Any = {"content": given} if isinstance(given, str) else given
    match fields:
        case {"content": str(text)} if text.encode(errors="replace").decode() == text:
            flags = {key: flag(fields, key) for key in _FLAGS if fields.get(key) is not None}
            return AddedToken(text, **flags | forced)
    raise _unfit(name, given, "a token's text, or an object with that as its content")


def _unfit(name: str, value: Any, wanted: str) -> InputError:
    return InputError(f"tokenizer_config.json has {value!r:.80} for {name}, but needs {wanted}.")
