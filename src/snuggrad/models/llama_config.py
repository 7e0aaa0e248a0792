"""The config of Llama and of every family that descends from it, read as transformers reads it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from snuggrad.core.errors import InputError
from snuggrad.models.configs import check_activation, checked, given_fields
from snuggrad.models.experts import Mixture
from snuggrad.models.rotary import Rotary

_KINDS = "full_attention", "sliding_attention"

# For each model_type, what transformers assumes where config.json is silent, if not as for Llama.
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
RELATIVES: dict[str, Mapping[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": {**_MISTRAL, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "qwen2": _QWEN | {"num_key_value_heads": 32},
    "qwen3": _QWEN | {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": _QWEN
    | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
    },
    "phi3": {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32000,
    },
    "gemma3_text": {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "pad_token_id": 0,
    },
}


# Keys that only some families read. The others ignore them, as in transformers.
_READ_BY = {
    "resid_pdrop": ("phi3",),
    "query_pre_attn_scalar": ("gemma3_text",),
    "final_logit_softcapping": ("gemma3_text",),
}


@dataclass(frozen=True)
class LlamaConfig:
    model_type: str = "llama"
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 0  # 0 means one for each query head
    head_dim: int = 0  # 0 is an equal share of hidden_size
    max_position_embeddings: int = 2048
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: float = 0.0
    tie_word_embeddings: bool = False
    rotary: Rotary = Rotary()  # noqa: RUF009  (it is frozen)
    windows: tuple[int | None, ...] = ()  # for each layer, how many keys a query sees
    resid_pdrop: float = 0.0
    query_pre_attn_scalar: float = 0.0  # scores are divided by its root; 0 is the size of a head
    final_logit_softcapping: float = 0.0  # 0 is none
    pad_token_id: int | None = None  # whose embedding gets no gradient
    rotaries: tuple[Rotary, ...] = ()  # for each layer, if they do not all have `rotary`
    mixture: Mixture | None = None

    def __post_init__(self) -> None:
        check_activation(self.hidden_act)
        if self.num_attention_heads % self.key_heads:
            raise InputError(
                f"num_key_value_heads is {self.key_heads}, which does not divide the "
                f"{self.num_attention_heads} heads."
            )
        if self.features % 2 or not self.features:
            raise InputError(f"A head has {self.features} features, which do not make pairs.")
        for rotary in (self.rotary, *self.rotaries):
            rotary.check(self.features)

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def features(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        family = values["model_type"]
        values = {**RELATIVES[family], **values}
        values = {key: x for key, x in values.items() if family in _READ_BY.get(key, [family])}
        if family == "gemma3_text":
            values["hidden_act"] = values["hidden_activation"] or "gelu_pytorch_tanh"
        plain = cls(**given_fields(cls, values))
        pad, context = values.get("pad_token_id"), plain.max_position_embeddings
        is_sliding = _sliding_layers(values, plain)
        window = values["sliding_window"] if any(is_sliding) else context
        if family == "gemma3_text":
            whole, local = (Rotary.from_json(x, context) for x in _gemma_rotaries(values))
            rotaries = tuple(local if x else whole for x in is_sliding)
        else:
            whole, rotaries = Rotary.from_json(values, context), ()
        return dataclasses.replace(
            plain,
            rotary=whole,
            rotaries=rotaries,
            windows=tuple(window if x else None for x in is_sliding) if window < context else (),
            pad_token_id=pad if type(pad) is int and abs(pad) < plain.vocab_size else None,
            mixture=Mixture.from_json(values, plain.num_hidden_layers, plain.intermediate_size),
        )


def _sliding_layers(values: Mapping[str, Any], config: LlamaConfig) -> list[bool]:
    """Most families have their window in every layer. Qwen has it in its later layers if it asks
    for that, and Gemma in all but every sixth."""
    family, layers = config.model_type, range(config.num_hidden_layers)
    window = values.get("sliding_window")
    if family.startswith("qwen") and not values.get("use_sliding_window"):
        window = None
    if window is not None or family == "gemma3_text":
        checked("sliding_window", window, 1)
    if window and family == "llama":
        if window < config.max_position_embeddings:
            raise InputError(
                "config.json has a sliding_window, which the model_type 'llama' lacks."
            )
        window = None
    has_kinds = family in ("qwen2", "qwen3", "gemma3_text")
    if family == "gemma3_text":
        period = checked("sliding_window_pattern", values["sliding_window_pattern"], 1)
        usual = [(layer + 1) % period != 0 for layer in layers]
    else:
        first = checked("max_window_layers", values["max_window_layers"], 0.0) if has_kinds else 0
        usual = [bool(window) and layer >= first for layer in layers]
    if (kinds := values.get("layer_types")) is None:
        return usual
    if isinstance(kinds, list) and len(kinds) == len(layers) and all(x in _KINDS for x in kinds):
        named = [bool(window) and kind == "sliding_attention" for kind in kinds]
        if has_kinds or named == usual or (window or 0) >= config.max_position_embeddings:
            return named
    raise InputError(f"The layer_types {kinds!r} are not supported for {family}.")


def _gemma_rotaries(values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The rotary settings of the layers without a window, and then of those with one."""
    by_kind, scaling = values.get("rope_parameters") or {}, values.get("rope_scaling") or {}
    if not (isinstance(by_kind, dict) and by_kind.keys() <= {*_KINDS}):
        raise InputError(f"Gemma 3's rope_parameters must be by layer type, not {by_kind!r:.80}.")
    for kind, base in zip(_KINDS, ("rope_theta", "rope_local_base_freq"), strict=True):
        own, added = by_kind.get(kind) or {}, scaling if kind == "full_attention" else {}
        if not (isinstance(own, dict) and isinstance(added, dict)):
            raise InputError(f"config.json has rotary settings for {kind} that are not an object.")
        yield {
            **values,
            "rope_scaling": own | added,
            "rope_parameters": None,
            "rope_theta": values[base],
        }
