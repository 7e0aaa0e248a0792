"""How byte-level BPE cuts a text into words. A GGUF file only names the rule."""

from __future__ import annotations

from dataclasses import dataclass

_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


@dataclass(frozen=True)
class PreTokenizer:
    """What the model's own tokenizer.json has."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    composes: bool = False  # whether the text is first normalised to NFC
    ignores_merges: bool = False  # for a word that is in the vocabulary
    adds_start: bool = False  # unless the file says otherwise


def _by_letters(number: str) -> tuple[str]:
    return (rf"{_ENDING}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_RULES = {
    "gpt-2 phi-2": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), composes=True),
    "smollm starcoder refact codeshell": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), composes=True),
    "llama-bpe llama3 llama-v3": PreTokenizer(
        _by_letters(_DIGITS), ignores_merges=True, adds_start=True
    ),
    "dbrx smaug-bpe": PreTokenizer(_by_letters(_DIGITS)),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_by_letters(_DIGIT), composes=True),
    "tekken pixtral": PreTokenizer(_by_case(_DIGIT), ignores_merges=True, adds_start=True),
    "gpt-4o": PreTokenizer(_by_case(_DIGITS, _ENDING + "?")),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}
