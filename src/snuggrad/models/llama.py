"""The Llama family (Llama, SmolLM, Mistral, Qwen2 and Qwen3), under Hugging Face's names."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.errors import InputError
from snuggrad.models.configs import ACTIVATIONS, check_activation, checked, given_fields
from snuggrad.models.decoder import Decoder, attend
from snuggrad.models.kv_cache import Cache
from snuggrad.models.rotary import Rotary, RotaryTables, rotated
from snuggrad.nn.functional.precision import widened

# For each model_type, what transformers assumes where config.json is silent, if not as for Llama.
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
RELATIVES: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN | {"num_key_value_heads": 32},
    "qwen3": _QWEN | {"num_key_value_heads": 32, "head_dim": 128},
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

    def __post_init__(self) -> None:
        check_activation(self.hidden_act)
        if self.num_attention_heads % self.key_heads:
            raise InputError(
                f"num_key_value_heads is {self.key_heads}, which does not divide the "
                f"{self.num_attention_heads} heads."
            )
        if self.features % 2 or not self.features:
            raise InputError(f"A head has {self.features} features, which do not make pairs.")

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def features(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        values = {**RELATIVES[values["model_type"]], **values}
        plain = cls(**given_fields(cls, values))
        rotary = Rotary.from_json(values, plain.max_position_embeddings)
        return dataclasses.replace(plain, rotary=rotary, windows=_windows(values, plain))


def _windows(values: Mapping[str, Any], config: LlamaConfig) -> tuple[int | None, ...]:
    """Mistral has its window in every layer, and Qwen in its later ones if it asks for that."""
    layers, window = config.num_hidden_layers, values.get("sliding_window")
    is_qwen = config.model_type.startswith("qwen")
    if is_qwen and not values.get("use_sliding_window"):
        window = None
    if (
        window is not None
        and checked("sliding_window", window, 1) >= config.max_position_embeddings
    ):
        return ()
    if window and config.model_type == "llama":
        raise InputError("config.json has a sliding_window, which the model_type 'llama' lacks.")
    first = checked("max_window_layers", values["max_window_layers"], 0.0) if is_qwen else 0
    by_kind = {"full_attention": None, "sliding_attention": window}
    usual = [window if layer >= first else None for layer in range(layers)]
    if (kinds := values.get("layer_types")) is None:
        return tuple(usual)
    if isinstance(kinds, list) and len(kinds) == layers and all(str(x) in by_kind for x in kinds):
        named = [by_kind[kind] for kind in kinds]
        if is_qwen or named == usual:
            return tuple(named)
    raise InputError(f"The layer_types {kinds!r} are not supported for {config.model_type}.")


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        width, self.features = config.hidden_size, config.features
        self.layer, self.dropout = layer, config.attention_dropout
        self.window = config.windows[layer] if config.windows else None
        queries, keys = config.num_attention_heads * self.features, config.key_heads * self.features
        has_bias = config.attention_bias or config.model_type == "qwen2"
        self.q_proj = nn.Linear(width, queries, has_bias)
        self.k_proj = nn.Linear(width, keys, has_bias)
        self.v_proj = nn.Linear(width, keys, has_bias)
        self.o_proj = nn.Linear(queries, width, has_bias and config.model_type != "qwen2")
        self.q_norm = self.k_norm = None
        if config.model_type == "qwen3":
            self.q_norm = nn.RMSNorm(self.features, config.rms_norm_eps)
            self.k_norm = nn.RMSNorm(self.features, config.rms_norm_eps)

    def forward(self, x: sg.Tensor, rope: RotaryTables, cache: Cache | None) -> Any:
        query = rotated(self._by_head(self.q_proj(x), self.q_norm), rope)
        keys = rotated(self._by_head(self.k_proj(x), self.k_norm), rope)
        pairs, dropout = (keys, self._by_head(self.v_proj(x))), self.dropout * self.training
        return self.o_proj(
            attend(query, pairs, cache, self.layer, dropout=dropout, window=self.window)
        )

    def _by_head(self, x: sg.Tensor, norm: nn.Module | None = None) -> sg.Tensor:
        x = x.reshape(*x.shape[:-1], x.shape[-1] // self.features, self.features)
        return (norm(x).astype(x.dtype) if norm else x).swapaxes(-3, -2)


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(width, inner, config.mlp_bias)
        self.up_proj = nn.Linear(width, inner, config.mlp_bias)
        self.down_proj = nn.Linear(inner, width, config.mlp_bias)
        self.activation = ACTIVATIONS[config.hidden_act]

    def forward(self, x: sg.Tensor) -> Any:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj((self.activation(widened(gate)) * widened(up)).astype(up.dtype))


class Layer(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        self.self_attn, self.mlp = Attention(config, layer), MLP(config)
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: sg.Tensor, rope: RotaryTables, cache: Cache | None) -> Any:
        x = x + self.self_attn(self.input_layernorm(x), rope, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Body(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, n) for n in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)


class Llama(Decoder):
    PREFIX, TABLE = "model.", "model.embed_tokens.weight"

    def __init__(self, config: LlamaConfig) -> None:
        cached = config.num_hidden_layers, config.key_heads, config.features
        super().__init__(config.vocab_size, config.max_position_embeddings, cached)
        self.config, self.model = config, Body(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    @property
    def _last_norm(self) -> Any:
        return self.model.norm.weight

    def hidden(self, tokens: sg.Tensor, cache: Cache | None = None) -> sg.Tensor:
        rope = self.config.rotary.tables(self._positions(tokens, cache), self.config.features)
        x: sg.Tensor = self.model.embed_tokens(tokens).astype(self.dtype)
        for layer in self.model.layers:
            x = layer(x, rope, cache)
        return x

    def logits(self, hidden: sg.Tensor) -> Any:
        return self.lm_head(self.model.norm(hidden))
